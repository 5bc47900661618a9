"""Keeps the order of real data over a resume, or says that it has changed.

Megatron shuffles all the passes that a run makes over a dataset together. So the order depends on the run's length and
batch as well as on the seed, and a run that resumes in another order repeats some samples and skips others.
"""

import zlib
from collections.abc import Iterator
from typing import Any

from megatron.core.datasets.gpt_dataset import GPTDataset
from nemo.collections.llm import PreTrainingDataModule

from nemo_overlap.mcore.access import get
from nemo_overlap.mcore.record import ORDER_KEY
from nemo_overlap.node.hosts import name_some
from nemo_overlap.node.run_record import Record
from nemo_overlap.plan.findings import Finding, warning

RECORD_KEY = ORDER_KEY
EARLIER_KEY = "earlier_data_orders"
_SIGNED_ENTRIES = 64


def describe_order(data: Any) -> Record | None:
    """Returns what the built training data was shuffled for, and a signature of each dataset's order."""
    built = get(data, "_train_ds")
    if not isinstance(data, PreTrainingDataModule) or built is None:
        return None
    datasets = (each for each in get(built, "datasets", [built]) if isinstance(each, GPTDataset))
    return {
        "samples": data.num_train_samples or data.trainer.max_steps * data.data_sampler.global_batch_size,
        "seed": data.seed,
        "signatures": {each.dataset_path: _signature(each) for each in datasets if each.shuffle_index is not None},
    }


def as_of(record: Record, step: int) -> Record:
    """Returns the record with the order in which the checkpoint of this step was trained."""
    earlier = (each["order"] for each in record.get(EARLIER_KEY, ()) if step <= each["until"])
    return record | {RECORD_KEY: next(earlier, record.get(RECORD_KEY))}


def earlier_orders(record: Record, step: int, now: Record | None) -> list[Record]:
    """Lists the orders that a run has left behind once it resumes from `step`, each with its last step."""
    kept = [each for each in record.get(EARLIER_KEY, ()) if each["until"] < step]
    before = as_of(record, step)[RECORD_KEY]
    return kept if before in (None, now) else [*kept, {"until": step, "order": before}]


def keep_order(data: Any, record: Record) -> None:
    """Builds the data again at its old size, if a shorter run has changed the order. Collective over all ranks."""
    before, now = record.get(RECORD_KEY), describe_order(data)
    if not (before and now and _reordered(before, now)):
        return
    if before["seed"] == now["seed"] and before["samples"] > now["samples"]:
        data.num_train_samples = before["samples"]
        data.setup("fit")


def order_findings(data: Any, record: Record) -> Iterator[Finding]:
    before, now = record.get(RECORD_KEY), describe_order(data)
    if not (before and now and (reordered := _reordered(before, now))):
        return
    if before["seed"] != now["seed"]:
        why = f"the data's seed is {now['seed']}, and was {before['seed']}"
    elif before["samples"] != now["samples"]:
        why = f"the run now takes {now['samples']:,} samples, and the order was drawn for {before['samples']:,}"
    else:
        why = "the files, the split or the sequence length have changed"
    yield warning(
        "data-reordered",
        f"Megatron shuffles {name_some(reordered)} anew, because {why}. Some samples that the run has trained on will "
        "come again, in place of others. To keep the order, undo that change and go back with resume_step.",
    )


def _signature(dataset: GPTDataset) -> int:
    indices = (dataset.document_index, dataset.shuffle_index)
    return zlib.crc32(repr([index[:_SIGNED_ENTRIES].tolist() for index in indices]).encode())


def _reordered(before: Record, now: Record) -> list[str]:
    old, new = before["signatures"], now["signatures"]
    return [path for path in new if path in old and old[path] != new[path]]
