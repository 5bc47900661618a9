"""How far to trust a job's step time: the error on its class of models, and where it leaves the measured ground."""

from collections.abc import Iterator

from nemo_overlap.plan.estimate.fitted import DENSE, WITH_EXPERTS
from nemo_overlap.plan.records.estimate import Accuracy
from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job

_FAR = 2  # times beyond the least or the most that was measured


def accuracy_for(job: Job, gpu: Gpu) -> Accuracy:
    measured, name = (WITH_EXPERTS, "models with experts") if job.model.experts else (DENSE, "dense models")
    return Accuracy(name, measured.median_error, measured.p90_error, tuple(_unmeasured(job, gpu)))


def _unmeasured(job: Job, gpu: Gpu) -> Iterator[str]:
    measured = WITH_EXPERTS if job.model.experts else DENSE
    if gpu.key not in measured.gpus:
        yield f"no run was on {gpu.key}"
    sizes = {
        "hidden size": (job.model.hidden, measured.hidden),
        "sequence length": (job.seq_length, measured.seq_length),
    }
    for name, (size, (least, most)) in sizes.items():
        if not least / _FAR < size < most * _FAR:
            yield f"its {name} is {size:,}, and theirs {least:,} to {most:,}"
    if job.adapters:
        yield "no run had adapters"
