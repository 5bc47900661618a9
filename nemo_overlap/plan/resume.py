"""What a resumed run keeps from its record, and what it may not change. The rest is resolved afresh."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.keys import MATHEMATICS, RETENTION
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import FULL_PRECISION, Job
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.resolve import resolve
from nemo_overlap.plan.resume_layout import resolve_for_checkpoint
from nemo_overlap.plan.rules.bridge_quirks import in_bridges_words
from nemo_overlap.plan.rules.schedule import usual_min_lr

FROM_THE_RECORD = Why("Kept from the run's record.", "record")
START_ANOTHER = "Nothing was changed. To start another run, set another name or dir."

_LENGTH: tuple[Setting[Any], ...] = (Schedule.tokens, Schedule.max_steps)
_REPEATS_DATA = "The run keeps its count of samples, but they are drawn anew, so some data may come twice."
_CONSEQUENCES: dict[Setting[Any], str] = {
    RunOptions.seed: _REPEATS_DATA,
    Job.seq_length: _REPEATS_DATA,
    RunOptions.data_path: "The run keeps its count of samples, so it skips that many of the new data.",
}


class Progress(NamedTuple):
    """How much a run has trained."""

    step: int = 0
    samples: int = 0
    tokens: int = 0

    def at(self, step: int, global_batch_size: int, seq_length: int) -> "Progress":
        """Returns the progress at a later step, if the batch stays as given until then."""
        samples = (step - self.step) * global_batch_size
        return Progress(step, self.samples + samples, self.tokens + samples * seq_length)


@dataclass(frozen=True)
class ResumeState:
    pins: Pins  # the settings that the run last trained with
    blend: Any = None  # its datasets and their weights
    reshardable: bool = False  # the checkpoint loads into any layout
    recipe: str = ""  # empty if it was not one of ours
    rehearsal: bool = False
    framework: str = "nemo"
    progress: Progress = field(default_factory=Progress)  # at the checkpoint

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"pins": self.pins.by_name}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "ResumeState":
        nested: dict[str, Any] = {
            "pins": Pins.named(stored["pins"], FROM_THE_RECORD),
            "progress": Progress(*stored["progress"]),
        }
        return cls(**stored | nested)

    def mathematics_for(self, request: Request) -> Pins:
        """Returns the keys that the resumed run takes from its record, because the request does not have them."""
        kept = self.pins.only(setting for setting in MATHEMATICS if setting not in request.pins)
        if kept.get(Job.precision) == FULL_PRECISION:  # a rehearsal's default, which no key names
            kept = kept.without([Job.precision])
        if request.pins.only(_LENGTH):
            kept = kept.without(_LENGTH)
        elif Schedule.tokens in kept:  # the budget holds, even if the batch changes
            kept = kept.without([Schedule.max_steps])
        return kept.without([Schedule.min_lr]) if self._min_lr_follows(request) else kept

    def retention_for(self, request: Request) -> Pins:
        return self.pins.only(setting for setting in RETENTION if setting not in request.pins)

    def _min_lr_follows(self, request: Request) -> bool:
        """Tells whether the run had the usual minimum, so that a new rate or shape brings its own."""
        lr, min_lr = self.pins[Schedule.lr], self.pins[Schedule.min_lr]
        if lr is None or min_lr is None or not request.pins.only([Schedule.lr, Schedule.lr_schedule]):
            return False
        usual = usual_min_lr(lr, self.pins[Schedule.lr_schedule])
        return math.isclose(min_lr, usual) or request.pins.get(Schedule.lr_schedule) == "constant"


def resolve_resumed(job: Job, hardware: Hardware, request: Request, resumed: ResumeState | None) -> Plan:
    if resumed is None:
        return resolve(job, hardware, request)
    if refusal := _another_run(job, request, resumed):
        return resolve(job, hardware, request, advise=False).with_findings(refusal)
    mathematics = resumed.mathematics_for(request) if job.recipe else Pins()
    job = _continuing(mathematics.laid_over(job), resumed.progress)
    if RunOptions.data_path in mathematics:
        job = replace(job, synthetic_data=False)
    if mathematics[RunOptions.token_dropping]:
        job = replace(job, config=replace(job.config, moe_pad_expert_input_to_capacity=True))

    plan = resolve_for_checkpoint(job, hardware, request.with_fallbacks(mathematics), resumed.pins, resumed.reshardable)
    plan = plan.with_findings(*_changed_mathematics(plan, request, resumed), *_unused_start(request, resumed))
    return in_bridges_words(plan)


def _continuing(job: Job, progress: Progress) -> Job:
    at_this_batch = Progress().at(progress.step, job.global_batch_size, job.seq_length)
    return replace(
        job,
        samples_per_gpu=None,
        extra_samples=progress.samples - at_this_batch.samples,
        extra_tokens=progress.tokens - at_this_batch.tokens,
    )


def _another_run(job: Job, request: Request, resumed: ResumeState) -> Finding | None:
    """Refuses a job that cannot be a continuation of the run in its folder."""
    if job.framework != resumed.framework:
        names = {"nemo": "NeMo", "bridge": "Megatron-Bridge"}
        message = (
            f"The run in {job.run_dir} is {names.get(resumed.framework)}'s, and {names[job.framework]} cannot load it."
        )
        return error("another-run", f"{message} {START_ANOTHER}")
    if not (job.recipe and resumed.recipe):
        return None
    before, now = _title(resumed.recipe, resumed.rehearsal), _title(job.recipe, job.rehearsal)
    if before != now:
        return error("another-run", f"{job.run_dir} holds {before}, and this job is {now}. {START_ANOTHER}")
    before_tokenizer, tokenizer = resumed.pins[RunOptions.tokenizer], request.pins[RunOptions.tokenizer]
    if _is_stated(request, RunOptions.tokenizer) and tokenizer != before_tokenizer:
        way_back = f"set tokenizer={before_tokenizer}" if before_tokenizer else "drop tokenizer and data_path"
        return error(
            "another-run",
            f"The run in {job.run_dir} has tokenizer={before_tokenizer}, and its weights mean nothing with "
            f"tokenizer={tokenizer}. To continue it, {way_back}; if those files have moved, leave a link at the old "
            f"path. {START_ANOTHER}",
        )
    return None


def _title(recipe: str, rehearsal: bool) -> str:
    return f"a {'rehearsal' if rehearsal else 'run'} of {recipe}"


def _is_stated(request: Request, setting: Setting[Any]) -> bool:
    """A job that the first release submitted names some of the user's keys without their values."""
    pins = request.pins
    return setting in pins and not (pins[setting] is None and pins.set_by_user(setting))


def _changed_mathematics(plan: Plan, request: Request, resumed: ResumeState) -> Iterator[Finding]:
    before, now = resumed.pins, plan.pins()
    compared = [setting for setting in MATHEMATICS if setting in before and setting in now]
    if plan.job.recipe and resumed.recipe:  # the record leaves out those that have their default
        options = [each for each in settings_of(RunOptions) if each in MATHEMATICS and _is_stated(request, each)]
        compared, now = compared + options, now | request.pins.only(options)
    for setting in compared:
        if now[setting] != before[setting]:
            message = (
                f"The run had {setting.name}={_shown(before[setting])}, and continues with {_shown(now[setting])}."
            )
            yield warning("mathematics-changed", f"{message} {_CONSEQUENCES.get(setting, '')}".strip())


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _unused_start(request: Request, resumed: ResumeState) -> Iterator[Finding]:
    start = request.pins[RunOptions.restore_from]
    if start and RunOptions.restore_from in resumed.pins and start != resumed.pins[RunOptions.restore_from]:
        message = f"restore_from={start} is not used, because the run resumes from a checkpoint of its own."
        yield warning("restore-not-used", f"{message} To start from those weights, set another name or dir.")
