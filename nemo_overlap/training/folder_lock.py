"""Takes the run's folder before NeMo writes to it, and refuses a second job on all its ranks."""

import json
import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import Callback
from nemo import lightning as nl
from nemo.constants import NEMO_ENV_VARNAME_VERSION

from nemo_overlap.node import lock
from nemo_overlap.plan.findings import Finding, JobError, raise_errors
from nemo_overlap.training import ranks


@dataclass
class LockingLogger(nl.NeMoLogger):
    """NeMo's logger, whose `setup` is the first thing in a job to touch its folder. Saved jobs name this class."""

    startup_timeout_s: int = 1800

    def setup(self, trainer: Any, resume_if_exists: bool = False, task_config: Any = None) -> Any:
        if self.ckpt and (folder := self._lasting_folder(resume_if_exists)):
            refusal: tuple[Finding, ...] = ()
            if trainer.is_global_zero:
                try:
                    trainer.callbacks.append(_Holding(lock.acquire(folder)))
                except JobError as problem:
                    refusal = problem.findings
            raise_errors(_from_first_rank(refusal, self.startup_timeout_s))
        return super().setup(trainer, resume_if_exists, task_config)

    def _lasting_folder(self, resumes: bool) -> Path | None:
        """Returns the folder that NeMo is about to choose, unless that is a new one named after the time."""
        if self.explicit_log_dir:
            return Path(self.explicit_log_dir)
        version = self.version or os.environ.get(NEMO_ENV_VARNAME_VERSION, "")
        if not (version or resumes) and self.use_datetime_version:
            return None
        return Path(self.log_dir or "nemo_experiments", self.name or "default", str(version))


class _Holding(Callback):
    def __init__(self, held: lock.Lock) -> None:
        self.lock = held

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.lock.release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.lock.release()


def require_held(trainer: Any) -> None:
    """Raises JobError on the first rank if another job has taken the folder over."""
    if trainer.is_global_zero:
        for held in _locks(trainer):
            held.require_held()


def release(trainer: Any) -> None:
    """Gives the folder up, where no hook of Lightning's will run in this process."""
    for held in _locks(trainer):
        held.release()


def _locks(trainer: Any) -> list[lock.Lock]:
    return [callback.lock for callback in trainer.callbacks if isinstance(callback, _Holding)]


def _from_first_rank(findings: tuple[Finding, ...], timeout_s: int) -> list[Finding]:
    """Hands the first rank's findings to all, while there is no process group yet."""
    if (rendezvous := ranks.rendezvous(timeout_s)) is None:  # the first rank has yet to start the others
        return list(findings)
    store, rank, world_size = rendezvous
    patience = timedelta(seconds=timeout_s + lock.LEASE_S)
    # Each key is deleted once it is read, because torchrun keeps its store when it restarts the ranks.
    if rank == 0:
        others = range(1, world_size)
        for other in others:
            store.set(f"lock/to/{other}", json.dumps([vars(finding) for finding in findings]))
        store.wait([f"lock/from/{other}" for other in others], patience)  # this process may be the store's server
        for other in others:
            store.delete_key(f"lock/from/{other}")
        return list(findings)
    store.wait([f"lock/to/{rank}"], patience)
    told = json.loads(store.get(f"lock/to/{rank}"))
    store.delete_key(f"lock/to/{rank}")
    store.set(f"lock/from/{rank}", "read")
    return [Finding(**finding) for finding in told]
