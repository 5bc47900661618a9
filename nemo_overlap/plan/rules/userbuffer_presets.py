"""The userbuffer tables that NVIDIA tuned, keyed by GPU, precision and shape.

Figures from nemo-toolkit 2.7.3, `collections/llm/recipes/tp_overlap_configs/userbuffers.py` (Apache-2.0).
"""

from dataclasses import dataclass
from typing import Any

from nemo_overlap.plan.parsing.userbuffer_table import Table, entry
from nemo_overlap.plan.records.hardware import Precision


@dataclass(frozen=True)
class Preset:
    made_for: str
    gpu: str
    precision: Precision  # bf16 or fp8
    hidden: int
    tp: int
    cp: int
    micro_batch_size: int
    seq_length: int
    table: Table
    adapters: bool = False

    def __str__(self) -> str:
        return (
            f"{self.made_for} on {self.gpu} in {self.precision} (hidden {self.hidden}, TP {self.tp}, "
            f"{self.micro_batch_size} x {self.seq_length} tokens)"
        )


_Entry = dict[str, Any]
_ALL_GATHERS = ("qkv_fprop", "proj_dgrad", "fc1_fprop", "fc2_dgrad")
_BULKS = ("qkv_dgrad", "qkv_wgrad", "fc1_dgrad", "fc1_wgrad")
_RING = entry("ring_exchange")
_RING_MARGIN = entry("ring_exchange", set_sm_margin=True)


def _bulk(num_sm: int) -> _Entry:
    return entry("bulk", num_sm=num_sm, set_sm_margin=False)


def _pipeline(num_sm: int, fp8_buf: bool = False) -> _Entry:
    return entry("pipeline", num_sm=num_sm, fp8_buf=fp8_buf)


def _table(bulk_sms: tuple[int, int, int, int], proj_fprop: _Entry, fc2_fprop: _Entry) -> Table:
    bulks = dict(zip(_BULKS, map(_bulk, bulk_sms), strict=True))
    return bulks | dict.fromkeys(_ALL_GATHERS, _RING) | {"proj_fprop": proj_fprop, "fc2_fprop": fc2_fprop}


def _lora_table(all_gather: _Entry, proj_fprop: _Entry, fc2_fprop: _Entry) -> Table:
    """Makes a table without wgrad layers: frozen weights have no wgrad to hide a collective behind."""
    dgrads = {"qkv_dgrad": _bulk(2), "fc1_dgrad": _pipeline(16, fp8_buf=True)}
    return dgrads | dict.fromkeys(_ALL_GATHERS, all_gather) | {"proj_fprop": proj_fprop, "fc2_fprop": fc2_fprop}


# fmt: off
PRESETS = (
    Preset("Llama 3 70B", "h100", "bf16", hidden=8192, tp=4, cp=1, micro_batch_size=1, seq_length=8192,
           table=_table((4, 24, 2, 4), _pipeline(24), _pipeline(16))),
    Preset("Llama 3 70B", "h100", "fp8", hidden=8192, tp=4, cp=1, micro_batch_size=1, seq_length=8192,
           table=_table((4, 24, 2, 4), _RING_MARGIN, _RING_MARGIN)),
    Preset("Llama 3 70B", "b200", "bf16", hidden=8192, tp=2, cp=1, micro_batch_size=1, seq_length=8192,
           table=_table((16, 24, 2, 4), _pipeline(32), _pipeline(16))),
    Preset("Llama 3 70B", "b200", "fp8", hidden=8192, tp=2, cp=1, micro_batch_size=1, seq_length=8192,
           table=_table((4, 24, 2, 4), _RING_MARGIN, _RING_MARGIN)),
    Preset("Llama 3.1 405B", "h100", "bf16", hidden=16384, tp=8, cp=2, micro_batch_size=1, seq_length=8192,
           table=_table((2, 24, 2, 2), _pipeline(24), _pipeline(8))),
    Preset("Llama 3.1 405B", "h100", "fp8", hidden=16384, tp=8, cp=2, micro_batch_size=1, seq_length=8192,
           table=_table((2, 24, 2, 2), _RING_MARGIN, _RING_MARGIN)),
    Preset("Llama 3.1 405B", "b200", "bf16", hidden=16384, tp=4, cp=2, micro_batch_size=1, seq_length=8192,
           table=_table((8, 24, 2, 2), _pipeline(32), _pipeline(8))),
    Preset("Llama 3.1 405B", "b200", "fp8", hidden=16384, tp=4, cp=2, micro_batch_size=1, seq_length=8192,
           table=_table((8, 32, 2, 8), _RING_MARGIN, _RING_MARGIN)),
    Preset("Llama 3 70B LoRA", "h100", "fp8", hidden=8192, tp=2, cp=1, micro_batch_size=1, seq_length=4096,
           adapters=True, table=_lora_table(_RING_MARGIN,
                                            entry("ring_exchange", cga_size=2, set_sm_margin=True, fp8_buf=True),
                                            entry("ring_exchange", cga_size=2, set_sm_margin=True, fp8_buf=True))),
    Preset("Llama 3.1 405B LoRA", "h100", "fp8", hidden=16384, tp=4, cp=1, micro_batch_size=1, seq_length=2048,
           adapters=True, table=_lora_table(entry("ring_exchange", aggregate=True),
                                            _pipeline(32, fp8_buf=True),
                                            _pipeline(16, fp8_buf=True))),
    Preset("GPT-3 20B", "h100", "bf16", hidden=6144, tp=2, cp=1, micro_batch_size=2, seq_length=2048,
           table=_table((8, 16, 4, 16), _pipeline(16), _pipeline(24))),
    Preset("GPT-3 20B", "h100", "fp8", hidden=6144, tp=2, cp=1, micro_batch_size=2, seq_length=2048,
           table=_table((8, 16, 4, 16), _pipeline(16, fp8_buf=True), _pipeline(24, fp8_buf=True))),
    Preset("GPT-3 175B", "h100", "bf16", hidden=12288, tp=4, cp=1, micro_batch_size=1, seq_length=2048,
           table=_table((4, 4, 2, 4), _pipeline(24), _RING_MARGIN)),
    Preset("GPT-3 175B", "h100", "fp8", hidden=12288, tp=4, cp=1, micro_batch_size=1, seq_length=2048,
           table=_table((4, 4, 2, 4), _RING_MARGIN, _RING_MARGIN)),
    Preset("GPT-3 175B", "b200", "bf16", hidden=12288, tp=4, cp=1, micro_batch_size=1, seq_length=2048,
           table=_table((4, 16, 2, 8), _RING_MARGIN, _RING_MARGIN)),
    Preset("GPT-3 175B", "b200", "fp8", hidden=12288, tp=4, cp=1, micro_batch_size=1, seq_length=2048,
           table=_table((4, 16, 2, 8), _RING_MARGIN, _RING_MARGIN)),
    Preset("Nemotron-4 15B", "b200", "bf16", hidden=6144, tp=2, cp=1, micro_batch_size=1, seq_length=4096,
           table=_table((8, 32, 2, 8), _RING_MARGIN, _RING_MARGIN)),
    Preset("Nemotron-4 340B", "b200", "bf16", hidden=18432, tp=8, cp=1, micro_batch_size=1, seq_length=4096,
           table=_table((8, 32, 2, 8), _RING_MARGIN, _pipeline(24))),
    Preset("Nemotron-4 340B", "b200", "fp8", hidden=18432, tp=8, cp=1, micro_batch_size=1, seq_length=4096,
           table=_table((8, 32, 2, 8), _RING_MARGIN, _RING_MARGIN)),
)
# fmt: on
