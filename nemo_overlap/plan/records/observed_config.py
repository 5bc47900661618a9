"""The framework's own settings that bear on a rule, under their upstream names.

None means that nobody has set it: the plan may, or the library's default applies.
"""

from dataclasses import dataclass
from typing import Any

from nemo_overlap.plan.records.setting import Setting, declares_settings, setting


@declares_settings
@dataclass(frozen=True)
class RecipeSettings:
    """Those that a plan chooses for one of our recipes. No key sets them; a dotted override does."""

    use_te_rng_tracker: Setting[bool | None] = setting(None, to=("strategy",))
    use_megatron_fsdp: Setting[bool | None] = setting(None, to=("ddp",))
    save_ckpt_format: Setting[str | None] = setting(None, to=("strategy",))
    init_model_with_meta_device: Setting[bool | None] = setting(None, to=("model",))
    data_parallel_sharding_strategy: Setting[str | None] = setting(None, to=("ddp",))
    gradient_accumulation_fusion: Setting[bool | None] = setting(None, to=("model",))
    average_in_collective: Setting[bool | None] = setting(None, to=("ddp",))
    cross_entropy_fusion_impl: Setting[str | None] = setting(None, to=("model",))
    use_precision_aware_optimizer: Setting[bool | None] = setting(None, to=("optimizer",))
    check_for_nan_in_grad: Setting[bool | None] = setting(None, to=("ddp",))
    moe_grouped_gemm: Setting[bool | None] = setting(None, to=("model",), kept="state")
    moe_permute_fusion: Setting[bool | None] = setting(None, to=("model",), kept="speed")
    moe_router_fusion: Setting[bool | None] = setting(None, to=("model",), kept="speed")
    log_every_n_steps: Setting[int | None] = setting(None, to=("trainer",))


EXPERT_KERNELS = (RecipeSettings.moe_grouped_gemm, RecipeSettings.moe_permute_fusion, RecipeSettings.moe_router_fusion)


@declares_settings
@dataclass(frozen=True)
class ObservedConfig(RecipeSettings):
    """All of them. Each is read from whichever config has a field of its name."""

    use_transformer_engine_full_layer_spec: Setting[bool | None] = setting(None, to=("model",))  # a plan repairs it
    fp8_recipe: str | None = None
    fp16_loss_scale: float | None = None
    fp4: str | None = None
    fp8_param_gather: bool | None = None
    first_last_layers_bf16: bool | None = None
    reuse_grad_buf_for_mxfp8_param_ag: bool | None = None
    use_distributed_optimizer: bool | None = None
    exp_avg_dtype: str | None = None
    exp_avg_sq_dtype: str | None = None
    clip_grad: float | None = None
    variable_seq_lengths: bool | None = None
    rampup_batch_size: list[int] | None = None
    multi_latent_attention: bool | None = None
    qk_layernorm: bool | None = None
    add_bias_linear: bool | None = None
    bias_activation_fusion: bool | None = None
    attention_backend: str | None = None
    attention_dropout: float | None = None
    hidden_dropout: float | None = None
    window_size: list[int] | None = None
    mtp_num_layers: int | None = None
    cross_entropy_loss_fusion: bool | None = None
    tp_comm_overlap_rs_dgrad: bool | None = None
    microbatch_group_size_per_vp_stage: int | None = None
    pipeline_model_parallel_comm_backend: str | None = None
    overlap_moe_expert_parallel_comm: bool | None = None
    delay_wgrad_compute: bool | None = None
    moe_shared_expert_overlap: bool | None = None
    moe_shared_expert_intermediate_size: int | None = None
    moe_token_dispatcher_type: str | None = None
    moe_pad_expert_input_to_capacity: bool | None = None
    moe_expert_capacity_factor: float | None = None
    moe_router_load_balancing_type: Any = None
    moe_router_dtype: str | None = None
    moe_router_padding_for_fp8: bool | None = None
    moe_router_force_load_balancing: bool | None = None
    moe_aux_loss_coeff: Any = None
    recompute_method: str | None = None
    recompute_num_layers: int | None = None
    distribute_saved_activations: bool | None = None
    cp_comm_type: Any = None
    hierarchical_context_parallel_sizes: list[int] | None = None
    use_sharp: bool | None = None
    ckpt_optim_fully_reshardable: bool | None = None
    enable_checkpointing: bool | None = None
    enable_cuda_graph: bool | None = None
