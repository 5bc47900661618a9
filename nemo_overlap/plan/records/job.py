"""What is to be trained: everything that is fixed at submission, whichever GPU the job lands on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

from nemo_overlap.plan.parsing.values import boolean, choice, count, non_negative, positive
from nemo_overlap.plan.records.hardware import FP8, Precision, gpu_key
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.setting import REQUIRED, Setting, Target, declares_settings, setting

MAX_GPUS = 1024**2
SIZE = count(1, MAX_GPUS)
FULL_PRECISION: Precision = "fp32"  # of a plain rehearsal, or of another recipe; no key names it


@dataclass(frozen=True)
class Variant:
    """A layout that NVIDIA measured, with the run that it was measured in."""

    gpu: str
    precision: Precision
    gpus: int
    global_batch_size: int
    source: str
    layout: Pins  # the settings of Layout that the source states


@declares_settings
@dataclass(frozen=True)
class Job:
    model: Model
    num_nodes: Setting[int] = setting(
        REQUIRED, SIZE, to=("trainer",), doc="Nodes", when_unset="The executor's; else by the recipe's GPU count"
    )
    gpus_per_node: Setting[int] = setting(
        REQUIRED,
        count(1, 1024),
        to=(Target("trainer", "devices"),),
        name="num_gpus_per_node",
        doc="GPUs on each node",
        when_unset="The executor's; else the GPU's usual number",
    )
    global_batch_size: Setting[int] = setting(
        REQUIRED,
        count(1, 2**30),
        to=("data",),
        kept="mathematics",
        doc="Samples in a step",
        when_unset="The recipe's, scaled by the GPU count",
    )
    seq_length: Setting[int] = setting(
        REQUIRED, count(1, 2**26), kept="mathematics", doc="Tokens in a sample", when_unset="The recipe's"
    )
    precision: Setting[Precision] = setting(
        "bf16",
        choice(*(each for each in get_args(Precision) if each != FULL_PRECISION)),
        kept="mathematics",
        doc="`bf16`, `fp16`, `fp8` (delayed scaling), `fp8_current`, `fp8_block`, `mxfp8` or `nvfp4`",
    )
    grad_reduce_in_fp32: Setting[bool] = setting(
        False, boolean, kept="mathematics", doc="Gradients in fp32, which takes memory that NVIDIA's layouts may lack"
    )
    gpu: Setting[str] = setting(
        "auto", gpu_key, doc="A key such as `h100`, or the name that `nvidia-smi` prints. With `auto` the node decides"
    )
    link_gbps: Setting[float | None] = setting(
        None, positive, callback=True, doc="The network's rate for each GPU", when_unset="The hardware table's"
    )
    memory_check: Setting[bool] = setting(
        True, boolean, callback=True, doc="`false` lets a job run that is estimated not to fit"
    )
    spare_memory_gib: Setting[float | None] = setting(
        None, non_negative, doc="GPU memory that the plan leaves unused", when_unset="None, unless the run saves"
    )
    deterministic: Setting[bool] = setting(False, boolean, doc="Make the run repeatable to the bit, at a cost in speed")
    startup_timeout_s: Setting[int] = setting(
        1800, count(1, 86_400), doc="Seconds that ranks wait for each other until training runs"
    )
    rehearsal: Setting[bool] = setting(
        False, boolean, name="rehearse", doc="Train a small model of the recipe on the CPU"
    )
    emulated: Setting[bool] = setting(
        False,
        boolean,
        name="emulate",
        doc="Compute on the emulated GPU, through Transformer Engine's layers: at full size, or with `rehearse` small",
    )
    full_size: bool = False  # a rehearsal that keeps the model as it is, which is what `emulate` alone asks for
    searches: bool = False  # its layout is the planner's to choose, though it has no variants
    own_layout: dict[str, Any] | None = None  # of a recipe that is not ours, which a search has to beat
    kept_layout: list[str] | None = None  # the settings that no advice may change in such a recipe

    framework: Literal["nemo", "bridge"] = "nemo"  # what trains it: NeMo 2, or Megatron-Bridge

    # From one of our recipes.
    recipe: str = ""  # its name; empty for any other
    hf_config: dict[str, Any] | None = None  # of hf_model_perf on Bridge, where no saved recipe brings it to the node
    variants: tuple[Variant, ...] = ()
    published_seq_length: int | None = None  # what the variants were measured at
    recipe_lr: float | None = None  # its peak learning rate, for training from scratch
    deferral_limit: int | None = None  # NVIDIA's, where its recipe defers the embedding's weight gradient
    samples_per_gpu: float | None = None  # set where the global batch follows the GPU count
    saves: bool = False  # it writes checkpoints, and resumes from them
    restores: bool = False  # it starts from another checkpoint's weights

    # From a resumed run's record: what it has trained, less what its steps would come to at today's batch.
    extra_samples: int = 0
    extra_tokens: int = 0

    # From the framework's configs, and the executor.
    model_seq_length: int | None = None  # None: the same as the data's
    adapters: bool = False  # LoRA and its kin: most weights are frozen
    adapter_rank: int = 0  # of plain LoRA, the one kind that is estimated
    adapted_linears: list[str] | None = None  # its targets, by their names in Megatron
    ragged_batches: bool = False  # the data pads each batch to its own length
    te_layers: bool = True  # False with Megatron's local layer spec
    megatron_ddp: bool = True  # False with PyTorch's, which has none of the overlap settings
    synthetic_data: bool = False
    run_dir: str | None = None  # dir/name, on the cluster
    launcher: str | None = None  # "torchrun", where that is known
    config: ObservedConfig = field(default_factory=ObservedConfig)

    @property
    def gpus(self) -> int:
        return self.num_nodes * self.gpus_per_node

    @property
    def on_bridge(self) -> bool:
        return self.framework == "bridge"

    @property
    def fp8(self) -> bool:
        return self.precision in FP8

    @property
    def quantised(self) -> bool:
        """Whether the linear layers compute in fewer than 16 bits."""
        return self.fp8 or self.precision == "nvfp4"

    @property
    def plans_schedule(self) -> bool:
        """Whether the plan chooses the schedule. Another recipe has its own, as has a job saved without `recipe_lr`."""
        return self.recipe_lr is not None

    @property
    def without_gpu(self) -> bool:
        """Whether this is a plain rehearsal, which turns off all that needs a GPU."""
        return self.rehearsal and not self.emulated

    @property
    def is_modelled(self) -> bool:
        """Whether the planner's formulas describe this job."""
        return self.model.is_standard_transformer and (not self.adapters or self.adapter_rank > 0)

    @property
    def writes_checkpoints(self) -> bool:
        return self.saves or bool(self.config.enable_checkpointing)

    @property
    def distributed_optimizer(self) -> bool:
        return self.config.use_distributed_optimizer is not False

    @cached_property
    def all_dense(self) -> "Job":
        """The job whose layers are all like this one's dense layers, which is how those are estimated."""
        return replace(self, model=self.model.all_dense())

    def configured_with(self, values: Pins) -> "Job":
        """Returns the job as it will be once these settings are written to its configs."""
        return replace(self, config=values.laid_over(self.config))

    def on_nodes(self, num_nodes: int, gpus_per_node: int | None = None) -> "Job":
        """Returns the same job at another size. A global batch that is not pinned follows the GPU count."""
        resized = replace(self, num_nodes=num_nodes, gpus_per_node=gpus_per_node or self.gpus_per_node)
        if self.samples_per_gpu is None:
            return resized
        return replace(resized, global_batch_size=max(1, round(self.samples_per_gpu * resized.gpus)))
