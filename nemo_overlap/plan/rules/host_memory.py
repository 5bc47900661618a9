"""Whether this machine can hold a job that computes at full size on the emulated GPU."""

import os
from collections.abc import Iterator

from nemo_overlap.plan.estimate.memory import GIB, estimate_memory
from nemo_overlap.plan.estimate.overlaps import overlaps_in_force
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.hardware import CPU
from nemo_overlap.plan.records.plan import Plan

_LIBRARIES_GIB = 1
_SCORE_BYTES = 16  # the emulated attention writes out four fp32 matrices


def host_memory_findings(plan: Plan) -> Iterator[Finding]:
    """Each rank holds what a GPU would. The answer differs by machine, so `resolve` does not ask."""
    job, layout = plan.job, plan.layout
    if not (job.full_size and job.is_modelled and plan.ok):
        return
    peak_gib = estimate_memory(job, CPU, layout, overlaps_in_force(job, layout, plan.overlap, plan.context)).total_gib
    scores = layout.tokens_per_micro_batch(job) * job.seq_length * job.model.heads / layout.tp
    needed_gib = job.gpus_per_node * (peak_gib + _SCORE_BYTES * scores / GIB + _LIBRARIES_GIB)
    present_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / GIB
    if needed_gib > present_gib:
        report = error if job.memory_check else warning
        yield report(
            "out-of-memory",
            f"emulate=True computes at full size, for which {job.gpus_per_node} rank(s) need about {needed_gib:.0f} "
            f"GiB, and this machine has {present_gib:.0f}. Add rehearse=True to train a small model, or try the full "
            "size without computing, with `nemo-overlap preflight`. For a larger machine, set memory_check=False.",
        )
