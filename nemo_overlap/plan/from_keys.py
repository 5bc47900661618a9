"""From a recipe and the user's keys to a job and a request, without NeMo."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.hardware import GPUS
from nemo_overlap.plan.job import Job, Knobs, Model
from nemo_overlap.plan.keys import CONTEXT_KEYS, LAYOUT_KEYS, MAX_GPUS, SETTING_KEYS, only
from nemo_overlap.plan.recipe import Recipe
from nemo_overlap.plan.request import Request


def describe(recipe: Recipe, keys: Mapping[str, Any]) -> tuple[Job, Request]:
    _check_combination(recipe, keys)
    layout, settings, context = (only(keys, names) for names in (LAYOUT_KEYS, SETTING_KEYS, CONTEXT_KEYS))
    request = Request(layout, settings, context, strict=keys.get("strict", False))
    gpu = keys.get("gpu", "auto")
    gpus_per_node = keys.get("num_gpus_per_node") or (GPUS[gpu].gpus_per_node if gpu in GPUS else 8)
    num_nodes = keys.get("num_nodes") or math.ceil(recipe.gpus / gpus_per_node)
    if num_nodes * gpus_per_node > MAX_GPUS:
        message = f"{num_nodes:,} nodes x {gpus_per_node} GPUs are over the limit of {MAX_GPUS:,}. Lower num_nodes."
        raise JobError(error("bad-value", message))
    job = Job(
        model=recipe.model,
        num_nodes=num_nodes,
        gpus_per_node=gpus_per_node,
        global_batch_size=keys.get("global_batch_size", recipe.global_batch_size),
        samples_per_gpu=None if "global_batch_size" in keys else recipe.global_batch_size / recipe.gpus,
        seq_length=keys.get("seq_length", recipe.seq_length),
        precision=keys.get("precision", "bf16"),
        grad_reduce_in_fp32=keys.get("grad_reduce_in_fp32", False),
        link_gbps=keys.get("link_gbps"),
        gpu=gpu,
        recipe=recipe.name,
        variants=recipe.variants,
        published_seq_length=recipe.seq_length,
        deferral_limit=recipe.deferral_limit,
        synthetic_data="data_path" not in keys,
        saves="save_every" in keys or ("data_path" in keys and ("dir" in keys or not keys.get("rehearse"))),
        run_dir=str(PurePosixPath(keys["dir"], keys.get("name", recipe.name))) if "dir" in keys else None,
        restores="restore_from" in keys,
        pinned=tuple(sorted(keys)),
        **only(keys, ("memory_check", "deterministic", "startup_timeout_s")),
        knobs=Knobs(
            attention_dropout=recipe.dropout,
            hidden_dropout=recipe.dropout,
            moe_pad_expert_input_to_capacity=keys.get("token_dropping"),
            use_sharp=keys.get("sharp"),
        ),
    ).on_nodes(num_nodes)
    return _small_twin(job, request, keys) if keys.get("rehearse") else (job, request)


def _check_combination(recipe: Recipe, keys: Mapping[str, Any]) -> None:
    for key in ("data_path", "restore_from"):
        if key in keys and "tokenizer" not in keys:
            message = (
                f"{key}={keys[key]!r} needs the tokenizer that made it, which is saved with each checkpoint. "
                "Set tokenizer to a Hugging Face name or folder, or to a SentencePiece .model file."
            )
            raise JobError(error("tokenizer-missing", message))
    if keys.get("emulate") and not keys.get("rehearse"):
        message = (
            "emulate=True trains the small model of a rehearsal. Add rehearse=True; or, to try the job at full size "
            f"without computing, run `nemo-overlap preflight {recipe.name} --gpu h100`."
        )
        raise JobError(error("bad-value", message))
    if keys.get("token_dropping") and not recipe.model.experts:
        raise JobError(error("bad-value", f"token_dropping=True needs experts, and {recipe.name} has none. Drop it."))


def _small_twin(job: Job, request: Request, keys: Mapping[str, Any]) -> tuple[Job, Request]:
    """The same architecture, small enough for a few CPU ranks, laid out to use every overlap that they can run."""
    pins, model = request.layout, job.model
    emulated = keys.get("emulate", False)
    precision = keys.get("precision", "bf16" if emulated else "fp32")
    tp, cp, num_nodes = pins.get("tp", 1), pins.get("cp", 1), keys.get("num_nodes", 1)
    needed = tp * pins.get("pp", 1) * max(cp, pins.get("ep", 1))
    gpus_per_node = keys.get("num_gpus_per_node") or math.ceil(needed * max(1, 4 // needed) / num_nodes)
    ranks = num_nodes * gpus_per_node
    pp = pins.get("pp", 2 if ranks % (2 * needed) == 0 and not _needs_one_stage(pins) else 1)
    unbatched = request.settings.get("overlap_p2p_comm") is not False and not request.settings.get("batch_p2p_comm")
    vp = pins.get("vp", 2 if pp > 2 or (pp == 2 and unbatched) else 1)
    dp = max(1, ranks // (tp * pp * cp))
    layout = {"pp": pp, "vp": vp, "micro_batch_size": 2, "ep": 2 if model.experts and dp % 2 == 0 else 1} | pins
    twin = Model(
        layers=math.lcm(4, min(pp * vp, 64)),
        hidden=64,
        heads=8,
        kv_heads=8 if model.kv_heads == model.heads else 4,
        ffn=256,
        vocab=256,
        gated_mlp=model.gated_mlp,
        experts=min(model.experts, 4),
        experts_per_token=model.experts_per_token,
        tied_embeddings=model.tied_embeddings,
        head_dim=8,
    )
    return replace(
        job,
        model=twin,
        num_nodes=num_nodes,
        gpus_per_node=gpus_per_node,
        global_batch_size=keys.get("global_batch_size", math.lcm(16, layout["micro_batch_size"] * dp * pp)),
        samples_per_gpu=None,
        seq_length=keys.get("seq_length", 32),
        precision=precision,
        grad_reduce_in_fp32=keys.get("grad_reduce_in_fp32", precision == "fp32"),
        variants=(),
        deferral_limit=job.deferral_limit and 3,  # under the micro-batch count, so that both paths run
        knobs=replace(job.knobs, attention_dropout=0.0, hidden_dropout=0.0),
        te_layers=emulated,
        rehearsal=True,
        emulated=emulated,
    ), replace(request, layout=layout)


def _needs_one_stage(pins: Mapping[str, Any]) -> bool:
    return bool(pins.get("fsdp") or pins.get("offload_layers"))
