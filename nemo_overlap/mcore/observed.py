"""Reads the settings that rules look at, and the precision."""

from dataclasses import fields, replace

from nemo_overlap.mcore.access import get
from nemo_overlap.mcore.configs import Configs, as_json
from nemo_overlap.plan.records.hardware import Precision
from nemo_overlap.plan.records.observed_config import ObservedConfig

_BY_FP8_RECIPE: dict[str, Precision] = {"tensorwise": "fp8_current", "blockwise": "fp8_block", "mxfp8": "mxfp8"}


def read_observed(configs: Configs) -> ObservedConfig:
    names = [field.name for field in fields(ObservedConfig)]
    config = ObservedConfig(**{name: as_json(get(configs.owner_of(name), name)) for name in names})
    distributed = get(configs.optimizer, "use_distributed_optimizer", configs.optimizer is None)
    return replace(config, use_distributed_optimizer=distributed)


def read_precision(configs: Configs) -> Precision:
    source = configs.precision or configs.config
    if get(source, "fp8"):
        return _BY_FP8_RECIPE.get(as_json(get(source, "fp8_recipe")), "fp8")
    if get(source, "fp4"):
        return "nvfp4"
    named = str(get(source, "precision", ""))  # the plugin's argument; built objects have the two flags
    if get(source, "bf16") or named.startswith("bf16"):
        return "bf16"
    return "fp16" if get(source, "fp16") or "16" in named else "fp32"
