"""Bounds how long a hang can last, and has it leave evidence."""

import contextlib
import os
import pickle
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Callback

from nemo_overlap.plan.rules.variables import DUMP_FILE


class Timeouts(Callback):
    """Sets the timeout of every process group.

    `startup_s` holds until the first step has ended, and during a save or validation; `step_s` holds otherwise.
    """

    def __init__(self, startup_s: int, step_s: int | None = None) -> None:
        self._startup_s = startup_s
        self._step_s = step_s
        self._current_s: int | None = None
        self._just_stepped = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if prefix := os.environ.get(DUMP_FILE):
            with contextlib.suppress(OSError):  # training matters more than its evidence
                Path(prefix).parent.mkdir(parents=True, exist_ok=True)
        # NeMo's progress line gathers Megatron's timers on rank 0 alone, even if there are none. NCCL skips that
        # empty collective, but the flight recorder would count it, and blame the wrong call.
        if getattr(trainer.strategy.timers, "_log_level", None) == 0:
            trainer.strategy.timers = None
        self._relax()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if self._step_s and self._just_stepped and self._current_s != self._step_s:
            dist.barrier()  # under the long timeout: some ranks may still be compiling, or writing their part
            self._set(self._step_s)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._just_stepped = True

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._relax()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._relax()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._relax()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Writes gloo's flight record. NCCL's watchdog writes its own when it times out, but gloo only raises."""
        prefix = os.environ.get(DUMP_FILE)
        dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)
        if prefix and dump and dist.is_initialized() and dist.get_backend() == "gloo":
            with contextlib.suppress(OSError):
                Path(f"{prefix}{dist.get_rank()}").write_bytes(_with_groups(dump()))

    def _relax(self) -> None:
        self._set(max(self._startup_s, self._step_s or 0))

    def _set(self, seconds: int) -> None:
        self._current_s = seconds
        # Megatron makes its groups with a timeout of its own, and torch has no public way to list or change them.
        for group in list(dist.distributed_c10d._world.pg_map):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)


def _with_groups(dump: bytes) -> bytes:
    """Returns the dump with each group's members. gloo leaves them out, and torch's analyser needs them."""
    groups = {
        group.group_name: dict(
            name=group.group_name, desc=group.group_desc, ranks=str(dist.get_process_group_ranks(group))
        )
        for group in dist.distributed_c10d._world.pg_map
    }
    return pickle.dumps(pickle.loads(dump) | {"pg_config": groups})
