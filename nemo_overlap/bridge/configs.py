"""Reads and writes a ConfigContainer through the table of settings."""

import math
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

import torch
from megatron.bridge.models import transformer_config
from megatron.bridge.models.gpt.gpt_builder import GPTModelConfig
from megatron.bridge.models.gpt_provider import GPTModelProvider, default_layer_spec, local_layer_spec
from megatron.bridge.training.config import ConfigContainer, DistributedInitConfig, GPTDatasetConfig
from megatron.bridge.training.mixed_precision import get_mixed_precision_config

from nemo_overlap.mcore import fields as shared
from nemo_overlap.mcore.access import get
from nemo_overlap.mcore.configs import Configs
from nemo_overlap.mcore.model_shape import shape_of
from nemo_overlap.mcore.observed import read_observed, read_precision
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.keys import checked, user_pins
from nemo_overlap.plan.records.hardware import Precision
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import ObservedConfig, RecipeSettings
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import AS_IN_THE_RECIPE, Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.setting import Setting, Target, settings_of

_EP_OVERLAP = "overlap_moe_expert_parallel_comm"
_FSDP = "use_megatron_fsdp"  # until Bridge 0.8 it is on `dist` as well as on `ddp`, and either turns FSDP on
# Where Bridge keeps a value elsewhere than the setting's target says.
_ELSEWHERE = {
    Layout.optimizer_instances.targets[0]: ("ddp", "num_distributed_optimizer_instances"),
    Layout.fsdp.targets[0]: ("dist" if hasattr(DistributedInitConfig, _FSDP) else "ddp", _FSDP),
    RecipeSettings.save_ckpt_format.targets[0]: ("checkpoint", "ckpt_format"),
    RecipeSettings.log_every_n_steps.targets[0]: ("logger", "log_interval"),
}
# Bridge refuses Megatron's own graphs of single layers, and captures Transformer Engine's.
_SPELT = {(Layout.fsdp, "megatron"): True, (Layout.cuda_graphs, "local"): "transformer_engine"}
_PRECISIONS: dict[Precision, str] = {
    "bf16": "bf16_mixed",
    "fp16": "fp16_mixed",
    "fp8": "bf16_with_fp8_delayed_scaling_mixed",
    "fp8_current": "bf16_with_fp8_current_scaling_mixed",
    "fp8_block": "bf16_with_fp8_subchannel_scaling_mixed",
    "mxfp8": "bf16_with_mxfp8_mixed",
    "nvfp4": "bf16_with_nvfp4_mixed",
}


@dataclass(frozen=True)
class BridgeConfigs(Configs):
    """Bridge has the parallel sizes on the model, and the batch on `train`."""

    container: Any = None

    @classmethod
    def of(cls, config: Any) -> "BridgeConfigs":
        model = get(config, "model")
        if not (isinstance(config, ConfigContainer) and isinstance(model, GPTModelProvider | GPTModelConfig)):
            found = type(model if isinstance(config, ConfigContainer) else config).__name__
            message = f"Expected a ConfigContainer with a GPT-style model, and got {found}. Pass one of those."
            raise JobError(error("not-megatron", message))
        precision = config.mixed_precision and get_mixed_precision_config(config.mixed_precision)
        return cls(model, config.optimizer, config.train, config.dist, model, config.ddp, None, precision, config)

    def piece(self, target: Target) -> Any:
        return getattr(self.container, _ELSEWHERE[target][0]) if target in _ELSEWHERE else super().piece(target)

    def field(self, target: Target) -> str:
        return _ELSEWHERE[target][1] if target in _ELSEWHERE else target.field

    def write(self, setting: Setting[Any], target: Target, value: Any) -> None:
        """None stands for Megatron's default."""
        if self.accepts(setting, target, value):
            piece, name = self.piece(target), self.field(target)
            spelt = _SPELT.get((setting, value), value) if isinstance(value, str) else value
            setattr(piece, name, _default(piece, name) if value is None else spelt)


def _default(piece: Any, name: str) -> Any:
    declared = next(each for each in (*fields(piece), *fields(get(piece, "transformer", piece))) if each.name == name)
    return None if declared.default is MISSING else declared.default


def read_job(configs: BridgeConfigs, num_nodes: int, gpus_per_node: int) -> Job:
    config, model = configs.container, configs.config
    is_standard = not (get(model, "is_hybrid_model") or get(config.optimizer, "optimizer_cpu_offload"))
    is_standard &= not (get(model, "experimental_attention_variant") or get(model, "vision_config"))
    observed = replace(read_observed(configs), overlap_moe_expert_parallel_comm=None)  # it is read as ep_overlap
    if get(config.ddp, "use_distributed_optimizer"):  # Bridge turns on both flags if either is on
        observed = replace(observed, use_distributed_optimizer=True)
    has_data = any(get(config.dataset, name) for name in ("blend", "blend_per_split", "data_path"))
    in_fp32 = Job.grad_reduce_in_fp32.name
    return Job(
        shape_of(model, _vocabulary(config), is_standard, layers_alike=builds_layers_alike(model)),
        num_nodes,
        gpus_per_node,
        config.train.global_batch_size,
        get(config.dataset, "seq_length", model.seq_length),
        precision=read_precision(configs),
        grad_reduce_in_fp32=get(configs.owner_of(in_fp32), in_fp32, False),
        framework="bridge",
        model_seq_length=model.seq_length,
        adapters=config.peft is not None,
        ragged_batches=not (pretrains(configs) or get(config.dataset, "pad_to_max_length")),
        te_layers=get(model, "transformer_layer_spec") is not local_layer_spec,
        synthetic_data=pretrains(configs) and not has_data,
        config=replace(observed, enable_checkpointing=bool(config.checkpoint.save)),
    )


def _vocabulary(config: Any) -> int:
    """Bridge pads the tokenizer's vocabulary so that TP can split it, but not one that the model names."""
    named, of_tokenizer = get(config.model, "vocab_size"), get(config.tokenizer, "vocab_size")
    takes_the_tokenizers = not named or get(config.tokenizer, "use_tokenizer_vocab_size")
    size: int | None = (of_tokenizer or named) if takes_the_tokenizers else named
    if not size:
        raise JobError(error("bad-value", "The plan needs the vocabulary's size. Set model.vocab_size."))
    if not (takes_the_tokenizers or get(config.model, "should_pad_vocab")):
        return size
    multiple: int = get(config.model, "make_vocab_size_divisible_by", 128) * config.model.tensor_model_parallel_size
    return math.ceil(size / multiple) * multiple


def pretrains(configs: BridgeConfigs) -> bool:
    return isinstance(configs.container.dataset, GPTDatasetConfig)


def builds_layers_alike(model: Any) -> bool:
    return get(model, "transformer_layer_spec") in (default_layer_spec, local_layer_spec)


def leaves_experts_whole(configs: BridgeConfigs) -> bool:
    """With EP above 1, an unset ETP is 1 from Bridge 0.6 on. Before that it is TP, as in Megatron."""
    has_the_rule = hasattr(transformer_config, "_set_moe_expert_tensor_parallel_default")
    return has_the_rule and configs.read(*Layout.etp.targets) is None


def read_layout(configs: BridgeConfigs) -> Pins:
    layout = checked(shared.read_layout(configs))
    model = configs.config
    if layout[Layout.ep] > 1 and leaves_experts_whole(configs):
        layout = layout.pin(Layout.etp, 1, AS_IN_THE_RECIPE)
    # Graphs of some modules, or of the whole step, are not ours to plan, and stay as they are.
    scoped = get(model, "cuda_graph_modules") or get(model, "cuda_graph_scope") not in (None, [], "full")
    of_layers = get(model, "cuda_graph_impl") == "transformer_engine" and not scoped
    return layout.pin(Layout.cuda_graphs, of_layers, AS_IN_THE_RECIPE)


def read_overlap(configs: BridgeConfigs) -> Pins:
    """Reads what is asked for. Where there is a `comm_overlap`, Bridge lets it overwrite the other configs."""
    asked, on_configs = configs.container.comm_overlap, shared.read_overlap_settings(configs)
    if asked is not None:
        values = {each.name: get(asked, each.name) for each in settings_of(OverlapSettings)}
        on_configs = on_configs.only([OverlapSettings.overlap_p2p_comm_warmup_flush]) | user_pins(values)
    is_on = get(configs.config if asked is None else asked, _EP_OVERLAP)
    return on_configs.pin(OverlapSettings.ep_overlap, True) if is_on else on_configs


def overlap_in_force(configs: BridgeConfigs) -> Pins:
    """Reads every overlap setting off a config that has no `comm_overlap`, or that Bridge has finalised."""
    values = {each.name: configs.read(each.targets[-1]) for each in settings_of(OverlapSettings) if each.targets}
    return user_pins(values | {OverlapSettings.ep_overlap.name: get(configs.config, _EP_OVERLAP, False)})


def write_precision(config: Any, job: Job) -> None:
    if job.precision == "fp32":
        config.mixed_precision, config.optimizer.bf16 = None, False
        return
    precision = config.mixed_precision = get_mixed_precision_config(_PRECISIONS[job.precision])
    precision.grad_reduce_in_fp32 = job.grad_reduce_in_fp32
    if job.precision == "mxfp8" or job.precision == "nvfp4":  # the plan counts on weights that stay in 16 bits
        precision.reuse_grad_buf_for_mxfp8_param_ag = precision.fp8_param_gather = precision.fp4_param_gather = False


def write_plan(config: Any, plan: Plan) -> None:
    """Writes the layout and the overlap. It drops `comm_overlap`, whose defaults Bridge would lay over them."""
    configs, layout, model = BridgeConfigs.of(config), plan.layout, config.model
    before = read_layout(configs)
    changed = [each for each in settings_of(Layout) if before[each] != each.of(layout)]
    for setting, target, value in shared.layout_values(plan.job, layout):
        if setting in changed or (setting is Layout.etp and (Layout.tp in changed or plan.job.model.experts)):
            configs.write(setting, target, value)
    if Layout.recompute_layers in changed:
        model.recompute_method = "block" if layout.recompute_layers else None
    for setting in settings_of(ObservedConfig):
        if (value := plan.recipe_settings.get(setting)) is not None:
            configs.write(setting, setting.targets[0], value)

    if layout.fsdp and plan.job.grad_reduce_in_fp32 and config.ddp.megatron_fsdp_main_grads_dtype is None:
        config.ddp.megatron_fsdp_main_grads_dtype = torch.float32  # since Megatron 0.19, FSDP reads only this

    delays = get(config.comm_overlap or model, "delay_wgrad_compute", False)
    config.comm_overlap = None
    shared.write_to_live_configs(plan, configs)
    model.tp_comm_overlap_cfg = plan.overlap.tp_comm_overlap_cfg
    setattr(model, _EP_OVERLAP, plan.overlap.ep_overlap)
    model.delay_wgrad_compute = delays and plan.overlap.ep_overlap
    if layout.cp > 1 or Layout.cp in changed:
        context = plan.context
        model.cp_comm_type = context.comm_type
        model.hierarchical_context_parallel_sizes = [context.ulysses, context.ring] if context.hierarchical else None
