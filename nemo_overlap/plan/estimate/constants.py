"""The time model's fitted constants. benchmarks/fit_time_model.py holds their priors and writes fitted.py."""

from typing import NamedTuple


class Constants(NamedTuple):
    # Shares of the dense peak that a large matmul sustains. The power limit sets them, so they go by generation.
    matmul_ampere: float
    matmul_hopper: float  # and any generation that has no constant of its own
    matmul_blackwell: float
    matmul_blackwell_ultra: float
    fp8_matmul: float  # times the above, of the FP8 peak
    mxfp8_matmul: float  # times the FP8 rate
    attention: float  # times the bf16 rate, for fused attention on long sequences
    memory: float  # share of the memory bandwidth that norms, casts and activation functions reach
    operand_exposure: float  # share of a matmul's own memory traffic that its arithmetic does not hide
    idle_outputs: float  # elements that a matmul's last wave of blocks leaves unfilled, which small ones feel
    loss_bytes: float  # memory traffic of the cross-entropy, for each logit
    launch_s: float  # host time for each kernel, with Python's
    grace_launch_s: float  # the same on a Grace CPU
    drag: float  # compute lost for each second of a transfer beside it, which takes SMs and memory bandwidth
    tp_drag: float  # the same for TP, whose overlap also cuts each matmul into smaller ones
    straggling: float  # share of a step lost to the slowest GPU, for each doubling of the GPUs
    fsdp_straggling: float  # times that under FSDP, whose ranks wait for each other in every layer
    # Of experts.
    sorting_bytes: float  # memory traffic for each element that is sorted by rank and by expert, there and back
    all_to_all: float  # share of the rate of a ring collective that their exchange reaches
    routing_launches: float  # host time of the router and the dispatcher, in launches
    grouped_launch: float  # the same for one matmul of a grouped call
    imbalance: float  # on real text, the extra tokens of the busier of two EP ranks


class Measured(NamedTuple):
    """The published runs of one class of models."""

    runs: int
    # Of tokens a second, where each run is predicted by a fit without any run of its model.
    median_error: float
    p90_error: float
    gpus: tuple[str, ...]
    hidden: tuple[int, int]  # the least and the most
    seq_length: tuple[int, int]
