"""Writes a plan's layout into one of our recipes, which stays an ordinary NeMo recipe."""

from collections.abc import Iterator
from typing import Any

import nemo_run as run
from fiddle import history
from megatron.core.distributed import DistributedDataParallelConfig
from nemo.collections import llm

from nemo_overlap.graph.pieces import callbacks_of, note_of, require_configs
from nemo_overlap.mcore.access import explicit_arguments, get, has, is_a
from nemo_overlap.mcore.configs import path_of
from nemo_overlap.mcore.fields import graph_values
from nemo_overlap.plan.estimate.checkpoint import save_lead_s
from nemo_overlap.plan.findings import Finding, JobError, error
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import Setting, Target
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.requeue import SaveBeforeStop
from nemo_overlap.training.schedule_fields import write_schedule

WRITTEN_BY_PLAN = history.Location("nemo_overlap", 0, None)

# Fields that follow from a plan without being the target of a setting.
MODEL_SEQ_LENGTH = Target("model", "seq_length")
RECOMPUTE_METHOD = Target("model", "recompute_method")
_SAMPLES = Target("data", "num_train_samples")
DATA_SEED = Target("data", "seed")  # it follows from a key, which a resumed run may take from its record
FOLLOWING_FIELDS = (MODEL_SEQ_LENGTH, RECOMPUTE_METHOD, _SAMPLES, DATA_SEED)


def writing_as_plan() -> Any:
    """Returns a context inside which Fiddle's history shows a value as the plan's, and not the user's."""
    return history.custom_location(lambda: WRITTEN_BY_PLAN)


def apply_plan(graph: Any, plan: Plan) -> None:
    """Writes a plan, and undoes the one before it. Fields that the user has overridden stay as they are."""
    spell_out_ddp(require_configs(graph).strategy)
    configs, note = require_configs(graph), note_of(graph)
    user_fields = set(note.user_fields or ())
    user_fields -= set(map(path_of, Layout.vp.targets))  # Megatron must get None for the user's 1

    def write(target: Target, value: Any) -> None:
        piece = configs.piece(target)
        if path_of(target) in user_fields:
            return
        if value is not None:
            setattr(piece, target.field, value)
        elif target.field in explicit_arguments(piece):
            delattr(piece, target.field)

    with writing_as_plan():
        if plan.job.plans_schedule:
            write_schedule(plan.schedule, configs)
        for setting, target, value in graph_values(plan):
            if configs.piece(target) is None and value not in (None, setting.default):
                raise JobError(_no_config(setting, target, value))
            if configs.accepts(setting, target, value):
                write(target, value)
        for target, value in _following_values(plan, configs):
            write(target, value)
        if RunOptions.save_lead_s not in note.keys:  # the more nodes, the faster they write
            for saver in callbacks_of(graph, SaveBeforeStop):
                saver.lead_s = save_lead_s(plan.job)


def spell_out_ddp(strategy: Any) -> None:
    """Replaces NeMo's word for Megatron's DDP with a config of it, which can take a plan's values."""
    if get(strategy, "ddp") == "megatron":
        strategy.ddp = run.Config(DistributedDataParallelConfig)


def _no_config(setting: Setting[Any], target: Target, value: Any) -> Finding:
    message = (
        f"The plan has {setting.name}={value}, but the recipe has no {target.part} config to take it. Undo the "
        f"override that replaced that config, or set {setting.name}={setting.default}."
    )
    return error("setting-has-no-target", message)


def _following_values(plan: Plan, configs: NemoConfigs) -> Iterator[tuple[Target, Any]]:
    yield MODEL_SEQ_LENGTH, plan.job.seq_length
    yield RECOMPUTE_METHOD, "block" if plan.layout.recompute_layers else None
    max_steps = get(configs.trainer, "max_steps")
    # NeMo sizes real data for today's batch, which is too little for a run that began with a larger one.
    extra = max(0, plan.job.extra_samples)
    if (extra or is_a(configs.data, llm.MockDataModule)) and has(configs.data, _SAMPLES.field) and max_steps > 0:
        yield _SAMPLES, max_steps * plan.job.global_batch_size + extra


def hand_to_callback(graph: Any, settings: Pins) -> None:
    """Makes overlap settings the callback's arguments. A built config cannot tell a choice from a default."""
    for callback in callbacks_of(graph, CommOverlapCallback):
        for name, value in settings.by_name.items():
            if has(callback, name) and get(callback, name) is None:
                setattr(callback, name, value)
