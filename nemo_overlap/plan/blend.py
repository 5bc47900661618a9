"""`data_path`: one Megatron prefix, or a file that blends several."""

import os
import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from pathlib import Path, PurePosixPath

from nemo_overlap.plan.findings import Finding, JobError, note, printable, warning
from nemo_overlap.plan.parsing.blend_file import SHARED, Part, as_number, read_parts, refusal

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{([^}]*)\}|\$([A-Za-z_]\w*)", re.ASCII)
_EXPANDS = re.compile(r"^~|\$[{A-Za-z_]")
_PAIR = (".bin", ".idx")


class _NotSetHere(ValueError):
    """A path names a variable or a home folder that this machine lacks."""


def is_blend_file(data_path: str) -> bool:
    return data_path.lower().endswith((".yaml", ".yml", ".json", ".txt")) and not _URL.match(data_path)


def prefix_of(path: str) -> str:
    return path.removesuffix(".bin").removesuffix(".idx")


def read_blend(path: str) -> list[str] | dict[str, list[str]]:
    """Returns the file as NeMo's `paths`. It runs on the compute node, and saved jobs name it.

    Run records hold the result and compare it on resume, so its spelling must not change: a weight of 1 is "1.0".
    """
    try:
        file = path if os.path.lexists(path) else _expanded(path)
        if _is_dataset(file):  # corpus.txt may be the prefix of corpus.txt.bin
            return [file]
        blends = {split: _flat(_placed(parts, file, _located)) for split, parts in read_parts(file).items()}
    except _NotSetHere as problem:
        raise refusal(path, f"{problem} Set it for the job, or write the path out.") from None
    return blends.get(SHARED, blends)


def _placed(parts: list[Part], file: str, place: Callable[[str, str], str]) -> list[Part]:
    """Gives each dataset its whole prefix, and refuses one that is named twice."""
    placed: dict[str, Part] = {}
    for part in parts:
        if (prefix := place(part.prefix, file)) in placed:
            twice = f"{placed[prefix].prefix} and {part.prefix} name one dataset, which would count twice. Keep one."
            raise refusal(file, twice)
        placed[prefix] = part
    return [Part(prefix, part.weight) for prefix, part in placed.items()]


def _joined(written: str, file: str) -> str:
    return prefix_of(written if _URL.match(written) else str(PurePosixPath(file).parent / written))


def _located(written: str, file: str) -> str:
    literal = _joined(written, file)
    if _URL.match(written) or not _EXPANDS.search(written) or _is_dataset(literal):  # a name may hold a plain $
        return literal
    return _joined(_expanded(written), file)


def _expanded(path: str) -> str:
    def value_of(variable: re.Match[str]) -> str:
        if not (value := os.environ.get(variable[1] or variable[2] or "")):  # an empty one would lead to the root
            raise _NotSetHere(f"{variable[0]} in {path} is not a variable that is set here.")
        return value

    if path.startswith("~"):
        home, slash, rest = path.partition("/")
        try:
            return f"{Path(home).expanduser()}{slash}{_VARIABLE.sub(value_of, rest)}"
        except RuntimeError:
            raise _NotSetHere(f"{home} in {path} is not a home folder that is known here.") from None
    return _VARIABLE.sub(value_of, path)


def _is_dataset(prefix: str) -> bool:
    return os.path.lexists(f"{prefix}.idx")


def _is_readable_file(path: str) -> bool:
    return os.access(path, os.R_OK) and Path(path).is_file()


def _flat(parts: list[Part]) -> list[str]:
    if parts[0].weight is None:  # NeMo would take a prefix such as 001 for a weight
        return [prefix if as_number(prefix) is None else f"./{prefix}" for prefix, _ in parts]
    return [item for prefix, weight in parts for item in (str(weight), prefix)]


def blend_findings(data_path: str | None) -> list[Finding]:
    """Checks the data before the job queues, as far as this machine can see it.

    Only a blend's own text can be an error. The job may have other variables, another home folder and other mounts.
    """
    if data_path is None:
        return []
    if not is_blend_file(data_path):
        return list(_check_one_prefix(data_path))
    try:
        file = data_path if os.path.lexists(data_path) else _expanded(data_path)
        if _is_dataset(file) or not _is_readable_file(file):
            return []
        blends = read_parts(file)
        for parts in blends.values():
            _placed(parts, file, _joined)
    except JobError as problem:
        return list(problem.findings)
    except _NotSetHere:
        return []
    return list(_check_blends(blends, file))


def _check_one_prefix(data_path: str) -> Iterator[Finding]:
    prefix = prefix_of(data_path)
    if _EXPANDS.search(prefix) and not _is_dataset(prefix):
        yield _not_found(f"data_path={data_path} is used to the letter. Write it out, or name it in a blend file.")
    elif _is_readable_file(prefix) and not _is_dataset(prefix):
        yield _not_found(
            f"{prefix} is a file, but is taken for the prefix of a .bin and an .idx file. If it is a blend, "
            "end its name in .txt, .yaml or .json."
        )
    else:
        yield from _check_datasets([prefix])


def _check_blends(blends: dict[str, list[Part]], file: str) -> Iterator[Finding]:
    trained_on = blends.get(SHARED) or blends["train"]
    if len(trained_on) > 1 and trained_on[0].weight is None:
        yield warning(
            "blend-one-epoch",
            f"{file!r} gives no weights, so Megatron blends by size and makes one pass at most. "
            "If the run needs more tokens than the data holds, put a weight before each prefix.",
        )
    prefixes, unset = [], []
    for written in dict.fromkeys(part.prefix for parts in blends.values() for part in parts):
        try:
            prefixes.append(_located(written, file))
        except _NotSetHere as problem:
            unset.append(problem)
    if unset:
        yield _not_found(f"{unset[0]} Make sure that the job has it, or write the path out.")
    yield from _check_datasets(prefixes)


def _check_datasets(prefixes: list[str]) -> Iterator[Finding]:
    urls = [prefix for prefix in prefixes if _URL.match(prefix)]
    if foreign := [url for url in urls if not url.startswith("msc://")]:
        yield _not_found(
            f"NeMo looks for {foreign[0]} on the disk, and stops. Give its storage a profile of the "
            "Multi-Storage Client, and write msc://profile/path."
        )
    elif urls:
        message = f"{urls[0]} is in object storage, so data.object_storage_cache_path must name a shared folder."
        yield note("data-in-object-storage", printable(message))

    # A folder without any dataset tells nothing: the job may have another one mounted in its place.
    paths = [Path(prefix) for prefix in prefixes if not _URL.match(prefix)]
    files = {folder: _data_files(folder) for folder in {path.parent for path in paths}}
    absent = [
        (path, suffix)
        for path in paths
        for suffix in _PAIR
        if files[path.parent] and f"{path.name}{suffix}" not in files[path.parent]
    ]
    if absent:
        path, suffix = absent[0]
        others = {prefix_of(name) for name in files[path.parent]} - {path.name}
        hint = "".join(f" Did you mean {name}?" for name in get_close_matches(path.name, others, n=1, cutoff=0.3))
        more = len(dict(absent)) - 1
        also = f" {more:,} more of the datasets lack a file." if more else ""
        yield _not_found(f"{path}{suffix} is not here, so the job will stop unless its nodes have it.{hint}{also}")


def _data_files(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir() if path.suffix in _PAIR}
    except (OSError, ValueError):
        return set()


def _not_found(message: str) -> Finding:
    return warning("data-not-found", printable(message))
