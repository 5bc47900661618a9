"""The layers of a rehearsal on the emulated GPU."""

from typing import Any

import torch
from nemo.collections.llm.gpt.model.base import default_layer_spec

from nemo_overlap.rehearsal.layers import SeededLayer, seed_after_the_layers


def emulated_layer_spec(config: Any, vp_stage: int | None = None, *, seed: int) -> Any:
    """Returns the layers that NeMo gives the GPU job, which start from the weights of a plain rehearsal."""
    torch.manual_seed(seed)
    spec = default_layer_spec(config, vp_stage)
    spec.module, spec.params = SeededLayer, {"seed": seed}
    seed_after_the_layers(config, vp_stage, seed)
    return spec
