"""Mixtral. NVIDIA measured these layouts with token dropping, which changes the training and is opt-in here."""

from nemo_overlap.plan.records.layout import layout_pins
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.recipe import Recipe, measured
from nemo_overlap.recipes._factory import factory

# fmt: off
mixtral_8x7b_perf = factory(Recipe(
    "mixtral_8x7b_perf", "MixtralModel", "MixtralConfig8x7B",
    Model(layers=32, hidden=4096, heads=32, kv_heads=8, ffn=14336, vocab=32000, gated_mlp=True,
          experts=8, experts_per_token=2),
    seq_length=4096, gpus=64, global_batch_size=256, lr=3e-4,
    variants=(
        *measured(["h100"], ["bf16", "fp8"], gpus=64, batch=256, layout=layout_pins(pp=4, vp=8, ep=8)),
        *measured(["b200", "gb200"], ["bf16", "fp8"], gpus=64, batch=256,
                  layout=layout_pins(ep=8, micro_batch_size=2, cuda_graphs=True)),
    ),
))

mixtral_8x22b_perf = factory(Recipe(
    "mixtral_8x22b_perf", "MixtralModel", "MixtralConfig8x22B",
    Model(layers=56, hidden=6144, heads=48, kv_heads=8, ffn=16384, vocab=32000, gated_mlp=True,
          experts=8, experts_per_token=2),
    seq_length=65536, gpus=256, global_batch_size=256, lr=3e-4,
    variants=(
        *measured(["h100"], ["bf16", "fp8"], gpus=256, batch=256,
                  layout=layout_pins(tp=4, pp=4, cp=8, vp=14, ep=8, etp=1)),
        *measured(["b200"], ["bf16", "fp8"], gpus=256, batch=64,
                  layout=layout_pins(tp=2, pp=4, cp=8, vp=14, ep=8, etp=1)),
    ),
))
# fmt: on
