"""The files that a run leaves in its folder. Training writes them; resuming and reports read them."""

import os
import secrets
from pathlib import Path

RECORD_FILE = "overlap_run.json"
OUTCOME_FILE = "overlap_outcome.json"
STATUS_FOLDER = "status"  # NeMo moves the files of a run's folder aside at each start, but no folder
DUMPS_FOLDER = "flight_recorder"
TRIAL_STEPS_FILE = "steps.jsonl"  # only in the folder of a trial
DEADLINE_VARIABLE = "NEMO_OVERLAP_DEADLINE"  # when the job's time is up, in seconds since the epoch
REQUEUE_MARKER_VARIABLE = "NEMO_OVERLAP_REQUEUE"  # names the file whose presence makes the batch script requeue


def write_atomically(path: Path, content: str) -> None:
    """Writes a file so that a reader sees the old one or the new one, never a part. Raises OSError."""
    # Others may be able to write to the folder, so the draft gets a name that no link can be waiting under.
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
