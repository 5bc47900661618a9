"""Runs Megatron's expert overlap under NeMo, whose forward step cannot return the schedule plan that it needs."""

from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.fine_grained_callables import TransformerLayerNode

from nemo_overlap.plan.findings import JobError, error


def switch(chunks: Any, on: bool) -> None:
    """Sets Megatron's flag in the built model. A config that is built with it fails, as it does not yet know EP."""
    for chunk in chunks:
        core_model(chunk).config.overlap_moe_expert_parallel_comm = on


def core_model(chunk: Any) -> Any:
    """Finds Megatron's model inside its wrappers, each of which hands on the attributes of the next."""
    model = next((module for module in chunk.modules() if isinstance(module, GPTModel)), None)
    if model is None or type(model).forward is not GPTModel.forward:
        message = "ep_overlap=True runs the layers of Megatron's GPTModel, and this model has another forward pass."
        raise JobError(error("ep-overlap-model", f"{message} Set ep_overlap=False."))
    return model


def with_schedule_plans(forward_step: Any, chunks: Any) -> Any:
    """Wraps NeMo's forward step. Its data step, its callbacks and its loss stay in use."""
    owners = {core_model(chunk): chunk for chunk in chunks}

    def step(data: Any, model: Any, return_schedule_plan: bool = False) -> Any:
        if not return_schedule_plan:
            return forward_step(data, model)
        model.forward = model.build_schedule_plan  # it takes the same arguments
        try:
            plan, loss = forward_step(data, owners[model])
        finally:
            del model.forward
        if model.config.num_moe_experts == model.config.expert_model_parallel_size:
            _keep_experts_input(plan)
        _free_as_the_backward_pass_goes(plan)
        return plan, loss

    return step


def _keep_experts_input(plan: Any) -> None:
    """A lone expert's tokens need no sorting, so its backward pass reads the very tensor that Megatron would free."""
    for index in range(plan.num_layers()):
        plan.get_layer(index).mlp.free_input = False


def _free_as_the_backward_pass_goes(plan: Any) -> None:
    for index in range(plan.num_layers()):
        for node in vars(plan.get_layer(index)).values():
            if type(node) is TransformerLayerNode:
                node.__class__ = _FreeingNode


class _FreeingNode(TransformerLayerNode):
    """Megatron's node keeps its tensors and their gradients until the whole chunk is done, which doubles the peak."""

    def _backward(self, *output_grad: Any) -> Any:
        gradients = super()._backward(*output_grad)
        for tensor in filter(torch.is_tensor, self.inputs):
            tensor.record_stream(self.stream)  # the other stream made it, and must not reuse it while this one reads
        self.inputs: Any = None
        self.output: Any = None
        return gradients
