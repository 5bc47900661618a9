"""Repairs to how Megatron reduces gradients. Each touches only the objects of the model being trained."""

import copy
from typing import Any

from megatron.core.utils import get_attr_wrapped_model

from nemo_overlap.plan.findings import JobError, error


def hold_deferred_bucket(last_chunk: Any) -> None:
    """Makes deferred embedding gradients exact under `overlap_grad_reduce`.

    Megatron starts reducing the output weight's bucket when the last backward pass ends, and only afterwards adds the
    deferred part, which each rank then keeps to itself. So that bucket waits for `finish_grad_sync`, which the
    schedule calls after the drain. Every other bucket overlaps as before. `last_chunk` is Megatron's DDP wrapper.
    """
    model = get_attr_wrapped_model(last_chunk, "post_process", return_model_obj=True)
    if not model.post_process:
        return
    group = getattr(last_chunk, "param_to_bucket_group", {}).get(model.output_layer.weight)
    if group is None:
        message = "Cannot find the output layer's gradient bucket. Set defer_embedding_wgrad_compute=False."
        raise JobError(error("deferral-not-exact", message))
    if "start_grad_sync" in vars(group):  # a second fit of the same model
        return
    start, finish = group.start_grad_sync, group.finish_grad_sync

    def start_and_finish(**options: Any) -> None:
        start(**options)
        finish(**options)

    group.start_grad_sync = lambda **_: None
    group.finish_grad_sync = start_and_finish


def align_gradient_reduction(chunks: Any) -> None:
    """Lets the interleaved schedule start each chunk's reduction on all stages at once, as Megatron-LM does.

    NeMo means to do this, but asks the DDP config for `align_grad_reduce`, a field that it does not have.
    """
    starters = [chunk.module.start_grad_sync for chunk in chunks]
    for chunk in chunks:
        chunk.config.grad_sync_func = chunk.config.grad_sync_func or starters


def average_fsdp_gradients(chunk: Any) -> None:
    """Has the collectives average FSDP's gradients. Asked for in the config, that crashes FSDP as it is built.

    Otherwise Megatron scales the gradient that it has accumulated, in place of the one that it is about to add. Each
    bf16 micro-batch would then count DP times as much as the one before it.
    """
    buffers = chunk.module.param_and_grad_buffer
    averaging = copy.copy(buffers.ddp_config)
    averaging.average_in_collective = True
    gradients = [each for group in buffers.parameter_groups for each in (group.main_grad_buffer, group.hsdp_gbuf)]
    if buffers.gradient_scaling_factor is None:  # the loss is divided by the tokens later, and wants sums
        return
    for owner in (buffers, *filter(None, gradients)):
        owner.ddp_config = averaging


def order_fsdp_reductions(chunk: Any) -> None:
    """Has every rank reduce FSDP's buckets in the same order.

    Megatron takes the last weights of a backward pass from a set, whose order differs between processes. Where those
    lie in several buckets, as GPT-3's two embeddings do, the ranks' collectives would not match.
    """
    pipeline = chunk.module.module.grad_reduce_pipeline
    if "reduce_gradients" in vars(pipeline):  # a second fit of the same model
        return
    reduce, bucket_of = pipeline.reduce_gradients, pipeline.buffer.param_to_param_group
    pipeline.reduce_gradients = lambda weights, **options: reduce(sorted(weights, key=bucket_of.get), **options)
