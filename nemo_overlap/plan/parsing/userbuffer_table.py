"""Userbuffer tables: how each of a layer's GEMMs overlaps with its tensor-parallel collective.

Transformer Engine ignores an unknown layer and accepts a misspelt method, so all checking happens here.
"""

import dataclasses
import reprlib
from collections.abc import Mapping
from os import PathLike
from typing import Any

from nemo_overlap.plan.findings import error, raise_errors, suggest
from nemo_overlap.plan.parsing.files import read_mapping, unreadable
from nemo_overlap.plan.parsing.values import Parser, boolean, count, repeated_words, word

Table = dict[str, dict[str, Any]]

# What TE's modules can use for each layer; its default comes first.
METHODS = {
    **dict.fromkeys(("qkv_fprop", "fc1_fprop", "proj_dgrad", "fc2_dgrad"), ("ring_exchange",)),
    **dict.fromkeys(("proj_fprop", "fc2_fprop"), ("pipeline", "ring_exchange")),
    **dict.fromkeys(("qkv_dgrad", "fc1_dgrad"), ("bulk", "pipeline", "ring_exchange")),
    **dict.fromkeys(("qkv_wgrad", "fc1_wgrad"), ("bulk",)),
    **dict.fromkeys(("proj_wgrad", "fc2_wgrad"), ("external",)),
}
_SM_COUNT = count(1, 32)  # the kernels size their flags for 32 SMs
_FIELDS: dict[str, Parser] = {
    "method": word,
    "num_sm": _SM_COUNT,
    "cga_size": _SM_COUNT,
    "num_splits": count(1, 1024),
    "comm_priority": count(-100, 100),
    "gemm_priority": count(-100, 100),
    **dict.fromkeys(
        ("set_sm_margin", "aggregate", "atomic_gemm", "use_ce", "fp8_buf", "pipeline_rs_overlap_first_gemm"), boolean
    ),
}


def entry(method: str, **fields: Any) -> dict[str, Any]:
    """Returns a complete entry. TE would fill the gaps from the layer's default method, not from the chosen one."""
    defaults: dict[str, Any] = {"method": method, "num_sm": 16, "cga_size": 2, "set_sm_margin": True}
    if method == "ring_exchange":
        defaults |= dict(num_sm=1, cga_size=1, set_sm_margin=False, aggregate=False, fp8_buf=False, atomic_gemm=False)
    elif method == "pipeline":
        defaults |= dict(num_splits=4, fp8_buf=False, atomic_gemm=False)
    return defaults | fields


def read_table(source: Any) -> Table:
    """Reads a table from a dict, one of NeMo's preset objects, or the path of a file in Megatron-LM's YAML form."""
    if isinstance(source, str | PathLike):
        source = _read_file(str(source).strip())
    layers = _as_mapping(source)
    if layers is None:
        raise ValueError("must be a dict of layers, one of NeMo's presets, or the path of a YAML file")
    table: Table = {}
    problems = [f"{layer} is listed twice. Keep one." for layer in repeated_words(layers) if layer in METHODS]
    for raw_layer, raw_fields in layers.items():
        layer, fields = word(raw_layer), _as_mapping(raw_fields)
        if layer not in METHODS:
            problems.append(f"{raw_layer!r} is not a layer. {suggest(layer, METHODS)}")
        elif fields is not None:
            table[layer] = _read_entry(layer, fields, problems)
        elif raw_fields is not None:
            problems.append(f"{layer} must be a mapping of fields, such as {{method: {METHODS[layer][0]}}}.")
    raise_errors(error("bad-table", f"Userbuffer table: {problem}") for problem in problems)
    return table


def _read_file(path: str) -> Any:
    """Fills in `${...}` too: NeMo's users keep these tables among their Hydra configs."""
    from omegaconf import OmegaConf  # boot reads no files, and should not pay for this import
    from omegaconf.errors import OmegaConfBaseException

    what = "a userbuffer table"
    try:
        return OmegaConf.to_container(OmegaConf.create(read_mapping(path, what)), resolve=True)
    except OmegaConfBaseException as problem:
        cause = f"{problem.full_key} cannot be worked out: {str(problem).splitlines()[0]:.300}. Write its value out."
        raise unreadable(path, what, cause) from None
    except RecursionError:
        raise unreadable(path, what, "an entry contains itself. Write its fields out.") from None


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def _read_entry(layer: str, fields: Mapping[Any, Any], problems: list[str]) -> dict[str, Any]:
    problems += [f"{layer}.{name} is given twice. Keep one." for name in repeated_words(fields) if name in _FIELDS]
    clean: dict[str, Any] = {}
    for raw_name, value in fields.items():
        name = word(raw_name)
        if isinstance(value, tuple | list) and len(value) == 1:
            value = value[0]  # NeMo's default for fp8_buf is `(False,)`, which TE would take as true
        if name not in _FIELDS:
            problems.append(f"{layer} has no field {raw_name!r}. {suggest(name, _FIELDS)}")
        else:
            try:
                clean[name] = _FIELDS[name](value)
            except ValueError as rule:
                problems.append(f"{layer}.{name}={reprlib.repr(value)}: it {rule}.")
    method = clean.pop("method", METHODS[layer][0])
    if method not in METHODS[layer]:
        problems.append(f"{layer} cannot use the method {method!r}. {suggest(method, METHODS[layer])}")
    return entry(method, **clean)


def reduce_scatter_dgrads(table: Table) -> list[str]:
    """Lists the dgrad layers that overlap a reduce-scatter. Megatron's `tp_comm_overlap_rs_dgrad` must match."""
    return [layer for layer in ("qkv_dgrad", "fc1_dgrad") if table.get(layer, {}).get("method", "bulk") != "bulk"]
