"""Whether Megatron can run a layout at all. Every finding here is an error."""

from collections.abc import Iterator
from math import gcd

from nemo_overlap.plan.estimate.stages import expert_replicas
from nemo_overlap.plan.findings import Finding, error
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.rules.pipeline_split import divisors_in_words, split_errors
from nemo_overlap.plan.rules.quantised import shape_errors
from nemo_overlap.plan.rules.recompute import recompute_errors


def layout_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    yield from _tensor_errors(job, layout)
    yield from _pipeline_errors(job, layout)
    yield from _expert_errors(job, layout)
    yield from _batch_errors(job, layout)
    yield from _memory_saver_errors(job, layout)
    if job.quantised and job.te_layers:
        yield from shape_errors(job, layout)
    yield from _optimizer_errors(job, layout)


def is_valid(job: Job, layout: Layout) -> bool:
    return next(layout_errors(job, layout), None) is None


def _tensor_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    model, tp, cp = job.model, layout.tp, layout.cp
    if model.heads % tp or model.kv_heads % tp:
        largest = gcd(model.heads, model.kv_heads, model.vocab, model.ffn, layout.gpus)
        yield error(
            "heads-by-tp",
            f"TP {tp} must divide the {model.heads} attention heads and the {model.kv_heads} KV groups. "
            f"On {layout.gpus} GPUs, choose tp from {divisors_in_words(largest)}.",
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
    yield from split_errors(job, layout)


def _expert_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    experts, ep = job.model.experts, layout.ep
    if not experts and ep > 1:
        yield error("experts-by-ep", f"EP {ep} needs experts, and this model has none. Set ep=1.")
    elif experts % ep:
        way_out = f"On {layout.gpus} GPUs, choose ep from {divisors_in_words(gcd(experts, layout.gpus))}."
        yield error("experts-by-ep", f"EP {ep} must divide the {experts} experts. {way_out}")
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


def _optimizer_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    instances = layout.optimizer_instances
    if instances == 1:
        return
    replicas = gcd(layout.replicas, expert_replicas(layout))
    if replicas % instances:
        of_experts = f", and the {expert_replicas(layout)} replicas of each expert" if job.model.experts else ""
        yield error(
            "optimizer-instances",
            f"optimizer_instances={instances} must divide DP x CP = "
            f"{layout.replicas}{of_experts}. Choose from {divisors_in_words(replicas)}.",
        )


def _memory_saver_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    recomputes = layout.recompute != "none"
    yield from recompute_errors(job, layout)
    if layout.offload_layers and (layout.pp > 1 or recomputes or layout.offload_layers >= job.model.layers):
        yield error(
            "offload-conflict",
            f"Offloading {layout.offload_layers} layers needs PP 1 (it is {layout.pp}), no recompute (it is "
            f"{layout.recompute}) and fewer than the model's {job.model.layers} layers. Change offload_layers.",
        )
    if layout.offload_layers and job.model.experts and job.config.moe_aux_loss_coeff != 0:
        yield error(
            "offload-conflict",
            "The router's balancing loss saves a tensor that no backward pass reads, and Transformer Engine's offload "
            "fails on it in the second micro-batch. Set offload_layers=0, and use recompute_layers.",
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
