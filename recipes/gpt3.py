"""GPT-3. The vocabulary is GPT-2's, padded as in NVIDIA's performance scripts."""

from nemo_overlap.plan.records.layout import layout_pins
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.recipe import NEMO_SUMMARY, Recipe, measured
from nemo_overlap.recipes._factory import factory

# NeMo's configs ask for a layer class that it no longer ships, and for the fusion under a name that nothing reads.
_LAYERS = {"use_transformer_engine_full_layer_spec": False, "bias_dropout_fusion": True}

# fmt: off
gpt3_5b_perf = factory(Recipe(
    "gpt3_5b_perf", "GPTModel", "GPTConfig5B",
    Model(layers=24, hidden=4096, heads=32, kv_heads=32, ffn=16384, vocab=51200, tied_embeddings=True),
    seq_length=2048, gpus=64, global_batch_size=2048, lr=1.6e-4, dropout=0.1, model_settings=_LAYERS,
    variants=(*measured(["h100"], ["fp8"], gpus=64, batch=2048, source=NEMO_SUMMARY,
                        layout=layout_pins(micro_batch_size=4)),),
))

gpt3_20b_perf = factory(Recipe(
    "gpt3_20b_perf", "GPTModel", "GPTConfig20B",
    Model(layers=44, hidden=6144, heads=48, kv_heads=48, ffn=24576, vocab=51200, tied_embeddings=True),
    seq_length=2048, gpus=64, global_batch_size=256, lr=1.4e-4, dropout=0.1, model_settings=_LAYERS,
    variants=(*measured(["h100"], ["fp8"], gpus=64, batch=256, source=NEMO_SUMMARY,
                        layout=layout_pins(tp=2, micro_batch_size=2)),),
))

gpt3_175b_perf = factory(Recipe(
    "gpt3_175b_perf", "GPTModel", "GPTConfig175B",
    Model(layers=96, hidden=12288, heads=96, kv_heads=96, ffn=49152, vocab=51200, tied_embeddings=True),
    seq_length=2048, gpus=128, global_batch_size=256, lr=9e-5, deferral_limit=50,
    model_settings=_LAYERS | {"tp_only_amax_red": True},  # as in NVIDIA's script
    variants=(
        *measured(["h100"], ["bf16", "fp8"], gpus=128, batch=256, layout=layout_pins(tp=4, pp=8, vp=6)),
        *measured(["h100"], ["fp8"], gpus=512, batch=2048, layout=layout_pins(tp=4, pp=8, vp=6, micro_batch_size=2)),
        *measured(["b200"], ["bf16", "fp8"], gpus=128, batch=256,
                  layout=layout_pins(tp=4, pp=4, vp=12, micro_batch_size=2)),
        *measured(["b200"], ["fp8"], gpus=512, batch=2048, layout=layout_pins(tp=4, pp=4, vp=6, micro_batch_size=2)),
        *measured(["gb200"], ["bf16", "fp8"], gpus=128, batch=256,
                  layout=layout_pins(tp=4, pp=4, vp=12, micro_batch_size=2, cuda_graphs=True)),
    ),
))
# fmt: on
