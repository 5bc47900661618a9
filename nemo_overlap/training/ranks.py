"""What the ranks must tell each other before they train."""

import functools
import json
import os
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from nemo_overlap.node.agreement import Vote, require_agreement

_T = TypeVar("_T")
# Ranks get here straight from their imports, which on a busy file system differ by minutes.
_ARRIVAL_TIMEOUT = timedelta(minutes=30)


def gather(value: _T) -> list[_T]:
    """Returns every rank's value, in the order of the ranks."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def agree_before_groups(vote: Vote) -> None:
    """Compares plans while there is no process group yet: ranks with different layouts would hang creating them."""
    if dist.is_initialized() or (rendezvous := _rendezvous()) is None:
        return
    store, rank, world_size = rendezvous
    store.set(str(rank), json.dumps(vote))
    if rank == 0:
        votes = {Vote(*json.loads(store.get(str(other)))) for other in range(world_size)}
        agreed = len({vote.fingerprint for vote in votes}) == 1
        store.set("verdict", json.dumps([] if agreed else list(votes)))
    require_agreement(Vote(*vote) for vote in json.loads(store.get("verdict")))


@functools.cache  # rank 0's store is the server, and must outlive the others' reads
def _rendezvous() -> tuple[Any, int, int] | None:
    launcher = next((kind() for kind in (TorchElasticEnvironment, SLURMEnvironment) if kind.detect()), None)
    if launcher is None or launcher.world_size() == 1:
        return None
    rank, world_size = launcher.global_rank(), launcher.world_size()
    # The port that the process group will use. torchrun's agent serves it already; otherwise we share it.
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = dist.TCPStore(
        launcher.main_address,
        launcher.main_port,
        is_master=serves,
        timeout=_ARRIVAL_TIMEOUT,
        wait_for_workers=False,
        multi_tenant=True,
    )
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"nemo_overlap/{attempt}", store), rank, world_size


def split_tp_group(places: list[tuple[str, str | None]], tp: int) -> str | None:
    """Names the nodes of the first TP group that NVLink does not join, given each rank's node and NVLink fabric."""
    for first in range(0, len(places), tp):
        nodes, fabrics = map(set, zip(*places[first : first + tp], strict=True))
        if len(nodes) > 1 and (len(fabrics) > 1 or None in fabrics):
            return ", ".join(sorted(map(str, nodes)))
    return None
