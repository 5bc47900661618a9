"""Written by benchmarks/fit_time_model.py. Run it again after any change to the time model."""

from nemo_overlap.plan.estimate.constants import Constants, Measured

FITTED = Constants(
    matmul_ampere=0.923,
    matmul_hopper=0.78,
    matmul_blackwell=0.654,
    matmul_blackwell_ultra=0.843,
    fp8_matmul=0.918,
    mxfp8_matmul=0.948,
    attention=0.73,
    memory=0.642,
    operand_exposure=0.45,
    idle_outputs=319000.0,
    loss_bytes=33.5,
    launch_s=5.95e-05,
    grace_launch_s=8.73e-05,
    drag=0.113,
    tp_drag=0.381,
    straggling=0.0033,
    fsdp_straggling=1.97,
    sorting_bytes=33.2,
    all_to_all=0.865,
    routing_launches=52.3,
    grouped_launch=0.489,
    imbalance=0.2,
)

DENSE = Measured(
    runs=224,
    median_error=0.038,
    p90_error=0.084,
    gpus=("a100", "b200", "b300", "gb200", "gb300", "h100", "h200"),
    hidden=(4096, 18432),
    seq_length=(2048, 8192),
)
WITH_EXPERTS = Measured(
    runs=122,
    median_error=0.145,
    p90_error=0.537,
    gpus=("b200", "b300", "gb200", "gb300", "h100"),
    hidden=(2880, 7168),
    seq_length=(4096, 131072),
)
