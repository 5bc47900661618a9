"""Replaces a small model's compute by sleeps, so that a busy machine adds little noise to its step time."""

import threading
import time

from lightning.pytorch.callbacks import Callback
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear


class Paced(Callback):
    """Has each linear layer take `product_s` for each token and weight, and twice that in the backward pass.

    The CPU time that the thread has really used counts towards those sleeps. Time that it waits for a link does not.
    """

    def __init__(self, product_s):
        self.product_s = product_s

    def on_train_start(self, trainer, _):
        self.clocks = {}
        for module in trainer.strategy.megatron_parallel.modules():
            if isinstance(module, ColumnParallelLinear | RowParallelLinear):
                module.register_forward_hook(self.after_linear)

    def on_train_batch_start(self, *_):
        self.clocks = {threading.get_ident(): (0.0, time.thread_time())}

    def after_linear(self, _, inputs, outputs):
        output = outputs[0]
        seconds = self.product_s * inputs[0].numel() * output.shape[-1]
        self.spend(seconds)
        output.register_hook(lambda _: self.spend(2 * seconds))

    def spend(self, seconds):
        owed, used = self.clocks.get(threading.get_ident(), (0.0, time.thread_time()))
        owed += seconds - (time.thread_time() - used)
        if owed > 0:
            start = time.perf_counter()
            time.sleep(owed)
            owed -= time.perf_counter() - start
        self.clocks[threading.get_ident()] = owed, time.thread_time()
