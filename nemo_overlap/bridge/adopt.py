"""`check` and `with_overlap`, for a ConfigContainer of the user's."""

import math
import os
from dataclasses import replace
from typing import Any

from nemo_overlap.bridge import configs as fields
from nemo_overlap.bridge.callback import OverlapCallback
from nemo_overlap.bridge.configs import BridgeConfigs
from nemo_overlap.bridge.job import NOT_HONOURED, launched_rank, launched_size, refuse_keys
from nemo_overlap.bridge.own_checkpoints import resuming, run_folder
from nemo_overlap.mcore.access import get
from nemo_overlap.mcore.late_environment import late_environment
from nemo_overlap.node.handoff import Node
from nemo_overlap.node.probe import Probe, probe
from nemo_overlap.node.task import Task
from nemo_overlap.plan.better_plans import faster_layout
from nemo_overlap.plan.findings import JobError, error, print_findings, raise_errors
from nemo_overlap.plan.from_keys import without_auto
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.parsing.values import word
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import MEMORY_SAVERS, Layout, make_layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import AS_IN_THE_RECIPE, Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import Setting, settings_of
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.plan.resume import resolve_resumed
from nemo_overlap.plan.rules.recipe_settings import needed_by
from nemo_overlap.plan.rules.userbuffer_presets import PRESETS
from nemo_overlap.plan.rules.variables import CONNECTIONS, MANAGED
from nemo_overlap.plan.search.free_settings import following, left_to_a_search, searchable

_NOTE = "_nemo_overlap_keys"  # on a config that has been through with_overlap; Bridge saves only declared fields
_OF_OUR_CALLBACK = (RunOptions.strict, RunOptions.profile_steps, RunOptions.profile_ranks)
_OF_THE_CONFIG: list[Setting[Any]] = [
    Job.rehearsal,
    Job.deterministic,
    Job.startup_timeout_s,
    *settings_of(Schedule),
    *(each for each in settings_of(RunOptions) if each not in _OF_OUR_CALLBACK),
]
_REFUSED = dict.fromkeys(_OF_THE_CONFIG, "With a config of your own, set its fields.") | NOT_HONOURED


def check(config: Any, gpu: str | None = None, **keys: Any) -> Plan:
    """Runs every rule on a ConfigContainer, and leaves it as it is.

    Args:
        gpu: a key such as "h100", or the name that nvidia-smi prints. By default it passes if any known GPU can run it.
        keys: `num_nodes` and `num_gpus_per_node`, which a config does not hold. By default they are the launcher's, or
            the fewest that its layout needs.

    Returns:
        The plan: `ok`, `findings` and `to_dict()`, as from `nemo_overlap.check`.
    """
    configs, given = BridgeConfigs.of(config), user_pins(keys | {Job.gpu.name: gpu})
    if others := given.without([Job.gpu, Job.num_nodes, Job.gpus_per_node]):
        raise JobError(error("not-on-bridge", f"check takes only the job's size. Give {others} to with_overlap."))
    noted = getattr(config, _NOTE, None)
    job, request = _read(configs, (noted or Pins()) | given)
    if noted is None:
        as_it_is = replace(request.with_fallbacks(_left_as_they_are(configs, job, request)), mode="stock")
    else:
        as_it_is = request.with_pins(_meaningful(fields.overlap_in_force(configs)))
    plan = resolve_before_launch(job, as_it_is, _inherited(config))
    if not (plan.ok and plan.predicted.step):
        return plan
    way = "Use nemo_overlap.bridge.with_overlap(config, layout='auto')"
    return plan.with_findings(*faster_layout(plan, *_searching(configs, job, request, Pins()), way))


def with_overlap(config: Any, layout: str | None = None, **keys: Any) -> list[Any]:
    """Writes the plan for this node's GPU into a ConfigContainer. Call it in the training script, after your own edits.

    The settings in `config.comm_overlap` carry over, except for one of NVIDIA's userbuffer tables, which is right for
    one GPU and shape only. They move to the model's and the DDP config, and `comm_overlap` becomes None.

    Args:
        layout: with "auto", it searches for the fastest layout. Otherwise that stays the config's.
        keys: those of the layout, the overlap and the job's shape. Where there is no GPU, `gpu` names one.

    Returns:
        The callbacks to give to `pretrain`. Without them, deferred gradients are wrong. The first has the `plan`.

    Raises:
        JobError: a key is wrong, or the job cannot run. The config is then as it was.
    """
    configs, given = BridgeConfigs.of(config), without_auto(user_pins(keys))
    refuse_keys(given, _REFUSED)
    if layout is not None and word(str(layout)) != "auto":
        message = f"layout={layout!r:.80} must be 'auto', or be left out. To state a layout, give keys such as tp=2."
        raise JobError(error("bad-value", message))
    if RunOptions.profile_steps in given and not config.checkpoint.save:
        message = "profile_steps writes its traces beside the checkpoints. Set checkpoint.save, or config.profiling."
        raise JobError(error("bad-value", message))
    job, request = _read(configs, given)
    table = request.pins.get(OverlapSettings.tp_comm_overlap_cfg)
    if OverlapSettings.tp_comm_overlap_cfg not in given and any(preset.table == table for preset in PRESETS):
        request = replace(request, pins=request.pins.without([OverlapSettings.tp_comm_overlap_cfg]))
    if layout is not None:
        job, request = _searching(configs, job, request, given)
    request, resumed = resuming(config, request, searches=layout is not None)

    probed, inherited = _probe(job), _inherited(config)
    if probed:
        plan = Node(Task(job, request), probed, inherited, resumed).plan(job, request)
        plan = plan.with_findings(*late_environment(plan, request, booted=Node.of_this_process() is not None))
    else:
        plan = resolve_resumed(job, Hardware(GPUS[job.gpu], inherited_env=inherited), request, resumed)
    raise_errors(plan.findings)
    if not launched_rank():
        print_findings(each for each in plan.findings if each.level == "warning")

    _write(configs, plan, given)
    if probed:  # NCCL and Transformer Engine read theirs only later
        os.environ.update({name: value for name, value in plan.env.items() if name != CONNECTIONS})
    size = Pins().pin(Job.num_nodes, job.num_nodes).pin(Job.gpus_per_node, job.gpus_per_node)
    setattr(config, _NOTE, given.without([*settings_of(Layout), *settings_of(OverlapSettings)]) | size)
    return [OverlapCallback(plan, given, probed, run_folder(config.checkpoint.save))]


def _read(configs: BridgeConfigs, keys: Pins) -> tuple[Job, Request]:
    """Reads the config as it will be with the keys."""
    own, asked = fields.read_layout(configs), keys.only(settings_of(Layout))
    if asked[Layout.ep] > 1 and fields.leaves_experts_whole(configs):
        own = own.pin(Layout.etp, 1, AS_IN_THE_RECIPE)
    size = _size(own | asked, launched_size() | keys)
    job = keys.laid_over(fields.read_job(configs, *size)).configured_with(_companions(asked))
    if Job.seq_length in keys:
        job = replace(job, model_seq_length=None)
    if Job.precision in keys:
        job = replace(job, config=replace(job.config, first_last_layers_bf16=job.precision == "fp8_current"))
    if asked.only([Layout.recompute, Layout.recompute_layers, Layout.recompute_modules]):
        job = replace(job, config=replace(job.config, recompute_method=None, recompute_num_layers=None))
    layout = Pins.from_record(make_layout(job, own.without(following(own, asked)) | asked), AS_IN_THE_RECIPE)
    return job, Request(layout | fields.read_overlap(configs) | keys)


def _size(layout: Pins, keys: Pins) -> tuple[int, int]:
    stage = math.lcm(layout[Layout.tp] * layout[Layout.cp], layout[Layout.etp] * layout[Layout.ep])
    needed, gpu = stage * layout[Layout.pp], GPUS.get(keys[Job.gpu])
    per_node = keys.get(Job.gpus_per_node) or (gpu.gpus_per_node if gpu else 8)
    return keys.get(Job.num_nodes) or math.lcm(needed, per_node) // per_node, per_node


def _companions(layout_keys: Pins) -> Pins:
    return Pins.named({setting.name: value for setting, value in needed_by(layout_keys)})


def _left_as_they_are(configs: BridgeConfigs, job: Job, request: Request) -> Pins:
    """Without a `comm_overlap`, Bridge decides nothing, and the configs are all there is."""
    if configs.container.comm_overlap is not None:
        return Pins()
    in_force = _meaningful(fields.overlap_in_force(configs)).because(AS_IN_THE_RECIPE)
    if make_layout(job, request.layout).replicas == 1:
        in_force = in_force.without([OverlapSettings.overlap_grad_reduce, OverlapSettings.overlap_param_gather])
    return in_force


def _meaningful(in_force: Pins) -> Pins:
    """Megatron has batched sends on by default, also where there is no pipeline."""
    return in_force.without([OverlapSettings.batch_p2p_comm])


def _searching(configs: BridgeConfigs, job: Job, request: Request, keys: Pins) -> tuple[Job, Request]:
    if not job.is_modelled:
        message = "layout='auto' needs an estimate, and there is none for this kind of model, adapter or optimizer."
        raise JobError(error("no-estimate", f"{message} State the layout with keys such as tp=2."))
    kept = [each for each in settings_of(Layout) if each in keys]
    if not fields.pretrains(configs):  # CP needs another loss, and packing one sample at a time
        kept += [Layout.cp, Layout.micro_batch_size, Layout.offload_layers]
    if get(configs.config, "cuda_graph_impl", "none") != "none":  # also graphs that are not ours rule those out
        kept += MEMORY_SAVERS
    free = searchable(job, request.layout, fields.builds_layers_alike(configs.config), kept)
    return left_to_a_search(job, request, free, None)


def _probe(job: Job) -> Probe | None:
    if (node := Node.of_this_process()) and node.probe:
        return node.probe
    try:
        return probe()
    except JobError as problem:
        if job.gpu in GPUS:
            return None
        message = f"{problem.findings[0].message} Call with_overlap on the compute node, or name a GPU with gpu=."
        raise JobError(error(problem.findings[0].code, message)) from None


def _inherited(config: Any) -> dict[str, str]:
    """Bridge sets a config's own variables only where the process has none."""
    env = {name: str(value) for name, value in get(config, "env_vars", {}).items()} | dict(os.environ)
    return {name: env[name] for name in MANAGED if name in env}


def _write(configs: BridgeConfigs, plan: Plan, keys: Pins) -> None:
    config, job = configs.container, plan.job
    if Job.precision in keys:
        fields.write_precision(config, job)
    elif Job.grad_reduce_in_fp32 in keys:
        config.mixed_precision = configs.precision
        (configs.precision or config.ddp).grad_reduce_in_fp32 = job.grad_reduce_in_fp32
    if Job.seq_length in keys:
        config.model.seq_length = config.dataset.seq_length = job.seq_length
    config.train.global_batch_size = job.global_batch_size
    for setting, value in needed_by(keys):
        configs.write(setting, setting.targets[0], value)
    if keys.get(Layout.cuda_graphs) is False:  # also graphs of single modules, which no plan shows
        config.model.cuda_graph_impl = "none"
    fields.write_plan(config, plan)
