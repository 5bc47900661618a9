"""What a resumed run keeps from its record. Everything else is resolved afresh, for the GPU that it now has."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nemo_overlap.plan.findings import Finding, error, note, warning
from nemo_overlap.plan.keys import MATHEMATICS, STATE
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import FULL_PRECISION, Job
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.resolve import resolve

FROM_THE_RECORD = Why("Kept from the run's record.", "record")


@dataclass(frozen=True)
class ResumeState:
    pins: Pins  # the settings that are declared as kept, with the values that the run had
    blend: Any = None  # its datasets and their weights

    def mathematics_for(self, request: Request) -> Pins:
        """Returns the keys that the resumed run takes from its record, because the request does not have them."""
        kept = self.pins.only(setting for setting in MATHEMATICS if setting not in request.pins)
        if kept.get(Job.precision) == FULL_PRECISION:  # a rehearsal's default, which no key names
            return kept.without([Job.precision])
        return kept


def resolve_resumed(job: Job, hardware: Hardware, request: Request, resumed: ResumeState | None) -> Plan:
    if resumed is None:
        return resolve(job, hardware, request)
    mathematics = resumed.mathematics_for(request) if job.recipe else Pins()
    job = replace(mathematics.laid_over(job), samples_per_gpu=None)
    if RunOptions.data_path in mathematics:
        job = replace(job, synthetic_data=False)
    if mathematics[RunOptions.token_dropping]:
        job = replace(job, config=replace(job.config, moe_pad_expert_input_to_capacity=True))

    # A fully reshardable checkpoint does not depend on the layout or the buckets.
    bound = not job.config.ckpt_optim_fully_reshardable and job.distributed_optimizer
    state = resumed.pins.only(STATE) if bound else Pins()
    plan = resolve(job, hardware, request.with_fallbacks(mathematics | state))
    return plan.with_findings(*_changed_mathematics(job, resumed.pins), _verdict(plan, state))


def _changed_mathematics(job: Job, before: Pins) -> Iterator[Finding]:
    for setting in settings_of(Job):
        if setting in before and setting.of(job) != before[setting]:
            message = f"The run had {setting.name}={before[setting]}, and continues with your {setting.of(job)}."
            yield warning("mathematics-changed", message)


def _verdict(plan: Plan, state: Pins) -> Finding:
    now = plan.pins()
    changed = [setting for setting in STATE if setting in state and now[setting] != state[setting]]
    if changed:
        listed = ", ".join(f"{setting.name}={now[setting]} (it was {state[setting]})" for setting in changed)
        message = (
            f"The checkpoint's optimizer state cannot be loaded with {listed}. Go back to those values "
            "(DP x CP must stay above 1 for overlap), or start a run under another name with restore_from."
        )
        return error("cannot-resume", message)
    if not plan.ok:
        message = (
            f"To resume, the run must keep its layout and its global batch of {plan.job.global_batch_size}, and they "
            f"do not work on {plan.job.gpus} {plan.gpu}. Nothing was changed. Use more nodes, or the GPUs that it had."
        )
        return error("cannot-resume", message)
    return note("resumed", "There is a checkpoint, so the run keeps what its record says.")


def save_lead_s(job: Job) -> int:
    """Says how long before its time is up a job starts to save: twice what a checkpoint should take, and a minute.

    The rates are assumptions about a busy parallel file system, not measurements.
    """
    return round(60 + 2 * checkpoint_bytes(job) / 1e9 / min(0.5 * job.num_nodes, 10))


def checkpoint_bytes(job: Job) -> int:
    return 14 * job.model.parameters  # 16-bit weights, and fp32 weights and two moments
