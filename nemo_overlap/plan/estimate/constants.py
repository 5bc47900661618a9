"""The time model's fitted constants. benchmarks/fit_time_model.py holds their priors and writes fitted.py."""

from typing import NamedTuple


class Constants(NamedTuple):
    # Shares of the dense peak that a large matmul sustains. The power limit sets them, so they go by generation.
    matmul: float  # up to Hopper, and any other
    matmul_blackwell: float
    matmul_blackwell_ultra: float
    fp8_matmul: float  # times the above, of the FP8 peak
    mxfp8_matmul: float  # times the FP8 rate
    # Shares of the bf16 peak that fused attention sustains on long sequences. Exponentials limit it on Blackwell.
    attention: float
    attention_blackwell: float
    attention_blackwell_ultra: float
    memory: float  # share of the memory bandwidth that norms, casts and activation functions reach
    operand_exposure: float  # share of a matmul's own memory traffic that its arithmetic does not hide
    launch_s: float  # host time for each kernel, with Python's
    tp_drag: float  # compute lost for each second of TP communication beside it
    drag: float  # the same for any other transfer
    straggling: float  # share of a step lost to the slowest GPU, for each doubling of the GPUs
