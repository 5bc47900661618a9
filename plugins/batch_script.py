"""What we add to a Slurm job's batch script."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from nemo_overlap.node.attempts import BATCH_LOG_VARIABLE, LAUNCH_VARIABLE, LOG_VARIABLE
from nemo_overlap.plan.findings import Finding, warning
from nemo_overlap.plugins.shipping import CLOSING, FOLDER
from nemo_overlap.plugins.variables import RESUME_TRACING, as_text
from nemo_overlap.run_files import DEADLINE_VARIABLE, REQUEUE_MARKER_VARIABLE
from nemo_overlap.status.launcher_log import START_MARK

_BEGIN, _END = "# nemo-overlap: begin", "# nemo-overlap: end"
_SLIDER = 'srun --ntasks="$SLURM_NNODES" --ntasks-per-node=1 sudo nvidia-smi boost-slider --vboost {}'
_MARKERS = "requeue-${SLURM_JOB_ID}-"  # and the number of the attempt
_CLOSING_S = 120  # all nodes wait for it, and a container may be slow to start

# squeue prints a line for each part of a heterogeneous job, and for each task of an array. A busy controller times out.
_ASK_SQUEUE = """\
nemo_overlap_squeue() {
    local pause lines
    for pause in 0 2 4 8 16; do
        sleep $pause
        if lines=$(SLURM_TIME_FORMAT=%s squeue --noheader --array --jobs "$SLURM_JOB_ID" --format "%A $1"); then
            awk -v job="$SLURM_JOB_ID" '$1 == job { print $2; exit }' <<< "$lines"
            return
        fi
    done
}"""

# NeMo-Run holds `retries` against all restarts, so a failure after our own requeues would be final. Its script for
# ft_launcher counts failures itself. A cancelled job saves too, but is no longer RUNNING, and must stay cancelled.
_REQUEUE = """\
nemo_overlap_requeue() {
    local status=$1 markers=$2 attempt=${SLURM_RESTART_COUNT:-0} job=$SLURM_JOB_ID saved=0 marker
    for marker in "$markers"*; do
        if [ -e "$marker" ]; then saved=$((saved + 1)); fi
    done
    if [ ! -e "$markers$attempt" ]; then
        if [ "$status" = 0 ] || [ -n "$FAULT_TOL_CFG_PATH" ]; then return; fi
        if [ "$attempt" -lt "$TORCHX_MAX_RETRIES" ]; then return; fi  # NeMo-Run has requeued it
        if [ $((attempt - saved)) -ge "$TORCHX_MAX_RETRIES" ]; then return; fi
    fi
    if [ -n "$SLURM_ARRAY_TASK_ID" ]; then job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi
    case $(nemo_overlap_squeue %T) in
        RUNNING) scontrol requeue "$job" ;;
        "") echo "nemo-overlap: Slurm does not say whether the job was cancelled. To go on: scontrol requeue $job" ;;
    esac
}"""

# The status needs the job's Python and the job's paths, so it is one more step with the options of the job's own. It
# cannot wait for our trap: after a failure NeMo-Run requeues the job first, and no step starts after that.
_CLOSE_EACH_STEP = f"""\
srun() {{
    local - options=() closing=() log=/dev/null started status
    set +x
    while [ $# -gt 0 ] && [ -z "$closing" ]; do
        case "$1 $2 $3" in
            "python "*"/{FOLDER} "*) closing=(python "$2/{CLOSING}") ;;
            "python -m nemo_overlap.node.boot") closing=(python -m nemo_overlap.status.closing) ;;
            "--output "*) log=$2 ;&
            *) options+=("$1"); shift ;;
        esac
    done
    if [ -z "$closing" ]; then command srun "${{options[@]}}"; return; fi
    local -x {LAUNCH_VARIABLE}=$SLURM_JOB_ID.${{SLURM_RESTART_COUNT:-0}}.$BASHPID
    local -x {LOG_VARIABLE}=${{log//%j/$SLURM_JOB_ID}} {BATCH_LOG_VARIABLE}=$(readlink /proc/self/fd/2)
    started=$(date +%s)
    echo "{START_MARK}${LAUNCH_VARIABLE}" >&2
    command srun "${{options[@]}}" "$@"
    status=$?
    timeout {_CLOSING_S} srun "${{options[@]}}" --nodes=1 --ntasks=1 --ntasks-per-node=1 --overlap --open-mode=append \\
        "${{closing[@]}}" "$started" "$status" "$@" ||
        echo "nemo-overlap: the log has no summary. Run nemo-overlap status on the run's folder."
    return $status
}}"""


def add_lines(executor: Any, vboost: bool, requeue: bool, closing: bool, others: Sequence[str] = ()) -> None:
    """Adds our lines. NeMo-Run has a place only before the job, so what must follow it goes into a trap."""
    before, after = [], []
    if vboost:
        before.append(_SLIDER.format(1))
        after.append(_SLIDER.format(0))
    if requeue:
        before += [
            _ASK_SQUEUE,
            _REQUEUE,
            f"export {DEADLINE_VARIABLE}=${{SLURM_JOB_END_TIME:-$(nemo_overlap_squeue %e)}}",
            f"export {REQUEUE_MARKER_VARIABLE}='/nemo_run/'{_MARKERS}${{SLURM_RESTART_COUNT:-0}}",
            "export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}  # time to save on SIGTERM",
        ]
        after.append(f'nemo_overlap_requeue "$status" {quoted_job_folder(executor)}/"{_MARKERS}"')
    if closing:
        before.append(_CLOSE_EACH_STEP)
    if after:
        at_exit = ["nemo_overlap_at_exit() {", "local status=$?", "set +e", *after, "}"]
        before = [*at_exit, "trap nemo_overlap_at_exit EXIT", *before]
    users = re.sub(f"\n{_BEGIN}\n.*{_END}\n", "", executor.setup_lines or "", flags=re.DOTALL)
    executor.setup_lines = "\n".join([users, _BEGIN, RESUME_TRACING, *before, *others, _END, ""])


def has_vboost(executor: Any) -> bool:
    return _SLIDER.format(1) in (executor.setup_lines or "")


def findings_for(executor: Any) -> Iterator[Finding]:
    folder = job_folder(executor)
    if executor.experiment_id and shlex.quote(folder) != folder:
        message = f"NeMo-Run writes the job's folder {folder!r} into shell commands without quotes, so they will fail."
        way_out = "Use only letters, digits and `._-` in NEMORUN_HOME, the tunnel's job_dir and the job's names."
        yield warning("job-folder", f"{message} {way_out}")


def quoted_job_folder(executor: Any) -> str:
    return as_text(job_folder(executor))


def job_folder(executor: Any) -> str:
    return str(PurePosixPath(executor.tunnel.job_dir, PurePosixPath(executor.job_dir).name))
