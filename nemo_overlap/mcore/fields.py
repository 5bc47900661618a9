"""Both directions of the mapping between our settings and a framework's configs.

A setting with one target has the same value there. Those that differ have a conversion here.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from nemo_overlap.mcore.access import build_if_config, class_of, explicit_arguments, get, has
from nemo_overlap.mcore.configs import Configs, as_json, path_of, read_micro_batch_size
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.parsing.pipeline_split import AUTO, EVEN
from nemo_overlap.plan.parsing.recompute_modules import NO_MODULES, module_list
from nemo_overlap.plan.parsing.userbuffer_table import reduce_scatter_dgrads
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import AS_IN_THE_RECIPE, Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.setting import Setting, Target, settings_of

RS_DGRAD = "tp_comm_overlap_rs_dgrad"  # of the model's config; it follows from the userbuffer table


class _Conversion(NamedTuple):
    read: Callable[[Configs], Any]
    write: Callable[[Job, Layout], tuple[Any, ...]]  # a value for each target; None leaves the library's default


def _read_vp(configs: Configs) -> int:
    size: int = get(configs.strategy, "virtual_pipeline_model_parallel_size", 1)
    return size


def _read_etp(configs: Configs) -> int:
    size: int = configs.read(*Layout.etp.targets) or configs.read(*Layout.tp.targets)
    return size


def _write_etp(job: Job, layout: Layout) -> tuple[int | None]:
    return (layout.etp if job.model.experts or layout.etp != layout.tp else None,)


def _read_fsdp(configs: Configs) -> bool:
    return any(map(configs.read, Layout.fsdp.targets)) or bool(get(configs.strategy, "_fsdp"))


def _read_recompute_layers(configs: Configs) -> int:
    config = configs.config
    layers: int = get(config, "recompute_num_layers", 0) if get(config, "recompute_granularity") == "full" else 0
    if layers and get(config, "recompute_method") == "uniform":  # there the number is a unit, not a limit
        layers = config.num_layers
    return layers


def _read_parsed(setting: Setting[str], value: Any) -> str:
    return user_pins({setting.name: value})[setting]


def _only_for_the_key(setting: Setting[str], value: str, form: str) -> JobError:
    message = f"{path_of(*setting.targets)}={value!r:.200} goes to Megatron as it is, which needs {form}."
    return JobError(error("bad-value", f"{message} Write it so, or give it as the key {setting.name}."))


def _read_split(configs: Configs) -> str:
    split = configs.read(*Layout.pipeline_split.targets)
    split = get(split, "input_data", split)  # Megatron's class has its source
    parsed = _read_parsed(Layout.pipeline_split, split)
    if isinstance(split, str) and (parsed in (AUTO, EVEN) or parsed != split.replace(",", "")):
        raise _only_for_the_key(Layout.pipeline_split, split, "a layout without spaces or quotes, such as Et|t|tt|L")
    return parsed


def _read_recompute_modules(configs: Configs) -> str:
    default, modules = ["core_attn"], configs.read(*Layout.recompute_modules.targets)
    if isinstance(modules, str):
        raise _only_for_the_key(Layout.recompute_modules, modules, "a list, such as ['mlp']")
    if get(configs.config, "recompute_granularity") == "selective":
        return _read_parsed(Layout.recompute_modules, default if modules is None else modules)
    return NO_MODULES if modules == default else _read_parsed(Layout.recompute_modules, modules)


def _read_offload_layers(configs: Configs) -> int:
    offloads, layers = map(configs.read, Layout.offload_layers.targets)
    return layers if offloads and layers else 0


def _read_cuda_graphs(configs: Configs) -> bool:
    implementation, older_flag = map(configs.read, Layout.cuda_graphs.targets)
    return implementation not in (None, "none") or bool(older_flag)


_CONVERSIONS: dict[Setting[Any], _Conversion] = {
    # Megatron takes VP 1 for an interleaved schedule, which nobody means by it.
    Layout.vp: _Conversion(_read_vp, lambda _, layout: (layout.vp if layout.vp > 1 else None,)),
    Layout.etp: _Conversion(_read_etp, _write_etp),
    Layout.fsdp: _Conversion(_read_fsdp, lambda _, layout: ("megatron", True) if layout.fsdp else (None, None)),
    Layout.micro_batch_size: _Conversion(read_micro_batch_size, lambda _, layout: (layout.micro_batch_size,)),
    Layout.recompute: _Conversion(
        lambda configs: get(configs.config, "recompute_granularity", "none"),
        lambda _, layout: (None if layout.recompute == "none" else layout.recompute,),
    ),
    Layout.pipeline_split: _Conversion(
        _read_split, lambda _, layout: (None if layout.pipeline_split == EVEN else layout.pipeline_split,)
    ),
    Layout.recompute_modules: _Conversion(
        _read_recompute_modules, lambda _, layout: (module_list(layout.recompute_modules) or None,)
    ),
    Layout.recompute_layers: _Conversion(_read_recompute_layers, lambda _, layout: (layout.recompute_layers or None,)),
    Layout.offload_layers: _Conversion(
        _read_offload_layers,
        lambda _, layout: (True, layout.offload_layers) if layout.offload_layers else (None, None),
    ),
    # Never enable_cuda_graph: with that, the config fails when NeMo validates it a second time.
    Layout.cuda_graphs: _Conversion(
        _read_cuda_graphs, lambda _, layout: ("local" if layout.cuda_graphs else None, None)
    ),
}


def read_layout(configs: Configs) -> Pins:
    """Reads every setting of Layout, as the configs have it."""

    def read(setting: Setting[Any]) -> Any:
        if setting in _CONVERSIONS:
            return _CONVERSIONS[setting].read(configs)
        value = configs.read(*setting.targets)
        return setting.default if value is None else as_json(value)

    return Pins.named({setting.name: read(setting) for setting in settings_of(Layout)}, AS_IN_THE_RECIPE)


def layout_values(job: Job, layout: Layout) -> Iterator[tuple[Setting[Any], Target, Any]]:
    """Yields what a layout is in a recipe's graph. None stands for the library's default."""
    for setting in settings_of(Layout):
        values = _CONVERSIONS[setting].write(job, layout) if setting in _CONVERSIONS else (setting.of(layout),)
        for target, value in zip(setting.targets, values, strict=True):
            yield setting, target, value


def graph_values(plan: Plan) -> Iterator[tuple[Setting[Any], Target, Any]]:
    """Yields all that a plan writes to one of our recipes."""
    yield from layout_values(plan.job, plan.layout)
    for setting in settings_of(Job):
        for target in setting.targets:
            yield setting, target, setting.of(plan.job)
    for setting in settings_of(ObservedConfig):
        if setting in plan.recipe_settings:
            for target in setting.targets:
                yield setting, target, plan.recipe_settings[setting]


def read_overlap_settings(configs: Configs) -> Pins:
    """Reads the overlap settings that somebody wrote on the configs themselves."""
    values = {
        setting.name: build_if_config(configs.read(target))
        for setting in settings_of(OverlapSettings)
        for target in setting.targets
        if _was_written(configs.piece(target), target.field)
    }
    pins = user_pins(values)
    if get(configs.optimizer, "use_distributed_optimizer"):
        # Every stock recipe turns these on whatever its layout, and so does the rule wherever they can work.
        usual = (OverlapSettings.overlap_grad_reduce, OverlapSettings.overlap_param_gather)
        return pins.without(setting for setting in usual if pins[setting])
    return pins


def _was_written(config: Any, name: str) -> bool:
    if not is_dataclass(class_of(config)):
        return False
    declared = next((field for field in fields(class_of(config)) if field.name == name), None)
    if declared is None and (inner := get(config, "transformer")):  # Bridge's GPTModelConfig passes such names on
        return _was_written(inner, name)
    return declared is not None and (name in explicit_arguments(config) or get(config, name) != declared.default)


def write_to_live_configs(plan: Plan, configs: Configs) -> None:
    """Writes the overlap settings, and each other setting that the plan repairs."""
    values = {setting: setting.of(plan.overlap) for setting in settings_of(OverlapSettings)}
    if not has(configs.config, OverlapSettings.tp_comm_overlap_cfg.name):
        del values[OverlapSettings.tp_comm_overlap_cfg]  # only GPT configs have it, and we hand TE the table ourselves
    for setting in settings_of(ObservedConfig):
        planned = plan.recipe_settings.get(setting)
        if planned is not None and planned != setting.of(plan.job.config):
            values[setting] = planned
    for setting, value in values.items():
        for target in setting.targets:
            if configs.accepts(setting, target, value):
                setattr(configs.piece(target), configs.field(target), value)
    if configs.config is not None and reduce_scatter_dgrads(plan.overlap.tp_comm_overlap_cfg or {}):
        setattr(configs.config, RS_DGRAD, True)
