"""Submits a tuning to Slurm as one job, and follows it."""

import json
import math
import re
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import nemo_run as run

from nemo_overlap.node.handoff import JOB_VARIABLE
from nemo_overlap.plan.findings import JobError, error, printable
from nemo_overlap.plan.records.tuned_file import Queued, TunedFile
from nemo_overlap.plan.records.tuning import Tuning
from nemo_overlap.plugins import batch_script, shipping
from nemo_overlap.plugins.saving import seconds_of
from nemo_overlap.plugins.slurm_options import SlurmTask
from nemo_overlap.tuning.launchers import ORDER_MARK
from nemo_overlap.tuning.order import FOLDER, FOLDER_VARIABLE, ORDER_VARIABLE, PROGRESS_FILE, RESULT_FILE, Order
from nemo_overlap.tuning.out_file import OutFile

SPARE_MINUTES = 5  # in the job's time limit, to start the tuner's container and to end the last trial
_POLL_S = 5
_OF_THE_STREAMS = re.compile(r"--(label|output|error|input|unbuffered|pty)(=.*)?|-[lu]|-[oei].*")
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE")

# This takes the place of the job's one srun. The tuner is a step beside the trials, with the same options, so that it
# has the job's container and sees its GPUs. `launchers.BatchScript` is the other end of the pipe.
_CONDUCT = f"""\
srun() {{
    local - options=() tuner=() log=/dev/null line order file job trial= answer status orders answers
    set +xv
    while [ $# -gt 0 ] && [ -z "$tuner" ]; do
        case "$1 $2 $3" in
            "python "*"/{shipping.FOLDER} "*) tuner=(python "$2/{shipping.TUNER}") ;;
            "python -m nemo_overlap.node.boot") tuner=(python -m nemo_overlap.tuning.in_allocation) ;;
            "--output "*) log=${{2//%j/$SLURM_JOB_ID}}; shift 2 ;;
            "--error "*) shift 2 ;;
            *) options+=("$1"); shift ;;
        esac
    done
    if [ -z "$tuner" ]; then command srun --output "$log" "${{options[@]}}"; return; fi
    coproc TUNER {{
        unset SLURM_UNBUFFEREDIO SLURM_LABELIO
        exec srun "${{options[@]}}" --nodes=1 --ntasks=1 --ntasks-per-node=1 --overlap "${{tuner[@]}}" 2>> "$log"
    }}
    tuner=$TUNER_PID
    exec {{orders}}<&"${{TUNER[0]}}" {{answers}}>&"${{TUNER[1]}}"
    while read -r line <&"$orders"; do
        if [[ $line != *{ORDER_MARK}* ]]; then echo "$line" >> "$log"; continue; fi
        read -r order file job <<< "${{line#*{ORDER_MARK}}}"
        answer=ok
        case $order in
            start)
                file=$nemo_overlap_trials/$file
                ({JOB_VARIABLE}=$job exec srun "${{options[@]}}" --overlap "$@" < /dev/null &> "$file" \\
                    {{orders}}<&- {{answers}}>&-) &
                trial=$! ;;
            poll) if ! kill -0 "$trial" 2> /dev/null; then wait "$trial"; answer=$?; fi ;;
            stop) nemo_overlap_stop "$trial"; trial= ;;
        esac
        (echo "$answer" >&"$answers")  # a subshell, which takes the SIGPIPE if the tuner has gone
    done
    wait "$tuner"
    status=$?
    nemo_overlap_stop "$trial"
    return $status
}}
nemo_overlap_stop() {{
    local tenths
    kill "$1" 2> /dev/null || return 0
    for ((tenths = 0; tenths < 900; tenths++)); do
        kill -0 "$1" 2> /dev/null || return 0
        sleep 0.1
    done
    kill -KILL "$1"
}}"""


def prepare(executor: Any, order: Order) -> None:
    """Gives a copy of the user's executor the order, and a time limit that follows from its budget."""
    task, minutes = SlurmTask(executor), math.ceil(order.budget_s / 60) + SPARE_MINUTES
    if task.launcher == "ft":
        message = "ft_launcher would restart a failed trial's ranks by itself. Tune with launcher=None or 'torchrun'."
        raise JobError(error("not-tunable", message))
    if streams := [word for word in map(str, executor.srun_args or ()) if _OF_THE_STREAMS.fullmatch(word)]:
        message = (
            f"A tuning needs srun's input and output for itself, and writes a log for each trial. Remove {streams[0]}"
        )
        raise JobError(error("not-tunable", f"{message} from the srun_args of the executor that you tune with."))
    if array := task.on_sbatch("array"):
        raise JobError(error("not-tunable", f"With {array.source}, several tuners would share one folder. Remove it."))
    limit = task.on_sbatch("time")
    if limit and 0 < seconds_of(limit.value) < 60 * minutes:
        most = seconds_of(limit.value) // 60 - SPARE_MINUTES
        message = (
            f"The tuning needs {minutes} minutes, with {SPARE_MINUTES} to spare, but the executor has {limit.source}."
        )
        raise JobError(error("bad-budget", f"{message} Raise that{f', or tune for {most} minutes' * (most > 0)}."))
    executor.time = str(minutes)  # a shorter job gets its nodes sooner
    if executor.additional_parameters:
        executor.additional_parameters.pop("time", None)
    executor.env_vars |= {ORDER_VARIABLE: order.encode(), FOLDER_VARIABLE: f"/nemo_run/{FOLDER}"}


@dataclass(kw_only=True)
class _Conducting(run.Plugin):
    """Comes after PerfEnvPlugin, and changes what that added to the batch script."""

    def setup(self, task: Any, executor: Any) -> None:
        lines = [f"nemo_overlap_trials={batch_script.quoted_job_folder(executor)}/{FOLDER}", _CONDUCT]
        batch_script.add_lines(executor, batch_script.has_vboost(executor), requeue=True, closing=False, others=lines)


def submit(recipe: Any, executor: Any, plugin: Any, order: Order) -> Queued:
    with run.Experiment(
        "tune", executor=executor, enable_goodbye_message=False, skip_status_at_exit=True
    ) as experiment:
        experiment.add(recipe, name="tune", plugins=[plugin, _Conducting()])
        experiment.run(detach=True)
    [job] = experiment.jobs
    if not (job_id := job.handle.rpartition("/")[2]).isdecimal():
        raise JobError(error("not-queued", "Slurm did not take the job; its reason is above. Check the executor."))
    return Queued(order.asked, int(job_id), f"{batch_script.job_folder(job.executor)}/{FOLDER}")


class Follower:
    """Reads a job's progress and results through the executor's tunnel, so that no folder need be shared."""

    def __init__(self, tunnel: Any, job: Queued, out: OutFile, say: Callable[[str], None]) -> None:
        self._tunnel, self._job, self._out, self._say = tunnel, job, out, say
        self._lines_shown = 0
        self._tuning: Tuning | None = None

    def has_ended(self) -> bool:
        return self._state() in _ENDED

    def follow(self) -> Tuning | None:
        """Returns what the job has saved by the time that it ends. After each trial, that is in the user's file."""
        before = None
        while True:
            state = self._state()
            self._fetch()
            if state in _ENDED:
                self._out.forget(self._job)
                return self._tuning
            if state == "PENDING" and before != state:
                self._say(f"Slurm job {self._job.job_id} waits for its nodes.")
            before = state
            time.sleep(_POLL_S)

    def _state(self) -> str:
        asked = self._run(f"squeue --noheader --states=all --jobs={self._job.job_id} --format=%T")
        if asked.ok:
            return next(iter(asked.stdout.split()), _ENDED[0])
        if asked.return_code == 127:
            raise JobError(error("not-queued", "There is no squeue here. Run this where the tuning was submitted."))
        return _ENDED[0] if "Invalid job id" in asked.stderr else ""  # Slurm has forgotten it, or is busy

    def _fetch(self) -> None:
        lines = self._read(PROGRESS_FILE).split("\n")[:-1]
        for line in lines[self._lines_shown :]:
            self._say(printable(line))
        self._lines_shown = max(self._lines_shown, len(lines))
        if stored := self._read(RESULT_FILE):
            [tuning] = TunedFile.from_dict(json.loads(stored)).tunings
            if tuning != self._tuning:
                self._out.add(tuning)
            self._tuning = tuning

    def _read(self, name: str) -> str:
        read = self._run(f"cat {shlex.quote(f'{self._job.folder}/{name}')}")
        return str(read.stdout) if read.ok else ""

    def _run(self, command: str) -> Any:
        return self._tunnel.run(command, warn=True, in_stream=False)
