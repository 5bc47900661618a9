"""Applies a plan's context parallelism to a model that is about to be built, and takes it back afterwards."""

from contextlib import ExitStack
from typing import Any

import fiddle as fdl

from nemo_overlap.mcore.access import explicit_arguments, get
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.training.configs import NemoConfigs
from nemo_overlap.training.context import groups
from nemo_overlap.training.context.spec import WithContextAttention


class ContextParallelism:
    """Owns the process groups of one stage of a trainer, and the values that it writes to the model's configs."""

    def __init__(self) -> None:
        self._stage = ExitStack()  # undoes everything
        self._saved = ExitStack()  # undoes only the writes to the config that checkpoints hold

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes a copy that owns nothing. NeMo copies the callbacks of each trainer that it builds."""
        return type(self), ()

    def prepare(self, plan: Plan, configs: NemoConfigs, model: Any) -> None:
        """Creates the process groups, and writes the plan's values to the model's configs.

        Every rank must call it, after Megatron has made its groups and before the model is built.
        """
        self.destroy()
        context = plan.context
        if context.size == 1:
            return
        nccl_file = get(configs.strategy, "nccl_communicator_config_path")
        # NCCL waits for the end of a CUDA graph before it frees a group that the graph has captured.
        groups.create(context, plan.layout.tp, self._stage, nccl_file, keep_until_exit=plan.layout.cuda_graphs)

        values: dict[str, Any] = {
            "cp_comm_type": context.comm_type,
            "hierarchical_context_parallel_sizes": [context.ulysses, context.ring] if context.hierarchical else None,
        }
        if context.own_attention:
            values["transformer_layer_spec"] = WithContextAttention.around(configs.config)
        saved = get(get(model, "__io__"), "config")  # NeMo builds every interleaved chunk but the first from this
        self._stage.callback(self._saved.close)
        for name, value in values.items():
            _write(configs.config, name, value, self._stage)
            if saved is not None:
                _write(saved, name, value, self._saved)

    def keep_out_of_checkpoints(self) -> None:
        """Takes our values off the config that checkpoints hold. Call it once the chunks are built.

        A saved model would otherwise need this package, or attend wrongly without it.
        """
        self._saved.close()

    def destroy(self) -> None:
        """Frees the groups and restores the configs, whichever instance prepared them.

        A process runs one stage at a time. One that failed had no teardown, and the next, which may have another
        callback, must not take our values for the user's.
        """
        self._stage.close()
        groups.close_current_stage()


def _write(config: Any, name: str, value: Any, undo: ExitStack) -> None:
    """Sets a field until `undo` is closed."""
    if isinstance(config, fdl.Buildable) and name not in explicit_arguments(config):
        setattr(config, name, value)
        undo.callback(delattr, config, name)
    else:
        before = getattr(config, name)
        setattr(config, name, value)
        undo.callback(setattr, config, name, before)
