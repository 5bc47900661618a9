"""The key `pipeline_split`, and Megatron's `pipeline_model_parallel_layout`, which names what each chunk holds."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from nemo_overlap.plan.parsing.values import word

AUTO, EVEN = "auto", "even"
EMBEDDING, LAYER, PREDICTION, LOSS = "E", "t", "m", "L"
_LETTERS = {"embedding": EMBEDDING, "decoder": LAYER, "mtp": PREDICTION, "loss": LOSS}
_REPEATS = (re.compile(r"\(([^)]+)\)\*(\d{1,4})(?!\d)"), re.compile(r"(.)\*(\d{1,4})(?!\d)"))
_LONGEST = 100_000  # letters, once the repeats are written out
_RULE = "must be auto, even, or a layout such as Et*3|(t*4|)*2tL"


def pipeline_split(value: Any) -> str:
    """Parses the key. Megatron's other form, a list of names for each chunk, becomes a string."""
    if isinstance(value, list | tuple):
        try:
            return "|".join("".join(_LETTERS[name.strip().lower()] for name in chunk) for chunk in value)
        except (AttributeError, KeyError, TypeError):
            raise ValueError(f"{_RULE}, or a list for each chunk of {', '.join(_LETTERS)}") from None
    if word(value) in (AUTO, EVEN):
        return word(value)
    text = re.sub(r"[\s,'\"]", "", str(value))
    if not text:
        raise ValueError(_RULE)
    parse_chunks(text)
    return text


@functools.lru_cache(maxsize=4096)  # a search asks for each candidate
def parse_chunks(text: str) -> tuple[str, ...]:
    """Returns each chunk's letters, in the order that the chunks run. Raises ValueError with the broken rule."""
    for repeat in _REPEATS:
        if sum(len(part) * int(times) for part, times in repeat.findall(text)) > _LONGEST:
            raise ValueError(f"{_RULE}, of at most {_LONGEST:,} letters")
        text = repeat.sub(lambda found: found[1] * int(found[2]), text)
    if unknown := sorted(set(text) - {*_LETTERS.values(), "|"}):
        raise ValueError(f"{_RULE}. A layout may hold only E, t, m, L, | and repeats, not {unknown[0]!r}")
    return tuple(text.split("|"))


@functools.lru_cache(maxsize=4096)
def layers_of_chunks(text: str) -> tuple[int, ...]:
    return tuple(chunk.count(LAYER) for chunk in parse_chunks(text))


def split_text(layers: Sequence[int], predictions: int = 0) -> str:
    """Writes the layout whose chunks have these numbers of layers. It has no brackets, since a factory's call has."""
    chunks = (f"{LAYER}*{count}" if count > 3 else LAYER * count for count in layers)
    return f"{EMBEDDING}{'|'.join(chunks)}{PREDICTION * predictions}{LOSS}"
