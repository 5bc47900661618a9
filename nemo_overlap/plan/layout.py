"""How a job is spread over its GPUs: the part of a plan that a GPU's variant chooses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nemo_overlap.plan.job import Job


@dataclass(frozen=True)
class Layout:
    gpus: int
    tp: int = 1
    pp: int = 1
    vp: int = 1  # model chunks on each pipeline rank; 1 without interleaving
    cp: int = 1
    ep: int = 1
    etp: int = 1
    fsdp: bool = False
    micro_batch_size: int = 1
    sequence_parallel: bool = False
    recompute: str = "none"  # none, selective or full
    recompute_layers: int = 0  # of each model chunk, with recompute="full"
    offload_layers: int = 0
    cuda_graphs: bool = False
    buffer_registration: bool = False  # NCCL user buffers for data parallelism
    keep_fp8_transpose_cache: bool = False
    embedding_as_layer: bool = False
    loss_as_layer: bool = False

    @property
    def dp(self) -> int:
        return max(1, self.gpus // (self.tp * self.pp * self.cp))

    @property
    def replicas(self) -> int:
        """Ranks that hold the same weights and so reduce gradients together."""
        return self.dp * self.cp

    @property
    def interleaved(self) -> bool:
        return self.pp > 1 and self.vp > 1

    def micro_batches(self, job: Job) -> int:
        return job.global_batch_size // (self.micro_batch_size * self.dp)

    def tokens_per_micro_batch(self, job: Job) -> int:
        """On one rank, before sequence parallelism splits them: the rows of a userbuffer."""
        return job.seq_length * self.micro_batch_size // self.cp

    def pipeline_slots(self, job: Job) -> int:
        return job.model.layers + self.embedding_as_layer + self.loss_as_layer

    def layers_per_chunk(self, job: Job) -> int:
        return max(1, self.pipeline_slots(job) // (self.pp * self.vp))

    def __str__(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "CP": self.cp, "VP": self.vp, "EP": self.ep, "DP": self.dp}
        words = [f"{name}{size}" for name, size in sizes.items() if size > 1 or name == "DP"]
        return " ".join(words + ["FSDP"] * self.fsdp)


def make_layout(job: Job, values: Mapping[str, Any]) -> Layout:
    """A Layout from the stated `values`, with those filled in that follow from them."""
    tp, stages = values.get("tp", 1), values.get("pp", 1) * values.get("vp", 1)
    layers = job.model.layers
    ends = job.model.ends_count_as_layers and layers % stages != 0
    follows: dict[str, Any] = {
        "etp": tp,
        "sequence_parallel": tp > 1,
        "embedding_as_layer": ends,
        "loss_as_layer": ends,
    }
    if values.get("recompute_layers"):
        follows["recompute"] = "full"
    elif values.get("recompute") == "full":
        follows["recompute_layers"] = max(1, (layers + 2 * ends) // stages)
    return Layout(job.gpus, **{**follows, **values})
