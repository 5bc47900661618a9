"""Written by benchmarks/fit_time_model.py. Run it again after any change to the time model."""

from nemo_overlap.plan.estimate.constants import Constants, Measured

FITTED = Constants(
    matmul_ampere=0.922,
    matmul_hopper=0.777,
    matmul_blackwell=0.653,
    matmul_blackwell_ultra=0.842,
    fp8_matmul=0.917,
    mxfp8_matmul=0.948,
    attention=0.732,
    memory=0.649,
    operand_exposure=0.461,
    idle_outputs=319000.0,
    loss_bytes=33.0,
    launch_s=5.95e-05,
    grace_launch_s=8.73e-05,
    drag=0.113,
    tp_drag=0.358,
    straggling=0.00334,
    fsdp_straggling=1.95,
    sorting_bytes=32.5,
    all_to_all=0.859,
    routing_launches=52.5,
    grouped_launch=0.488,
    imbalance=0.202,
)

DENSE = Measured(
    runs=224,
    median_error=0.036,
    p90_error=0.086,
    gpus=("a100", "b200", "b300", "gb200", "gb300", "h100", "h200"),
    hidden=(4096, 18432),
    seq_length=(2048, 8192),
)
WITH_EXPERTS = Measured(
    runs=122,
    median_error=0.147,
    p90_error=0.536,
    gpus=("b200", "b300", "gb200", "gb300", "h100"),
    hidden=(2880, 7168),
    seq_length=(4096, 131072),
)
