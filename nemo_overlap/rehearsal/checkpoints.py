"""Patches Megatron so that it saves and loads checkpoints on the CPU."""

from typing import Any

import torch
from megatron.core import optimizer
from megatron.core.optimizer import distrib_optimizer


class _AdamLikeApex(torch.optim.AdamW):
    """Counts steps for each group, not each parameter: Megatron's checkpoint has no place for the latter."""

    def __init__(self, *args: Any, adam_w_mode: bool = True, bias_correction: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.__setstate__(self, state)  # AdamW's own looks for each parameter's step

    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            steps = group.get("step", 0)
            for parameter in group["params"]:
                state = self.state[parameter]
                state["step"] = torch.tensor(float(steps))
                for moment in {"exp_avg", "exp_avg_sq"} - state.keys():
                    state[moment] = torch.zeros_like(parameter)
            group["step"] = steps + 1
        super().step()
        for state in self.state.values():
            del state["step"]


def install() -> None:
    optimizer.Adam = _AdamLikeApex
    optimizer.USING_PYTORCH_OPTIMIZER = False
    distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_APEX_OPTIMIZER = True
    # With fp32 weights the optimizer's shards are views of the parameters, which it loads in place.
    loader = distrib_optimizer.DistributedOptimizer
    loader.load_state_dict = torch.no_grad()(loader.load_state_dict)
