"""Llama 3 and 3.1. The two generations have the same shapes, and so share their layouts."""

from dataclasses import replace

from nemo_overlap.plan.records.layout import layout_pins
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.recipe import BRIDGE_SUMMARY, Recipe, measured
from nemo_overlap.recipes._factory import factory

# fmt: off
_8B = Recipe(
    "llama3_8b_perf", "LlamaModel", "Llama3Config8B",
    Model(layers=32, hidden=4096, heads=32, kv_heads=8, ffn=14336, vocab=128256, gated_mlp=True),
    seq_length=8192, gpus=8, global_batch_size=128, lr=3e-4,
    variants=(
        *measured(["h100"], ["bf16"], gpus=8, batch=128, layout=layout_pins(cp=2)),
        *measured(["h100"], ["fp8"], gpus=8, batch=128,
                  layout=layout_pins(fsdp=True, buffer_registration=True, keep_fp8_transpose_cache=True)),
        *measured(["b200"], ["bf16", "fp8"], gpus=8, batch=128,
                  layout=layout_pins(micro_batch_size=2, cuda_graphs=True)),
        *measured(["gb200"], ["bf16"], gpus=8, batch=128, layout=layout_pins(micro_batch_size=2, cuda_graphs=True)),
        *measured(["gb200"], ["fp8"], gpus=8, batch=128, layout=layout_pins(micro_batch_size=4, cuda_graphs=True)),
        *measured(["gb300"], ["fp8"], gpus=8, batch=128, source=BRIDGE_SUMMARY, layout=layout_pins(micro_batch_size=2)),
        *measured(["b200", "gb200", "gb300"], ["mxfp8"], gpus=8, batch=128, source=BRIDGE_SUMMARY,
                  layout=layout_pins(micro_batch_size=2)),
    ),
)

_70B = Recipe(
    "llama3_70b_perf", "LlamaModel", "Llama3Config70B",
    Model(layers=80, hidden=8192, heads=64, kv_heads=8, ffn=28672, vocab=128256, gated_mlp=True),
    seq_length=8192, gpus=64, global_batch_size=128, lr=3e-4, deferral_limit=22,
    variants=(
        *measured(["h100"], ["bf16"], gpus=64, batch=128, layout=layout_pins(tp=4, pp=4, cp=2, vp=5)),
        *measured(["h100"], ["fp8"], gpus=64, batch=128, layout=layout_pins(tp=4, pp=8, vp=5)),
        *measured(["b200"], ["bf16"], gpus=64, batch=128, layout=layout_pins(tp=2, pp=4, cp=2, vp=5, cuda_graphs=True)),
        *measured(["b200"], ["fp8"], gpus=64, batch=128,
                  layout=layout_pins(fsdp=True, recompute_layers=10, buffer_registration=True)),
        *measured(["gb200"], ["bf16"], gpus=64, batch=128, layout=layout_pins(fsdp=True, recompute_layers=20)),
        *measured(["gb200"], ["fp8"], gpus=64, batch=128, layout=layout_pins(fsdp=True)),
        *measured(["gb200"], ["mxfp8"], gpus=64, batch=256, source=BRIDGE_SUMMARY,
                  layout=layout_pins(tp=2, pp=4, vp=5)),
        *measured(["gb300"], ["fp8"], gpus=64, batch=256, source=BRIDGE_SUMMARY,
                  layout=layout_pins(fsdp=True, micro_batch_size=2)),
        *measured(["gb300"], ["mxfp8"], gpus=64, batch=256, source=BRIDGE_SUMMARY, layout=layout_pins(pp=4, vp=5)),
    ),
)

_405B = Recipe(
    "llama31_405b_perf", "LlamaModel", "Llama31Config405B",
    Model(layers=126, hidden=16384, heads=128, kv_heads=8, ffn=53248, vocab=128256, gated_mlp=True,
          ends_count_as_layers=True),
    seq_length=8192, gpus=1024, global_batch_size=512, lr=3e-4, deferral_limit=50,
    variants=(
        *measured(["h100"], ["bf16", "fp8"], gpus=1024, batch=512, layout=layout_pins(tp=8, pp=8, cp=2, vp=8)),
        *measured(["b200"], ["bf16", "fp8"], gpus=128, batch=64, layout=layout_pins(tp=4, pp=8, cp=2, vp=8)),
        *measured(["b200"], ["mxfp8"], gpus=128, batch=64, source=BRIDGE_SUMMARY,
                  layout=layout_pins(tp=4, pp=8, cp=2, vp=8)),
        *measured(["gb200"], ["bf16"], gpus=128, batch=64, layout=layout_pins(tp=4, pp=8, cp=2, vp=8)),
        *measured(["gb200"], ["fp8"], gpus=128, batch=256,
                  layout=layout_pins(tp=2, fsdp=True, optimizer_instances=2, offload_layers=95)),
        *measured(["gb200"], ["mxfp8"], gpus=256, batch=1536, source=BRIDGE_SUMMARY,
                  layout=layout_pins(tp=4, pp=16, vp=8)),
        *measured(["gb300"], ["fp8"], gpus=256, batch=1536, source=BRIDGE_SUMMARY,
                  layout=layout_pins(tp=4, pp=8, vp=4)),
        *measured(["gb300"], ["mxfp8"], gpus=256, batch=1536, source=BRIDGE_SUMMARY,
                  layout=layout_pins(tp=2, pp=8, cp=2, vp=4)),
    ),
)
# fmt: on

llama3_8b_perf = factory(_8B)
llama3_70b_perf = factory(_70B)
llama31_8b_perf = factory(replace(_8B, name="llama31_8b_perf", nemo_config="Llama31Config8B"))
llama31_70b_perf = factory(replace(_70B, name="llama31_70b_perf", nemo_config="Llama31Config70B"))
llama31_405b_perf = factory(_405B)
