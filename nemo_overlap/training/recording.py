"""Writes the run's record from the live trainer, and reads it back when the trainer resumes."""

from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger
from nemo.utils import AppState

from nemo_overlap.mcore.record import comparable, history_of, record_of, save
from nemo_overlap.node.probe import Probe
from nemo_overlap.node.run_record import (
    Record,
    read_record,
    read_resume_state,
)
from nemo_overlap.plan.keys import MATHEMATICS, RETENTION
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.resume import ResumeState
from nemo_overlap.run_files import RECORD_FILE
from nemo_overlap.training import data_order
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.continuity import blend_of, describe_trainer
from nemo_overlap.training.profiling import log_warning
from nemo_overlap.training.rates import Rates, live_rates
from nemo_overlap.training.recipe_note import RecipeNote
from nemo_overlap.training.saving import SaveByStep
from nemo_overlap.training.schedule_fields import in_our_terms


def resumed_folder(trainer: Any) -> Path | None:
    """Returns the run's folder, if the trainer resumes from a checkpoint."""
    folder = AppState().log_dir
    return Path(folder) if folder and trainer.ckpt_path and trainer.state.fn == "fit" else None


def resume_state_of(trainer: Any) -> ResumeState | None:
    folder = resumed_folder(trainer)
    return read_resume_state(folder, Path(trainer.ckpt_path)) if folder else None


def leave_record_in_place() -> None:
    """NeMo is about to move the last attempt's files into a folder of their own, and the record must stay."""
    AppState().files_to_move = [path for path in AppState().files_to_move or () if Path(path).name != RECORD_FILE]


def make_record(plan: Plan, configs: NemoConfigs, note: RecipeNote, probe: Probe | None, loaded: Rates) -> Record:
    """Describes a trainer that is about to take its first step. `loaded` has the rates that its checkpoint had."""
    keys = note.keys
    record: Record = record_of(plan, probe) | {
        "mathematics": _mathematics(plan, configs, keys),
        **describe_trainer(plan.job, configs),
        "hf_config": note.hf_config,
        RunOptions.restore_from.name: keys[RunOptions.restore_from],
        "retention": _retention(configs.trainer, keys),
    }
    folder, step = resumed_folder(configs.trainer), configs.trainer.global_step
    earlier = read_record(folder) if folder else None
    if earlier:
        record |= {name: earlier[name] for name in ("bound_to", RunOptions.restore_from.name) if name in earlier}
        record[data_order.EARLIER_KEY] = data_order.earlier_orders(earlier, step, record[data_order.RECORD_KEY])
        earlier = data_order.as_of(earlier, step)
    return record | {"history": history_of(record, earlier, loaded._asdict(), step, plan.job)}


def save_record(record: Record, trainer: Any) -> None:
    if record["plan"]["recipe"]:  # NeMo's WandbPlugin logs what the login node knew, and not what is in force
        for logger in (each for each in trainer.loggers if isinstance(each, WandbLogger)):
            logger.log_hyperparams(comparable(record) | record["plan"]["settings"])
    if folder := AppState().log_dir:
        save(record, folder, log_warning)


def _retention(trainer: Any, keys: Pins) -> Record:
    """Reads the live callback, since an override may have changed it. A default that nobody gave is left out."""
    rules = [each.retention for each in trainer.callbacks if isinstance(each, SaveByStep)]
    live = ((setting, getattr(rule, setting.name)) for rule in rules for setting in RETENTION)
    return {setting.name: value for setting, value in live if value and (setting in keys or value != setting.default)}


def _mathematics(plan: Plan, configs: NemoConfigs, keys: Pins) -> Record:
    planned = keys | plan.pins()
    values = {setting.name: planned.get(setting) for setting in MATHEMATICS} | live_rates(configs.trainer)._asdict()
    values[Schedule.max_steps.name] = configs.trainer.max_steps
    values[Schedule.lr_schedule.name] = planned.get(Schedule.lr_schedule) or values[Schedule.lr_schedule.name]
    values |= {each.name: in_our_terms(each, values[each.name]) for each in settings_of(Schedule) if each.kept}
    if plan.job.recipe:
        values[RunOptions.seed.name] = keys[RunOptions.seed]
        values[RunOptions.token_dropping.name] = bool(plan.job.config.moe_pad_expert_input_to_capacity)
    return values | {"blend": blend_of(configs)}
