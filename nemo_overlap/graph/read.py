"""Reads any recipe as a job and a request, telling the user's values from those that a recipe supplied."""

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback
from nemo.lightning.pytorch.callbacks.moe_token_drop import MegatronTokenDropCallback

from nemo_overlap.graph.adopt_layout import beyond_advice, left_to_a_search, stated_layout, still_searched
from nemo_overlap.graph.apply import MODEL_SEQ_LENGTH, RECOMPUTE_METHOD
from nemo_overlap.graph.graph_findings import graph_findings
from nemo_overlap.graph.pieces import adapters_of, callbacks_of, has_note, note_of, require_configs
from nemo_overlap.graph.user_fields import find_user_fields, overridden_settings
from nemo_overlap.mcore.access import build_if_config, get, is_a
from nemo_overlap.mcore.configs import path_of
from nemo_overlap.mcore.fields import read_layout, read_overlap_settings
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.from_keys import describe, with_noted_keys
from nemo_overlap.plan.keys import CALLBACK_KEYS, checked, user_pins
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout, make_layout
from nemo_overlap.plan.records.observed_config import RecipeSettings
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import AS_IN_THE_RECIPE, SET_BY_USER, Pins
from nemo_overlap.plan.records.reading import Reading
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.observe import amend_job, read_job
from nemo_overlap.training.saving import SaveByStep
from nemo_overlap.training.schedule_fields import as_overrides, read_schedule


def read_recipe(graph: Any, defaults: Pins) -> Reading:
    """Reads a recipe. `defaults` hold unless the user set others: the executor's size, or the GPU to check for."""
    configs = require_configs(graph)
    sizes, layout = checked(_read_sizes(configs, defaults)), checked(read_layout(configs))
    _check_shape(configs)
    job = read_job(configs, sizes[Job.num_nodes], sizes[Job.gpus_per_node], adapters_of(graph))
    request = _overlap_request(graph, configs, make_layout(job, layout).replicas)

    user_fields: list[str] = []
    if note_of(graph).name:
        user_fields = find_user_fields(configs, note_of(graph))
        in_graph = Pins.from_record(job, SET_BY_USER) | Pins.from_record(job.config, SET_BY_USER) | layout
        job, pins = _read_our_recipe(graph, job, defaults | request.pins, in_graph.because(SET_BY_USER), user_fields)
        request = request.with_fallbacks(pins)
    else:
        job, request = _read_other_recipe(graph, defaults.only([Job.gpu]).laid_over(job), request, layout)
    if callbacks_of(graph, MegatronTokenDropCallback):
        job = replace(job, config=replace(job.config, moe_pad_expert_input_to_capacity=True))
    job = replace(job, run_dir=_run_dir(graph), restores=bool(get(get(graph, "resume"), "restore_config")))
    return Reading(job, request, list(graph_findings(graph, configs)), user_fields)


def _read_other_recipe(graph: Any, seen: Job, request: Request, layout: Pins) -> tuple[Job, Request]:
    note = note_of(graph)
    job = request.pins.laid_over(with_noted_keys(seen, note.keys))
    job = replace(job, saves=is_a(get(get(graph, "log"), "ckpt"), SaveByStep))
    job = replace(job, kept_layout=beyond_advice(graph, job, layout))
    options = note.keys.only(settings_of(RunOptions))
    request = request.with_fallbacks(options | stated_layout(graph, layout) | read_schedule(require_configs(graph)))
    return (job, request) if note.searched is None else left_to_a_search(graph, job, request, still_searched(graph))


def _read_our_recipe(graph: Any, seen: Job, given: Pins, in_graph: Pins, user_fields: list[str]) -> tuple[Job, Pins]:
    """Describes the job again, from the factory's keys and the overrides since, and amends it from the graph.

    The rest of the graph's layout is only provisional. `seen` is the job that the graph alone shows.
    """
    note = note_of(graph)
    recipe = note.recipe
    by_keys, _ = describe(recipe, note.keys)
    # A plan never writes these, so any difference from the keys is an override.
    fixed: list[Setting[Any]] = [Job.seq_length, Job.precision, Job.grad_reduce_in_fp32]
    changed = [setting for setting in fixed if setting.of(seen) != setting.of(by_keys)]
    overrides = in_graph.only([*overridden_settings(user_fields), *changed])
    schedule = read_schedule(require_configs(graph))
    overridden = schedule.only([*overridden_settings(user_fields), Schedule.lr_schedule])
    overrides |= as_overrides(overridden, schedule, note.keys[Schedule.lr_schedule])
    job, request = describe(recipe, given | note.keys | overrides)

    job = amend_job(job, require_configs(graph), adapters_of(graph))
    job = job.configured_with(Pins.from_record(RecipeSettings(), AS_IN_THE_RECIPE))  # those are the plan's to choose
    model_seq_length = job.model_seq_length if path_of(MODEL_SEQ_LENGTH) in user_fields else None
    for target in (RECOMPUTE_METHOD, *Layout.recompute_layers.targets):
        if path_of(target) not in user_fields:  # then it is the provisional plan's
            job = replace(job, config=replace(job.config, **{target.field: None}))
    return replace(job, model_seq_length=model_seq_length, saves=bool(get(get(graph, "log"), "ckpt"))), request.pins


def _read_sizes(configs: NemoConfigs, defaults: Pins) -> Pins:
    devices = get(configs.trainer, "devices")
    if isinstance(devices, list):
        devices = len(devices)
    elif not isinstance(devices, int) or devices < 0:  # "auto" or -1
        devices = defaults.get(Job.gpus_per_node) or 8
    sizes = Pins().pin(Job.num_nodes, get(configs.trainer, "num_nodes")).pin(Job.gpus_per_node, devices)
    for setting in (Job.seq_length, Job.global_batch_size):
        sizes = sizes.pin(setting, get(configs.data, setting.name))
    return sizes


def _check_shape(configs: NemoConfigs) -> None:
    shape = ("num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "ffn_hidden_size")
    counts = {f"model.config.{name}": get(configs.config, name, 1) for name in shape}
    for path, value in counts.items():
        if not isinstance(value, int) or value < 1:
            raise JobError(error("bad-value", f"{path}={value!r}: it must be a whole number above 0."))


def _run_dir(graph: Any) -> str | None:
    log = get(graph, "log")
    folder = get(log, "log_dir")
    return str(PurePosixPath(folder, get(log, "name", "default"))) if folder else None


def _overlap_request(graph: Any, configs: NemoConfigs, replicas: int) -> Request:
    """Reads what is asked of the overlap, from the last overlap callback and the configs."""
    if callbacks := callbacks_of(graph, CommOverlapCallback):
        pins = read_overlap_settings(configs) | _arguments_of(callbacks[-1])
        return Request(pins, "tuned" if has_note(graph) else "callback")
    if callbacks := callbacks_of(graph, MegatronCommOverlapCallback):  # it overwrites the configs
        untouched = read_overlap_settings(configs).only([OverlapSettings.overlap_p2p_comm_warmup_flush])
        return Request(untouched | _arguments_of(callbacks[-1]), "stock")

    # Without a callback, the configs are all there is, and no rule gets to choose.
    reduces = replicas > 1 and get(configs.ddp, OverlapSettings.overlap_grad_reduce.name, False)
    gathers = reduces and get(configs.ddp, OverlapSettings.overlap_param_gather.name, False)
    in_force = Pins.from_record(
        OverlapSettings(overlap_grad_reduce=reduces, overlap_param_gather=gathers), AS_IN_THE_RECIPE
    )
    left_off = [OverlapSettings.overlap_p2p_comm, OverlapSettings.align_param_gather]
    data_parallel = [OverlapSettings.overlap_grad_reduce, OverlapSettings.overlap_param_gather]
    defaults = in_force.only([*left_off, OverlapSettings.wgrad_deferral_limit])
    return Request(defaults | read_overlap_settings(configs) | in_force.only(data_parallel), "stock")


def _arguments_of(callback: Any) -> Pins:
    return user_pins({name: build_if_config(get(callback, name)) for name in CALLBACK_KEYS})
