"""The CPU stand-in, with what NeMo needs beyond Megatron."""

import functools

from megatron.core.pipeline_parallel import combined_1f1b
from nemo.lightning.io import pl as checkpoint_io

from nemo_overlap.rehearsal import cpu_device
from nemo_overlap.training.expert_overlap import core_model


@functools.cache
def install() -> None:
    cpu_device.install()
    checkpoint_io._fix_tensors_device = lambda checkpoint: checkpoint
    _unwrap_without_float16_module()


def _unwrap_without_float16_module() -> None:
    """Expert overlap looks for Megatron's model. In fp32 no wrapper hides it, and NeMo's chunk passes for it."""
    unwrap = combined_1f1b.get_attr_wrapped_model
    combined_1f1b.get_attr_wrapped_model = lambda model, name, **options: unwrap(core_model(model), name, **options)
