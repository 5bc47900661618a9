"""What a run of ours left in its folder: the plan, the throughput that it reached, and each of its starts."""

import codecs
import statistics
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from nemo_overlap.node import history
from nemo_overlap.node.attempts import Attempt, Places, attempts_of_run
from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.report.breakdown import Breakdown
from nemo_overlap.report.kinds import PARALLELISMS
from nemo_overlap.run_files import OUTCOME_FILE, RECORD_FILE

_MAX_BYTES = 10 * 1024**2
_T = TypeVar("_T")


class Estimate(msgspec.Struct):
    step_s: float | None = None
    tokens_per_s_per_gpu: float | None = None
    mfu: float | None = None
    peak_memory_gib: float | None = None
    p90_error: float = 0.0
    communication_s: dict[str, float] = {}
    exposed_communication_s: dict[str, float] = {}


class Planned(msgspec.Struct):
    """The parts of `explain --json` that a report uses."""

    gpu: str
    layout: dict[str, Any]
    settings: dict[str, Any]
    estimate: Estimate
    recipe: str = ""
    num_nodes: int | None = None
    num_gpus_per_node: int | None = None
    context: dict[str, Any] = {}
    reasons: dict[str, str] = {}
    origins: dict[str, str] = {}
    framework: Literal["nemo", "bridge"] = "nemo"


class Outcome(msgspec.Struct):
    gpu: str
    gpus: int
    measured_steps: int
    step_s: float
    slowest_rank: int
    slowest_rank_step_s: float
    tokens_per_s_per_gpu: float | None = None
    tflops_per_gpu: float | None = None
    mfu: float | None = None


class _Versioned(msgspec.Struct):
    format: int


class Conditions(msgspec.Struct):
    """Fields of the run's `Job` that its plan does not show."""

    link_gbps: float | None = None
    spare_memory_gib: float | None = None
    deterministic: bool = False
    saves: bool = False
    restores: bool = False
    synthetic_data: bool = True


class _Mathematics(msgspec.Struct):
    data_path: str | None = None
    token_dropping: bool | None = None


class Record(msgspec.Struct):
    plan: Planned
    hf_config: dict[str, Any] | None = None
    conditions: Conditions | None = None  # earlier releases wrote none
    mathematics: _Mathematics = msgspec.field(default_factory=_Mathematics)


class Row(NamedTuple):
    name: str
    form: str
    estimated: float | None
    measured: float | None

    def cells(self) -> tuple[str, str, str]:
        estimated, measured = ("-" if value is None else self.form.format(value) for value in self[2:])
        return self.name, estimated, measured


class Start(NamedTuple):
    places: Places
    history: list[history.Entry]
    failure: str | None


@dataclass(frozen=True)
class Run:
    folder: str
    record: Record | None
    outcome: Outcome | None
    starts: list[Start] = field(default_factory=list)  # the oldest first

    @property
    def plan(self) -> Planned | None:
        return self.record.plan if self.record else None

    @cached_property
    def parallelisms(self) -> set[str]:
        return {kind for kind in PARALLELISMS if self.plan and self.plan.layout.get(kind, 1) != 1}

    def with_place(self, trace: Breakdown) -> Breakdown:
        """Fills in the stage and the node that a trace leaves out, if the rank had the same in every start."""

        def in_every_start(values: list[list[_T]]) -> _T | None:
            seen = {each[trace.rank] for each in values if trace.rank is not None and 0 <= trace.rank < len(each)}
            return seen.pop() if len(seen) == 1 else None

        stage = in_every_start([start.places.pp for start in self.starts]) if trace.stage is None else trace.stage
        node = trace.node or in_every_start([start.places.nodes for start in self.starts])
        return replace(trace, stage=stage, node=node)

    @property
    def title(self) -> str:
        if self.plan is None:
            return f"{self.outcome.gpus} x {self.outcome.gpu}" if self.outcome else ""
        layout = self.plan.layout
        sizes = [f"{key.upper()}{layout[key]}" for key in (*PARALLELISMS, "vp") if layout.get(key, 1) != 1]
        return f"{self.plan.recipe or 'job'} on {layout.get('gpus')} x {self.plan.gpu} {' '.join(sizes)}".strip()

    def against_plan(self, ranks: list[Breakdown]) -> list[Row]:
        """Communication is in seconds a step, and the mean of those of the run's `ranks` whose steps are marked."""
        estimate, traces = self.plan.estimate if self.plan else Estimate(), [each for each in ranks if each.steps]
        rows = [
            Row(name, form, getattr(estimate, key, None), getattr(self.outcome, key, None))
            for name, form, key in (
                ("step, s", "{:.3f}", "step_s"),
                ("tokens/s/GPU", "{:,.0f}", "tokens_per_s_per_gpu"),
                ("TFLOPS/GPU", "{:.3g}", "tflops_per_gpu"),
                ("MFU", "{:.1%}", "mfu"),
            )
        ]
        for kind in PARALLELISMS:
            seen = [(trace, trace.by_kind[kind]) for trace in traces if kind in trace.by_kind]
            for name, key, estimated in (
                ("communication", "communication_s", estimate.communication_s),
                ("exposed", "exposed_s", estimate.exposed_communication_s),
            ):
                measured = [trace.a_step(getattr(traffic, key)) for trace, traffic in seen]
                mean = statistics.fmean(measured) if measured else None
                rows.append(Row(f"{kind} {name}, s a step", "{:.3f}", estimated.get(kind) or None, mean))
        return [row for row in rows if row.estimated is not None or row.measured is not None]


def read_run(folder: Path, histories: bool = True) -> tuple[Run, list[Finding]]:
    """The `histories` have a line for each step, and only the page draws them."""
    findings: list[Finding] = []

    def read(name: str, shape: type[_T], newest: int) -> _T | None:
        try:
            with (folder / name).open("rb") as file:
                content = file.read(_MAX_BYTES).removeprefix(codecs.BOM_UTF8)
            if 1 <= (version := msgspec.json.decode(content, type=_Versioned).format) <= newest:
                return msgspec.json.decode(content, type=shape)
            cause = f"it has format {version}, and this release reads up to {newest}. Upgrade nemo-overlap."
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as problem:
            cause = f"{getattr(problem, 'strerror', problem)}. Copy it from the run's folder again."
        findings.append(error("bad-run-record", f"Cannot read {str(folder / name)!r}: {cause}"))
        return None

    record = read(RECORD_FILE, Record, newest=2)
    outcome, starts = read(OUTCOME_FILE, Outcome, newest=1), []
    try:
        starts = _starts(folder, histories, findings)
    except (OSError, ValueError) as problem:
        findings.append(warning("bad-status-file", f"{problem} The report leaves out the run's curves."))
    return Run(str(folder), record, outcome, starts), findings


def _starts(folder: Path, histories: bool, findings: list[Finding]) -> list[Start]:
    """Jobs that do not save may share a folder, and each of them is a run of its own."""
    found = list(attempts_of_run(folder, saves=bool(whole_checkpoints(folder))))
    own = [each for each in found if each[1].saves] if found and found[0][1].saves else found[:1]
    return [_start(attempt, histories, findings) for attempt, _ in reversed(own)]


def _start(attempt: Attempt, with_history: bool, findings: list[Finding]) -> Start:
    try:
        cause = attempt.cause()
        entries = history.read(attempt.history) if with_history else []
        return Start(attempt.places(), entries, cause.summary if cause else None)
    except ValueError as problem:
        findings.append(warning("bad-status-file", f"{problem} The curves leave out that start of the run."))
        return Start(Places(), [], None)
