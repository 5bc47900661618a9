"""Turns an exception in a rank into a finding, and tells the job's faults from the emulator's limits."""

import re
import traceback
from pathlib import Path

from nemo_overlap.emulator.device import DEVICE, NativeError
from nemo_overlap.plan.findings import Finding, JobError, error, warning
from nemo_overlap.preflighting.result import LIMIT

# NVIDIA's image has these, and the emulator has no stand-in for them.
_NATIVE_PACKAGES = re.compile(
    r"apex|amp_C|deep_?ep|flash.?attn|grouped.?gemm|mamba.?ssm|causal.?conv1d|triton|\w+_cuda\b|bitsandbytes", re.I
)
_NO_CUDA = re.compile(r"not compiled with CUDA|no NVIDIA driver|_cuda_\w+|'CUDA' backend|'CPU' backend|Meta kernel")
_LIBRARIES = ("megatron", "nemo", "transformer_engine", "lightning", "torch", "nemo_overlap")
_PLUMBING = ("torch", "fiddle", "emulator")
_LONGEST_CAUSE = 400


def limits_met() -> tuple[Finding, ...]:
    return tuple(_limit(message) for message in DEVICE.limits[:1])


def explain_failure(problem: BaseException, rank: int) -> tuple[Finding, ...]:
    if DEVICE.limits:
        return limits_met()
    if isinstance(problem, JobError):
        return problem.findings
    while problem.__cause__:
        problem = problem.__cause__
    frames = traceback.extract_tb(problem.__traceback__)
    cause = " ".join(f"{type(problem).__name__}: {problem}".split())[:_LONGEST_CAUSE].rstrip(".: ")
    # The innermost line that says what was being done.
    line = next((frame for frame in reversed(frames) if not _is_in(frame, _PLUMBING)), frames[-1])
    where = f"{_short_path(line.filename)}:{line.lineno}, in {line.name}: `{line.line}`"
    if _is_the_emulators(problem, frames):
        return (_limit(f"The emulated GPU could not run {where}. {cause}."),)
    return (
        error("job-raises", f"On rank {rank} the job raises {cause}. It is at {where}. The log has the traceback."),
    )


def _limit(message: str) -> Finding:
    return warning(LIMIT, f"{message} That says nothing about the job, and the rest of it is unchecked.")


def _is_the_emulators(problem: BaseException, frames: traceback.StackSummary) -> bool:
    if isinstance(problem, NativeError):
        return False
    says_missing = isinstance(problem, ImportError) or re.search(r"install|not available|not found", str(problem))
    if (says_missing and _NATIVE_PACKAGES.search(str(problem))) or _NO_CUDA.search(str(problem)):
        return True
    # An operator's own checks fail inside the emulator too, but not inside a stand-in for native code.
    innermost = next((frame for frame in reversed(frames) if not _is_in(frame, ("torch",))), frames[-1])
    return "/emulator/native/" in innermost.filename


def _is_in(frame: traceback.FrameSummary, packages: tuple[str, ...]) -> bool:
    parts = Path(_short_path(frame.filename)).parts
    return parts[0] in packages or ("emulator" in packages and parts[:2] == ("nemo_overlap", "emulator"))


def _short_path(filename: str) -> str:
    """From the library's own folder on."""
    parts = Path(filename).parts
    after_site = parts.index("site-packages") + 1 if "site-packages" in parts else None
    starts = [index for index, part in enumerate(parts) if part in _LIBRARIES]
    start = after_site or (starts[-1] if starts else 0)
    return str(Path(*parts[start:]))
