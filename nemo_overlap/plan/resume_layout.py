"""The layout of a resumed run, which its checkpoint may bind."""

from nemo_overlap.plan.findings import Finding, error, note
from nemo_overlap.plan.keys import STATE
from nemo_overlap.plan.records.hardware import Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.resolve import resolve


def resolve_for_checkpoint(job: Job, hardware: Hardware, request: Request, before: Pins, reshardable: bool) -> Plan:
    """Makes a plan that can load the checkpoint. `before` has the settings with which the run last trained."""
    # A fully reshardable checkpoint does not depend on the layout or the buckets.
    bound = not job.config.ckpt_optim_fully_reshardable and job.distributed_optimizer
    state = before.only(STATE) if bound else Pins()
    plan = resolve(job, hardware, request.with_fallbacks(state))
    return plan.with_findings(_verdict(plan, state))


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


