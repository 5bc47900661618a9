"""The estimate of a whole run, in words."""

from collections.abc import Iterator

from nemo_overlap.plan.records.estimate import Estimate
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.run_estimate import RunEstimate, SmallerRun, in_short


def run_in_short(plan: Plan) -> str:
    if not (run := plan.run):
        steps = _counted(plan.schedule.max_steps or 0, "step")
        return f"a benchmark of {steps} on synthetic tokens; give data_path to train on your own"
    words = f"{_counted(run.steps, 'step')}, {in_short(run.tokens)} tokens"
    if run.days is not None and run.gpu_hours is not None:
        words += f", estimated at {_duration(run.days)} and {run.gpu_hours:,.0f} GPU-hours"
    return f"{words}; up to {_size(run.disk_gib)} of checkpoints" if run.most_checkpoints else words


def run_rows(plan: Plan, run: RunEstimate) -> Iterator[tuple[str, str]]:
    a_step = in_short(plan.job.global_batch_size * plan.job.seq_length)
    yield "length", f"{_counted(run.steps, 'step')} of {a_step} tokens, {in_short(run.tokens)} in all"
    if run.days is not None and run.gpu_hours is not None:
        yield "time", _time(run.days, run.gpu_hours, run.validations, plan.predicted)
    if run.most_checkpoints:
        host = f"saving or resuming takes {_size(run.host_gib_per_node)} of a node's host memory"
        yield "checkpoint", f"{_size(run.checkpoint_gib)}; {host}"
        yield "disk", _disk(run)
    if run.margin_cost is not None:
        gain = f"{run.margin_cost:.1%} faster" if run.margin_cost >= 0.0005 else "no faster"
        yield "margin", f"{plan.predicted.spare_memory_gib:g} GiB of each GPU; spare_memory_gib=0 would be {gain}"
    if run.smaller_node_counts is not None and plan.job.num_nodes > 1:
        yield "fewer nodes", _fewer_nodes(run.smaller_node_counts, run.smaller_runs or (), plan.job.global_batch_size)


def _time(days: float, gpu_hours: float, validations: int, estimate: Estimate) -> str:
    assert estimate.accuracy, "an estimate of time comes with its error"
    left_out = ["the queue", "start-up", "saves", "restarts"]
    if validations:
        left_out.insert(2, _counted(validations, "validation"))
    return (
        f"{_duration(days)} and {gpu_hours:,.0f} GPU-hours, give or take {estimate.accuracy.p90_error:.1%}"
        " (the model's error is below that on nine of ten published runs)\n"
        f"for the steps alone, without {_listed(left_out, 'and')}"
    )


def _disk(run: RunEstimate) -> str:
    if run.most_checkpoints == 1:
        return f"{_size(run.disk_gib)} for one checkpoint"
    newest = run.most_checkpoints - run.milestones - 1
    parts = [f"the newest {newest}"] if newest else []
    parts += [_counted(run.milestones, "milestone")] if run.milestones else []
    held = _listed([*parts, "one that is being written"], "and")
    return f"{_size(run.disk_gib)} for up to {run.most_checkpoints:,} checkpoints: {held}"


def _fewer_nodes(counts: tuple[int, ...], nearest: tuple[SmallerRun, ...], batch: int) -> str:
    if not counts:
        return f"no smaller count has even stages that fit, with the global batch of {batch:,}"
    lines = [f"it could go on with {_listed(list(map(str, counts)), 'or')}, at the same batch and with even stages"]
    for each in nearest:
        time = "" if each.days is None else f", {_duration(each.days)} for the whole run"
        tight = "" if each.keeps_margin else ", without the whole margin"
        lines.append(f"on {each.num_nodes}: {each.layout}{time}{tight}")
    return "\n".join(lines)


def _listed(words: list[str], conjunction: str) -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else words[0]


def _duration(days: float) -> str:
    if days >= 1:
        return f"{days:,.1f} days"
    return f"{days * 24:.1f} hours" if days * 24 >= 1 else f"{days * 24 * 60:.1f} minutes"


def _size(gib: float) -> str:
    return f"{gib / 1024:,.1f} TiB" if gib >= 1024 else f"{gib:,.0f} GiB"


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"
