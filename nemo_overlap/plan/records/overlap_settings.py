"""The twelve arguments of NeMo's MegatronCommOverlapCallback, and two that it lacks."""

from dataclasses import dataclass
from typing import Literal, get_args

from nemo_overlap.plan.parsing.userbuffer_table import Table, read_table
from nemo_overlap.plan.parsing.values import Parser, boolean, choice, count
from nemo_overlap.plan.records.setting import Kept, Part, Setting, T, declares_settings, setting

BootstrapBackend = Literal["nccl", "gloo", "mpi"]


def _overlap(default: T, parse: Parser, *to: Part, doc: str, kept: Kept | None = None) -> Setting[T]:
    return setting(default, parse, to=to, kept=kept, callback=True, doc=doc, when_unset="By rule")


@declares_settings
@dataclass(frozen=True)
class OverlapSettings:
    tp_comm_overlap: Setting[bool] = _overlap(
        False, boolean, "model", doc="Hide tensor-parallel collectives behind GEMMs, with userbuffers"
    )
    tp_comm_overlap_cfg: Setting[Table | None] = _overlap(
        None, read_table, "model", doc="The userbuffer table: a dict, one of NeMo's presets, or a YAML file"
    )
    tp_comm_bootstrap_backend: Setting[BootstrapBackend] = _overlap(
        "nccl", choice(*get_args(BootstrapBackend)), "model", doc="How userbuffers are set up: `nccl`, `gloo` or `mpi`"
    )
    overlap_p2p_comm: Setting[bool] = _overlap(
        False, boolean, "model", doc="Compute one model chunk while another's activations travel"
    )
    batch_p2p_comm: Setting[bool] = _overlap(
        False, boolean, "model", doc="Exchange activations between stages in one blocking call"
    )
    overlap_grad_reduce: Setting[bool] = _overlap(
        False, boolean, "ddp", kept="state", doc="Reduce gradients during the backward pass"
    )
    overlap_param_gather: Setting[bool] = _overlap(
        False, boolean, "optimizer", "ddp", doc="Gather weights during the forward pass"
    )
    overlap_param_gather_with_optimizer_step: Setting[bool] = _overlap(
        False, boolean, "optimizer", doc="Always turned off, since it does not work with distributed checkpoints"
    )
    align_param_gather: Setting[bool] = _overlap(
        False, boolean, "ddp", doc="All pipeline stages start their gathers and reductions together"
    )
    bucket_size: Setting[int | None] = _overlap(
        None, count(1, 2**50), "ddp", kept="state", doc="Parameter elements in one data-parallel bucket"
    )
    defer_embedding_wgrad_compute: Setting[bool] = _overlap(
        False, boolean, "model", doc="Compute the output layer's weight gradient while the pipeline drains"
    )
    wgrad_deferral_limit: Setting[int] = _overlap(
        0, count(-1, 1024**2), "model", doc="The most micro-batches whose gradient is deferred; 0 is no limit"
    )
    overlap_p2p_comm_warmup_flush: Setting[bool] = _overlap(
        False, boolean, "model", kept="speed", doc="Also overlap the sends while the pipeline fills and drains"
    )
    # It has no target, since the callback turns it on in the built model.
    ep_overlap: Setting[bool] = _overlap(
        False, boolean, kept="speed", doc="Hide the experts' all-to-all behind another micro-batch's compute"
    )
