"""Values as people type them. Each parser returns the clean form, or raises ValueError with the rule."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

Parser = Callable[[Any], Any]

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_COUNT = re.compile(r"([+-]?\d{1,20}(?:\.\d{0,20})?(?:e[+-]?\d{1,2})?) ?([a-z]?)", re.ASCII)
_BINARY_SUFFIX = {"": 1, "k": 1024, "m": 1024**2}  # 8k tokens are 8192
_DECIMAL_SUFFIX = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def word(value: Any) -> str:
    """Returns a value in lower case, without the spaces and quotes around it."""
    if isinstance(value, list | tuple | dict):
        raise ValueError("must be a single value")
    return str(value).strip().strip("'\"").strip().lower()


def repeated_words(names: Iterable[Any]) -> list[str]:
    """Returns the names that are given more than once, however they are spelt."""
    return [name for name, times in Counter(map(word, names)).items() if times > 1]


def boolean(value: Any) -> bool:
    if word(value) not in _BOOLEANS:
        raise ValueError("must be true or false")
    return _BOOLEANS[word(value)]


def count(smallest: int, largest: int) -> Parser:
    def parse(value: Any) -> int:
        number = _whole_number(value, _BINARY_SUFFIX)
        if number is None or not smallest <= number <= largest:
            raise ValueError(f"must be a whole number from {smallest:,} to {largest:,}")
        return number

    return parse


def token_count(value: Any) -> int:
    number = _whole_number(value, _DECIMAL_SUFFIX)
    if number is None or not 1 <= number <= 10**16:
        raise ValueError("must be a whole number from 1 to 10,000T, such as 500M, 200B or 1.5T")
    return number


def _whole_number(value: Any, suffixes: dict[str, int]) -> int | None:
    match = _COUNT.fullmatch(word(value).replace("_", ""))
    if not match or match[2] not in suffixes:
        return None
    number = Decimal(match[1]) * suffixes[match[2]]
    return int(number) if number == int(number) else None


def positive(value: Any) -> float:
    number = _number(value)
    if not 1e-12 <= number <= 1e9:
        raise ValueError("must be a number above 0, from 1e-12 to 1e9")
    return number


def non_negative(value: Any) -> float:
    number = _number(value)
    if not 0 <= number <= 1e9:
        raise ValueError("must be a number from 0 to 1e9")
    return number


def _number(value: Any) -> float:
    try:
        return float(word(value))
    except ValueError:
        return math.nan


def choice(*options: str) -> Parser:
    def parse(value: Any) -> str:
        if word(value) not in options:
            raise ValueError(f"must be one of {', '.join(options)}")
        return word(value)

    return parse


def text(value: Any) -> str:
    """Parses a name or a path, which is kept to the letter."""
    if value is None or isinstance(value, bool | list | tuple | dict) or not str(value).strip() or "\0" in str(value):
        raise ValueError("must be one name or path")
    return str(value)


def spans(value: Any) -> str:
    """Parses numbers and ranges, as in 5, 5-7 or 0+8+16-19. The `nemo` command would cut a list at its commas."""
    parts = map(word, value) if isinstance(value, list | tuple | range) else re.split("[+,]", word(value))
    clean = "+".join(part.replace(" ", "") for part in parts)
    well_formed = re.fullmatch(r"\d{1,9}(-\d{1,9})?(\+\d{1,9}(-\d{1,9})?)*", clean, re.ASCII)
    if not well_formed or not all(0 < len(span) <= 1024**2 for span in _ranges(clean)):
        raise ValueError("must be numbers or rising ranges, such as 5, 5-7 or 0+8+16-19")
    return clean


def expand_spans(clean: str) -> list[int]:
    return sorted({number for span in _ranges(clean) for number in span})


def _ranges(clean: str) -> list[range]:
    ends = [part.split("-") for part in clean.split("+")]
    return [range(int(pair[0]), int(pair[-1]) + 1) for pair in ends]
