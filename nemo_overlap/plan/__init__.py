"""From a job, the hardware and a request to a Plan. Pure: no torch, NeMo or NeMo-Run."""
