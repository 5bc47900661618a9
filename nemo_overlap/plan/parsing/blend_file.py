"""The forms of a blend file: ours, Megatron-LM's, and those of NeMo 1 and 2. docs/data.md shows them."""

import re
import reprlib
from typing import Any, NamedTuple

from nemo_overlap.plan.findings import JobError, suggest
from nemo_overlap.plan.parsing.files import read_document, read_text, unreadable
from nemo_overlap.plan.parsing.values import word

_WHAT = "a data blend"
_SPLITS = ("train", "validation", "test")
SHARED = "shared"  # stands for all three, in a file that has one blend
_SPLIT_NAMES = dict(zip(_SPLITS, _SPLITS, strict=True)) | {"valid": "validation"}  # Megatron's word
_LARGEST_WEIGHT = 1e18  # a count of tokens is a weight too


class Part(NamedTuple):
    prefix: str  # as it was written
    weight: float | None  # None throughout a list without weights


def read_parts(path: str) -> dict[str, list[Part]]:
    """Returns the datasets of each split, or of SHARED, less those of weight 0."""
    content = _read_words(path) if path.lower().endswith(".txt") else read_document(path, _WHAT, values_as_text=True)
    try:
        return {split: _parts(blend, split) for split, blend in _by_split(_unwrapped(content)).items()}
    except ValueError as problem:
        raise refusal(path, str(problem)) from None


def refusal(path: str, cause: str) -> JobError:
    return unreadable(path, _WHAT, cause)


def as_number(value: Any) -> float | None:
    try:
        return float(word(value))
    except ValueError:
        return None


def _read_words(path: str) -> list[str]:
    words = re.sub(r"(^|\s)#.*", "", read_text(path, _WHAT)).split()
    if punctuated := [item for item in words if re.search(r"""[,;"']""", item)]:
        rule = "Separate the words by spaces, as in `0.7 /data/web 0.3 /data/books`, or use YAML for such a name."
        raise refusal(path, f"{punctuated[0]!r:.200} holds a comma, a semicolon or a quote. {rule}")
    if foreign := [item for item in words if item.endswith("\\") or re.search(r":[0-9.]+$", item)]:
        rule = "Write only weights and prefixes, as in `0.7 /data/web 0.3 /data/books`, or use YAML for such a name."
        raise refusal(path, f"{foreign[0]:.200} would be taken for a prefix. {rule}")
    return words


def _unwrapped(content: Any) -> Any:
    """Returns what stands under NeMo 1's `data_prefix`, if anything does."""
    if isinstance(content, dict):
        for name, value in content.items():
            if word(name) == "data_prefix" and isinstance(value, list | dict):
                if others := [other for other in content if other != name]:
                    raise ValueError(f"{others[0]} would have no effect beside data_prefix. Remove it.")
                return value
    return content


def _by_split(content: Any) -> dict[str, Any]:
    if isinstance(content, list):
        return {SHARED: content}
    if not isinstance(content, dict):
        raise ValueError(
            "expected lines of `prefix: weight`, such as `/data/web_text_document: 0.7`, or a list. "
            "Megatron's plain `weight prefix` goes in a file whose name ends in .txt."
        )
    if not any(_is_a_split(name, value) for name, value in content.items()):
        return {SHARED: content}
    splits = {}
    for name, blend in content.items():
        if (split := _SPLIT_NAMES.get(word(name))) is None:
            way_out = "Of a larger config, keep only the list of weights and prefixes."
            raise ValueError(f"{name!r} is not a split. {suggest(word(name), _SPLITS)} {way_out}")
        if split in splits:
            raise ValueError(f"the {split} split is given twice, the second time as {name}. Keep one.")
        splits[split] = blend.split() if isinstance(blend, str) else blend  # Megatron takes one string for a list
    if missing := [split for split in _SPLITS if split not in splits]:
        raise ValueError(
            f"{missing[0]} is missing. Give all of train, validation and test, or one blend for them to share."
        )
    return {split: splits[split] for split in _SPLITS}


def _is_a_split(name: str, value: Any) -> bool:
    """`train: 0.9` is the weight of a dataset that is called train."""
    return isinstance(value, list | dict) or (word(name) in _SPLIT_NAMES and as_number(value) is None)


def _parts(blend: Any, split: str) -> list[Part]:
    if isinstance(blend, dict):
        parts = [Part(_prefix(prefix), _weight(weight, prefix)) for prefix, weight in blend.items()]
    else:
        parts = _from_list(blend if isinstance(blend, list) else [])
    parts = [part for part in parts if part.weight != 0]  # Megatron asserts that each is above 0
    if not parts:
        subject = "it" if split == SHARED else f"the {split} split"
        raise ValueError(f"{subject} has no dataset with a weight above 0. Add one, such as `/data/web: 1`.")
    return parts


def _from_list(items: list[Any]) -> list[Part]:
    """As in Megatron, weights and prefixes take turns, or there are no weights at all."""
    items = list(map(_prefix, items))
    if joined := [item for item in items if re.match(r"[0-9.]+\s+[/~$]", item)]:
        raise ValueError(f"{joined[0]!r:.200} holds a weight and a prefix. Make each an item of its own.")
    if all(as_number(item) is None for item in items):
        return [Part(prefix, None) for prefix in items]
    rule = "Put a weight before every prefix, as in `0.7 /data/web 0.3 /data/books`, or before none."
    if unweighted := [item for item in items[::2] if as_number(item) is None]:
        raise ValueError(f"{unweighted[0]!r:.200} stands where a weight belongs. {rule}")
    if len(items) % 2:
        raise ValueError(f"no prefix follows the last weight, {items[-1]}. {rule}")
    return [Part(prefix, _weight(weight, prefix)) for weight, prefix in zip(items[::2], items[1::2], strict=True)]


def _prefix(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        shown = "an empty entry" if value is None else reprlib.repr(value)
        raise ValueError(f"{shown} is neither a weight nor the prefix of a dataset. Correct or remove it.")
    return value.strip()


def _weight(value: Any, prefix: str) -> float:
    weight = as_number(value)
    if weight is None or not 0 <= weight <= _LARGEST_WEIGHT:
        shown = "missing" if value is None else reprlib.repr(value)
        raise ValueError(f"the weight of {prefix} is {shown}. It must be a number from 0 to 1e18, such as 0.7.")
    return weight
