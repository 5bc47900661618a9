"""What the ranks must tell each other before they train."""

import functools
import json
import os
import time
from collections import Counter
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from nemo_overlap.node.agreement import Vote, require_agreement
from nemo_overlap.node.attempts import LateNodes
from nemo_overlap.node.handoff import Node
from nemo_overlap.node.hosts import expected_nodes, name_some
from nemo_overlap.plan.findings import JobError, error

_TIME_TO_REPORT_S = 15
_WAY_OUT = "Leave a bad node out with the executor's exclude. If it is only slow, raise startup_timeout_s."


def agree_before_groups(vote: Vote, timeout_s: int) -> None:
    """Compares plans while there is no process group yet: ranks with different layouts would hang creating them.

    After a restart inside the job, torchrun's store may still hold the keys of the attempt before. They are as good as
    new ones, since the plans are the same. The count of restarts cannot tell them apart: each node has its own.
    """
    if dist.is_initialized() or (meeting := rendezvous(timeout_s)) is None:
        return
    store, rank, world_size = meeting
    everyone = [str(other) for other in range(world_size)]
    store.set(str(rank), json.dumps(vote))
    try:
        store.wait(everyone if rank == 0 else ["verdict"], timedelta(seconds=timeout_s))
    except dist.DistStoreError:
        raise _name_the_missing(store, everyone, timeout_s) from None
    if rank == 0:
        votes = {Vote(*json.loads(store.get(other))) for other in everyone}
        agreed = len({vote.fingerprint for vote in votes}) == 1
        store.set("verdict", json.dumps([] if agreed else list(votes)))
    require_agreement(Vote(*vote) for vote in json.loads(store.get("verdict")))


def _name_the_missing(store: Any, everyone: list[str], timeout_s: int) -> JobError:
    """Has the first rank that runs out of time find out who is missing. If all did, they would flood the store."""
    if store.add("reporters", 1) > 1:
        time.sleep(_TIME_TO_REPORT_S)  # the first rank to exit ends the job
        return JobError(error("node-missing", f"Not all ranks arrived within {timeout_s} s. {_WAY_OUT}"))
    arrived = {rank: Vote(*json.loads(store.get(rank))).node for rank in everyone if store.check([rank])}
    ranks_on = Counter(arrived.values())
    nodes = expected_nodes() or list(ranks_on)
    each = len(everyone) // len(nodes) if expected_nodes() else max(ranks_on.values())
    short = [node for node in nodes if ranks_on[node] < each]
    missing = [rank for rank in everyone if rank not in arrived]
    who = f"on {name_some(short)}" if short else f"starting with rank {''.join(missing[:1])}"
    _tell_status(short, [int(rank) for rank in missing], timeout_s)
    message = f"{len(missing)} of {len(everyone)} ranks did not arrive within {timeout_s} s, {who}."
    return JobError(error("node-missing", f"{message} {_WAY_OUT}"))


def _tell_status(nodes: list[str], ranks: list[int], waited_s: int) -> None:
    node = Node.of_this_process()
    if node and node.task.job and (run_dir := node.task.job.run_dir):
        LateNodes(nodes, ranks, started=time.time() - waited_s, waits_until=time.time()).write(run_dir)


@functools.cache  # rank 0's store is the server, and must outlive the others' reads
def rendezvous(timeout_s: int) -> tuple[Any, int, int] | None:
    launcher = next((kind() for kind in (TorchElasticEnvironment, SLURMEnvironment) if kind.detect()), None)
    if launcher is None or launcher.world_size() == 1:
        return None
    rank, world_size = launcher.global_rank(), launcher.world_size()
    # The port that the process group will use. torchrun's agent serves it already; otherwise we share it.
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        store = dist.TCPStore(
            launcher.main_address,
            launcher.main_port,
            is_master=serves,
            timeout=timedelta(seconds=timeout_s),
            wait_for_workers=False,
            multi_tenant=True,
        )
    except dist.DistNetworkError:
        if serves:
            raise
        if rank == world_size - 1:  # every rank gets here, and one may speak for them
            _tell_status(expected_nodes()[:1] or [launcher.main_address], [0], timeout_s)
        message = f"Rank 0, on {launcher.main_address}, did not answer on port {launcher.main_port} in {timeout_s} s."
        raise JobError(error("node-missing", f"{message} {_WAY_OUT}")) from None
    return dist.PrefixStore("nemo_overlap", store), rank, world_size
