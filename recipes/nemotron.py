"""Nemotron-3 and Nemotron-4."""

from nemo_overlap.plan.records.layout import layout_pins
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.recipe import Recipe, measured
from nemo_overlap.recipes._factory import factory

# fmt: off
nemotron3_8b_perf = factory(Recipe(
    "nemotron3_8b_perf", "NemotronModel", "Nemotron3Config8B",
    Model(layers=32, hidden=4096, heads=32, kv_heads=32, ffn=16384, vocab=256000),
    seq_length=4096, gpus=8, global_batch_size=32, lr=3e-4,
    variants=(*measured(["h100"], ["bf16", "fp8"], gpus=8, batch=32, layout=layout_pins(tp=2, micro_batch_size=2)),),
))

nemotron3_22b_perf = factory(Recipe(
    "nemotron3_22b_perf", "NemotronModel", "Nemotron3Config22B",
    Model(layers=40, hidden=6144, heads=48, kv_heads=48, ffn=24576, vocab=256000),
    seq_length=4096, gpus=64, global_batch_size=256, lr=1e-4, deferral_limit=22,
    variants=(
        *measured(["h100"], ["bf16"], gpus=64, batch=256, layout=layout_pins(tp=2, pp=4, vp=10)),
        *measured(["h100"], ["fp8"], gpus=64, batch=256, layout=layout_pins(pp=4, vp=10)),
    ),
))

nemotron4_15b_perf = factory(Recipe(
    "nemotron4_15b_perf", "NemotronModel", "Nemotron4Config15B",
    Model(layers=32, hidden=6144, heads=48, kv_heads=8, ffn=24576, vocab=256000),
    seq_length=4096, gpus=64, global_batch_size=256, lr=4.5e-5,
    variants=(
        *measured(["h100"], ["bf16", "fp8"], gpus=64, batch=256, layout=layout_pins(tp=2, micro_batch_size=2)),
        *measured(["b200", "gb200"], ["bf16", "fp8"], gpus=64, batch=256,
                  layout=layout_pins(micro_batch_size=2, cuda_graphs=True)),
    ),
))

nemotron4_340b_perf = factory(Recipe(
    "nemotron4_340b_perf", "NemotronModel", "Nemotron4Config340B",
    Model(layers=96, hidden=18432, heads=96, kv_heads=8, ffn=73728, vocab=256000, head_dim=192),
    seq_length=4096, gpus=256, global_batch_size=64, lr=1e-4, deferral_limit=22,
    variants=(
        *measured(["h100"], ["bf16", "fp8"], gpus=256, batch=64, layout=layout_pins(tp=8, pp=8, vp=12)),
        *measured(["b200"], ["bf16", "fp8"], gpus=128, batch=32,
                  layout=layout_pins(tp=8, pp=4, vp=12, cuda_graphs=True)),
        *measured(["gb200"], ["bf16"], gpus=128, batch=32, layout=layout_pins(tp=4, pp=8, vp=12)),
        *measured(["gb200"], ["fp8"], gpus=128, batch=32, layout=layout_pins(tp=8, pp=4, vp=12, cuda_graphs=True)),
    ),
))
# fmt: on
