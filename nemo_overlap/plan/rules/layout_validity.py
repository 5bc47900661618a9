"""Whether Megatron can run a layout at all. Every finding here is an error."""

from collections.abc import Iterator

from nemo_overlap.plan.findings import Finding, error
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout


def layout_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    yield from _tensor_errors(job, layout)
    yield from _pipeline_errors(job, layout)
    yield from _expert_errors(job, layout)
    yield from _batch_errors(job, layout)
    yield from _memory_saver_errors(job, layout)


def is_valid(job: Job, layout: Layout) -> bool:
    return next(layout_errors(job, layout), None) is None


def _divisors(number: int, largest: int = 64) -> str:
    return ", ".join(str(d) for d in range(1, min(number, largest) + 1) if number % d == 0)


def _tensor_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    model, tp, cp = job.model, layout.tp, layout.cp
    if model.heads % tp or model.kv_heads % tp:
        yield error(
            "heads-by-tp",
            f"TP {tp} must divide the {model.heads} attention heads and the {model.kv_heads} KV groups. "
            f"Choose tp from {_divisors(model.kv_heads)}.",
        )
    elif model.vocab % tp or model.ffn % (layout.etp if model.experts else tp):
        yield error(
            "width-by-tp",
            f"TP {tp} (ETP {layout.etp} for experts) must divide the MLP width {model.ffn} and the vocabulary "
            f"{model.vocab}. Choose a tp that divides both.",
        )
    if cp > 1 and job.seq_length % (2 * cp):
        yield error(
            "sequence-by-cp",
            f"Sequence length {job.seq_length} must divide by 2 x CP = {2 * cp}, for the balanced causal split. "
            "Change seq_length or cp.",
        )
    elif layout.sequence_parallel and job.seq_length % (tp * cp):
        yield error(
            "sequence-by-tp",
            f"With sequence parallelism, sequence length {job.seq_length} must divide by TP x CP = {tp * cp}. "
            "Change seq_length, tp or cp.",
        )


def _pipeline_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    pp, vp = layout.pp, layout.vp
    if vp > 1 and pp == 1:
        yield error("vp-without-pp", f"VP {vp} interleaves a pipeline, but PP is 1. Set vp=1, or pp above 1.")
        return
    if layout.fsdp and pp > 1:
        yield error("fsdp-with-pp", f"FSDP does not run in a pipeline, but PP is {pp}. Set pp=1 or fsdp=false.")
    if layout.pipeline_layout is not None:
        return  # Megatron checks a hand-written layout itself, layer by layer
    ends = [n for n in (layout.first_stage_layers, layout.last_stage_layers) if n]
    if ends:
        middle_layers, middle_stages = job.model.layers - sum(ends), pp - len(ends)
        middle_fits = middle_layers % (middle_stages * vp) == 0 if middle_stages > 0 else middle_layers == 0
        if not middle_fits or middle_layers < 0 or any(n % vp for n in ends):
            yield error(
                "layers-by-pipeline",
                f"End stages of {ends} layers leave {middle_layers} for {middle_stages} other stages, and every stage "
                f"must divide by VP {vp}. Change the end stages, pp or vp.",
            )
    elif (slots := layout.pipeline_slots(job)) % (pp * vp):
        counted = f" ({job.model.layers}, with the embedding or the loss counted)" if slots > job.model.layers else ""
        yield error(
            "layers-by-pipeline",
            f"{slots} layers{counted} must divide by PP x VP = {pp} x {vp} = {pp * vp}. "
            f"Make pp x vp one of {_divisors(slots, 128)}.",
        )


def _expert_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    experts, ep = job.model.experts, layout.ep
    if not experts and ep > 1:
        yield error("experts-by-ep", f"EP {ep} needs experts, and this model has none. Set ep=1.")
    elif experts % ep:
        yield error("experts-by-ep", f"EP {ep} must divide the {experts} experts. Choose ep from {_divisors(experts)}.")
    # Megatron builds the expert groups for every model; with ETP = TP and EP 1 they follow from the other rule.
    elif (ep, layout.etp) != (1, layout.tp) and layout.gpus % (size := layout.etp * ep * layout.pp):
        yield error(
            "gpus-by-experts",
            f"{layout.gpus} GPUs must divide by ETP x EP x PP = {layout.etp} x {ep} x {layout.pp} = {size}. "
            "Change one of them, or num_nodes.",
        )
    if layout.fsdp and ep > 1:
        yield error("fsdp-with-experts", f"Megatron's FSDP cannot spread experts, and EP is {ep}. Set fsdp=false.")
    if experts and layout.tp > 1 and not layout.sequence_parallel:
        yield error(
            "experts-need-sequence-parallel",
            f"Megatron trains experts at TP {layout.tp} only with sequence parallelism. Set sequence_parallel=true.",
        )


def _batch_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    tp, pp, cp = layout.tp, layout.pp, layout.cp
    if layout.gpus % (tp * pp * cp):
        yield error(
            "gpus-by-layout",
            f"{layout.gpus} GPUs ({job.num_nodes} nodes x {job.gpus_per_node}) must divide by TP x PP x CP = "
            f"{tp} x {pp} x {cp} = {tp * pp * cp}. Change one of them, or num_nodes.",
        )
        return
    step = layout.micro_batch_size * layout.dp
    if job.global_batch_size % step:
        yield error(
            "batch-by-dp",
            f"Global batch {job.global_batch_size} must divide by micro-batch x DP = {layout.micro_batch_size} x "
            f"{layout.dp} = {step}. Make global_batch_size a multiple of {step}.",
        )
    elif layout.interleaved:
        count, group = layout.micro_batches(job), job.config.microbatch_group_size_per_vp_stage or pp
        if not pp <= group <= count or 0 < count % group < pp:
            yield error(
                "micro-batches-by-schedule",
                f"The interleaved schedule runs {count} micro-batches in groups of {group}; every group, the last "
                f"too, needs at least PP = {pp}. Make global_batch_size a multiple of {step * max(group, pp)}, "
                "or set vp=1.",
            )


def _memory_saver_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    recomputes = layout.recompute != "none"
    if (layout.recompute == "full") != (layout.recompute_layers > 0):
        yield error(
            "recompute-layers",
            f"recompute={layout.recompute} contradicts recompute_layers={layout.recompute_layers}: "
            "only recompute=full counts layers, and it needs at least one. Drop one of the two.",
        )
    if layout.offload_layers and (layout.pp > 1 or recomputes or layout.offload_layers >= job.model.layers):
        yield error(
            "offload-conflict",
            f"Offloading {layout.offload_layers} layers needs PP 1 (it is {layout.pp}), no recompute (it is "
            f"{layout.recompute}) and fewer than the model's {job.model.layers} layers. Change offload_layers.",
        )
    if not layout.cuda_graphs:
        return
    others = {"recompute": recomputes, "offload": layout.offload_layers, "FSDP": layout.fsdp}
    if clashes := [name for name, on in others.items() if on]:
        yield error(
            "cuda-graphs-conflict", f"CUDA graphs do not run with {' or '.join(clashes)}. Set cuda_graphs=false."
        )
    if job.model.experts and not job.config.moe_pad_expert_input_to_capacity:
        yield error(
            "cuda-graphs-conflict",
            "A CUDA graph needs fixed shapes, and experts get a different number of tokens each step. "
            "Set token_dropping=true, which changes the training, or cuda_graphs=false.",
        )
