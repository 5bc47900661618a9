"""Reports a variable that a training process has, or lacks, too late to mend."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.rules.variables import CONNECTIONS


def late_environment(plan: Plan, request: Request, booted: bool) -> Iterator[Finding]:
    """Reports a wrong connection count. The driver has read it by now, so it cannot be mended."""
    if (wanted := plan.env.get(CONNECTIONS)) is None:
        return
    at_start, now = _starting_environment().get(CONNECTIONS), os.environ.get(CONNECTIONS)
    if (now or "8") != wanted and (wanted != "8" or now == "1"):
        problem = f"{CONNECTIONS} is {now or 'unset'}, but this job needs {wanted}. {plan.whys[CONNECTIONS].reason}"
    elif now != at_start and not booted:
        problem = f"{CONNECTIONS}={now} was set inside Python, which has no effect once CUDA has started."
    else:
        return
    way_out = (
        "Submit with plugins=[nemo_overlap.PerfEnvPlugin()], start the command through `nemo-overlap exec`, "
        f"or export {CONNECTIONS}={wanted} in the shell."
    )
    if plan.job.on_bridge:
        way_out = f"Give PerfEnvPlugin the script's tp, pp and cp, or export {CONNECTIONS}={wanted} in the shell."
    report = error if request.strict else warning
    yield report("environment-too-late", f"{problem} {way_out}")


def _starting_environment() -> Mapping[str, str]:
    try:
        entries = Path("/proc/self/environ").read_bytes().decode(errors="replace").split("\0")
    except OSError:
        return os.environ
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
