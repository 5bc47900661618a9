"""The plan of a trainer that is about to build its model: the same rules, on what is really there."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from nemo.utils import AppState

from nemo_overlap.mcore.access import get
from nemo_overlap.mcore.fields import read_layout
from nemo_overlap.mcore.late_environment import late_environment
from nemo_overlap.mcore.ranks import gather, split_tp_group
from nemo_overlap.node.checkpoints import folder_of, step_of
from nemo_overlap.node.handoff import Node
from nemo_overlap.node.probe import node_name, probe
from nemo_overlap.node.run_record import read_record
from nemo_overlap.plan.findings import Finding, JobError, error, suggest, warning
from nemo_overlap.plan.from_keys import describe, with_noted_keys
from nemo_overlap.plan.keys import KEYS, MATHEMATICS
from nemo_overlap.plan.records.hardware import CPU, Hardware, identify
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import RecipeSettings
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import AS_IN_THE_RECIPE, SET_BY_USER, Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.resume import resolve_resumed
from nemo_overlap.plan.rules import nemo_quirks
from nemo_overlap.plan.rules.schedule import schedule_pins
from nemo_overlap.training import context, data_order
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.continuity import continuity_findings
from nemo_overlap.training.observe import amend_job, read_global_batch_size, read_job
from nemo_overlap.training.plan_changes import differences, with_planned_reasons
from nemo_overlap.training.recipe_note import RecipeNote
from nemo_overlap.training.recording import resume_state_of, resumed_folder
from nemo_overlap.training.schedule_fields import changed_since, read_schedule
from nemo_overlap.training.userbuffers import te_version

_NCCL_OPTIONS = ("min_ctas", "max_ctas", "cga_cluster_size", "net_name", "is_high_priority_stream")
_NCCL_GROUPS = (
    *("dp", "dp_cp", "intra_dp_cp", "inter_dp_cp", "cp", "hcp", "mp", "tp", "pp", "embd", "pos_embd", "tp_dp_cp"),
    *("tp_dp", "tp_cp", "ep", "ep_tp", "tp_ep_mp", "tp_ep_pp", "ep_dp", "intra_ep_dp", "inter_ep_dp"),
    *("intra_dist_opt_instance", *context.NCCL_NAMES),
)


class BeforeTheTrainer(NamedTuple):
    """What the earlier stages hand the callback."""

    note: RecipeNote
    node: Node | None
    plan: Plan | None  # the boot stage's, if it was booted for this recipe


def resolve_live(configs: NemoConfigs, model: Any, request: Request, before: BeforeTheTrainer) -> Plan:
    """Amends the planned job with what is on the live configs, and resolves it again. Collective over all ranks."""
    trainer, node = configs.trainer, before.node
    applied = _applied_plan(before, request)
    job = request.pins.laid_over(_live_job(configs, model, before.note, applied))
    observed = _observed_pins(job, configs, before.note)
    if applied:
        observed = with_planned_reasons(observed, applied)
    else:
        observed |= observed.only(key for key in KEYS.values() if key in before.note.keys).because(SET_BY_USER)
    observed |= _schedule_pins(job, configs, before.note, applied)
    request = request.with_fallbacks(before.note.keys | observed)
    if node:
        request = request.with_environment_of(node.task.request)
    resume_state = resume_state_of(trainer)
    if trainer.ckpt_path and not (resume_state or job.recipe):  # written under NeMo's callback, with its bucket size
        stock_size = Pins().pin(OverlapSettings.bucket_size, nemo_quirks.BUCKET_SIZE, nemo_quirks.BUCKET_SIZE_WHY)
        request = request.with_fallbacks(stock_size)

    hardware, fabric = _inspect_hardware(node, job)
    split = split_tp_group(gather((node_name(), fabric)), observed[Layout.tp])
    plan = resolve_resumed(job, replace(hardware, split_tp_group=split), request, resume_state)
    if applied:
        plan = plan.with_findings(*differences(applied, plan))
    if plan.ok and (folder := resumed_folder(trainer)) and (record := read_record(folder)):
        record = data_order.as_of(record, step_of(folder_of(trainer.ckpt_path)) or 0)
        if request.mode == "tuned":
            data_order.keep_order(configs.data, record)
        plan = plan.with_findings(*continuity_findings(record, job, configs, request.pins[RunOptions.data_path]))
    return plan.with_findings(
        *late_environment(plan, request, booted=bool(node and node.in_time)),
        *_nccl_file_findings(get(configs.strategy, "nccl_communicator_config_path")),
        *_vocab_errors(configs),
    )


def _applied_plan(before: BeforeTheTrainer, request: Request) -> Plan | None:
    """Returns the plan that the node wrote to the recipe, with the variables that its boot stage set."""
    note, node, booted = before
    if not (node and booted) or node.task.submitted:
        return booted
    # Under `exec`, the factory may have been given more keys than the boot stage.
    job, asked = describe(note.recipe, note.keys | request.pins)
    if job.rehearsal != booted.job.rehearsal:
        return None
    return replace(node.plan(job, asked.with_environment_of(node.task.request)), env=booted.env)


def _live_job(configs: NemoConfigs, model: Any, note: RecipeNote, applied: Plan | None) -> Job:
    trainer, adapters = configs.trainer, get(model, "model_transform")
    if applied:
        job = amend_job(applied.job, configs, adapters)
    elif note.name:
        job = amend_job(describe(note.recipe, note.keys)[0], configs, adapters)
    else:
        job = with_noted_keys(read_job(configs, trainer.num_nodes, trainer.num_devices, adapters), note.keys)
    return replace(
        job,
        num_nodes=trainer.num_nodes,
        gpus_per_node=trainer.num_devices,
        global_batch_size=read_global_batch_size(configs, trainer.num_nodes * trainer.num_devices),
        samples_per_gpu=None,
        run_dir=job.run_dir or (str(AppState().log_dir) if job.saves else None),
        launcher="torchrun" if "TORCHELASTIC_RUN_ID" in os.environ else None,
    )


def _observed_pins(job: Job, configs: NemoConfigs, note: RecipeNote) -> Pins:
    """Pins all that it is too late to choose: the mathematics, the layout, and the settings of one of our recipes."""
    pins = Pins.from_record(job, AS_IN_THE_RECIPE).only(MATHEMATICS) | read_layout(configs)
    pins = pins.pin(RunOptions.token_dropping, bool(job.config.moe_pad_expert_input_to_capacity), AS_IN_THE_RECIPE)
    if job.recipe:
        pins = Pins.from_record(note.keys.laid_over(RunOptions()), AS_IN_THE_RECIPE).only(MATHEMATICS) | pins
        pins |= Pins.from_record(job.config, AS_IN_THE_RECIPE).only(settings_of(RecipeSettings)).without_none()
    return pins


def _schedule_pins(job: Job, configs: NemoConfigs, note: RecipeNote, applied: Plan | None) -> Pins:
    """Pins the length and the shape, for which it is too late, and the rates that somebody has chosen."""
    if not job.plans_schedule:
        return read_schedule(configs)
    pins = applied.pins() if applied else schedule_pins(*describe(note.recipe, note.keys))
    chosen = [each for each in settings_of(Schedule) if each in pins and pins.why(each).origin]
    changed = changed_since(pins.laid_over(Schedule()), configs).without([Schedule.validate_every])
    return pins.only([*chosen, Schedule.max_steps, Schedule.lr_schedule, Schedule.validate_every]) | changed


def _inspect_hardware(node: Node | None, job: Job) -> tuple[Hardware, str | None]:
    """Returns the hardware with the libraries that are really there, and the NVLink fabric that it has joined."""
    apex = "fused_weight_gradient_mlp_cuda" in sys.modules or importlib.util.find_spec("fused_weight_gradient_mlp_cuda")
    known = replace(node.hardware if node else Hardware(CPU), apex=bool(apex))
    if job.rehearsal:
        return replace(known, transformer_engine=job.emulated), "emulated"
    try:
        probed = (node and node.probe) or probe()
        gpu, fabric = probed.gpu, probed.fabric
    except JobError:
        gpu, fabric = CPU, None
        if torch.cuda.is_available():  # CUDA works without NVML, in some containers
            device = torch.cuda.get_device_properties(torch.cuda.current_device())
            gpu = identify(device.name, (device.major, device.minor), device.total_memory // 1024**2)
    version = te_version()
    return replace(known, gpu=gpu, transformer_engine=version is not None, te_version=version), fabric


def _vocab_errors(configs: NemoConfigs) -> Iterator[Finding]:
    rows, tokens = get(configs.config, "vocab_size"), get(get(configs.data, "tokenizer"), "vocab_size")
    if isinstance(rows, int) and isinstance(tokens, int) and tokens > rows:
        message = f"The tokenizer has {tokens} tokens and the model {rows} embeddings. Raise model.config.vocab_size."
        yield error("tokenizer-too-large", message)


def _nccl_file_findings(path: str | None) -> Iterator[Finding]:
    """Reports the names in NeMo's communicator file that Megatron has silently skipped."""
    groups = yaml.safe_load(Path(path).read_text()) if path else None
    for group, options in (groups or {}).items():
        unknown: list[tuple[str, tuple[str, ...]]] = [(group, _NCCL_GROUPS)] if group not in _NCCL_GROUPS else []
        unknown += [(option, _NCCL_OPTIONS) for option in options or {} if option not in _NCCL_OPTIONS]
        for name, valid in unknown:
            yield warning("nccl-file-ignored", f"Megatron ignores {name!r} in {path}. {suggest(str(name), valid)}")
