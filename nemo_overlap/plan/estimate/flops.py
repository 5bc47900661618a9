"""The arithmetic that a model needs, whatever its layout."""

from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.model import Model


def model_flops_per_token(model: Model, seq_length: int) -> float:
    """Returns the numerator of MFU: a token's FLOPs forward and backward, with causal attention and no recompute."""
    scores = model.mean_keys(seq_length) * (model.query_width + model.output_width)  # two products
    layers, outputs = model.layers + model.prediction_layers, 1 + model.prediction_layers
    weights = model.layer_parameters(model.experts_per_token) + outputs * model.vocab * model.hidden
    return 6.0 * (weights + layers * scores)


def output_in_layers(model: Model, seq_length: int) -> float:
    """Returns how many layers do as much arithmetic as all that follows the last."""
    output = model.vocab * model.hidden
    layers, outputs = model.layers + model.prediction_layers, 1 + model.prediction_layers
    layer = (model_flops_per_token(model, seq_length) / 6 - outputs * output) / layers
    return outputs * output / layer + model.prediction_layers


def peak_tflops(job: Job, gpu: Gpu) -> float | None:
    """Returns the dense peak of the precision in use, where the hardware table has one."""
    if job.precision in ("fp32", "nvfp4"):
        return None
    return gpu.fp8_tflops if job.fp8 else gpu.bf16_tflops
