"""The file that `nemo-overlap tune` writes and the key `tuned` reads. docs/tuning.md describes it."""

import json
import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from typing import Any, TypeVar, get_args

from nemo_overlap.plan.findings import JobError, suggest
from nemo_overlap.plan.parsing.files import read_mapping, unreadable
from nemo_overlap.plan.parsing.userbuffer_table import entry
from nemo_overlap.plan.parsing.values import Parser, choice, count, non_negative, positive
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.records.tuning import LAYOUT_KEYS, Candidate, Outcome, Stage, State, Trial, Tuning

FORMAT = 1
WHAT = "tuning results"
# The only variables that such a file can set.
TUNED_VARIABLES = (
    *("CUDA_DEVICE_MAX_CONNECTIONS", "NVTE_FWD_LAYERNORM_SM_MARGIN", "NVTE_BWD_LAYERNORM_SM_MARGIN"),
    "NCCL_P2P_NET_CHUNKSIZE",
)
_KEYS = LAYOUT_KEYS | {setting.name: setting for setting in settings_of(OverlapSettings)}
_TABLE = OverlapSettings.tp_comm_overlap_cfg.name
_MOST_BYTES_IN_A_JOB = 80_000  # it travels in a variable, which Linux limits to 128 KiB
_Record = TypeVar("_Record")


@dataclass(frozen=True)
class Queued:
    """A Slurm job whose results are yet to be fetched."""

    asked: str
    job_id: int
    folder: str


@dataclass(frozen=True)
class TunedFile:
    tunings: list[Tuning] = field(default_factory=list)
    queued: list[Queued] = field(default_factory=list)

    def with_tuning(self, new: Tuning) -> "TunedFile":
        """Returns a copy that has it too, in place of an earlier one of the same request that got no further."""

        def reach(tuning: Tuning) -> int:
            return tuning.has_answer + (tuning.state == "finished")

        def is_replaced(old: Tuning) -> bool:
            return old.asked == new.asked and old.is_of_the_same_job(new) and reach(old) <= reach(new)

        return replace(self, tunings=[*(old for old in self.tunings if not is_replaced(old)), new])

    def to_dict(self) -> dict[str, Any]:
        tunings = [
            asdict(each) | {"candidates": [_candidate_to_dict(candidate) for candidate in each.candidates]}
            for each in self.tunings
        ]
        queued = {"queued": list(map(asdict, self.queued))} if self.queued else {}
        return {"format": FORMAT, "tunings": tunings} | queued

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "TunedFile":
        """Raises ValueError with the cause."""
        if "tunings" not in stored or "format" not in stored:
            raise ValueError("it lacks `format` or `tunings`, so `nemo-overlap tune` did not write it. Check the path.")
        if str(stored["format"]) != str(FORMAT):
            found = reprlib.repr(stored["format"])
            raise ValueError(f"it has format {found}, and this release reads {FORMAT}. Upgrade nemo-overlap.")
        try:
            return _file({name: value for name, value in stored.items() if name != "format"})
        except ValueError as problem:
            raise ValueError(f"{str(problem).rstrip('.')}. Undo the edit, or tune again into another file.") from None

    def __str__(self) -> str:
        """Writes JSON with one line for each candidate and each trial."""
        return _indented(self.to_dict()) + "\n"


def read_tuned_file(path: str | PathLike[str]) -> TunedFile:
    stored = read_mapping(str(path), WHAT)
    try:
        return TunedFile.from_dict(stored)
    except ValueError as problem:
        raise unreadable(str(path), WHAT, str(problem)) from None


def read_for_a_job(source: Any) -> dict[str, Any]:
    """Parses the key `tuned` to what a compute node needs of the file, so that no node has to read it."""
    if isinstance(source, str | PathLike):
        tuned = read_tuned_file(str(source).strip())
    elif isinstance(source, Mapping):
        tuned = TunedFile.from_dict(source)
    else:
        raise ValueError("must be the path of a file that `nemo-overlap tune` wrote")
    needed = TunedFile([_without_details(each) for each in tuned.tunings]).to_dict()
    if len(json.dumps(needed, separators=(",", ":"))) > _MOST_BYTES_IN_A_JOB:
        raise ValueError(f"has {len(tuned.tunings)} results, too many to travel with a job. Keep a file for each model")
    return needed


def _without_details(tuning: Tuning) -> Tuning:
    kept = [each for each in tuning.candidates if each.name == tuning.chosen or (each.is_plain_layout and each.step_s)]
    return replace(tuning, candidates=kept, trials=[])


def _candidate_to_dict(candidate: Candidate) -> dict[str, Any]:
    """Leaves out what reading fills in again."""
    usual = {name: setting.default for name, setting in LAYOUT_KEYS.items()}
    keys = {name: value for name, value in candidate.keys.items() if name not in usual or value != usual[name]}
    if _TABLE in keys:
        keys[_TABLE] = {
            layer: {
                name: value
                for name, value in own.items()
                if name == "method" or value != entry(own["method"]).get(name)
            }
            for layer, own in keys[_TABLE].items()
        }
    return asdict(candidate) | {"keys": keys}


def _indented(value: Any, depth: int = 0) -> str:
    inner, outer = "\n" + " " * (depth + 1), "\n" + " " * depth
    if isinstance(value, dict) and depth in (0, 2):
        entries = (f"{json.dumps(name)}: {_indented(each, depth + 1)}" for name, each in value.items())
        return "{" + inner + f",{inner}".join(entries) + outer + "}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[" + inner + f",{inner}".join(_indented(each, depth + 1) for each in value) + outer + "]"
    return json.dumps(value)


class _Fault(ValueError):
    """A value that is wrong, already named by its place."""


def _entry_of(name: str, value: Any, parse: Parser) -> Any:
    try:
        return parse(value)
    except _Fault as inner:
        raise _Fault(f"{name}: {inner}") from None
    except JobError as problem:
        raise _Fault(problem.findings[0].message) from None
    except ValueError as rule:
        raise _Fault(f"{name}={reprlib.repr(value)} {rule}") from None


def _mapping(parsers: Mapping[str, Parser | None], others: Parser | None = None) -> Callable[[Any], dict[str, Any]]:
    def parse(stored: Any) -> dict[str, Any]:
        if not isinstance(stored, Mapping):
            raise ValueError("must be a mapping")
        parsed = {}
        for name, value in stored.items():
            if (parser := parsers.get(name, others)) is None:
                raise _Fault(f"{reprlib.repr(name)} has no meaning here. {suggest(name, parsers)}")
            parsed[name] = _entry_of(name, value, parser)
        return parsed

    return parse


def _record(
    kind: Callable[..., _Record], required: Mapping[str, Parser], **optional: Parser
) -> Callable[[Any], _Record]:
    def parse(stored: Any) -> _Record:
        values = _mapping({**required, **optional})(stored)
        if missing := [name for name in required if name not in values]:
            raise _Fault(f"{missing[0]} is missing")
        return kind(**values)

    return parse


def _list(item: Parser) -> Parser:
    def parse(stored: Any) -> list[Any]:
        if not isinstance(stored, list):
            raise ValueError("must be a list")
        return [_entry_of(f"entry {place}", each, item) for place, each in enumerate(stored, 1)]

    return parse


def _or_none(parse: Parser) -> Parser:
    return lambda value: None if value is None else parse(value)


def _words(value: Any) -> str:
    if isinstance(value, Mapping | list) or value is None:
        raise ValueError("must be text")
    return str(value)


def _scalar(value: Any) -> Any:
    return value if isinstance(value, int) else _words(value)


def _finite(value: Any) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("must be a number")


def _keys(stored: Any) -> dict[str, Any]:
    if isinstance(stored, Mapping) and isinstance(stored.get(_TABLE), str):
        raise _Fault(f"{_TABLE} must be a mapping of layers")
    return _mapping({name: setting.parse for name, setting in _KEYS.items()})(stored)


def _candidate_keys(stored: Any) -> dict[str, Any]:
    usual = {name: setting.default for name, setting in LAYOUT_KEYS.items()}
    return usual | _keys(stored)


def _consistent_tuning(**values: Any) -> Tuning:
    tuning = Tuning(**values)
    named = [*(trial.candidate for trial in tuning.trials), *([tuning.chosen] if tuning.has_answer else [])]
    if unknown := set(named) - {each.name for each in tuning.candidates}:
        raise _Fault(f"no candidate is named {reprlib.repr(min(unknown))}")
    if tuning.has_answer and tuning.step_s is None:
        raise _Fault("step_s is missing")
    return tuning


_COUNT = count(1, 2**31)
_candidate = _record(
    Candidate,
    {"name": _words, "keys": _candidate_keys},
    env=_mapping(dict.fromkeys(TUNED_VARIABLES, lambda value: str(count(0, 2**31)(value)))),
    estimated_s=_or_none(positive),
    step_s=_or_none(positive),
)
_trial = _record(
    Trial,
    {"number": _COUNT, "candidate": _words, "took_s": non_negative}
    | {"stage": choice(*get_args(Stage)), "outcome": choice(*get_args(Outcome))},
    startup_s=non_negative,
    steps_s=_list(positive),
    losses=_list(_or_none(_finite)),
    grad_norms=_list(_or_none(_finite)),
    cause=_words,
)
_tuning = _record(
    _consistent_tuning,
    {"recipe": _words, "work": _mapping({}, _scalar), "gpu": _words, "libraries": _mapping({}, _words), "date": _words}
    | dict.fromkeys(("num_nodes", "num_gpus_per_node", "global_batch_size"), _COUNT),
    state=choice(*get_args(State)),
    verdict=_words,
    chosen=_words,
    step_s=_or_none(positive),
    gain=_or_none(_finite),
    gain_interval=_list(_finite),
    asked=_words,
    stated=_keys,
    candidates=_list(_candidate),
    trials=_list(_trial),
)
_queued = _record(Queued, {"asked": _words, "job_id": count(1, 2**32), "folder": _words})
_file = _record(TunedFile, {"tunings": _list(_tuning)}, queued=_list(_queued))
