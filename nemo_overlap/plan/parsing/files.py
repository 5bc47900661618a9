"""Reads the small text, YAML and JSON files that users hand us, however their editor saved them."""

import codecs
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from nemo_overlap.plan.findings import JobError, error, printable

MAX_BYTES = 10 * 1024**2
_TAG = "tag:yaml.org,2002:"
_NETWORK_PATH = re.compile(r"\s*//[^\s/\"']+/")  # such as //nfs/data


def unreadable(path: str | Path, what: str, cause: str) -> JobError:
    """Returns the error for a file; `what` names the file's purpose, here and below."""
    return JobError(error("bad-file", printable(f"Cannot read {what} from {str(path)!r}: {cause}")))


def read_text(path: str | Path, what: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as problem:
        raise unreadable(path, what, f"{getattr(problem, 'strerror', problem)}. Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise unreadable(path, what, "it is over the limit of 10 MB. Is it the right file?")
    try:
        return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        raise unreadable(path, what, "it is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def read_mapping(path: str | Path, what: str) -> dict[str, Any]:
    """Returns the mapping at the top of a YAML or JSON file."""
    if not isinstance(loaded := read_document(path, what), dict):
        raise unreadable(path, what, "it must hold one mapping of names to values.")
    return loaded


def read_document(path: str | Path, what: str, *, values_as_text: bool = False) -> Any:
    """Returns a YAML or JSON file's content. Keys stay as written, where YAML would make 8 of 010 and False of no."""
    import yaml  # boot reads no files, and should not pay for this import

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if repeated := [name for name, times in Counter(names).items() if times > 1]:  # YAML keeps the last
                raise unreadable(path, what, f"{repeated[0]} is given twice. Keep one.")
            self.flatten_mapping(node)
            for key, _ in node.value:
                key.tag = f"{_TAG}str"
            return super().construct_mapping(node, deep)

        def construct_text(self, node: yaml.ScalarNode) -> str:
            # JSON escapes an emoji as two halves, which YAML leaves apart and nothing can print.
            return self.construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    for kind in ("str", "int", "float", "bool", "timestamp") if values_as_text else ("str",):
        Loader.add_constructor(f"{_TAG}{kind}", Loader.construct_text)
    content = _as_yaml(read_text(path, what))
    try:
        return yaml.load(content, Loader)
    except JobError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError) as problem:
        raise unreadable(path, what, f"it is neither YAML nor JSON: {' '.join(str(problem).split()):.300}") from None
    except (AttributeError, LookupError, TypeError):  # as PyYAML reports `!!timestamp foo` and `!!bool foo`
        raise unreadable(path, what, "a value does not fit the tag before it. Remove what starts with `!!`.") from None


def _as_yaml(content: str) -> str:
    """JSON is YAML, once it has lost its tabs, no-break spaces and `//` comments."""
    lines = [line.expandtabs(4).replace("\xa0", " ") for line in content.splitlines()]
    bare = ["" if line.lstrip().startswith("//") else line for line in lines]
    try:
        json.loads("\n".join(bare))
    except (ValueError, RecursionError):  # YAML needs no quotes, so there a line may begin with a path
        bare = [line if _NETWORK_PATH.match(line) else kept for line, kept in zip(lines, bare, strict=True)]
    return "\n".join(bare)
