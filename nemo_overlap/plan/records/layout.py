"""How a job is spread over its GPUs: the part of a plan that a GPU's variant chooses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Literal, ParamSpec, get_args

from nemo_overlap.plan.parsing.pipeline_split import EVEN, layers_of_chunks, pipeline_split
from nemo_overlap.plan.parsing.recompute_modules import NO_MODULES, recompute_modules
from nemo_overlap.plan.parsing.values import boolean, choice, count
from nemo_overlap.plan.records.job import SIZE, Job
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.setting import Setting, Target, declares_settings, setting

Recompute = Literal["none", "selective", "full"]
_Fields = ParamSpec("_Fields")
_CHOSEN = "The GPU's variant, or a search"
_AS_PUBLISHED = "The variant's"
_TO_FIT = "The variant's, or the least that fits"


def _size(field: str, doc: str) -> Setting[int]:
    return setting(1, SIZE, to=(Target("parallel", field),), kept="state", doc=doc, when_unset=_CHOSEN)


@declares_settings
@dataclass(frozen=True)
class Layout:
    gpus: int
    tp: Setting[int] = _size("tensor_model_parallel_size", "Tensor parallelism: ranks that share each layer")
    pp: Setting[int] = _size("pipeline_model_parallel_size", "Pipeline stages")
    vp: Setting[int] = _size("virtual_pipeline_model_parallel_size", "Model chunks on a stage; 1 does not interleave")
    cp: Setting[int] = _size("context_parallel_size", "Context parallelism: ranks that share each sequence")
    ep: Setting[int] = _size("expert_model_parallel_size", "Expert parallelism: ranks that share out the experts")
    etp: Setting[int] = _size("expert_tensor_parallel_size", "Tensor parallelism inside each expert")
    fsdp: Setting[bool] = setting(
        False,
        boolean,
        to=(Target("strategy", "fsdp"), Target("ddp", "use_megatron_fsdp")),
        kept="state",
        doc="Shard weights and gradients over the data-parallel ranks",
        when_unset=_CHOSEN,
    )
    optimizer_instances: Setting[int] = setting(
        1,
        SIZE,
        to=(Target("parallel", "num_distributed_optimizer_instances"),),
        kept="state",
        doc="Groups of replicas, each of which shards the optimizer's state, or under FSDP everything, by itself",
        when_unset="1, or one for each NVLink rack where that is predicted faster",
    )
    pipeline_split: Setting[str] = setting(
        EVEN,
        pipeline_split,
        to=(Target("parallel", "pipeline_model_parallel_layout"),),
        kept="state",
        doc="The layers of each model chunk: `auto`, `even`, or Megatron's layout string, which also sets `vp`",
        when_unset="`auto`, and `even` in a rehearsal",
    )
    micro_batch_size: Setting[int] = setting(
        1, SIZE, to=("data",), doc="Samples in one forward pass", when_unset=_CHOSEN
    )
    sequence_parallel: Setting[bool] = setting(
        False, boolean, to=("parallel",), doc="Split norms and dropout over the TP ranks", when_unset="On with TP"
    )
    recompute: Setting[Recompute] = setting(
        "none",
        choice(*get_args(Recompute)),
        to=(Target("model", "recompute_granularity"),),
        doc="Activation recompute: `none`, `selective` or `full`",
        when_unset=_TO_FIT,
    )
    recompute_modules: Setting[str] = setting(
        NO_MODULES,
        recompute_modules,
        to=("model",),
        kept="speed",
        doc="What selective recompute runs again in every layer, such as `mlp` or `layernorm+moe_act`",
        when_unset="The cheapest that fit, if those are faster than full recompute",
    )
    recompute_layers: Setting[int] = setting(
        0,
        count(0, 10_000),
        to=(Target("model", "recompute_num_layers"),),
        doc="Layers of each model chunk that are recomputed in full",
        when_unset=_TO_FIT,
    )
    offload_layers: Setting[int] = setting(
        0,
        count(0, 10_000),
        to=(Target("model", "cpu_offloading"), Target("model", "cpu_offloading_num_layers")),
        doc="Layers whose activations wait in the host's memory",
        when_unset=_TO_FIT,
    )
    cuda_graphs: Setting[bool] = setting(
        False,
        boolean,
        to=(Target("model", "cuda_graph_impl"), Target("model", "enable_cuda_graph")),
        doc="A CUDA graph for each layer",
        when_unset=_AS_PUBLISHED,
    )
    buffer_registration: Setting[bool] = setting(
        False,
        boolean,
        to=(Target("ddp", "nccl_ub"),),
        doc="Register the data-parallel buffers with NCCL",
        when_unset=_AS_PUBLISHED,
    )
    keep_fp8_transpose_cache: Setting[bool] = setting(False, to=("ddp",))
    embedding_as_layer: Setting[bool] = setting(
        False, to=(Target("parallel", "account_for_embedding_in_pipeline_split"),), kept="state"
    )
    loss_as_layer: Setting[bool] = setting(
        False, to=(Target("parallel", "account_for_loss_in_pipeline_split"),), kept="state"
    )
    # Only an override sets these, and a plan shows them only then.
    first_stage_layers: Setting[int | None] = setting(
        None, to=(Target("parallel", "num_layers_in_first_pipeline_stage"),), kept="state"
    )
    last_stage_layers: Setting[int | None] = setting(
        None, to=(Target("parallel", "num_layers_in_last_pipeline_stage"),), kept="state"
    )

    @property
    def dp(self) -> int:
        return max(1, self.gpus // (self.tp * self.pp * self.cp))

    @property
    def replicas(self) -> int:
        """Counts the ranks that hold the same weights, and so reduce gradients together."""
        return self.dp * self.cp

    @property
    def interleaved(self) -> bool:
        return self.pp > 1 and self.vp > 1

    @property
    def end_stages(self) -> list[int]:
        """Lists the numbers of layers that are stated for the first and the last stage."""
        return [layers for layers in (self.first_stage_layers, self.last_stage_layers) if layers]

    @property
    def stated_chunks(self) -> tuple[int, ...]:
        """Counts the layers of each chunk, where `pipeline_split` states them."""
        return () if self.pipeline_split == EVEN else layers_of_chunks(self.pipeline_split)

    def micro_batches(self, job: Job) -> int:
        return job.global_batch_size // (self.micro_batch_size * self.dp)

    def tokens_per_micro_batch(self, job: Job) -> int:
        """Counts them on one rank, before sequence parallelism splits them. A userbuffer has as many rows."""
        return job.seq_length * self.micro_batch_size // self.cp

    def pipeline_slots(self, job: Job) -> int:
        """Counts the layers, and the embedding and the loss where each takes a layer's place."""
        return job.model.layers + int(self.embedding_as_layer) + int(self.loss_as_layer)

    def layers_per_chunk(self, job: Job) -> int:
        """Counts those of the longest chunk."""
        return max(1, *self.stated_chunks or [self.pipeline_slots(job) // (self.pp * self.vp)])

    def __str__(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "CP": self.cp, "VP": self.vp, "EP": self.ep, "DP": self.dp}
        words = [f"{name}{size}" for name, size in sizes.items() if size > 1 or name == "DP"]
        if self.fsdp:
            words.append("FSDP")
        if self.optimizer_instances > 1:
            words.append(f"in {self.optimizer_instances} instances")
        if self.stated_chunks:
            words.append("uneven")
        return " ".join(words)


END_STAGES = (Layout.first_stage_layers, Layout.last_stage_layers)
MEMORY_SAVERS: tuple[Setting[Any], ...] = (
    *(Layout.recompute, Layout.recompute_modules, Layout.recompute_layers, Layout.offload_layers),
)


def states_stages(pins: Pins) -> bool:
    """Tells whether the pins say how many layers some stage has."""
    return pins[Layout.pipeline_split] != EVEN or any(pins[end] for end in END_STAGES)


def _typed_like(_: Callable[Concatenate[int, _Fields], Layout]) -> Callable[_Fields, Pins]:
    def pins(*args: _Fields.args, **values: _Fields.kwargs) -> Pins:
        return Pins.named(values)

    return pins


layout_pins = _typed_like(Layout)
"""`layout_pins(tp=4, pp=2)` pins just those two, and mypy checks them against the fields of Layout."""


def make_layout(job: Job, stated: Pins) -> Layout:
    """Makes a Layout of the `stated` settings, which are all Layout's, and fills in those that follow from them."""
    tp, pp, split, layers = stated[Layout.tp], stated[Layout.pp], stated[Layout.pipeline_split], job.model.layers
    chunks = () if split == EVEN else layers_of_chunks(split)
    vp = stated.get(Layout.vp) or (max(1, len(chunks) // pp) if pp > 1 else 1)
    ends_count = job.model.ends_count_as_layers and layers % (pp * vp) != 0 and not states_stages(stated)
    follows: dict[str, Any] = {
        Layout.vp.name: vp,
        Layout.etp.name: tp,
        Layout.sequence_parallel.name: tp > 1,
        Layout.embedding_as_layer.name: ends_count,
        Layout.loss_as_layer.name: ends_count,
    }
    if stated[Layout.recompute_layers]:
        follows[Layout.recompute.name] = "full"
    elif stated[Layout.recompute] == "full":
        slots = layers + 2 if ends_count else layers
        follows[Layout.recompute_layers.name] = max(1, *chunks or [slots // (pp * vp)])
    elif stated[Layout.recompute_modules] != NO_MODULES:
        follows[Layout.recompute.name] = "selective"
    elif stated[Layout.recompute] == "selective":
        follows[Layout.recompute_modules.name] = "core_attn"  # Megatron's default
    return Layout(job.gpus, **follows | stated.by_name)
