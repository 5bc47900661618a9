"""The other settings of our recipes: those that a layout depends on, and the speed settings of NVIDIA's runs."""

from collections.abc import Iterator
from typing import Any

from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout
from nemo_overlap.plan.ledger import YOURS, Ledger

_FOR_FSDP = {
    "use_megatron_fsdp": True,
    "save_ckpt_format": "fsdp_dtensor",
    "init_model_with_meta_device": True,
    "data_parallel_sharding_strategy": "optim_grads_params",
    "gradient_accumulation_fusion": False,
}
COMPANIONS = (
    *("use_te_rng_tracker", *_FOR_FSDP, "average_in_collective", "cross_entropy_fusion_impl"),
    *("use_precision_aware_optimizer", "check_for_nan_in_grad", "log_every_n_steps"),
)


def decide_companions(job: Job, layout: Layout, ledger: Ledger) -> dict[str, Any]:
    """By field of Knobs. Nothing for a recipe that is not ours, or for a plain rehearsal, which has its own."""
    if not job.recipe or job.without_gpu:
        return {}
    companions = {}
    for name, value, reason in _companions(job, layout):
        users = getattr(job.knobs, name)
        companions[name] = value if users is None else users
        ledger.explain(name, reason if users is None else YOURS)
    ledger.explain("numa_binding", "Left to the site: NVIDIA's numactl line assumes the CPU layout of a DGX.")
    return companions


def _companions(job: Job, layout: Layout) -> Iterator[tuple[str, Any, str]]:
    yield "use_te_rng_tracker", layout.cuda_graphs, "CUDA graphs need it, and nothing else does."
    for name, value in _FOR_FSDP.items():
        yield (name, value, "FSDP needs it.") if layout.fsdp else (name, None, "NeMo's default, without FSDP.")
    if layout.fsdp:
        yield "average_in_collective", False, "FSDP cannot be built with it; our callback turns it on afterwards."
    else:
        yield "average_in_collective", True, "NCCL averages at no cost."
    if job.synthetic_data:
        yield "cross_entropy_fusion_impl", "te", "TE's fused cross-entropy, as in NVIDIA's benchmarks."
    else:
        yield "cross_entropy_fusion_impl", "native", "Megatron has withdrawn TE's as unstable in long runs."
    if layout.fsdp:
        yield "use_precision_aware_optimizer", False, "Under FSDP it would never update a weight."
    else:
        yield "use_precision_aware_optimizer", job.precision == "bf16", "NVIDIA's runs use it in bf16 only."
    reason = "It stalls the GPU, so NVIDIA's runs drop it; with real data it is worth that."
    yield "check_for_nan_in_grad", not job.synthetic_data, reason
    yield "log_every_n_steps", 1, "Every step is logged, as in NVIDIA's runs."
