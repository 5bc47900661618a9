"""Written by benchmarks/fit_time_model.py. Run it again after any change to the time model."""

from nemo_overlap.plan.estimate.constants import Constants

FITTED = Constants(
    matmul_ampere=0.924,
    matmul_hopper=0.823,
    matmul_blackwell=0.662,
    matmul_blackwell_ultra=0.864,
    fp8_matmul=0.968,
    mxfp8_matmul=0.947,
    attention=0.641,
    memory=0.634,
    operand_exposure=0.407,
    loss_bytes=25.5,
    launch_s=8.37e-05,
    tp_drag=0.412,
    drag=0.289,
    straggling=0.00426,
)

# Of tokens a second, over 189 published runs, leaving out one configuration at a time.
MEDIAN_ERROR = 0.027
P90_ERROR = 0.095
