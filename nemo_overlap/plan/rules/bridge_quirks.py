"""What holds only because the framework is Megatron-Bridge.

Its `comm_overlap` has the defaults of NeMo's callback, so the rules for those serve both, in other words.
"""

from collections.abc import Iterator
from dataclasses import replace

from nemo_overlap.plan.findings import Finding, error
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.rules.decisions import Obstacle
from nemo_overlap.plan.rules.variables import EXTRA_DUMP, ONLY_ACTIVE

# Bridge turns both on for a job that names a file for the flight recorder, unless they are set.
DUMP_VARIABLES = (
    (EXTRA_DUMP, "0", "With Bridge's 1, a rank that fails reports a timeout, and can hang as it ends."),
    (ONLY_ACTIVE, "0", "A dump also has the collectives that have ended, which show how far each rank has come."),
)
_WORDS = {
    "nemo_overlap.with_overlap(recipe": "nemo_overlap.bridge.with_overlap(config",
    "with_overlap(recipe": "with_overlap(config",
    "model.config.": "model.",
    "optim.config": "optimizer",
    "trainer.strategy.ddp.": "ddp.",
    "NeMo's callback": "Bridge's comm_overlap",
    "NeMo's default": "Bridge's default",
    "NeMo's plugin": "mixed_precision",
    ", and NeMo would turn bucketing off for it": "",
    "; our callback turns it on afterwards": "",
    "Resume it once as it was, on GPUs where that layout works, until it has saved: a checkpoint of this release loads "
    "into any layout (docs/resharding.md has the exceptions). Or start a run under another name with restore_from, "
    "which keeps only the weights.": "Under Bridge only the number of replicas may change, and not to or from a single "
    "one. Drop the keys that differ.",
}


def tensor_overlap_obstacles(job: Job) -> Iterator[Obstacle]:
    if job.on_bridge and job.precision == "fp16":
        yield Obstacle("tp-overlap-two-precisions", "Bridge makes bf16 buffers for fp16 too.", harmful=True)


def setting_errors(job: Job, layout: Layout, context: ContextParallelPlan) -> Iterator[Finding]:
    if context.own_attention:
        message = (
            "Without Transformer Engine's layers, or as a double ring, CP needs our attention, which Bridge lacks."
        )
        yield error("cp-attention", f"{message} Set cp=1, or use ring, ulysses or hybrid on a GPU.")
    if job.config.use_sharp:
        yield error(
            "not-on-bridge", "With SHARP, Megatron 0.19 uses a process group before it has made it. Drop sharp."
        )
    if layout.cuda_graphs and not job.config.use_te_rng_tracker:
        yield error("cuda-graphs-companions", "CUDA graphs need model.use_te_rng_tracker=True. Set it.")


def in_bridges_words(plan: Plan) -> Plan:
    """Has the findings and the reasons name Bridge's fields, and not NeMo's."""

    def reworded(text: str) -> str:
        for nemos, bridges in _WORDS.items():
            text = text.replace(nemos, bridges)
        return text

    if not plan.job.on_bridge:
        return plan
    findings = tuple(replace(each, message=reworded(each.message)) for each in plan.findings)
    whys = {name: why._replace(reason=reworded(why.reason)) for name, why in plan.whys.items()}
    return replace(plan, findings=findings, whys=whys)
