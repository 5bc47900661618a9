"""Under Megatron-Bridge a recipe trains the model that it trains under NeMo."""

from dataclasses import fields

import fiddle as fdl
import pytest

from nemo_overlap import recipes
from nemo_overlap.bridge.architectures import model_fields

# Where our table is silent, these are the defaults of Bridge's GPTModelProvider.
DEFAULTS = dict(activation_func="gelu", normalization="LayerNorm", position_embedding_type="learned_absolute")
DEFAULTS |= dict(add_bias_linear=True, add_qkv_bias=False, layernorm_zero_centered_gamma=False, init_method_std=0.02)
DEFAULTS |= dict(rotary_base=10_000, rotary_percent=1.0, layernorm_epsilon=1e-5, rope_scaling=False)


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_the_fields_are_those_of_nemos_config(name):
    config = getattr(recipes, name)().model.config  # building it would need Transformer Engine
    nemos = {field.name: field.default for field in fields(fdl.get_callable(config))} | config.__arguments__
    nemos |= dict(rope_scaling="scale_factor" in nemos, rope_scaling_factor=nemos.get("scale_factor"))
    nemos["activation_func"] = nemos["activation_func"].__name__
    ours = DEFAULTS | model_fields(recipes.RECIPES[name])
    assert ours == {field: nemos[field] for field in ours}
