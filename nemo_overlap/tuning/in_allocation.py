"""The tuner as a step of a Slurm job. The job's folder outlives a requeue, and so holds its state."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from nemo_overlap.node.handoff import JOB_VARIABLE, Submission
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.records.tuned_file import TunedFile, read_tuned_file
from nemo_overlap.plan.records.tuning import Tuning
from nemo_overlap.run_files import REQUEUE_MARKER_VARIABLE, write_atomically
from nemo_overlap.tuning.conductor import Conductor
from nemo_overlap.tuning.launchers import BatchScript
from nemo_overlap.tuning.order import FOLDER_VARIABLE, ORDER_VARIABLE, PROGRESS_FILE, RESULT_FILE, Order


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _ask_for_a_requeue)
    folder, order = Path(os.environ[FOLDER_VARIABLE]), Order.decode(os.environ[ORDER_VARIABLE])
    folder.mkdir(exist_ok=True)

    def say(line: str) -> None:
        print(f"nemo-overlap: {line}", file=sys.stderr, flush=True)
        with (folder / PROGRESS_FILE).open("a", encoding="utf-8") as progress:
            progress.write(f"{line}\n")

    def save(tuning: Tuning) -> None:
        write_atomically(folder / RESULT_FILE, str(TunedFile([tuning])))

    try:
        if (folder / RESULT_FILE).exists():
            order = _after_a_requeue(order, read_tuned_file(folder / RESULT_FILE))
        [trial] = Submission.decode(os.environ[JOB_VARIABLE]).tasks
        tuning = Conductor(order, trial, BatchScript(), folder, save, say).conduct()
    except JobError as problem:
        say(f"The tuning cannot start.\n{problem}")
        sys.exit(1)
    print(f"nemo-overlap: {tuning.verdict}", file=sys.stderr)
    sys.exit(0 if tuning.has_answer else 1)


def _after_a_requeue(order: Order, saved: TunedFile) -> Order:
    """Takes this job's own trials off its budget."""
    [tuning] = saved.tunings
    brought = max((len(each.trials) for each in order.earlier.tunings if each.is_of_the_same_job(tuning)), default=0)
    return replace(order, earlier=saved, budget_s=order.budget_s - sum(each.took_s for each in tuning.trials[brought:]))


def _ask_for_a_requeue(*_: Any) -> NoReturn:
    """Slurm is preempting or cancelling the job. The batch script requeues it, unless it was cancelled."""
    Path(os.environ[REQUEUE_MARKER_VARIABLE]).touch()
    os._exit(0)  # Slurm ends the trial too, and every finished one is saved


if __name__ == "__main__":
    main()
