"""Trains one run in legs, each on a layout of its own, and notes the optimizer's state at both ends of each."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from tests.support.training import adding, train

LEG = 2  # steps: the first loss shows the weights, and the second the optimizer's state


@dataclass
class Leg:
    losses: list
    norms: list
    padding: int  # the most elements that any rank has between its buckets
    dtypes: set  # of the master weights
    loaded: set  # each weight's master weight and two moments, in no layout's order
    left: set


def _elements(optimizer):
    """Yields rows of the bits of a master weight and its moments, having checked that they lie at their weight."""
    for parameter in optimizer.model_param_gbuf_map:
        share = optimizer._get_model_param_range_map(parameter)["param"]
        weight = parameter.detach().view(-1)[share.start : share.end]
        state = optimizer._get_main_param_and_optimizer_states(parameter)
        master = state["param"].detach()
        if master.dtype == torch.int16:
            master = (weight.float().view(torch.int32) + master).view(torch.float32)
        assert torch.allclose(master, weight.float(), rtol=2**-8, atol=1e-7)
        yield torch.stack([master, state["exp_avg"], state["exp_avg_sq"]], dim=1).view(torch.int32).cpu()


def _note(folder, when, trainer, _):
    if trainer.global_step:
        chain = trainer.optimizers[0].mcore_optimizer.chained_optimizers
        buckets = [bucket for each in chain for buffer in each.buffers for bucket in buffer.buckets[:-1]]
        states = [each._get_main_param_and_optimizer_states(p) for each in chain for p in each.model_param_gbuf_map]
        seen = {
            "padding": sum(bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buckets),
            "dtypes": [str(state["param"].dtype) for state in states],
            "elements": torch.cat([rows for each in chain for rows in _elements(each)]).numpy(),
        }
        torch.save(seen, Path(folder, f"{when}-{trainer.global_rank}.pt"))


def _stop_after_a_leg(trainer, *_):
    trainer.should_stop = trainer.global_step % LEG == 0


def leg(factory, edit=None, **keys):
    """Trains the next leg of the run in `dir`."""
    with tempfile.TemporaryDirectory() as folder:

        def watch(recipe):
            start, end = partial(_note, folder, "start"), partial(_note, folder, "end")
            adding(on_train_start=start, on_train_batch_end=_stop_after_a_leg, on_train_end=end)(recipe)
            if edit:
                edit(recipe)

        run = train(factory, watch, save_every=LEG, **keys)
        start, end = (
            [torch.load(path, weights_only=False) for path in Path(folder).glob(f"{when}-*")]
            for when in ("start", "end")
        )
    loaded, left = ({row.tobytes() for rank in ranks for row in rank["elements"]} for ranks in (start, end))
    dtypes = {dtype for rank in end for dtype in rank["dtypes"]}
    return Leg(run.losses, run.norms, max(rank["padding"] for rank in end), dtypes, loaded, left)
