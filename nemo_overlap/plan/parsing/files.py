"""Reads the small YAML and JSON files that users hand us, however their editor saved them."""

import codecs
from collections import Counter
from pathlib import Path
from typing import Any

from nemo_overlap.plan.findings import JobError, error

MAX_BYTES = 10 * 1024**2


def read_mapping(path: str | Path, what: str) -> dict[str, Any]:
    """The mapping at the top of a file; `what` names the file's purpose in errors."""
    import yaml  # boot reads no files, and should not pay for this import

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if repeated := [name for name, times in Counter(names).items() if times > 1]:  # YAML keeps the last
                raise refuse(f"{repeated[0]} is given twice. Keep one.")
            return super().construct_mapping(node, deep)

    def refuse(cause: str) -> JobError:
        return JobError(error("bad-file", f"Cannot read {what} from {str(path)!r}: {cause}"))

    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as problem:
        raise refuse(f"{getattr(problem, 'strerror', problem)}. Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise refuse("it is over the limit of 10 MB. Is it the right file?")

    try:
        content = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        # JSON is YAML, once it has lost its tabs, no-break spaces and `//` comments.
        lines = [
            line.expandtabs(4).replace("\xa0", " ")
            for line in content.splitlines()
            if not line.lstrip().startswith("//")
        ]
        loaded = yaml.load("\n".join(lines), Loader)
    except JobError:
        raise
    except UnicodeDecodeError:
        raise refuse("it is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as problem:
        raise refuse(f"it is neither YAML nor JSON: {' '.join(str(problem).split()):.300}") from None
    if not isinstance(loaded, dict):
        raise refuse("it must hold one mapping of names to values.")
    return loaded
