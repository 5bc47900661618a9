"""Small programs, with the answers that an H100 gave. Run as a module, it prints this machine's answers.

tests/emulator/test_like_cuda.py asks the emulator the same.
"""

import json
import multiprocessing
import os
from functools import partial

import torch
import torch.distributed as dist
from torch.nn import functional

MIB = 2**20


def ones(*shape, dtype=torch.bfloat16, device="cuda"):
    return torch.ones(shape, dtype=dtype, device=device)


def on_host(*shape):
    return ones(*shape, device="cpu")


def with_gaps():
    return ones(8, 8)[:, :4]


def resized_to_nothing():
    tensor = ones(1024)
    tensor.untyped_storage().resize_(0)
    return tensor


def attention():
    query = ones(1, 4, 256, 64).requires_grad_()
    return torch.ops.aten._scaled_dot_product_flash_attention(query, query, query)


def mlp():
    tokens, up, down = (ones(*shape).requires_grad_() for shape in ((64, 128), (512, 128), (128, 512)))
    return functional.linear(functional.gelu(functional.linear(tokens, up)), down)


def assign(tensor, where, value):
    tensor[where] = value


def wait_twice():
    work = dist.all_reduce(ones(8), async_op=True)
    return [work.wait(), work.wait()]


def reduced(dtype, operation):
    dist.all_reduce(tensor := ones(2, dtype=dtype), operation)
    return tensor.tolist()


def bytes_kept(make):
    make()  # cuBLAS allocates for itself at first
    before = torch.cuda.memory_allocated()
    _kept = make()
    return torch.cuda.memory_allocated() - before


def captured(step):
    gpu, pinned = torch.arange(8, device="cuda"), torch.arange(8).pin_memory()
    step(gpu.clone(), pinned)  # loads the kernels, and shows that only the capture is at fault
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            step(gpu, pinned)
    except RuntimeError:
        return "refused"
    return "captured"


def device_of(make):
    try:
        return str(make().device).partition(":")[0]
    except (RuntimeError, TypeError):
        return "refused"


def on_nccl(step):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        return step() or "done"
    except (RuntimeError, TypeError, ValueError):
        return "refused"


MEMORY = {
    "one byte": (lambda: ones(1, dtype=torch.uint8), 512),
    "513 bytes": (lambda: ones(513, dtype=torch.uint8), 1024),
    "no elements": (lambda: ones(0), 0),
    "5 MiB and a byte": (lambda: ones(5 * MIB + 1, dtype=torch.uint8), 5 * MIB + 512),
    "just under 12 MiB": (lambda: ones(12 * MIB - MIB // 2, dtype=torch.uint8), 12 * MIB),
    "a view of a dead tensor": (lambda: ones(1024)[:1], 2048),
    "a storage resized to nothing": (resized_to_nothing, 0),
    "dropout and its mask": (lambda: functional.dropout(ones(4096).requires_grad_(), 0.1), 20480),
    "an MLP and what it saves": (mlp, 425984),
    "flash attention and what it saves": (attention, 267264),
    "layer norm and what it saves": (lambda: functional.layer_norm(ones(1024, 64).requires_grad_(), [64]), 270336),
    "a copy on the host": (lambda: ones(1024).cpu(), 0),
}
DURING_CAPTURE = {
    "arithmetic": (lambda gpu, host: gpu * 2, "captured"),
    "a new tensor": (lambda gpu, host: torch.zeros(8, device="cuda"), "captured"),
    "a tensor from a list": (lambda gpu, host: torch.tensor([1, 2], device="cuda"), "refused"),
    "a tensor from a number": (lambda gpu, host: torch.tensor(1.0, device="cuda"), "refused"),
    "item": (lambda gpu, host: gpu[0].item(), "refused"),
    "tolist": (lambda gpu, host: gpu.tolist(), "refused"),
    "nonzero": (lambda gpu, host: gpu.nonzero(), "refused"),
    "masked_select": (lambda gpu, host: gpu.masked_select(gpu > 2), "refused"),
    "equal": (lambda gpu, host: torch.equal(gpu, gpu + 0), "refused"),
    "unique": (lambda gpu, host: gpu.unique(), "refused"),
    "bincount": (lambda gpu, host: gpu.bincount(), "refused"),
    "repeat_interleave": (lambda gpu, host: gpu.repeat_interleave(gpu), "refused"),
    "repeat_interleave by a number": (lambda gpu, host: gpu.repeat_interleave(2), "captured"),
    "repeat_interleave of known size": (lambda gpu, host: gpu.repeat_interleave(gpu, output_size=28), "captured"),
    "indexing by indices": (lambda gpu, host: gpu[gpu % 2], "captured"),
    "indexing by a mask": (lambda gpu, host: gpu[gpu > 2], "refused"),
    "indexing by a list": (lambda gpu, host: gpu[[0, 1]], "refused"),
    "indexing by the host's indices": (lambda gpu, host: gpu[host], "refused"),
    "a number assigned by a mask": (lambda gpu, host: assign(gpu, gpu > 2, 0), "captured"),
    "a number assigned to a slice": (lambda gpu, host: assign(gpu, slice(2), 5), "captured"),
    "a number assigned to an element": (lambda gpu, host: assign(gpu, 0, 5), "refused"),
    "a number assigned by indices": (lambda gpu, host: assign(gpu, gpu % 2, 5), "refused"),
    "a tensor assigned by a mask": (lambda gpu, host: assign(gpu, gpu >= 0, gpu + 1), "refused"),
    "a tensor assigned by indices": (lambda gpu, host: assign(gpu, gpu % 2, gpu + 1), "captured"),
    "a blocking copy to the host": (lambda gpu, host: gpu.cpu(), "refused"),
    "a blocking copy to the GPU": (lambda gpu, host: host.cuda(), "refused"),
    "a blocking copy_ to the GPU": (lambda gpu, host: gpu.copy_(host), "refused"),
    "a blocking copy_ to the host": (lambda gpu, host: host.copy_(gpu), "refused"),
    "a copy that does not block": (lambda gpu, host: host.cuda(non_blocking=True), "captured"),
    "a copy_ that does not block": (lambda gpu, host: host.copy_(gpu, non_blocking=True), "captured"),
    "waiting for the device": (lambda gpu, host: torch.cuda.synchronize(), "refused"),
    "waiting for the stream": (lambda gpu, host: torch.cuda.current_stream().synchronize(), "refused"),
    "waiting for an event": (lambda gpu, host: torch.cuda.current_stream().record_event().synchronize(), "refused"),
}
DEVICES = {
    "a sum with a host scalar": (lambda: ones(8) + on_host(), "cuda"),
    "the host's indices": (lambda: ones(8)[torch.arange(2)], "cuda"),
    "copy_ from the host": (lambda: ones(8).copy_(on_host(8)), "cuda"),
    "copy_ to the host": (lambda: on_host(8).copy_(ones(8)), "cpu"),
    "a like of a GPU tensor": (lambda: torch.zeros_like(ones(2)), "cuda"),
    "a host like of a GPU tensor": (lambda: torch.zeros_like(ones(2), device="cpu"), "cpu"),
    "a sum with a host tensor": (lambda: ones(8) + on_host(8), "refused"),
    "a product with a host matrix": (lambda: ones(8, 8) @ on_host(8, 8), "refused"),
    "the GPU's indices into a host tensor": (lambda: on_host(8)[torch.arange(2, device="cuda")], "refused"),
    "numpy": (lambda: torch.from_numpy(ones(2, dtype=torch.float32).numpy()), "refused"),
    "pinning a GPU tensor": (lambda: ones(2).pin_memory(), "refused"),
}
ON_NCCL = {
    "a host tensor": (lambda: dist.all_reduce(on_host(8)), "refused"),
    "gathering into too much": (lambda: dist.all_gather_into_tensor(ones(16), ones(8)), "refused"),
    "reducing a tensor with gaps": (lambda: dist.all_reduce(with_gaps()), "refused"),
    "reducing a transposed tensor": (lambda: dist.all_reduce(ones(8, 4).t()), "refused"),
    "broadcasting a tensor with gaps": (lambda: dist.broadcast(with_gaps(), 0), "refused"),
    "gathering a tensor with gaps": (lambda: dist.all_gather_into_tensor(ones(8, 4), with_gaps()), "refused"),
    "scattering a tensor with gaps": (lambda: dist.reduce_scatter_tensor(ones(8, 4), with_gaps()), "done"),
    "exchanging a tensor with gaps": (lambda: dist.all_to_all_single(ones(8, 4), with_gaps()), "refused"),
    "waiting twice": (wait_twice, [True, True]),
    "a premultiplied sum": (lambda: reduced(torch.float32, dist._make_nccl_premul_sum(0.5)), [0.5, 0.5]),
    # This wrong answer is that of torch 2.11. Megatron does not ask for it.
    "a premultiplied sum in bf16": (lambda: reduced(torch.bfloat16, dist._make_nccl_premul_sum(0.5)), [0, 0]),
    "the mean of integers": (lambda: reduced(torch.int64, dist.ReduceOp.AVG), [1, 1]),
}
_GROUPS = {
    "memory": (bytes_kept, MEMORY),
    "capture": (captured, DURING_CAPTURE),
    "devices": (device_of, DEVICES),
    "pinning": (lambda make: make().is_pinned(), {"a new host tensor": (lambda: on_host(2), False)}),
    "nccl": (on_nccl, ON_NCCL),
}
PROGRAMS, ANSWERS = {}, {}
for group, (run, cases) in _GROUPS.items():
    for case, (program, given) in cases.items():
        PROGRAMS[f"{group}: {case}"], ANSWERS[f"{group}: {case}"] = partial(run, program), given


def answer(name):
    return PROGRAMS[name]()


if __name__ == "__main__":
    # Each has a process of its own, because a refusal can leave CUDA unusable.
    with multiprocessing.get_context("fork").Pool(8, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(PROGRAMS, pool.map(answer, PROGRAMS, chunksize=1), strict=True))))
