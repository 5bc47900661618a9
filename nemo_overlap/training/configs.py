"""Where NeMo keeps the configs that a setting's targets name."""

from dataclasses import dataclass
from typing import Any

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.setting import Part, Setting, Target
from nemo_overlap.training.access import class_of, get, has

# NeMo takes Megatron's parallel sizes as arguments of its strategy. Saved jobs hold the names on the right.
_PIECE_OF: dict[Part, str] = {"model": "config", "parallel": "strategy"}


def path_of(target: Target) -> str:
    """Names a target as a saved job does, such as `strategy.context_parallel_size`."""
    return f"{_PIECE_OF.get(target.part, target.part)}.{target.field}"


@dataclass(frozen=True)
class NemoConfigs:
    """The pieces of a NeMo job, all live or all Fiddle configs. A piece that the job lacks is None."""

    config: Any  # the model's
    optimizer: Any  # its OptimizerConfig
    data: Any = None
    trainer: Any = None
    strategy: Any = None
    ddp: Any = None
    scheduler: Any = None  # NeMo's module that makes the learning rate's scheduler
    precision: Any = None  # the mixed-precision plugin's settings

    def piece(self, target: Target) -> Any:
        return getattr(self, _PIECE_OF.get(target.part, target.part))

    def read(self, target: Target) -> Any:
        return get(self.piece(target), target.field)

    def owner_of(self, field: str) -> Any:
        """Finds the piece whose value counts. NeMo copies the precision and the parallelism over the other configs."""
        pieces = (self.precision, self.strategy, self.optimizer, self.ddp, self.config, self.data, self.trainer)
        return next((piece for piece in pieces if has(piece, field)), None)

    def accepts(self, setting: Setting[Any], target: Target, value: Any) -> bool:
        """Tells whether there is a field to write to. Raises JobError if there is none for a value that matters."""
        piece = self.piece(target)
        if piece is None or has(piece, target.field):
            return piece is not None
        if value is None or value == setting.default:
            return False
        message = (
            f"The plan has {setting.name}={value}, but {class_of(piece).__name__} has no field {target.field} to take "
            "it. Use the NeMo and Megatron that the README names, and a class that has this field."
        )
        raise JobError(error("setting-has-no-target", message))


def live_configs(trainer: Any, model: Any) -> NemoConfigs:
    return NemoConfigs(
        config=model.config,
        optimizer=get(get(model, "optim"), "config"),
        data=get(trainer, "datamodule"),
        trainer=trainer,
        strategy=trainer.strategy,
        ddp=get(trainer.strategy, "ddp_config"),
        scheduler=get(get(model, "optim"), "lr_scheduler"),
        precision=None,  # by now it has been copied into the configs
    )


def saved_configs(model: Any) -> NemoConfigs:
    """Returns NeMo's record of a model's arguments, from which it builds every interleaved chunk but the first."""
    saved = get(model, "__io__")
    return NemoConfigs(config=get(saved, "config"), optimizer=get(get(saved, "optim"), "config"))
