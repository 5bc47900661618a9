"""Megatron's `pipeline_model_parallel_layout`, which names what each chunk of a pipeline holds."""

import functools
import re

EMBEDDING, LAYER, PREDICTION, LOSS = "E", "t", "m", "L"
_LETTERS = {"embedding": EMBEDDING, "decoder": LAYER, "mtp": PREDICTION, "loss": LOSS}
_REPEATS = (re.compile(r"\(([^)]+)\)\*(\d{1,4})(?!\d)"), re.compile(r"(.)\*(\d{1,4})(?!\d)"))


def parse_chunks(layout: str | list[list[str]]) -> tuple[str, ...]:
    """Returns each chunk's letters, in the order that the chunks run. Raises ValueError with the broken rule."""
    if isinstance(layout, str):
        return _from_text(layout)
    try:
        return tuple("".join(_LETTERS[name.strip().lower()] for name in chunk) for chunk in layout)
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"must be a string, or a list for each chunk, of {', '.join(_LETTERS)}") from None


@functools.cache  # a search asks for each candidate
def _from_text(text: str) -> tuple[str, ...]:
    text = text.replace(",", "")
    for repeat in _REPEATS:
        text = repeat.sub(lambda found: found[1] * int(found[2]), text)
    if unknown := sorted(set(text) - {*_LETTERS.values(), "|"}):
        raise ValueError(f"may hold only E, t, m, L, | and repeats such as t*4 or (tt|)*3, not {unknown[0]!r}")
    return tuple(text.split("|"))
