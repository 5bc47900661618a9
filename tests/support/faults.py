"""A callback that makes one rank fail in the middle of a run."""

import os
import signal

import torch
from lightning.pytorch.callbacks import Callback

AT_STEP = 3


class Fault(Callback):
    """Strikes as step `AT_STEP` begins."""

    def __init__(self, kind, rank):
        self.kind, self.rank = kind, rank

    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_rank, trainer.global_step + 1) == (self.rank, AT_STEP):
            getattr(self, self.kind)(trainer)

    def hang(self, trainer):
        os.kill(os.getpid(), signal.SIGSTOP)

    def kill(self, trainer):
        os.kill(os.getpid(), signal.SIGKILL)

    def exception(self, trainer):
        raise ConnectionResetError("Connection reset by peer \x1b[2J")  # as a victim's reads, but of a data server

    def out_of_memory(self, trainer):
        torch.empty(2**60, dtype=torch.uint8)

    def nan(self, trainer):
        """A GPU that computes wrongly: one gradient of this rank alone."""
        weight = next(trainer.strategy.megatron_parallel[0].parameters())
        weight.register_hook(lambda gradient: gradient * float("nan"))
        weight.main_grad.fill_(float("nan"))
