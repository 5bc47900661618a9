"""The emulated GPU by itself. Each check runs in a process of its own, because it patches torch for good."""

import pytest
import torch
import torch.distributed as dist

from nemo_overlap.emulator.device import Board, EmulatorLimit, NativeError
from tests.support.emulated import in_own_process

GIB = 2**30


def on_gpu(check, computes=False):
    return in_own_process(_run, check, computes)


def _run(check, computes):
    import transformer_engine.pytorch as te

    from nemo_overlap.emulator import gpu

    gpu.install(Board("test", (9, 0), 80 * GIB, 8), computes)
    if not computes:
        dist.init_process_group("nccl", rank=0, world_size=2)
    return check(te)


def bf16(*shape, device="cuda"):
    return torch.ones(shape, dtype=torch.bfloat16, device=device)


def trace_a_large_product(te):
    import psutil

    before = psutil.Process().memory_info().rss
    product = bf16(2**17, 2**16) @ bf16(2**16, 2**17)  # 16 + 16 + 32 GiB
    seen = product.device.type, product.cpu().device.type, tuple(product.shape)
    grown = psutil.Process().memory_info().rss - before
    return seen, torch.cuda.memory_allocated() / GIB, torch.cuda.max_memory_allocated() / GIB, grown


def test_large_tensors_are_traced_and_take_no_memory():
    seen, live, peak, grown = on_gpu(trace_a_large_product)
    assert (seen, live, peak) == (("cuda", "cpu", (2**17, 2**17)), 32, 64)
    assert grown < 100e6


def multiply_unlike_shapes(te):
    return bf16(4096, 1024) @ bf16(512, 4096)


def gemm_of_two_types(te):
    import transformer_engine.pytorch.cpp_extensions as native

    native.general_gemm(bf16(16, 16), bf16(16, 16).half(), bf16(1))


def gemm_on_the_host(te):
    import transformer_engine.pytorch.cpp_extensions as native

    native.general_gemm(bf16(16, 16), bf16(16, 16, device="cpu"), bf16(1))


def overfill_a_userbuffer(te):
    te.module.base.initialize_ub([64, 32], tp_size=2, bootstrap_backend="nccl")
    te.module.base.get_ub("qkv_fprop", False).copy_into_buffer(bf16(64, 32), local_chunk=True)


def use_freed_memory(te):
    weight = bf16(8)
    weight.untyped_storage().resize_(0)
    return weight + 1


def reduce_from_the_host(te):
    dist.all_reduce(bf16(8, device="cpu"))


def gather_into_too_little(te):
    dist.all_gather_into_tensor(bf16(8), bf16(8))


def read_a_value_during_capture(te):
    value = bf16(1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        value.item()


def adam_with_16_bit_state(te):
    te.optimizers.multi_tensor_adam(1, None, [[bf16(4)]] * 4, 1e-3, 0.9, 0.99, 1e-8, 1, 1, 1, 0.0)


@pytest.mark.parametrize(
    ("mistake", "kind", "said"),
    [
        (multiply_unlike_shapes, RuntimeError, "same reduction dim"),
        (gemm_of_two_types, NativeError, "two types"),
        (gemm_on_the_host, NativeError, "not in GPU memory"),
        (overfill_a_userbuffer, NativeError, r"\[64, 32\] does not fit a userbuffer of \[32, 32\]"),
        (use_freed_memory, NativeError, "has been freed"),
        (reduce_from_the_host, NativeError, "on the host"),
        (gather_into_too_little, NativeError, "on 2 ranks of 8 elements and 8"),
        (read_a_value_during_capture, NativeError, "while a graph is being captured"),
        (adam_with_16_bit_state, NativeError, "must be fp32"),
    ],
)
def test_what_a_gpu_refuses_is_refused(mistake, kind, said):
    with pytest.raises(kind, match=said):
        on_gpu(mistake)


def call_what_we_lack(te):
    te.ops.GELU()(bf16(16, 16))


def call_with_a_later_signature(te):
    import transformer_engine_torch as native

    native.rmsnorm_fwd(*range(12))


@pytest.mark.parametrize(("call", "said"), [(call_what_we_lack, "gelu"), (call_with_a_later_signature, "follows 2.9")])
def test_what_we_lack_is_a_limit_of_the_emulator(call, said):
    with pytest.raises(EmulatorLimit, match=said):
        on_gpu(call)


def both_adams(te):
    torch.manual_seed(0)
    start, gradients = torch.randn(1000).bfloat16(), torch.randn(5, 1000).bfloat16()
    ours, theirs = torch.nn.Parameter(start.cuda()), torch.nn.Parameter(start.float())
    settings = dict(lr=1e-3, weight_decay=0.1)
    remainders = dict(master_weights=True, store_param_remainders=True)
    optimizers = te.optimizers.FusedAdam([ours], **settings, **remainders), torch.optim.AdamW([theirs], **settings)
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.cuda(), gradient.float()
        for optimizer in optimizers:
            optimizer.step()
    remainder = optimizers[0].state[ours]["master_param"]
    master = ((ours.detach().view(torch.int16).int() << 16) + remainder.int()).view(torch.float32)
    return master.tolist(), theirs.tolist(), ours.float().tolist()


def test_adam_with_remainders_keeps_an_fp32_master_weight():
    master, adamw, weight = on_gpu(both_adams, computes=True)
    assert master == pytest.approx(adamw, rel=1e-6, abs=1e-8)
    assert weight == pytest.approx(adamw, rel=2**-8)
