"""Shows a rehearsal's loss, and at its end what it did and did not exercise."""

from collections import Counter
from typing import Any

from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import WandbLogger

from nemo_overlap.emulator.device import issued
from nemo_overlap.mcore.ranks import gather
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.training.callback import CommOverlapCallback

_NEEDS_THE_EMULATOR = (
    "tensor-parallel overlap (Transformer Engine's userbuffers), FSDP, activation offload and the fused kernels; "
    "emulate=True runs their Python"
)
_NEEDS_A_GPU = (
    "the probe, the choice of a variant, and the CUDA and NCCL variables",
    "FP8, CUDA graphs, real kernels, streams and NCCL",
    "any figure for speed or memory",
)


class Progress(Callback):
    """Plain lines, which read the same in a terminal, a pipe and a Slurm log."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:
            print(*_plans(trainer), sep="\n", flush=True)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.is_global_zero:
            loss, norm = (trainer.callback_metrics.get(name) for name in ("reduced_train_loss", "grad_norm"))
            outcome = "skipped: fp16 overflowed" if norm is None else f"grad norm: {float(norm):.4f}"
            print(f"step {trainer.global_step}/{trainer.max_steps}  loss: {float(loss):.4f}  {outcome}", flush=True)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking and "val_loss" in trainer.callback_metrics:
            loss = float(trainer.callback_metrics["val_loss"])
            print(f"step {trainer.global_step}/{trainer.max_steps}  validation loss: {loss:.4f}", flush=True)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for logger in trainer.loggers:
            if trainer.is_global_zero and isinstance(logger, WandbLogger):
                logger.experiment.finish()  # a forked rank runs no exit handlers

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        plans = _plans(trainer)
        emulated = any(plan.job.emulated for plan in plans)
        by_all_ranks = sum(gather(issued), Counter[str]())
        if not trainer.is_global_zero:
            return
        ended = "finished" if trainer.global_step == trainer.max_steps else f"stopped after step {trainer.global_step}"
        lines = [
            f"Rehearsal {ended}. Exercised on {'an emulated GPU' if emulated else 'the CPU'}, over gloo:",
            *(f"  - {plan.title}" for plan in plans),
            "  - llm.pretrain, MegatronStrategy, Megatron's schedule and its optimizer",
            *(["  - the Python of Transformer Engine's layers and optimizer"] if emulated else []),
            *(f"  - {count} {kind}" for kind, count in sorted(by_all_ranks.items())),
            "Needs a GPU, and was not exercised:",
            *([] if emulated else [f"  - {_NEEDS_THE_EMULATOR}"]),
            *(f"  - {item}" for item in _NEEDS_A_GPU),
        ]
        print("\n".join(lines), flush=True)


def _plans(trainer: Any) -> list[Plan]:
    return [each.plan for each in trainer.callbacks if isinstance(each, CommOverlapCallback) and each.plan]
