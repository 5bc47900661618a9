"""Tells the kernels that communicate from those that compute, by their names."""

import functools
import re

NCCL = "nccl"  # its kind depends on the process group
COLLECTIVE = "collective"  # its name says which one

_LIBRARIES = (
    (r"^(void )?(nccl|rccl|msccl)\w*Kernel", NCCL),
    (r"userbuffers", "tp"),  # Transformer Engine's
    # DeepEP, also under its name in DeepSeek's own traces, and HybridEP. Their other kernels only count tokens.
    (r"\b(deep_ep|dpsk::ep|hybrid_ep)::(?!(\w+::)*(get_dispatch_layout|scan|permute|unpermute))", "ep"),
    # Symmetric memory, in PyTorch and in Megatron's Triton kernels
    (r"multimem_|(one|two)_shot_(all_)?reduce|symmetric_memory::", COLLECTIVE),
    (r"nvshmem|barrier_on_stream_kernel", COLLECTIVE),
    (r"mscclpp|cross_device_reduce", COLLECTIVE),
)
_ARGUMENTS = re.compile(r"(?<=[\w>])[<(].*", re.DOTALL)


@functools.lru_cache(maxsize=4096)  # a trace repeats a few hundred names
def traffic_of(kernel: str) -> str | None:
    """Returns the parallelism that a kernel serves, NCCL or COLLECTIVE. It is None for one that computes."""
    name = _ARGUMENTS.sub("", kernel)  # a kernel that computes may take a type from one of these libraries
    return next((kind for pattern, kind in _LIBRARIES if re.search(pattern, name)), None)
