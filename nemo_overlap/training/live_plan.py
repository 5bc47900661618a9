"""The plan of a trainer that is about to build its model: the same rules, on what is really there."""

import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from nemo_overlap.node.handoff import Node
from nemo_overlap.node.probe import node_name, probe
from nemo_overlap.plan.data_overlap import NEMO_BUCKET_SIZE
from nemo_overlap.plan.environment import CONNECTIONS
from nemo_overlap.plan.findings import Finding, JobError, error, suggest, warning
from nemo_overlap.plan.hardware import CPU, Hardware, identify
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.keys import only
from nemo_overlap.plan.plan import Plan
from nemo_overlap.plan.request import Request
from nemo_overlap.plan.resume import MATHEMATICS, resolve_resumed
from nemo_overlap.training import context, fields, ranks
from nemo_overlap.training.fields import Parts, get
from nemo_overlap.training.recording import kept_by
from nemo_overlap.training.userbuffers import te_version

_NCCL_OPTIONS = ("min_ctas", "max_ctas", "cga_cluster_size", "net_name", "is_high_priority_stream")
_NCCL_GROUPS = (
    *("dp", "dp_cp", "intra_dp_cp", "inter_dp_cp", "cp", "hcp", "mp", "tp", "pp", "embd", "pos_embd", "tp_dp_cp"),
    *("tp_dp", "tp_cp", "ep", "ep_tp", "tp_ep_mp", "tp_ep_pp", "ep_dp", "intra_ep_dp", "inter_ep_dp"),
    *("intra_dist_opt_instance", *context.NCCL_NAMES),
)


def live_parts(trainer: Any, model: Any) -> Parts:
    strategy = trainer.strategy
    return Parts(
        config=model.config,
        data=get(trainer, "datamodule"),
        trainer=trainer,
        strategy=strategy,
        ddp=get(strategy, "ddp_config"),
        optimizer=get(get(model, "optim"), "config"),
        precision=None,  # by now it has been copied into the configs
    )


def resolve_live(parts: Parts, model: Any, request: Request, ours: Mapping[str, Any]) -> Plan:
    """`ours` holds the fields of Job that only a recipe of ours can supply. Collective over all ranks."""
    trainer, node = parts.trainer, Node.of_this_process()
    job = fields.read_job(parts, trainer.num_nodes, trainer.num_devices, adapters=bool(get(model, "model_transform")))
    job = replace(job, launcher="torchrun" if "TORCHELASTIC_RUN_ID" in os.environ else None, **ours)
    layout = fields.read_layout(parts)
    if node:
        job = replace(job, run_dir=node.task.job.run_dir if node.task.job else None)
        request = request.with_environment_of(node.task.request)
    request = replace(request, layout=layout)

    hardware, fabric = _look_at_node(node, job)
    split = ranks.split_tp_group(ranks.gather((node_name(), fabric)), layout["tp"])
    kept = kept_by(trainer)
    if trainer.ckpt_path and not (kept or job.recipe):  # written under NeMo's callback, and so with its bucket size
        request = replace(request, settings={"bucket_size": NEMO_BUCKET_SIZE} | request.settings)
    plan = resolve_resumed(replace(job, pinned=MATHEMATICS), replace(hardware, split_tp_group=split), request, kept)

    extra = [
        *_late_environment(plan, request, booted=bool(node and node.in_time)),
        *_nccl_file_findings(get(parts.strategy, "nccl_communicator_config_path")),
        *_vocab_errors(parts),
    ]
    plan = replace(plan, findings=(*plan.findings, *extra))
    if node and node.task.job and (booted := node.plan(node.task.job, node.task.request)).layout == plan.layout:
        # The boot stage chose this layout, and knows why.
        now = plan.sections()["layout"] | plan.companions
        before = booted.sections()["layout"] | booted.companions
        chosen = [name for name, value in before.items() if value in (None, now.get(name))]
        others = {name: origin for name, origin in plan.origins.items() if name not in chosen}
        reasons, origins = only(booted.reasons, chosen), only(booted.origins, chosen)
        plan = replace(plan, reasons=plan.reasons | reasons, origins=others | origins)
    return plan


def _look_at_node(node: Node | None, job: Job) -> tuple[Hardware, str | None]:
    """The hardware, and the NVLink fabric that it has joined."""
    apex = "fused_weight_gradient_mlp_cuda" in sys.modules or importlib.util.find_spec("fused_weight_gradient_mlp_cuda")
    known = replace(node.hardware if node else Hardware(CPU), apex=bool(apex))
    if job.rehearsal:
        return replace(known, transformer_engine=job.emulated), "emulated"
    try:
        probed = (node and node.probe) or probe()
        gpu, fabric = probed.gpu, probed.fabric
    except JobError:
        gpu, fabric = CPU, None
        if torch.cuda.is_available():  # CUDA works without NVML, in some containers
            device = torch.cuda.get_device_properties(torch.cuda.current_device())
            gpu = identify(device.name, (device.major, device.minor), device.total_memory // 1024**2)
    version = te_version()
    return replace(known, gpu=gpu, transformer_engine=version is not None, te_version=version), fabric


def _late_environment(plan: Plan, request: Request, booted: bool) -> Iterator[Finding]:
    """The driver has read the connection count by now, so all that is left is to say so."""
    if (wanted := plan.env.get(CONNECTIONS)) is None:
        return
    at_start, now = _starting_environment().get(CONNECTIONS), os.environ.get(CONNECTIONS)
    if (now or "8") != wanted and (wanted != "8" or now == "1"):
        problem = f"{CONNECTIONS} is {now or 'unset'}, but this job needs {wanted}. {plan.reasons[CONNECTIONS]}"
    elif now != at_start and not booted:
        problem = f"{CONNECTIONS}={now} was set inside Python, which has no effect once torch or NeMo is imported."
    else:
        return
    way_out = (
        "Submit with plugins=[nemo_overlap.PerfEnvPlugin()], start the command through `nemo-overlap exec`, "
        f"or export {CONNECTIONS}={wanted} in the shell."
    )
    yield (error if request.strict else warning)("environment-too-late", f"{problem} {way_out}")


def _starting_environment() -> Mapping[str, str]:
    try:
        entries = Path("/proc/self/environ").read_bytes().decode(errors="replace").split("\0")
    except OSError:
        return os.environ
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def _vocab_errors(parts: Parts) -> Iterator[Finding]:
    rows, tokens = get(parts.config, "vocab_size"), get(get(parts.data, "tokenizer"), "vocab_size")
    if isinstance(rows, int) and isinstance(tokens, int) and tokens > rows:
        message = f"The tokenizer has {tokens} tokens and the model {rows} embeddings. Raise model.config.vocab_size."
        yield error("tokenizer-too-large", message)


def _nccl_file_findings(path: str | None) -> Iterator[Finding]:
    """Megatron has parsed this file already, skipping what it does not know."""
    groups = yaml.safe_load(Path(path).read_text()) if path else None
    for group, options in (groups or {}).items():
        unknown: list[tuple[str, tuple[str, ...]]] = [(group, _NCCL_GROUPS)] if group not in _NCCL_GROUPS else []
        unknown += [(option, _NCCL_OPTIONS) for option in options or {} if option not in _NCCL_OPTIONS]
        for name, valid in unknown:
            yield warning("nccl-file-ignored", f"Megatron ignores {name!r} in {path}. {suggest(str(name), valid)}")
