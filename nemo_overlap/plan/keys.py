"""The keys that every factory and every `key=value` command line takes, declared once."""

from collections.abc import Iterable, Mapping
from typing import Any

from nemo_overlap.plan.findings import Finding, JobError, error, raise_errors, suggest
from nemo_overlap.plan.hardware import gpu_named
from nemo_overlap.plan.job import PRECISIONS
from nemo_overlap.plan.tables import read_table
from nemo_overlap.plan.values import Parser, boolean, choice, count, positive, spans, text, word

MAX_GPUS = 1024**2
_SIZE = count(1, MAX_GPUS)


def _gpu(value: Any) -> str:
    return "auto" if word(value) == "auto" else gpu_named(word(value)).key


LAYOUT_KEYS: dict[str, Parser] = {
    "tp": _SIZE,
    "pp": _SIZE,
    "vp": _SIZE,
    "cp": _SIZE,
    "ep": _SIZE,
    "etp": _SIZE,
    "fsdp": boolean,
    "micro_batch_size": _SIZE,
    "sequence_parallel": boolean,
    "recompute": choice("none", "selective", "full"),
    "recompute_layers": count(0, 10_000),
    "offload_layers": count(0, 10_000),
    "cuda_graphs": boolean,
    "buffer_registration": boolean,
}

# The twelve arguments of NeMo's MegatronCommOverlapCallback. A number that parses may still break a rule.
SETTING_KEYS: dict[str, Parser] = {
    "tp_comm_overlap": boolean,
    "tp_comm_overlap_cfg": read_table,
    "tp_comm_bootstrap_backend": choice("nccl", "gloo", "mpi"),
    "overlap_p2p_comm": boolean,
    "batch_p2p_comm": boolean,
    "overlap_grad_reduce": boolean,
    "overlap_param_gather": boolean,
    "overlap_param_gather_with_optimizer_step": boolean,
    "align_param_gather": boolean,
    "bucket_size": count(1, 2**50),
    "defer_embedding_wgrad_compute": boolean,
    "wgrad_deferral_limit": count(-1, MAX_GPUS),
}

CONTEXT_KEYS: dict[str, Parser] = {
    "cp_algorithm": choice("auto", "ring", "ulysses", "hybrid", "double_ring"),
    "ulysses": _SIZE,
    "cp_window": _SIZE,
    "cp_send_recv_overlap": boolean,
}

CALLBACK_KEYS = (*SETTING_KEYS, *CONTEXT_KEYS, "link_gbps", "memory_check", "strict")

KEYS: dict[str, Parser] = {
    "name": text,
    "dir": text,
    "num_nodes": _SIZE,
    "num_gpus_per_node": count(1, 1024),
    "gpu": _gpu,
    "precision": choice(*PRECISIONS),
    "seq_length": count(1, 2**26),
    "global_batch_size": count(1, 2**30),
    **LAYOUT_KEYS,
    **CONTEXT_KEYS,
    "link_gbps": positive,
    "max_steps": count(1, 2**31),
    "lr": positive,
    "data_path": text,
    "tokenizer": text,
    "restore_from": text,
    "save_every": count(1, 2**31),
    "save_lead_s": count(0, 86_400),
    "startup_timeout_s": count(1, 86_400),
    "step_timeout_s": count(1, 86_400),
    "seed": count(1, 2**31),
    "deterministic": boolean,
    "grad_reduce_in_fp32": boolean,
    "token_dropping": boolean,
    "sharp": boolean,
    "profile_steps": spans,
    "profile_ranks": spans,
    "rehearse": boolean,
    "emulate": boolean,
    "memory_check": boolean,
    "strict": boolean,
    **SETTING_KEYS,
}


def parse_keys(typed: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The clean form of every key that has a value. Raises one JobError for all that are wrong."""
    parsed: dict[str, Any] = {}
    findings: list[Finding] = []
    for raw_key, value in typed.items() if isinstance(typed, Mapping) else typed:
        key = word(raw_key).replace("-", "_")
        if key not in KEYS:
            findings.append(error("unknown-key", f"{raw_key!r} is not a key. {suggest(key, KEYS)}"))
        elif value is not None:
            try:
                clean = KEYS[key](value)
            except JobError as problem:
                findings += problem.findings
            except ValueError as rule:
                findings.append(error("bad-value", f"{key}={value!r:.200}: {key} {rule}."))
            else:
                if parsed.setdefault(key, clean) != clean:
                    findings.append(error("bad-value", f"{key} is given as {parsed[key]} and as {clean}. Keep one."))
    raise_errors(findings)
    return parsed


def only(keys: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: keys[name] for name in names if keys.get(name) is not None}
