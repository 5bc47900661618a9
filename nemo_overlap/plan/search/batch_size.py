"""Holds the global batch of a run on real data against published pre-training runs, and finds one that is nearer."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from nemo_overlap.plan.estimate.margin import with_asked_margin_only
from nemo_overlap.plan.findings import Finding, warning
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_estimate import in_short
from nemo_overlap.plan.search.ranking import has_layout


class _Published(NamedTuple):
    model: str
    tokens: float  # in a step, once the batch has finished growing


# The smallest and the largest batch in each class of size. docs/planner.md has the other runs, and the sources.
_LARGE_FROM = 30e9  # parameters
_OF_SMALL_MODELS = (_Published("GPT-3 6.7B", 2e6), _Published("DeepSeek LLM 7B", 2304 * 4096))
_OF_LARGE_MODELS = (_Published("GPT-3 175B", 3.2e6), _Published("DeepSeek LLM 67B", 4608 * 4096))
# Too large a batch wastes tokens. Too small a one only makes the gradient noisy, and many runs start with one.
_TIMES_LARGER, _TIMES_SMALLER = 3, 10
_MOST_TRIES = 12  # searches for a way out


def batch_findings(job: Job, hardware: Hardware, request: Request, advise: bool) -> Iterator[Finding]:
    """Warns for one of our recipes, whose default batch is a benchmark's and grows with the GPU count."""
    if not job.recipe or job.synthetic_data or job.rehearsal:
        return
    tokens, (least, most) = job.global_batch_size * job.seq_length, _published_range(job.model)
    if tokens > most.tokens * _TIMES_LARGER:
        harm = "So large a batch takes few steps, and learns less from each token."
    elif tokens < least.tokens / _TIMES_SMALLER and not job.restores:  # further training often takes a small one
        harm = "So small a batch gives noisy gradients, at a rate that is meant for a larger one."
    else:
        return
    follows = " Unless you set it, the batch follows the GPU count, and lr does not." if job.samples_per_gpu else ""
    keys = _way_out(job, hardware, request, least.tokens, most.tokens) if advise else None
    yield warning(
        "unusual-batch",
        f"A step has {in_short(tokens)} tokens ({job.global_batch_size:,} samples of {job.seq_length:,}). Published "
        f"runs of models of this size took {in_short(least.tokens)} ({least.model}) to {in_short(most.tokens)} "
        f"({most.model}). {harm}{follows} {f'Set {keys}.' if keys else 'Change global_batch_size or seq_length.'}",
    )


def _published_range(model: Model) -> tuple[_Published, _Published]:
    return _OF_LARGE_MODELS if model.parameters >= _LARGE_FROM else _OF_SMALL_MODELS


def _way_out(job: Job, hardware: Hardware, request: Request, least: float, most: float) -> str | None:
    """Finds keys that bring the batch into the range and leave a layout, on the job's own nodes if it can."""
    job = with_asked_margin_only(job)
    for nodes, batch in islice(_sizes_in_range(job, least, most), _MOST_TRIES):
        if has_layout(replace(job, num_nodes=nodes, global_batch_size=batch), hardware, request):
            return f"global_batch_size={batch}" + ("" if nodes == job.num_nodes else f" and num_nodes={nodes}")
    return None


def _sizes_in_range(job: Job, least: float, most: float) -> Iterator[tuple[int, int]]:
    """Yields node counts and batches, the nearest to the job's first."""
    fewer = (2**power for power in reversed(range((job.num_nodes - 1).bit_length())))
    for nodes in (job.num_nodes, *fewer):
        gpus = nodes * job.gpus_per_node
        odd_factor = gpus // (gpus & -gpus)  # data parallelism takes it, so the batch must have it too
        batches = [odd_factor << power for power in range(32)]
        in_range = [batch for batch in batches if least <= batch * job.seq_length <= most]
        if in_range:
            yield nodes, min(in_range, key=lambda batch: abs(batch - job.global_batch_size))
