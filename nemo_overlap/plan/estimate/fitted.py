from nemo_overlap.plan.estimate.constants import Constants

FITTED = Constants(0.75, 0.68, 0.74, 0.95, 0.95, 0.55, 0.45, 0.55, 0.75, 0.5, 5e-5, 0.35, 0.2, 0.004)
MEDIAN_ERROR = 0.1
P90_ERROR = 0.2
