"""How long our commands take to start, against NeMo's own dry run, alternating in one run.

python -m benchmarks.startup
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from nemo_overlap.node.attempts import Places, begin_attempt
from nemo_overlap.node.handoff import JOB_VARIABLE, Submission
from nemo_overlap.node.task import Task
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.recipes import RECIPES
from tests.support.driver import Driver

BIN = Path(sys.executable).parent
ROUNDS = 5
RUN = "run"  # in the commands' working folder
DRY_RUN = [str(BIN / "nemo"), "llm", "pretrain", "--dryrun", "-y", "--factory"]
COMMANDS = {
    "stock dry run": [*DRY_RUN, "llama3_70b"],
    "our dry run": [*DRY_RUN, "llama3_70b_perf"],
    "preflight": [str(BIN / "nemo-overlap"), "preflight", "llama3_70b_perf", "--gpu", "h100"],
    "list": [str(BIN / "nemo-overlap"), "list"],
    "explain": [str(BIN / "nemo-overlap"), "explain", "llama3_70b_perf", "--gpu", "h100"],
    "explain, with experts": [str(BIN / "nemo-overlap"), "explain", "mixtral_8x22b_perf", "--gpu", "a100"],
    "status": [str(BIN / "nemo-overlap"), "status", RUN],
    "boot stage": [sys.executable, "-m", "nemo_overlap.node.boot", "true"],
}


def write_long_run(folder: Path) -> None:
    """Three weeks on 4,096 ranks, in jobs of four hours, with 50 checkpoints and a full log."""
    log = folder.with_name("job.log")
    log.write_text("Training epoch 0, iteration 1/31790 | lr: 3e-05 | reduced_train_loss: 1.93\n" * 100_000)
    for _ in range(126):
        attempt, progress = begin_attempt(folder, time.time(), saves=True)
    attempt.write(replace(progress, logs=[str(log)], step=31_000, max_steps=31_790, step_s=58.0, ending="stopped"))
    attempt.write(Places([f"node{rank // 8}" for rank in range(4096)], *[list(range(4096))] * 4))
    for step in range(620, 31_001, 620):
        (folder / f"checkpoints/step={step}").mkdir(parents=True)


def measure(command: list[str], env: dict[str, str], folder: str) -> tuple[float, float]:
    """Seconds, and the peak memory in MB."""
    started = time.perf_counter()
    process = subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command)} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def together_mb(command: list[str]) -> float:
    """Samples the peak of a command and all its processes, with shared pages counted once. That slows it down."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.2)
    return peak / 2**20


def main() -> None:
    job = Submission((Task(*describe(RECIPES["llama3_70b_perf"], Pins())),)).encode()
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        node = os.environ | Driver(folder).answer("h100") | {JOB_VARIABLE: job}
        write_long_run(Path(folder, RUN))
        for _ in range(ROUNDS):
            for name, command in COMMANDS.items():
                samples[name].append(measure(command, node if name == "boot stage" else dict(os.environ), folder))

    stock = statistics.median(seconds for seconds, _ in samples["stock dry run"])
    print(f"{'':24}{'median s':>9}{'range':>14}{'MB':>6}{'x stock':>9}")
    for name, runs in samples.items():
        seconds, memory = zip(*runs, strict=True)
        spread, median = f"{min(seconds):.2f}-{max(seconds):.2f}", statistics.median(seconds)
        print(f"{name:24}{median:9.2f}{spread:>14}{max(memory):6.0f}{median / stock:9.3f}")
    print(f"preflight, with its worker and ranks: {together_mb(COMMANDS['preflight']):.0f} MB")


if __name__ == "__main__":
    main()
