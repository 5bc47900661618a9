"""The arithmetic that a model needs, whatever its layout."""

from nemo_overlap.plan.records.hardware import Gpu
from nemo_overlap.plan.records.job import Job, Model


def model_flops_per_token(model: Model, seq_length: int) -> float:
    """Returns the numerator of MFU: a token's FLOPs forward and backward, with causal attention and no recompute."""
    weights = model.attention_parameters + model.mlp_parameters * max(model.experts_per_token, 1)
    scores = seq_length * model.heads * model.head_dim  # two products, each over half of the sequence
    return 6.0 * (model.layers * (weights + scores) + model.vocab * model.hidden)


def peak_tflops(job: Job, gpu: Gpu) -> float | None:
    """Returns the dense peak of the precision in use, where the hardware table has one."""
    if job.precision == "fp32":
        return None
    return gpu.fp8_tflops if job.fp8 else gpu.bf16_tflops
