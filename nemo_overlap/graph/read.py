"""Reads any recipe as a job and a request, telling the user's values from those that a recipe supplied."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch
from lightning.pytorch.strategies import DDPStrategy
from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback
from nemo.lightning.pytorch.callbacks.moe_token_drop import MegatronTokenDropCallback

import nemo_overlap.recipes  # noqa: F401 (fills RECIPES)
from nemo_overlap.graph.apply import FIELDS_OF, OURS, piece_name
from nemo_overlap.graph.build import build_recipe
from nemo_overlap.graph.parts import callbacks_of, record_of, require_parts
from nemo_overlap.plan.companions import COMPANIONS
from nemo_overlap.plan.findings import Finding, JobError, error, suggest, warning
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.keys import CALLBACK_KEYS, CONTEXT_KEYS, KEYS, SETTING_KEYS, only, parse_keys
from nemo_overlap.plan.layout import make_layout
from nemo_overlap.plan.recipe import RECIPES
from nemo_overlap.plan.request import Mode, Request
from nemo_overlap.training.callback import CommOverlapCallback
from nemo_overlap.training.fields import Parts, built, class_of, get, passed, read_job, read_layout, read_settings

_AS_IN_THE_GRAPH = (
    "precision",
    "grad_reduce_in_fp32",
    "link_gbps",
    "memory_check",
    "adapters",
    "ragged_batches",
    "synthetic_data",
    "run_dir",
)
_OTHER_FIELDS = (("config", "seq_length"), ("config", "recompute_method"), ("data", "num_train_samples"))


class Reading(NamedTuple):
    job: Job
    request: Request
    findings: list[Finding]  # what only the graph shows
    yours: list[str]  # the fields of one of our recipes that a plan must leave alone


def read_recipe(recipe: Any, defaults: dict[str, Any]) -> Reading:
    """`defaults` are keys that hold unless the user pinned others: the executor's size, or the GPU to check for."""
    parts = require_parts(recipe)
    devices = get(parts.trainer, "devices")
    devices = len(devices) if isinstance(devices, list) else devices
    if not isinstance(devices, int) or devices < 0:  # "auto" or -1
        devices = defaults.get("num_gpus_per_node", 8)
    values = {"num_nodes": get(parts.trainer, "num_nodes"), "num_gpus_per_node": devices, **read_layout(parts)}
    values |= {key: get(parts.data, key) for key in ("seq_length", "global_batch_size")}
    values |= parse_keys({key: value for key, value in values.items() if key in KEYS})
    _check_shape(parts)

    adapters = bool(get(recipe, "peft") or get(recipe, "model_transform"))
    job = read_job(parts, values["num_nodes"], values["num_gpus_per_node"], adapters)
    if callbacks_of(recipe, MegatronTokenDropCallback):
        job = replace(job, knobs=replace(job.knobs, moe_pad_expert_input_to_capacity=True))
    findings = list(_graph_findings(recipe, parts))
    record, arguments = record_of(recipe), _callback_arguments(recipe)
    layout = {key: values[key] for key in read_layout(parts)}
    request = _request(recipe, parts, job, layout, arguments)
    log = get(recipe, "log")
    run_dir = get(log, "log_dir") and str(PurePosixPath(log.log_dir, get(log, "name", "default")))
    job = replace(
        job,
        link_gbps=arguments.get("link_gbps"),
        memory_check=arguments.get("memory_check", True),
        gpu=defaults.get("gpu", "auto"),
        run_dir=run_dir,
    )
    if not record or "name" not in record:
        return Reading(job, request, findings, [])

    yours = _users_fields(parts, record)
    pinned = {key: values[key] for key, fields in FIELDS_OF.items() if any(".".join(f) in yours for f in fields)}
    keys = defaults | record["keys"] | pinned | request.settings | {"seq_length": job.seq_length}
    ours, our_request = describe(RECIPES[record["name"]], keys)
    by_keys = describe(RECIPES[record["name"]], record["keys"])[0]
    overridden = [
        key for key in ("seq_length", "precision", "grad_reduce_in_fp32") if getattr(job, key) != getattr(by_keys, key)
    ]
    not_yours = [name for name in COMPANIONS if f"{piece_name(parts, parts.owner_of(name))}.{name}" not in yours]
    ours = replace(
        ours,
        model=replace(job.model, ends_count_as_layers=ours.model.ends_count_as_layers),
        knobs=replace(job.knobs, **dict.fromkeys(not_yours)),
        model_seq_length=job.model_seq_length if "config.seq_length" in yours else None,
        saves=bool(get(log, "ckpt")),
        pinned=tuple(sorted({*record["keys"], *pinned, *overridden})),
        **{key: getattr(job, key) for key in _AS_IN_THE_GRAPH},
    )
    unkeyed = {key: value for key, value in pinned.items() if key not in KEYS}
    return Reading(ours, replace(request, layout=our_request.layout | unkeyed), findings, yours)


def _check_shape(parts: Parts) -> None:
    for name in ("num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "ffn_hidden_size"):
        value = get(parts.config, name, 1)
        if not isinstance(value, int) or value < 1:
            raise JobError(error("bad-value", f"model.config.{name}={value!r}: it must be a whole number above 0."))


def _callback_arguments(recipe: Any) -> dict[str, Any]:
    callbacks = callbacks_of(recipe, MegatronCommOverlapCallback) + callbacks_of(recipe, CommOverlapCallback)
    callback = callbacks[-1] if callbacks else None
    return parse_keys({key: built(get(callback, key)) for key in CALLBACK_KEYS})


def _request(recipe: Any, parts: Parts, job: Job, layout: dict[str, Any], arguments: dict[str, Any]) -> Request:
    asked = only(arguments, SETTING_KEYS)
    if callbacks_of(recipe, CommOverlapCallback):
        mode: Mode = "callback" if record_of(recipe) is None else "tuned"
        return Request(
            layout,
            read_settings(parts) | asked,
            only(arguments, CONTEXT_KEYS),
            strict=arguments.get("strict", False),
            mode=mode,
        )
    if callbacks_of(recipe, MegatronCommOverlapCallback):  # it overwrites whatever the configs say
        return Request(layout, asked, mode="stock")
    # Without a callback, the configs are all there is.
    reduces = make_layout(job, layout).replicas > 1 and get(parts.ddp, "overlap_grad_reduce", False)
    flags = {
        "overlap_grad_reduce": reduces,
        "overlap_param_gather": reduces and get(parts.ddp, "overlap_param_gather", False),
    }
    defaults = {"overlap_p2p_comm": False, "align_param_gather": False, "wgrad_deferral_limit": 0}
    return Request(layout, defaults | read_settings(parts) | flags, mode="stock")


def _users_fields(parts: Parts, record: dict[str, Any]) -> list[str]:
    """Fiddle's history tells an override from our value, even an equal one. A recipe that was saved and loaded has
    no history, and is compared with what the factory makes of the same keys."""
    fields = {field for fields in FIELDS_OF.values() for field in fields} | set(_OTHER_FIELDS)
    fields |= {(piece_name(parts, parts.owner_of(name)), name) for name in COMPANIONS}
    yours, fresh = set(record.get("yours", ())), None
    for piece, name in fields:
        node = getattr(parts, piece)
        if name not in passed(node):
            continue
        if entries := node.__argument_history__.get(name):
            overridden = entries[-1].location != OURS
        elif "yours" in record:
            overridden = False  # submitted before: `yours` is complete, and the rest is that submission's plan
        else:
            fresh = fresh or require_parts(build_recipe(RECIPES[record["name"]], record["keys"]))
            overridden = get(node, name) != get(getattr(fresh, piece), name)
        if overridden:
            yours.add(f"{piece}.{name}")
    return sorted(yours)


def _graph_findings(recipe: Any, parts: Parts) -> Iterator[Finding]:
    # MegatronStrategy hands any argument that it does not know to PyTorch's DDP, which it never builds.
    known = [
        name
        for kind in (
            *inspect.getmro(class_of(parts.strategy))[:-1],
            DDPStrategy,
            torch.nn.parallel.DistributedDataParallel,
        )
        for name in inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    ]
    for name in passed(parts.strategy):
        if name not in (*known, "ckpt_include_optimizer"):  # dozens of NeMo's own recipes still pass that one
            report = warning if name == "expert_tensor_model_parallel_size" else error  # as its Llama 4 recipes do
            message = f"trainer.strategy.{name} is not a setting, and would be ignored. {suggest(name, known)}"
            yield report("unknown-key", message)
    ours = callbacks_of(recipe, CommOverlapCallback)
    count = len(ours + callbacks_of(recipe, MegatronCommOverlapCallback))
    if count > 1:
        message = f"The trainer has {count} overlap callbacks, and the last overwrites the others. Keep one."
        yield (error if ours else warning)("overlap-callbacks", message)
    if count == 0 and get(parts.ddp, "overlap_param_gather") and not get(parts.ddp, "overlap_grad_reduce"):
        message = "Megatron supports ddp.overlap_param_gather only with overlap_grad_reduce. Turn both on, or both off."
        yield warning("param-overlap-needs-grad-overlap", message)
    if count == 0 and get(parts.config, "tp_comm_overlap"):
        message = "model.config.tp_comm_overlap=True, but no callback creates userbuffers. Use with_overlap(recipe)."
        yield error("overlap-callbacks", message)
