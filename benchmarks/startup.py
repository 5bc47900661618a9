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
from pathlib import Path

import psutil

from nemo_overlap.node.handoff import JOB_VARIABLE, Submission
from nemo_overlap.node.task import Task
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.recipes import RECIPES
from tests.support.driver import Driver

BIN = Path(sys.executable).parent
ROUNDS = 5
DRY_RUN = [str(BIN / "nemo"), "llm", "pretrain", "--dryrun", "-y", "--factory"]
COMMANDS = {
    "stock dry run": [*DRY_RUN, "llama3_70b"],
    "our dry run": [*DRY_RUN, "llama3_70b_perf"],
    "preflight": [str(BIN / "nemo-overlap"), "preflight", "llama3_70b_perf", "--gpu", "h100"],
    "list": [str(BIN / "nemo-overlap"), "list"],
    "explain": [str(BIN / "nemo-overlap"), "explain", "llama3_70b_perf", "--gpu", "h100"],
    "explain, with a search": [str(BIN / "nemo-overlap"), "explain", "mixtral_8x22b_perf", "--gpu", "a100"],
    "boot stage": [sys.executable, "-m", "nemo_overlap.node.boot", "true"],
}


def measure(command: list[str], env: dict[str, str]) -> tuple[float, float]:
    """Seconds, and the peak memory in MB."""
    started = time.perf_counter()
    process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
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
        for _ in range(ROUNDS):
            for name, command in COMMANDS.items():
                samples[name].append(measure(command, node if name == "boot stage" else dict(os.environ)))

    stock = statistics.median(seconds for seconds, _ in samples["stock dry run"])
    print(f"{'':24}{'median s':>9}{'range':>14}{'MB':>6}{'x stock':>9}")
    for name, runs in samples.items():
        seconds, memory = zip(*runs, strict=True)
        spread, median = f"{min(seconds):.2f}-{max(seconds):.2f}", statistics.median(seconds)
        print(f"{name:24}{median:9.2f}{spread:>14}{max(memory):6.0f}{median / stock:9.3f}")
    print(f"preflight, with its worker and ranks: {together_mb(COMMANDS['preflight']):.0f} MB")


if __name__ == "__main__":
    main()
