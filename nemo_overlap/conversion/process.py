"""Prepares the process of a conversion, and the folder that it writes."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nemo_overlap.emulator import te_import
from nemo_overlap.emulator.te_source import find_source
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.versions import require_supported

# By these the libraries would take this process for a rank of whichever job it was started in.
_OF_A_LAUNCHER = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI", "RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK")


def become_one_emulated_rank() -> None:
    """Changes this process for good. It must not have imported NeMo."""
    require_supported()
    for name in [name for name in os.environ if name.startswith(_OF_A_LAUNCHER)]:
        del os.environ[name]
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    if not te_import.is_intercepted():
        te_import.intercept(find_source())
    import torch.distributed as dist
    from megatron.core import parallel_state, tensor_parallel
    from nemo.collections import llm  # noqa: F401 (its imports are circular, unless this comes first)
    from nemo.utils import logging

    from nemo_overlap.rehearsal.emulated import emulated_accelerator

    logging.setLevel(logging.ERROR)
    emulated_accelerator()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # NeMo's own would open a port
    parallel_state.initialize_model_parallel()  # which NeMo then leaves to us
    tensor_parallel.model_parallel_cuda_manual_seed(0)


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a place to write, which becomes `folder` only once all is written."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise JobError(error("bad-file", f"{folder} is not empty, and nothing is overwritten. Name a new folder."))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as beside:
            yield Path(beside, folder.name)
            Path(beside, folder.name).rename(folder)
    except OSError as problem:
        raise JobError(error("bad-file", f"Cannot write {folder}: {problem}.")) from None
