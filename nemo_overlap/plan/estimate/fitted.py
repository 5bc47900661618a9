"""Written by benchmarks/fit_time_model.py. Run it again after any change to the time model."""

from nemo_overlap.plan.estimate.constants import Constants

FITTED = Constants(
    matmul_ampere=0.925,
    matmul_hopper=0.816,
    matmul_blackwell=0.667,
    matmul_blackwell_ultra=0.876,
    fp8_matmul=0.953,
    mxfp8_matmul=0.947,
    attention=0.649,
    memory=0.631,
    operand_exposure=0.415,
    loss_bytes=23.9,
    launch_s=5.62e-05,
    grace_launch_s=8.97e-05,
    tp_drag=0.41,
    drag=0.325,
    straggling=0.00413,
)

# Of tokens a second, over 189 published runs, leaving out one configuration at a time.
MEDIAN_ERROR = 0.027
P90_ERROR = 0.076
