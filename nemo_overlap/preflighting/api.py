"""`preflight`: runs a recipe's real job for two steps, without a GPU."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nemo_overlap.preflighting.order import parse_stages
from nemo_overlap.preflighting.result import Preflight
from nemo_overlap.preflighting.submit import submit
from nemo_overlap.preflighting.worker import Worker


def preflight(
    recipe: Any, gpu: str | None = None, *, stages: str | Iterable[int] | None = None, log: str | Path | None = None
) -> Preflight:
    """Runs a NeMo recipe, ours or any other, at full size on an emulated GPU, and leaves the recipe as it is.

    It takes about a minute, in a process of its own. A job that `check` refuses is not run.

    Args:
        gpu: a key such as "h100", or the name that nvidia-smi prints. By default the recipe's own.
        stages: the pipeline stages to step besides the first and the last, or "all". Every stage is built.
        log: a file for all that the libraries print, tracebacks included.

    Returns:
        `ok`, `verdict`, `findings`, `plan`, `ranks`, and `to_dict()`, which gives the JSON of `nemo-overlap preflight`.

    Raises:
        JobError: the call is wrong, such as with no GPU named, or Transformer Engine's Python cannot be had.
    """
    asked = parse_stages(stages)
    submitted = submit(recipe, gpu, env={})
    if not submitted.plan.ok:
        return Preflight(submitted.plan, submitted.plan.findings)
    with Worker(log) as worker:
        return worker.run(submitted, asked)
