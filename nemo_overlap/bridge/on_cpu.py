"""A rehearsal under Bridge: the small model's config, and what Bridge needs of the CPU stand-in beyond Megatron."""

import collections
import functools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.utils import common_utils

from nemo_overlap.bridge.callback import OverlapCallback
from nemo_overlap.emulator.device import issued
from nemo_overlap.mcore.ranks import gather
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.rehearsal import cpu_device
from nemo_overlap.rehearsal.layers import NEEDS_A_GPU, cpu_layer_spec


def shrink(config: Any, options: RunOptions) -> None:
    model = config.model
    for name in NEEDS_A_GPU:
        setattr(model, name, False)
    model.hidden_dropout = model.attention_dropout = 0.0  # each layout draws other masks
    model.transformer_impl, model.gradient_accumulation_fusion = "local", True  # the stand-in has Apex's kernel
    model.transformer_layer_spec = functools.partial(layer_spec, seed=options.seed)
    if options.tokenizer:
        model.vocab_size = None
    data = config.dataset
    data.create_attention_mask, data.skip_getting_attention_mask_from_dataset = True, False
    data.num_workers, data.pin_memory, data.persistent_workers = 0, False, False
    config.validation.eval_iters = min(config.validation.eval_iters, 2)
    config.dist.distributed_backend = "gloo"
    config.logger.skip_train_metrics_log = True  # `Progress` prints the loss


def layer_spec(config: Any, vp_stage: int | None = None, *, seed: int) -> Any:
    config.use_cpu_initialization = True  # Bridge has just reset it
    return cpu_layer_spec(config, vp_stage, seed=seed)


def become_cpu_rank(timeout_s: int, store: Any = None) -> None:
    """Without a `store`, a launcher has started the ranks."""
    cpu_device.install()
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 1,  # or Bridge never seeds Megatron's tracker
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=lambda _: None,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        memory_stats=lambda *_: collections.defaultdict(int),
        is_current_stream_capturing=lambda: False,
    )
    if store is None:
        os.environ.setdefault("MASTER_ADDR", common_utils.get_master_addr_safe())
        os.environ.setdefault("MASTER_PORT", str(common_utils.get_master_port_safe()))
    rank, ranks = common_utils.get_rank_safe(), common_utils.get_world_size_safe()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=timeout_s))


class Progress(Callback):
    """Prints the loss in plain lines, and at the end what was exercised."""

    def __init__(self, ours: OverlapCallback) -> None:
        self._ours = ours

    def on_train_step_end(self, context: Any) -> None:
        if dist.get_rank() == 0:
            steps = f"{self._ours.step}/{context.state.cfg.train.train_iters}"
            print(f"step {steps}  loss: {self._ours.loss:.6f}  grad norm: {context.grad_norm:.4f}", flush=True)

    def on_train_end(self, context: Any) -> None:
        by_all_ranks = sum(gather(issued), collections.Counter[str]())
        if dist.get_rank() == 0:
            print("Rehearsal finished. Exercised on the CPU, over gloo:")
            print("  - Bridge's pretrain, and Megatron's schedule and optimizer")
            print(*(f"  - {count} {kind}" for kind, count in sorted(by_all_ranks.items())), sep="\n")
            print("Needs a GPU: Transformer Engine, FP8, FSDP, CUDA graphs, NCCL and any figure for speed.", flush=True)
