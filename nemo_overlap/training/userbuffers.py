"""Transformer Engine's userbuffers, which exist once in a process."""

import atexit
import ctypes
import importlib
import inspect
import os
import re
import sys
from typing import Any

import torch

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.plan import Plan

_live: dict[str, Any] | None = None  # the arguments of the buffers that exist


def _te_base() -> Any:
    return importlib.import_module("transformer_engine.pytorch.module.base")


def te_version() -> tuple[int, int] | None:
    """Returns Transformer Engine's version, or None where it cannot be used."""
    try:
        _te_base()
    except (ImportError, OSError, RuntimeError):  # the last two: installed without its CUDA parts
        return None
    version = re.match(r"(\d+)\.(\d+)", str(getattr(sys.modules["transformer_engine"], "__version__", "")))
    return (int(version[1]), int(version[2])) if version else (99, 0)


def acquire(plan: Plan, dtype: torch.dtype) -> None:
    """Creates the buffers that `plan` needs, unless they exist. Collective over all ranks."""
    global _live
    base = _te_base()
    arguments = _arguments(plan, dtype, base)
    if arguments == _live:
        return
    release()
    # The table cannot know of a board without an NVLink switch, or of an old driver.
    if hasattr(base, "tex") and not base.tex.device_supports_multicast():
        os.environ.setdefault("UB_SKIPMC", "1")
    try:
        base.initialize_ub(**arguments)
    except Exception as problem:
        if "already initialized" not in str(problem):
            base.destroy_ub()  # TE keeps its half-built registry, which would block every retry
        message = (
            f"Transformer Engine could not create userbuffers: {problem} To go without, set tp_comm_overlap=False."
        )
        raise JobError(error("userbuffers-failed", message)) from problem
    _live = arguments
    atexit.register(release)  # last in, so it runs before NeMo destroys the process groups


def release() -> None:
    global _live
    if _live is not None:
        _live = None
        atexit.unregister(release)
        _te_base().destroy_ub()


def abandon() -> None:
    """Leaves the buffers to the driver. After a failure, freeing them would wait for a collective that never ends."""
    atexit.unregister(release)
    if _live is not None:  # a reference that nobody returns, or Python would free them as it ends
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_te_base()._ub_communicators))


def _arguments(plan: Plan, dtype: torch.dtype, base: Any) -> dict[str, Any]:
    job = plan.job
    arguments = {
        "shape": [plan.layout.tokens_per_micro_batch(job), job.model.hidden],
        "tp_size": plan.layout.tp,
        "dtype": dtype,
        "ub_cfgs": plan.overlap.tp_comm_overlap_cfg,
        "bootstrap_backend": plan.overlap.tp_comm_bootstrap_backend,
    }
    if "quantization_modes" not in inspect.signature(base.initialize_ub).parameters:  # before TE 2.8
        return arguments | {"use_fp8": job.fp8}
    mode = base.UserBufferQuantizationMode
    modes = [mode.FP8] if job.fp8 else []
    if not job.fp8 or job.config.first_last_layers_bf16:
        modes.append(mode.NONE)
    return arguments | {"quantization_modes": modes}
