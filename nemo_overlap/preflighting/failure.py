"""Turns an exception in a rank into a finding, and tells the job's faults from the emulator's limits."""

import re
import textwrap
import traceback
from pathlib import Path

from nemo_overlap.emulator.device import DEVICE, NativeError
from nemo_overlap.plan.findings import Finding, JobError, error, warning
from nemo_overlap.preflighting.result import LIMIT

# NVIDIA's image has these, and the emulator has no stand-in for them.
_NATIVE_PACKAGES = re.compile(
    r"apex|amp_C|deep_?ep|flash.?attn|grouped.?gemm|mamba.?ssm|causal.?conv1d|triton|\w+_cuda\b|bitsandbytes", re.I
)
_NO_CUDA = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|_cuda_\w+|'CUDA' backend|'CPU' backend|Meta kernel"
    r"|Cannot access accelerator"
    r"|No dot product attention backend"  # FlashAttention might have taken it
)
# The standard library's, requests' and Hugging Face's.
_NO_NETWORK = {"URLError", "ConnectionError", "OfflineModeIsEnabled", "LocalEntryNotFoundError"}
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
    if offline := _failed_download(problem):
        way_out = "Run preflight with a network, or give the recipe a tokenizer that is on this machine."
        return (_limit(f"This machine cannot fetch a file that the job needs ({_describe(offline)}). {way_out}"),)
    while problem.__cause__:
        problem = problem.__cause__
    frames = traceback.extract_tb(problem.__traceback__)
    cause = _describe(problem)
    # The innermost line that says what was being done.
    line = next((frame for frame in reversed(frames) if not _is_in(frame, _PLUMBING)), frames[-1])
    where = f"{_short_path(line.filename)}:{line.lineno}, in {line.name}: `{line.line}`"
    if _is_the_emulators(problem, frames):
        return (_limit(f"The emulated GPU could not run {where}. {cause}."),)
    way_out = "For the traceback, ask for the log with --log FILE or log=."
    return (error("job-raises", f"On rank {rank} the job raises {cause}. It is at {where}. {way_out}"),)


def _describe(problem: BaseException) -> str:
    said = str(problem).partition("Fiddle context:")[0]
    return textwrap.shorten(f"{type(problem).__name__}: {said}", _LONGEST_CAUSE).rstrip(".: ")


def _failed_download(problem: BaseException | None) -> BaseException | None:
    while problem and type(problem).__name__ not in _NO_NETWORK:
        problem = problem.__cause__ or problem.__context__
    return problem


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
    """Returns the path from the library's own folder on."""
    parts = Path(filename).parts
    if "site-packages" in parts:
        start = parts.index("site-packages") + 1
    else:
        start = max((index for index, part in enumerate(parts) if part in _LIBRARIES), default=0)
    return str(Path(*parts[start:]))
