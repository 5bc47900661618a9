"""Tokenises a text file with GPT-2's tokenizer, and trains a small model of llama3_70b_perf on it. Needs no GPU.

python examples/rehearse_on_text.py docs/overlap.md --dir /tmp/rehearsal

On GPUs, train in nvidia/nemo:25.11, from NVIDIA's NGC registry; see docs/launching.md.
"""

import argparse
import sys
from pathlib import Path

import nemo_run as run
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from transformers import AutoTokenizer

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.recipes import llama3_70b_perf

TOKENIZER = "openai-community/gpt2"


def tokenise(text: Path, prefix: Path) -> None:
    """Writes Megatron's PREFIX.bin and PREFIX.idx, with each paragraph as a document."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for paragraph in filter(str.strip, text.read_text(encoding="utf-8").split("\n\n")):
        tokens = [*tokenizer.encode(paragraph), tokenizer.eos_token_id]
        builder.add_document(torch.tensor(tokens), [len(tokens)])
    builder.finalize(f"{prefix}.idx")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    parser.add_argument("--dir", type=Path, required=True, help="for the tokens and the checkpoint")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    folder = options.dir.absolute()  # the job runs in another folder
    prefix = folder / "text"
    tokenise(options.text, prefix)
    keys = dict(data_path=prefix, tokenizer=TOKENIZER, dir=folder, max_steps=options.steps)
    with run.Experiment("rehearse", executor=run.LocalExecutor()) as experiment:
        experiment.add(llama3_70b_perf(rehearse=True, **keys), plugins=[PerfEnvPlugin()], tail_logs=True)
        experiment.run()
    if str(experiment.jobs[0].state) != "SUCCEEDED":
        sys.exit("Training failed; its log is above.")


if __name__ == "__main__":
    main()
