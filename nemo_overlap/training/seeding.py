"""Seeds a run, carries its random streams over a resume, and can make it repeatable to the bit."""

import json
import pickle
import random
import zipfile
from pathlib import Path
from typing import Any

import numpy
import torch
from lightning.pytorch.callbacks import Callback
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_micro_batch_size
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from nemo.utils import logging

from nemo_overlap.mcore.access import get
from nemo_overlap.mcore.ranks import gather
from nemo_overlap.node.checkpoints import folder_of, step_of
from nemo_overlap.plan.findings import warning
from nemo_overlap.training import random_state

# Beside a checkpoint's `weights`, where NeMo does not look. Each of thousands of ranks reads only its own member.
STATE_FILE = "random_state.zip"
_HEADER = "header.json"
_FORMAT = 1
_DRAWN_IN_TRAINING = ("hidden_dropout", "attention_dropout", "moe_input_jitter_eps")
_SEEDS_A_STEP = 100_003  # more than the offsets of all stages and of Megatron's streams


class Seeded(Callback):
    """Seeds every generator of a rank. NeMo seeds every run with 1234, has no argument for it, and saves no state."""

    def __init__(self, seed: int, deterministic: bool = False) -> None:
        self._seed = seed
        self._deterministic = deterministic
        self._resumed: random_state.State | None = None
        self._after_last_step: torch.Tensor | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        seed = self._seed
        if stage == "fit" and trainer.ckpt_path:  # if the saved streams do not fit, the first masks must not repeat
            seed = (seed + _SEEDS_A_STEP * (step_of(folder_of(trainer.ckpt_path)) or 0)) % 2**31
        # As in Megatron-LM: stages hold different layers and get different streams. Replicas must agree, and
        # Megatron's tracker adds a stream for each TP and expert rank.
        seed += 100 * parallel_state.get_pipeline_model_parallel_rank()
        random.seed(seed)
        numpy.random.seed(seed)
        torch.manual_seed(seed)
        model_parallel_cuda_manual_seed(seed)
        if self._deterministic:
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.benchmark = False

    def save(self, trainer: Any, checkpoint: Path) -> None:
        """Writes every rank's streams into a checkpoint that is being saved. Collective over all ranks."""
        states = gather(random_state.capture())
        if trainer.is_global_zero:
            checkpoint.mkdir(parents=True, exist_ok=True)
            with zipfile.ZipFile(checkpoint / STATE_FILE, "w") as archive:
                archive.writestr(_HEADER, json.dumps({"format": _FORMAT, "drawn_for": self._drawn_for(trainer)}))
                for rank, state in enumerate(states):
                    archive.writestr(f"{rank}.pt", state)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.ckpt_path:
            return
        try:
            self._resumed = read_state(folder_of(trainer.ckpt_path), trainer.global_rank, self._drawn_for(trainer))
        except LookupError as why:
            if trainer.is_global_zero and any(get(pl_module.config, name) for name in _DRAWN_IN_TRAINING):
                message = f"Dropout draws other masks than an unbroken run would, because {why}. Training is as sound."
                logging.warning(f"nemo-overlap: {warning('dropout-differs', message)}")

    def on_train_batch_start(self, *_: Any) -> None:
        if self._resumed:  # only now, because starting a data loader draws a number
            random_state.restore(self._resumed)
            self._resumed = None

    def on_train_batch_end(self, *_: Any) -> None:
        self._after_last_step = torch.get_rng_state()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        # Its data loader draws too, and a run that resumes at this step does not validate again.
        if trainer.state.fn == "fit" and self._after_last_step is not None:
            torch.set_rng_state(self._after_last_step)

    def _drawn_for(self, trainer: Any) -> dict[str, int]:
        """Returns what decides which numbers of a rank's streams go to which sample and layer."""
        return {
            "seed": self._seed,
            "ranks": trainer.world_size,
            "tp": parallel_state.get_tensor_model_parallel_world_size(),
            "pp": parallel_state.get_pipeline_model_parallel_world_size(),
            "vp": trainer.strategy.virtual_pipeline_model_parallel_size or 1,
            "cp": parallel_state.get_context_parallel_world_size(),
            "ep": parallel_state.get_expert_model_parallel_world_size(),
            "etp": parallel_state.get_expert_tensor_parallel_world_size(),
            "micro_batch_size": get_micro_batch_size(),
        }


def read_state(checkpoint: Path, rank: int, drawn_for: dict[str, int]) -> random_state.State:
    """Returns a rank's streams. Raises LookupError with the reason, if the checkpoint has none that fit."""
    path = checkpoint / STATE_FILE
    if not path.exists():
        raise LookupError("the checkpoint holds no random-number state")
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read(_HEADER))
            version, before = header["format"], header["drawn_for"]
            if (version, before) == (_FORMAT, drawn_for):
                return random_state.unpack(archive.read(f"{rank}.pt"))
    except (OSError, RuntimeError, ValueError, LookupError, TypeError, zipfile.BadZipFile, pickle.UnpicklingError):
        raise LookupError(f"{path} is damaged") from None
    if version != _FORMAT:
        raise LookupError(f"{path} is from a newer nemo-overlap")
    changed = [f"{name}={before.get(name)}" for name, now in drawn_for.items() if before.get(name) != now]
    raise LookupError(f"the checkpoint was saved with {', '.join(changed)}")
