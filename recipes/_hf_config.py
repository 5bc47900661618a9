"""Reads a Hugging Face config.json, and refuses by name each field that NeMo's model could not follow."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_overlap.plan.findings import Finding, JobError, error, printable, raise_errors
from nemo_overlap.plan.parsing.files import read_text, unreadable
from nemo_overlap.plan.parsing.values import Parser, boolean, count, non_negative, positive, text
from nemo_overlap.recipes._hf_families import ANY_VALUE, FAMILIES, NOT_OF_THE_ARCHITECTURE, SIZES, Family

HfConfig = dict[str, Any]
"""`model_type`, and a value for every field that is carried over. Saved jobs hold it."""

_WHAT = "a model's config"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_COUNT = count(1, 2**26)
_PARSERS: dict[str, Parser] = {
    "num_hidden_layers": count(1, 10_000),
    **dict.fromkeys(("tie_word_embeddings", "norm_topk_prob"), boolean),
    **dict.fromkeys(("initializer_range", "rope_theta", "rms_norm_eps", "norm_eps", "partial_rotary_factor"), positive),
    **dict.fromkeys(("attention_dropout", "router_aux_loss_coef"), non_negative),
}
_LLAMA3_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_MAY_BE_NULL = ("num_key_value_heads", "head_dim", "sliding_window")


def is_hub_name(model: str) -> bool:
    return not Path(model).exists() and bool(_HUB_NAME.fullmatch(model)) and not model.endswith(".json")


def read_hf_config(model: Any) -> HfConfig:
    """Reads the config of `model`: a config.json, the folder that holds one, or a name on the Hugging Face hub."""
    try:
        model = text(model)
    except ValueError:
        message = "hf_model_perf needs a model: give model= a config.json, the folder that holds it, or a hub name."
        raise JobError(error("bad-value", message)) from None
    path = _download(model) if is_hub_name(model) else Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    try:
        stated = json.loads(read_text(path, _WHAT))
    except (json.JSONDecodeError, RecursionError) as problem:
        raise unreadable(path, _WHAT, f"it is not JSON: {problem}.") from None
    if not isinstance(stated, dict):
        raise unreadable(path, _WHAT, "it must hold one mapping of names to values.")
    return parse_hf_config(stated, model)


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except (OSError, ValueError) as problem:
        cause = " ".join(str(problem).split()).partition(". ")[0].rstrip(".")
        way_out = "Check the path or the name, and run `hf auth login` for a gated model."
        raise unreadable(name, _WHAT, f"it is no file here, and the hub says: {cause:.200}. {way_out}") from None


def parse_hf_config(stated: dict[str, Any], source: str) -> HfConfig:
    kind = stated.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        message = f"model_type={kind!r:.80} is not one of {', '.join(FAMILIES)}."
        raise JobError(_refusal(source, f"{message} Give NeMo's own recipe for it to with_overlap(layout='auto')."))
    as_spelt = {} if stated.get("rope_scaling") else {"rope_scaling": "rope_parameters"}
    family, stated = FAMILIES[kind], _in_one_spelling(stated)
    config: HfConfig = {"model_type": kind}
    problems = list(_fields_beyond_nemo(stated, family))
    for name in (*SIZES, *family.defaults):
        value = stated.get(name, family.defaults.get(name))
        try:
            config[name] = _parse(name, value, kind)
        except ValueError as rule:
            wrong = f"{as_spelt.get(name, name)}={value!r:.120} {rule}."
            problems.append(wrong if name in stated else f"{name} is missing. State it.")
    if not problems:
        config["num_key_value_heads"] = config["num_key_value_heads"] or config["num_attention_heads"]
        config["head_dim"] = config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]
        problems += _contradictions(config)
    raise_errors(_refusal(source, problem) for problem in problems)
    return config


def _refusal(source: str, problem: str) -> Finding:
    return error("unsupported-model", printable(f"In the config of {source}, {problem}"))


def _in_one_spelling(stated: dict[str, Any]) -> dict[str, Any]:
    """Renames what transformers 5 and NVIDIA's Nemotron files call otherwise."""
    stated = dict(stated)
    if isinstance(stated.get("rope_parameters"), dict):
        rope = dict(stated.pop("rope_parameters"))
        stated |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        stated["rope_scaling"] = stated.get("rope_scaling") or rope or None
    for other, name in (("kv_channels", "head_dim"), ("rope_percent", "partial_rotary_factor")):
        if other in stated and stated.get(name) in (None, stated[other]):
            stated[name] = stated.pop(other)
    if stated["model_type"] == "qwen3_moe" and "num_local_experts" in stated and "num_experts" not in stated:
        stated["num_experts"] = stated.pop("num_local_experts")
    return stated


def _fields_beyond_nemo(stated: dict[str, Any], family: Family) -> Iterator[str]:
    for name, value in stated.items():
        is_harmless = name in NOT_OF_THE_ARCHITECTURE or re.search(r"^_|_version$|_token_ids?$", name)
        if is_harmless or name in SIZES or name in family.defaults or family.fixed.get(name) is ANY_VALUE:
            continue
        if name in family.fixed:
            if value not in (None, family.fixed[name]):
                yield f"{name}={value!r:.120}, and NeMo builds this family only with {family.fixed[name]!r}."
        elif value and not _says_the_usual(name, value, family):
            yield (
                f"{name}={value!r:.120} cannot be carried over to NeMo's {family.nemo_model}, which would be another "
                "model. If the field changes nothing that you need, remove it from a copy of config.json."
            )


def _says_the_usual(name: str, value: Any, family: Family) -> bool:
    usual = {"architectures": family.architecture, "layer_types": "full_attention"}.get(name)
    return usual is not None and isinstance(value, list) and all(each == usual for each in value)


def _parse(name: str, value: Any, kind: str) -> Any:
    if name == "rope_scaling":
        return _rope_scaling(value, kind)
    return None if value is None and name in _MAY_BE_NULL else _PARSERS.get(name, _COUNT)(value)


def _rope_scaling(scaling: Any, kind: str) -> dict[str, Any] | None:
    if not scaling:
        return None
    method = scaling.get("rope_type", scaling.get("type")) if isinstance(scaling, dict) else None
    if method == "default":
        return None
    if method != "linear" and (method, kind) != ("llama3", "llama"):
        raise ValueError(
            "is beyond NeMo, which scales positions only linearly, or as llama3 in a Llama. To train at the model's "
            "original length, set its rope_type to 'default' in a copy of config.json"
        )
    fields = _LLAMA3_SCALING if method == "llama3" else ("factor",)
    try:
        return {"rope_type": method} | {field: positive(scaling[field]) for field in fields}
    except (KeyError, ValueError):
        raise ValueError(f"needs a number above 0 for {', '.join(fields)}") from None


def expert_count(config: HfConfig) -> int:
    experts: int = config.get("num_experts") or config.get("num_local_experts", 0)
    return experts


def _contradictions(config: HfConfig) -> Iterator[str]:
    heads, groups, head_dim = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
    if heads % groups:
        yield f"num_key_value_heads={groups} must divide num_attention_heads={heads}."
    if head_dim < 2 or head_dim % 2:
        yield f"head_dim={head_dim} must be even, for the rotary embedding."
    for name in ("attention_dropout", "partial_rotary_factor"):
        if config.get(name, 0) > 1:
            yield f"{name}={config[name]} must be at most 1."
    chosen, experts = config.get("num_experts_per_tok", 0), expert_count(config)
    if chosen > experts:
        yield f"num_experts_per_tok={chosen} must be at most the {experts} experts."
    elif chosen == 1 and config.get("norm_topk_prob", True):
        yield "num_experts_per_tok=1 leaves a normalised router nothing to learn, and Megatron refuses it."
