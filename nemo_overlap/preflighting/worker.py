"""Starts the process that runs preflights, and talks to it. Imports nothing heavy."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from nemo_overlap.emulator.te_source import FOR_BRIDGE, FOR_NEMO, find_source
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.preflighting.judge import judge
from nemo_overlap.preflighting.order import Named, OnBridge, Stages, Submitted
from nemo_overlap.preflighting.result import Preflight

_INSIDE = "NEMO_OVERLAP_PREFLIGHT"
# By these the libraries would take the worker for a rank of whichever job the caller is in.
_OF_ANOTHER_JOB = ("NEMO_OVERLAP_", "NEMO_EXPM_", "SLURM_", "TORCHELASTIC_", "OMPI_", "PMI")
_ENVIRONMENT = {_INSIDE: "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled"}
_START = (
    "import sys; sys.path[:] = sys.argv[4:]; from nemo_overlap.preflighting.server import main; main(*sys.argv[1:4])"
)


class Worker:
    """Imports NeMo, or Bridge, once for any number of preflights. Use it as a context manager."""

    def __init__(self, log: str | Path | None = None, bridge: bool = False) -> None:
        if _INSIDE in os.environ:
            message = "The job imports your script, which then starts over. Put its calls under `if __name__ == ...`."
            raise JobError(error("script-not-guarded", message))
        source = find_source(FOR_BRIDGE if bridge else FOR_NEMO)
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="nemo-overlap-"))
            self._log = Path(log or Path(folder, "log"))
            try:
                output = stack.enter_context(self._log.open("w"))
            except OSError as problem:
                raise JobError(error("bad-file", f"Cannot write the log {str(log)!r}: {problem.strerror}.")) from None
            self._connection, theirs = Pipe()
            inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OF_ANOTHER_JOB)}
            search_path = [str(Path(entry).resolve()) for entry in sys.path]
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _START, str(theirs.fileno()), source, folder, *search_path],
                    env=inherited | _ENVIRONMENT | {"TMPDIR": folder},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # so that its ranks can be ended with it
                )
            self._cleanup = stack.pop_all()

    def run(self, job: Submitted | Named | OnBridge, stages: Stages = ()) -> Preflight:
        try:
            self._connection.send((job, stages))
            answer = self._connection.recv()
        except (EOFError, OSError):
            last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            message = f"Preflight's own process ended: {last_line or 'it said nothing'}. Ask for its log to see more."
            raise JobError(error("preflight-broken", message)) from None
        if isinstance(answer, JobError):
            raise answer
        return judge(*answer)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: Any) -> None:
        with self._cleanup, self._connection:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
