"""Continues pre-training from a checkpoint, and exports the result in Hugging Face's form.

The checkpoint comes from `nemo-overlap import`, or from another run such as rehearse_on_text.py:

    python examples/continue_and_export.py CHECKPOINT --data PREFIX --tokenizer NAME --dir /runs

On GPUs, train in nvidia/nemo:25.11, from NVIDIA's NGC registry; see docs/launching.md.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import nemo_run as run

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.recipes import llama31_8b_perf


def recipe_for(checkpoint: str, data: str, tokenizer: str, folder: Path, **others: object) -> run.Partial:
    keys = dict(restore_from=checkpoint, data_path=data, tokenizer=tokenizer, dir=folder, name="continued")
    return llama31_8b_perf(**{"lr": 3e-5, "max_steps": 1000, **keys, **others})


def export(folder: Path) -> Path:
    [last] = (folder / "continued/checkpoints").glob("*-last")
    command = Path(sys.executable).with_name("nemo-overlap")
    subprocess.run([command, "export", last, folder / "huggingface"], check=True)
    return folder / "huggingface"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint")
    parser.add_argument("--data", required=True)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--dir", type=Path, required=True)
    options = parser.parse_args()

    recipe = recipe_for(options.checkpoint, options.data, options.tokenizer, options.dir)
    with run.Experiment("continue", executor=run.LocalExecutor(ntasks_per_node=8, launcher="torchrun")) as experiment:
        experiment.add(recipe, name="pretrain", plugins=[PerfEnvPlugin()], tail_logs=True)
        experiment.run()
    if str(experiment.jobs[0].state) != "SUCCEEDED":
        sys.exit("Training failed, so nothing was exported.")
    print(export(options.dir))


if __name__ == "__main__":
    main()
