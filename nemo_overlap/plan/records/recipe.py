"""A recipe as plain data: a model, its defaults and the layouts that NVIDIA measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nemo_overlap.plan.records.hardware import Precision
from nemo_overlap.plan.records.job import Variant
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.pins import Pins

RECOMMENDED = "NeMo v2.5.0rc0, scripts/performance/recommended_model_configs"
NEMO_SUMMARY = "NeMo v2.1.0, performance summary"
BRIDGE_SUMMARY = "Megatron-Bridge 067f987, performance summary archive"
HF_RECIPE = "hf_model_perf"


@dataclass(frozen=True)
class Recipe:
    name: str
    nemo_model: str  # class names in nemo.collections.llm
    nemo_config: str
    model: Model
    seq_length: int
    gpus: int  # the default size of a job
    global_batch_size: int  # at that size
    lr: float
    variants: tuple[Variant, ...]
    deferral_limit: int | None = None
    dropout: float = 0.0  # of attention and of the hidden states, as NeMo's config has it
    model_settings: dict[str, Any] = field(default_factory=dict)  # where we depart from that config
    # Only for a model from Hugging Face.
    hf_config: dict[str, Any] | None = None
    tokenizer: str | None = None  # its own, where we know it

    @property
    def published_on(self) -> list[str]:
        return list(dict.fromkeys(variant.gpu for variant in self.variants))


def measured(
    on: Sequence[str],
    precisions: Sequence[Precision],
    *,
    gpus: int,
    batch: int,
    layout: Pins,
    source: str = RECOMMENDED,
) -> list[Variant]:
    """Returns one Variant for each of the GPUs and precisions."""
    return [Variant(gpu, precision, gpus, batch, source, layout) for gpu in on for precision in precisions]
