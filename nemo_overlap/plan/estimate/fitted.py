"""Written by benchmarks/fit_time_model.py. Run it again after any change to the time model."""

from nemo_overlap.plan.estimate.constants import Constants, Measured

FITTED = Constants(
    matmul_ampere=0.929,
    matmul_hopper=0.784,
    matmul_blackwell=0.65,
    matmul_blackwell_ultra=0.828,
    fp8_matmul=0.924,
    mxfp8_matmul=0.947,
    attention=0.731,
    memory=0.649,
    operand_exposure=0.378,
    idle_outputs=1610000.0,
    loss_bytes=31.8,
    launch_s=7.77e-05,
    grace_launch_s=8.89e-05,
    drag=0.112,
    tp_drag=0.37,
    straggling=0.00314,
    fsdp_straggling=2.03,
    sorting_bytes=31.7,
    all_to_all=0.91,
    routing_launches=51.3,
    grouped_launch=0.215,
    imbalance=0.187,
)

DENSE = Measured(
    runs=224,
    median_error=0.031,
    p90_error=0.09,
    gpus=("a100", "b200", "b300", "gb200", "gb300", "h100", "h200"),
    hidden=(4096, 18432),
    seq_length=(2048, 8192),
)
WITH_EXPERTS = Measured(
    runs=122,
    median_error=0.14,
    p90_error=0.517,
    gpus=("b200", "b300", "gb200", "gb300", "h100"),
    hidden=(2880, 7168),
    seq_length=(4096, 131072),
)
