"""Written by benchmarks/fit_time_model.py. Run it again after any change to the time model."""

from nemo_overlap.plan.estimate.constants import Constants

FITTED = Constants(
    matmul_ampere=0.934,
    matmul_hopper=0.808,
    matmul_blackwell=0.655,
    matmul_blackwell_ultra=0.867,
    fp8_matmul=0.946,
    mxfp8_matmul=0.958,
    attention=0.627,
    memory=0.621,
    operand_exposure=0.422,
    loss_bytes=22.4,
    launch_s=6.06e-05,
    grace_launch_s=8.93e-05,
    drag=0.154,
    tp_drag=0.415,
    straggling=0.00454,
)

# Of tokens a second, over 189 published runs, leaving out one configuration at a time.
MEDIAN_ERROR = 0.025
P90_ERROR = 0.075
