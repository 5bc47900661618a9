"""What is to be trained: everything that is fixed at submission, whichever GPU the job lands on."""

from dataclasses import dataclass, field, replace
from typing import Any

PRECISIONS = ("bf16", "fp16", "fp8", "mxfp8")


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int  # of one expert, where there are experts
    vocab: int  # with padding
    gated_mlp: bool = False
    experts: int = 0
    experts_per_token: int = 0
    tied_embeddings: bool = False
    head_dim: int = 128
    # The embedding and the loss may each take a layer's place in the pipeline (126 + 2 layers over 8 stages).
    ends_count_as_layers: bool = False
    # False where these numbers do not describe the work (adapters, latent attention, Mamba): then nothing is estimated.
    plain: bool = True

    @property
    def attention_parameters(self) -> int:
        """Of one layer."""
        return 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)

    @property
    def mlp_parameters(self) -> int:
        """Of one layer's MLP, or of one expert."""
        return (3 if self.gated_mlp else 2) * self.hidden * self.ffn

    @property
    def parameters(self) -> int:
        layer = self.attention_parameters + self.mlp_parameters * max(self.experts, 1)
        return self.layers * layer + (1 if self.tied_embeddings else 2) * self.vocab * self.hidden


@dataclass(frozen=True)
class Variant:
    """A layout that NVIDIA measured, with the run that it was measured in."""

    gpu: str
    precision: str
    gpus: int
    global_batch_size: int
    source: str
    layout: dict[str, Any]  # fields of Layout that differ from its defaults


@dataclass(frozen=True)
class Knobs:
    """Other settings that bear on a rule, under Megatron's and NeMo's own names.

    None means that nobody has set it: the plan may, or the library's default applies.
    """

    fp8_recipe: str | None = None
    fp4: str | None = None
    first_last_layers_bf16: bool | None = None
    reuse_grad_buf_for_mxfp8_param_ag: bool | None = None
    use_distributed_optimizer: bool | None = None
    gradient_accumulation_fusion: bool | None = None
    variable_seq_lengths: bool | None = None
    rampup_batch_size: list[int] | None = None
    multi_latent_attention: bool | None = None
    attention_backend: str | None = None
    attention_dropout: float | None = None
    window_size: list[int] | None = None
    mtp_num_layers: int | None = None
    tp_comm_overlap_rs_dgrad: bool | None = None
    overlap_p2p_comm_warmup_flush: bool | None = None
    microbatch_group_size_per_vp_stage: int | None = None
    num_layers_in_first_pipeline_stage: int | None = None
    num_layers_in_last_pipeline_stage: int | None = None
    pipeline_model_parallel_layout: Any = None
    pipeline_model_parallel_comm_backend: str | None = None
    overlap_moe_expert_parallel_comm: bool | None = None
    delay_wgrad_compute: bool | None = None
    moe_shared_expert_overlap: bool | None = None
    moe_shared_expert_intermediate_size: int | None = None
    moe_token_dispatcher_type: str | None = None
    moe_pad_expert_input_to_capacity: bool | None = None
    recompute_modules: list[str] | None = None
    cp_comm_type: Any = None
    hierarchical_context_parallel_sizes: list[int] | None = None
    use_sharp: bool | None = None
    ckpt_optim_fully_reshardable: bool | None = None
    enable_cuda_graph: bool | None = None
    use_te_rng_tracker: bool | None = None
    use_megatron_fsdp: bool | None = None
    save_ckpt_format: str | None = None
    init_model_with_meta_device: bool | None = None
    data_parallel_sharding_strategy: str | None = None
    average_in_collective: bool | None = None
    cross_entropy_fusion_impl: str | None = None
    use_precision_aware_optimizer: bool | None = None
    check_for_nan_in_grad: bool | None = None
    log_every_n_steps: int | None = None
    use_transformer_engine_full_layer_spec: bool | None = None
    enable_checkpointing: bool | None = None
    cross_entropy_loss_fusion: bool | None = None
    fp8_param_gather: bool | None = None
    hidden_dropout: float | None = None


@dataclass(frozen=True)
class Job:
    model: Model
    num_nodes: int
    gpus_per_node: int
    global_batch_size: int
    seq_length: int
    precision: str = "bf16"  # one of PRECISIONS, or fp32
    grad_reduce_in_fp32: bool = False
    link_gbps: float | None = None  # where the user knows better than the hardware table
    memory_check: bool = True  # False: the user knows better than the estimate
    gpu: str = "auto"
    recipe: str = ""  # the name of our recipe; empty for any other
    variants: tuple[Variant, ...] = ()
    published_seq_length: int | None = None  # what the variants were measured at
    deferral_limit: int | None = None  # NVIDIA's, where its recipe defers the embedding's weight gradient
    samples_per_gpu: float | None = None  # set where the global batch follows the GPU count
    model_seq_length: int | None = None  # None: the same as the data's
    adapters: bool = False  # LoRA and its kin: most weights are frozen
    ragged_batches: bool = False  # the data pads each batch to its own length
    te_layers: bool = True  # False with Megatron's local layer spec
    synthetic_data: bool = False
    saves: bool = False  # one of our recipes that writes checkpoints, and resumes from them
    restores: bool = False  # it starts from another checkpoint's weights
    run_dir: str | None = None  # dir/name, on the cluster
    pinned: tuple[str, ...] = ()  # the keys that the user set, which win over a run's record
    deterministic: bool = False
    startup_timeout_s: int = 1800
    rehearsal: bool = False
    emulated: bool = False  # a rehearsal on the emulated GPU, with the GPU job's own layers and settings
    launcher: str | None = None  # "torchrun", where that is known
    knobs: Knobs = field(default_factory=Knobs)

    @property
    def gpus(self) -> int:
        return self.num_nodes * self.gpus_per_node

    @property
    def fp8(self) -> bool:
        return self.precision in ("fp8", "mxfp8")

    @property
    def without_gpu(self) -> bool:
        """Whether this is a plain rehearsal, which turns off all that needs a GPU."""
        return self.rehearsal and not self.emulated

    @property
    def writes_checkpoints(self) -> bool:
        return self.saves or bool(self.knobs.enable_checkpointing)

    @property
    def distributed_optimizer(self) -> bool:
        return self.knobs.use_distributed_optimizer is not False

    def on_nodes(self, num_nodes: int, gpus_per_node: int | None = None) -> "Job":
        """The same job at another size. A global batch that is not pinned follows the GPU count."""
        resized = replace(self, num_nodes=num_nodes, gpus_per_node=gpus_per_node or self.gpus_per_node)
        if self.samples_per_gpu is None:
            return resized
        return replace(resized, global_batch_size=max(1, round(self.samples_per_gpu * resized.gpus)))
