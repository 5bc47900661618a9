"""What stands in the way of context parallelism, in the model's config and in each attention module."""

from collections.abc import Iterator

from nemo_overlap.plan.estimate.context_choice import ulysses_degrees
from nemo_overlap.plan.findings import Finding, error, suggest, warning
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan
from nemo_overlap.plan.records.hardware import CPU, Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.rules import nemo_quirks

_COMM_TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p")
_WHOLE_SEQUENCE = ([-1, 0], [-1, -1])  # as window sizes
_LARGEST_HEAD = 256  # of PyTorch's flash attention on CUDA


def configured_context(job: Job, layout: Layout) -> ContextParallelPlan | None:
    """Decodes the model's `cp_comm_type`. Returns None if that is unset, or cannot run in this layout."""
    kind, sizes = job.config.cp_comm_type, job.config.hierarchical_context_parallel_sizes
    if kind is None or any(_comm_type_errors(job, layout)):
        return None
    if kind == "a2a":
        return ContextParallelPlan(layout.cp, ulysses=layout.cp)
    if kind == "a2a+p2p" and sizes:
        return ContextParallelPlan(layout.cp, ulysses=sizes[0])
    return ContextParallelPlan(layout.cp, all_gather=kind == "all_gather")


def comm_type_findings(job: Job, layout: Layout, request: Request) -> Iterator[Finding]:
    kind, sizes = job.config.cp_comm_type, job.config.hierarchical_context_parallel_sizes
    if kind == "a2a+p2p" and not (request.corrects or job.on_bridge):
        yield nemo_quirks.NO_HIERARCHICAL_GROUPS
    else:
        yield from _comm_type_errors(job, layout)
    if sizes and kind != "a2a+p2p":
        message = f"hierarchical_context_parallel_sizes={sizes} does nothing without cp_comm_type='a2a+p2p'. Remove it."
        yield warning("cp-hierarchy-missing", message)


def _comm_type_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    kind, sizes = job.config.cp_comm_type, job.config.hierarchical_context_parallel_sizes
    degrees = ulysses_degrees(job, layout)
    possible = [[size, layout.cp // size] for size in degrees]
    if isinstance(kind, list | tuple):
        message = "cp_comm_type is a list, which Megatron indexes from 1 and overruns at the last layer. Use a string."
        yield error("cp-comm-type", message)
    elif kind is not None and kind not in _COMM_TYPES:
        yield error("cp-comm-type", f"cp_comm_type={kind!r} is unknown. {suggest(str(kind), _COMM_TYPES)}")
    elif kind == "a2a" and layout.cp not in degrees:
        yield error(
            "cp-comm-type",
            f"With cp_comm_type='a2a', TP x CP = {layout.tp * layout.cp} must divide the {job.model.kv_heads} KV "
            f"groups. Use {'all_gather' if slides_window(job) else 'p2p'}, or lower cp.",
        )
    elif kind == "a2a+p2p" and not sizes:
        yield error(
            "cp-hierarchy-missing",
            "cp_comm_type='a2a+p2p' has no hierarchical_context_parallel_sizes, so attention would silently cover "
            f"only the local shard. Set them to one of {possible}, or use cp_algorithm=hybrid in its place.",
        )
    elif kind == "a2a+p2p" and not (isinstance(sizes, list | tuple) and list(sizes) in possible):
        yield error(
            "cp-hierarchy-missing",
            f"hierarchical_context_parallel_sizes={sizes} must be [all-to-all, ring] with product CP = {layout.cp}, "
            f"and TP {layout.tp} x the first must divide the {job.model.kv_heads} KV groups. Choose from {possible}.",
        )


def own_attention_obstacle(job: Job, gpu: Gpu, layout: Layout) -> str | None:
    """Says what our attention module cannot do in this job, and the way out."""
    config, head_dim = job.config, job.model.head_dim
    if dropout := config.attention_dropout:
        return f"has no dropout, and attention_dropout is {dropout}. Set that to 0"
    if window := config.window_size:
        return f"has only the causal mask, and window_size is {window}. Remove that"
    if config.multi_latent_attention:
        return "has no latent attention. Use another model"
    if layout.cuda_graphs:
        return "has never been captured in a CUDA graph. Set cuda_graphs=false"
    if gpu is CPU:
        return None
    if gpu.capability < (8, 0):
        return f"needs compute capability 8.0, which {gpu.key} lacks. Use a newer GPU"
    if job.precision == "fp32":
        return "computes in 16 bits on a GPU, and the job is in fp32. Use bf16"
    if head_dim % 8 or head_dim > _LARGEST_HEAD:
        return f"needs heads of a multiple of 8 channels, up to {_LARGEST_HEAD}, not {head_dim}. Change kv_channels"
    return None


def slides_window(job: Job) -> bool:
    window = job.config.window_size
    return bool(window) and window not in _WHOLE_SEQUENCE


def algorithm_error(job: Job, layout: Layout, context: ContextParallelPlan) -> Finding | None:
    """Holds the algorithm against the kinds of attention for which Transformer Engine lacks some."""
    if context.size == 1 or context.own_attention:
        return None
    has_ring = context.ring > 1 and not context.all_gather
    if has_ring and slides_window(job):
        kind = "a2a" if layout.cp in ulysses_degrees(job, layout) else "all_gather"
        cause = f"slides a window (window_size={job.config.window_size}) in no ring"
    elif not has_ring and job.config.multi_latent_attention:
        kind, cause = "p2p", "runs latent attention only in a ring"
    else:
        return None
    way_out = f"Set model.config.cp_comm_type={kind!r}, with no cp_algorithm or ulysses; or set cp=1."
    if job.recipe and slides_window(job) and job.config.cp_comm_type is None:  # keys come before an override
        way_out = f"Set cp={max(ulysses_degrees(job, layout))} cp_algorithm=ulysses, with no ulysses."
        if kind == "all_gather":
            way_out += " For a larger cp, override model.config.cp_comm_type='all_gather' in the recipe."
    return error("cp-attention", f"At CP {layout.cp}, Transformer Engine {cause}. {way_out}")


def backend_errors(job: Job, context: ContextParallelPlan) -> Iterator[Finding]:
    backend = job.config.attention_backend
    if backend == "local" or (backend == "unfused" and not context.own_attention):
        yield error(
            "cp-attention",
            f"attention_backend={backend} forces an attention that has no context parallelism, and CP is "
            f"{context.size}. Set model.config.attention_backend to auto, or cp=1.",
        )
