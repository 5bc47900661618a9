"""Keeps a rank's child processes alive through Slurm's SIGTERM, so that the last step can be saved."""

import functools
import gc
import multiprocessing
import os
import signal
import threading
import time
from multiprocessing.managers import SyncManager
from typing import Any

_shielding = False


def shielded_queue() -> Any:
    """Returns a queue for the checkpoint writers' results, whose process is forked, and so shielded.

    Megatron would spawn one at the first save. SIGTERM ends that one, and no later save can then report its result.
    """
    manager = SyncManager(ctx=multiprocessing.get_context("fork"))
    was_collecting = gc.isenabled()
    gc.disable()  # a forked process must not free the rank's CUDA objects
    try:
        manager.start(_serve_only, (os.getpid(),))
    finally:
        if was_collecting:
            gc.enable()
    return manager.Queue()


def _serve_only(rank_pid: int) -> None:
    """Ends this process with its rank, even a killed one: it shares the rank's GPU handles and sockets."""

    def watch() -> None:
        while os.getppid() == rank_pid:
            time.sleep(1)
        os._exit(0)

    gc.freeze()  # so that only this process's own objects are collected
    gc.enable()
    threading.Thread(target=watch, daemon=True).start()


def shield_children(on: bool) -> None:
    """Sets whether processes forked from now on obey SIGTERM only when their parent sends it.

    SIGTERM reaches the data loader's workers and the checkpoint writers too, and the last step needs them.
    """
    global _shielding
    _shielding = on
    _register_shield()


@functools.cache
def _register_shield() -> None:
    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    def in_child() -> None:
        if _shielding:
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=obey_only_the_parent, daemon=True).start()

    os.register_at_fork(after_in_child=in_child)
