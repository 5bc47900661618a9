"""`python -m nemo_overlap.bridge RECIPE [key=value ...]` trains one of our recipes with Megatron-Bridge.

It takes the keys of `nemo-overlap explain`. Start it by itself on one node, under torchrun or srun, or as a run.Script
with PerfEnvPlugin. With rehearse=True it trains a small model on CPU ranks.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

from nemo_overlap.bridge.job import MODULE, describe_words, launched_rank, launched_size
from nemo_overlap.node.boot import boot, replace_process, say
from nemo_overlap.node.handoff import Node
from nemo_overlap.node.probe import probe
from nemo_overlap.node.task import Task
from nemo_overlap.node.torchrun import torchrun_options
from nemo_overlap.plan.findings import JobError, error, raise_errors
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins, Why


def main(words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(__doc__)
        return 0 if words else 2
    node = Node.of_this_process()
    try:
        if not (node and node.task.job and node.task.job.on_bridge):
            _boot_and_start_again(words)
        assert node
        _train(node)
    except JobError as problem:
        say(f"cannot run the job.\n{problem}")
        return 1
    return 0


def _boot_and_start_again(words: Sequence[str]) -> None:
    """Variables such as the connection count are read as a process starts."""
    job, request = describe_words(words, size := launched_size())
    launcher = []
    if not size and not job.rehearsal:
        size = Pins.named({Job.num_nodes.name: 1, Job.gpus_per_node.name: probe().count}, Why("This node.", "derived"))
        job, request = describe_words(words, size)
        job = replace(job, launcher="torchrun")
        launcher = torchrun_options(job.gpus_per_node)
    nodes, ranks = size.get(Job.num_nodes) or 1, size.get(Job.gpus_per_node)
    if job.num_nodes != nodes or (launched_rank() is not None and job.gpus_per_node != ranks):
        message = (
            f"The keys ask for {job.num_nodes} x {job.gpus_per_node} ranks, and this was started on {nodes} node(s)"
        )
        way_out = "Drop num_nodes and num_gpus_per_node, or start so many with torchrun, srun or PerfEnvPlugin."
        raise JobError(error("executor-size", f"{message}{f' with {ranks} each' if ranks else ''}. {way_out}"))
    boot(Task(job, request, keys=request.pins.by_name))
    replace_process([sys.executable, *launcher, "-m", MODULE, *words])


def _train(node: Node) -> None:
    plan = node.booted_plan()
    assert plan
    raise_errors(plan.findings)
    if plan.job.rehearsal:
        from nemo_overlap.bridge.without_gpu_packages import import_bridge

        import_bridge()
    from nemo_overlap.bridge.train import Training

    Training(node, plan).run()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
