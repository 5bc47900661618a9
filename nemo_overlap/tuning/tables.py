"""Userbuffer tables that are one change away from a given one. None changes the numerics: `fp8_buf` stays as it is."""

from collections.abc import Iterator
from typing import Any

from nemo_overlap.plan.parsing.userbuffer_table import METHODS, Table, entry

Changes = Iterator[tuple[str, Table]]  # each with a few words for what it changed
_SCATTERS = ("proj_fprop", "fc2_fprop")
_DGRADS = ("qkv_dgrad", "fc1_dgrad")
_MOST_SMS = 32


def other_scatter_methods(table: Table) -> Changes:
    """The reduce-scatters of the forward pass go round a ring, or follow the GEMM in pieces."""
    for method in METHODS["proj_fprop"]:
        changed = {layer: _by(method, _entry_for(table, layer)) for layer in _SCATTERS}
        if any(_entry_for(table, layer)["method"] != method for layer in _SCATTERS):
            yield method, table | changed


def other_dgrad_methods(table: Table) -> Changes:
    """The reduce-scatters of the backward pass hide behind the dgrad GEMM, in place of the wgrad GEMM."""
    if all(_entry_for(table, layer)["method"] == "bulk" for layer in _DGRADS):
        wgrads = [layer.replace("dgrad", "wgrad") for layer in _DGRADS]
        others = {layer: fields for layer, fields in table.items() if layer not in wgrads}
        yield "ring_exchange", others | dict.fromkeys(_DGRADS, _by("ring_exchange", entry("bulk")))


def other_bulk_sms(table: Table) -> Changes:
    return _other_sms(table, "bulk")


def other_pipeline_sms(table: Table) -> Changes:
    return _other_sms(table, "pipeline")


def _other_sms(table: Table, method: str) -> Changes:
    """Halves and doubles the SMs of the layers that use this method."""
    unused = [layer.replace("dgrad", "wgrad") for layer in _DGRADS if _entry_for(table, layer)["method"] != "bulk"]
    entries = {layer: _entry_for(table, layer) for layer in METHODS if layer not in unused}
    entries = {layer: fields for layer, fields in entries.items() if fields["method"] == method}
    for factor in (0.5, 2):
        changed = {
            layer: fields | {"num_sm": _whole_clusters(fields["num_sm"] * factor, fields["cga_size"])}
            for layer, fields in entries.items()
        }
        if changed != entries:
            yield "/".join(str(fields["num_sm"]) for fields in changed.values()), table | changed


def _whole_clusters(sms: float, cga_size: int) -> int:
    """A kernel whose SMs do not fill whole clusters runs without them."""
    return max(1, min(round(sms / cga_size), _MOST_SMS // cga_size)) * cga_size


def _entry_for(table: Table, layer: str) -> dict[str, Any]:
    return table.get(layer) or entry(METHODS[layer][0])


def _by(method: str, before: dict[str, Any]) -> dict[str, Any]:
    if before["method"] == method:
        return before
    return entry(method, set_sm_margin=True, fp8_buf=before.get("fp8_buf", False))  # the margin, as in NVIDIA's tables
