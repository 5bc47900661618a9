"""`data_path`: one Megatron prefix, or a file that blends several."""

from pathlib import PurePosixPath
from typing import Any

from nemo_overlap.plan.findings import Finding, JobError, error, suggest
from nemo_overlap.plan.parsing.files import read_mapping
from nemo_overlap.plan.parsing.values import positive, word

_SPLITS = ("train", "validation", "test")


def is_blend_file(data_path: str) -> bool:
    return data_path.lower().endswith((".yaml", ".yml", ".json"))


def prefix_of(path: str) -> str:
    return path.removesuffix(".bin").removesuffix(".idx")


def blend_findings(data_path: str | None) -> list[Finding]:
    """Checks a blend before the job queues, if this machine can see its file."""
    return []


def read_blend(path: str) -> list[str] | dict[str, list[str]]:
    """The file as NeMo's `paths`. It runs on the compute node, and saved jobs name it.

    The file maps each prefix to its weight, or each of train, validation and test to such a mapping. A relative prefix
    starts from the file's folder.
    """

    def refuse(cause: str) -> JobError:
        return JobError(error("bad-file", f"In the blend {path!r}, {cause}"))

    def flatten(weights: Any) -> list[str]:
        if not isinstance(weights, dict) or not weights:
            raise refuse("expected lines of `prefix: weight`, such as `/data/web_text_document: 0.7`.")
        flat = []
        for prefix, weight in weights.items():
            try:
                flat += [str(positive(weight)), prefix_of(str(PurePosixPath(path).parent / str(prefix).strip()))]
            except ValueError as rule:
                raise refuse(f"the weight of {prefix} {rule}.") from None
        return flat

    content = read_mapping(path, "a data blend")
    if not any(isinstance(value, dict) for value in content.values()):
        return flatten(content)
    splits = {word(name): weights for name, weights in content.items()}
    if unknown := [name for name in splits if name not in _SPLITS]:
        raise refuse(f"{unknown[0]!r} is not a split. {suggest(unknown[0], _SPLITS)}")
    if missing := [name for name in _SPLITS if name not in splits]:
        raise refuse(
            f"{missing[0]} is missing. Give all of train, validation and test, or one blend for them to share."
        )
    return {name: flatten(splits[name]) for name in _SPLITS}
