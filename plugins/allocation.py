"""Checks what a Slurm job will be given: its ranks, and their GPUs, CPUs, memory and rack."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from nemo_overlap.plan.estimate.checkpoint import host_bytes_per_node
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.plugins.slurm_options import Option, SlurmTask

# Allowances, not measurements: the trainer, NCCL's proxy thread and two data loaders; their memory before any save.
_CPUS_A_RANK = 4
_GIB_A_RANK = 8
_RACK = GPUS["gb200"]
_NODES_IN_A_RACK = _RACK.nvlink_domain // _RACK.gpus_per_node
_GIB = {"K": 2**-20, "M": 2**-10, "": 2**-10, "G": 1, "T": 2**10}


class Size(NamedTuple):
    nodes: int
    tasks_per_node: int  # what srun starts
    ranks_per_node: int


def size_of(task: SlurmTask) -> Size:
    """Returns what Slurm and the launcher will really start. `nproc_per_node()` does not know that yet."""
    executor = task.executor
    nodes = task.number("nodes") or executor.nnodes()
    tasks = task.number("ntasks-per-node") or 1
    if total := task.number("ntasks"):
        tasks = -(-total // nodes)
    if task.launcher == "template" and tasks == 1:  # its script may start the ranks itself
        return Size(nodes, tasks, executor.nproc_per_node())
    if not task.launches_ranks:
        return Size(nodes, tasks, tasks)
    ranks = executor.torchrun_nproc_per_node or executor.ntasks_per_node
    return Size(nodes, tasks if _keeps_its_task_count(task) else 1, ranks)


def _keeps_its_task_count(task: SlurmTask) -> Option | None:
    """Returns the option, if any, that escapes NeMo-Run when it lowers `ntasks_per_node` to 1 for a launcher."""
    option = task.option("ntasks") or task.option("ntasks-per-node")
    is_the_field = option and option.source == f"ntasks_per_node={option.value}"
    return None if is_the_field and not task.executor.heterogeneous else option


def findings_for(task: SlurmTask, job: Job, request: Request) -> Iterator[Finding]:
    size = size_of(task)
    yield from _rank_findings(task, size)
    if task.launcher != "template" or size.tasks_per_node > 1:
        yield from _gpu_findings(task, size, rehearsal=job.rehearsal)
    yield from _cpu_findings(task, size)
    yield from _memory_findings(task, size, _checkpoint_gib(job, request))
    yield from _segment_findings(task, size, None if job.rehearsal else job.gpu)


def findings_for_script(task: SlurmTask) -> list[Finding]:
    """Checks what it can of a script, and only warns. Without a launcher, a script may start its ranks itself."""
    size = size_of(task)
    findings = [*_rank_findings(task, size), *_cpu_findings(task, size), *_memory_findings(task, size, 0)]
    findings += _segment_findings(task, size, Job.gpu.default)
    if task.launches_ranks:
        findings += _gpu_findings(task, size, rehearsal=False)
    return [replace(finding, level="warning") for finding in findings]


def _rank_findings(task: SlurmTask, size: Size) -> Iterator[Finding]:
    total, nodes = task.option("ntasks"), task.option("nodes")
    if total and total.number and total.number % size.nodes:
        message = f"{total.source} gives the {size.nodes} nodes unequal numbers of ranks."
        yield error("executor-ranks", f"{message} Remove it, and set ntasks_per_node.")
    for_torchrun = task.executor.torchrun_nproc_per_node
    if task.launcher == "srun" and for_torchrun not in (None, size.tasks_per_node):
        message = f"torchrun_nproc_per_node={for_torchrun} has no effect without a launcher, and srun starts the ranks."
        yield warning("executor-ranks", f"{message} Remove it, and give their number as ntasks_per_node.")
    if not task.launches_ranks:
        return
    if size.tasks_per_node > 1 and (option := _keeps_its_task_count(task)):
        message = f"{option.source} starts {size.tasks_per_node} launchers on each node, and each starts all its ranks."
        yield error("executor-ranks", f"{message} Make it one task a node, with torchrun_nproc_per_node for the ranks.")
    if nodes and size.nodes != task.executor.nnodes():
        message = (
            f"The launcher will wait for {task.executor.nnodes()} nodes, but {nodes.source} starts it on {size.nodes}."
        )
        yield error("executor-ranks", f"{message} Make them equal.")


def _gpus_per_node(task: SlurmTask, size: Size) -> tuple[int, str] | None:
    """Returns the GPUs that each node gets, and the option that says so. The step's request wins over the job's."""
    for read, nodes in ((task.last_on_srun, size.nodes), (task.on_sbatch, task.allocated_nodes)):
        for flag, factor in (("gpus-per-node", 1), ("gpus", 1 / nodes), ("gpus-per-task", size.tasks_per_node)):
            if (option := read(flag)) and option.number:
                return round(option.number * factor), option.source
        gres = read("gres")
        if gres and (match := re.search(r"(?:^|,)gpu(?::[^:,]+)?:(\d+)(?:,|$)", gres.value)):
            return int(match[1]), gres.source
    return None


def _gpu_binding(task: SlurmTask) -> Option | None:
    """Returns the option, if any, under which Slurm shows each task only its own GPUs."""
    if bind := task.option("gpu-bind"):
        return None if bind.value.endswith("none") else bind
    if (bind := task.option("tres-bind")) and "gpu" in bind.value:
        return None if bind.value.endswith("none") else bind
    tres = task.option("tres-per-task")
    return (
        task.option("gpus-per-task")
        or task.option("ntasks-per-gpu")
        or (tres if tres and "gpu" in tres.value else None)
    )


def _gpu_findings(task: SlurmTask, size: Size, rehearsal: bool) -> Iterator[Finding]:
    ranks, binding = size.ranks_per_node, _gpu_binding(task)
    gpus, source = _gpus_per_node(task, size) or (ranks, "")
    one_task_has_them_all = size.tasks_per_node == 1 and binding == task.option("gpus-per-task") and gpus >= ranks
    if binding and ranks > 1 and not one_task_has_them_all:
        message = f"With {binding.source} a task sees only some of its node's GPUs, but rank N must find device N."
        yield error("gpu-binding", f"{message} Remove it, and set gpus_per_node={ranks}.")
    elif ranks == 1 and gpus > 1:
        message = f"The executor asks for {gpus} GPUs a node ({source}), and starts one rank there."
        yield error("executor-ranks", f"{message} Set {_ranks_field(task)}={gpus}, with or without a launcher.")
    elif ranks != gpus and not rehearsal:
        report = error if ranks > gpus else warning
        message = f"The executor starts {ranks} ranks a node, on {gpus} GPUs ({source}). Each rank takes one GPU."
        yield report("executor-ranks", f"{message} Set {_ranks_field(task)}={gpus}, or ask for {ranks} GPUs.")


def _ranks_field(task: SlurmTask) -> str:
    launches = task.launches_ranks and task.executor.torchrun_nproc_per_node
    return "torchrun_nproc_per_node" if launches else "ntasks_per_node"


def _cpu_findings(task: SlurmTask, size: Size) -> Iterator[Finding]:
    exclusive = task.on_sbatch("exclusive")
    whole_nodes = exclusive and exclusive.value in ("True", "topo")  # with `user` or `mcs`, only what it asks for
    for_the_step = task.on_srun("cpus-per-task")  # the step then gets no more, even of a whole node
    if whole_nodes and not for_the_step:
        return
    per_task, per_gpu = task.option("cpus-per-task"), task.option("cpus-per-gpu")
    wanted = f"cpus_per_task={_CPUS_A_RANK * size.ranks_per_node // size.tasks_per_node} or more"
    if per_gpu and per_gpu.number:
        cpus, asks = per_gpu.number * size.ranks_per_node, per_gpu.source
        wanted = f"cpus_per_gpu={_CPUS_A_RANK} or more"
    elif per_task and per_task.number:
        cpus, asks = per_task.number * size.tasks_per_node, per_task.source
    else:
        cpus, asks = size.tasks_per_node, "Slurm's default, unless the site has another"
    if cpus < _CPUS_A_RANK * size.ranks_per_node:
        message = f"A node's {size.ranks_per_node} rank(s) and their data loaders get {cpus} CPU(s) in all ({asks})."
        way_out = f"{'Remove that, and set' if for_the_step else 'Set'} the executor's exclusive=True, or {wanted}."
        yield warning("few-cpus", f"{message} {way_out}")


def _checkpoint_gib(job: Job, request: Request) -> float:
    if not job.writes_checkpoints:
        return 0
    return host_bytes_per_node(job, resolve_before_launch(job, request).layout) / 2**30


def _memory_findings(task: SlurmTask, size: Size, saved_gib: float) -> Iterator[Finding]:
    needed = round(_GIB_A_RANK * size.ranks_per_node + saved_gib)
    way_out = f'Set the executor\'s mem="0", which is all of it, or mem="{needed}G" or more.'
    cpus = (task.number("cpus-per-task") or 0) * size.tasks_per_node  # 0 where that is not known
    shares = {"mem": 1, "mem-per-gpu": size.ranks_per_node, "mem-per-cpu": cpus}
    asked = [(option, count) for flag, count in shares.items() if (option := task.option(flag))]
    if not asked:
        message = "The executor asks for no memory, so each node gets the site's default, even with exclusive=True."
        yield warning("little-memory", f"{message} {way_out}")
    for option, count in asked:
        amount = re.fullmatch(r"(\d+)([KMGT]?)B?", option.value.upper())
        gib = int(amount[1]) * _GIB[amount[2]] * count if amount else 0
        if 0 < gib < needed:
            message = f"{option.source} gives each node {gib:g} GiB, and its ranks may need {needed}."
            yield warning(
                "little-memory", f"{message} {way_out if 'mem=' in option.source else f'Remove it. {way_out}'}"
            )


def _segment_findings(task: SlurmTask, size: Size, gpu_key: str | None) -> Iterator[Finding]:
    """Checks the job's segment. `gpu_key` is None where no GPU is used."""
    gpu, segment, nodes = GPUS.get(gpu_key or ""), task.on_sbatch("segment"), task.allocated_nodes
    largest = max(count for count in range(1, _NODES_IN_A_RACK + 1) if nodes % count == 0)
    way_out = f"Set the executor's segment={largest}."
    if segment and segment.number and nodes % segment.number:
        yield error("segment", f"{segment.source} does not divide the {nodes} nodes, as Slurm requires. {way_out}")
    # With gpu=auto, only the size of a node hints at a rack.
    may_be_a_rack = gpu.rack_scale if gpu else size.ranks_per_node == _RACK.gpus_per_node
    fits_a_rack = segment and segment.number and segment.number <= _NODES_IN_A_RACK
    if gpu_key and may_be_a_rack and nodes > _NODES_IN_A_RACK and not fits_a_rack:
        rack = gpu.key if gpu else "gb200 or gb300"
        message = (
            f"{nodes} nodes are more than the {_NODES_IN_A_RACK} of a {rack} rack. Without a segment that fits one, "
            "Slurm may scatter neighbouring ranks over racks that NVLink does not join."
        )
        yield warning("segment", f"{message} {way_out}{'' if gpu else ' On another GPU, name it with gpu=.'}")
