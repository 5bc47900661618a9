"""The configs that a setting's targets name."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from nemo_overlap.mcore.access import class_of, get, has
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.setting import Part, Setting, Target

# NeMo takes Megatron's parallel sizes as arguments of its strategy. Saved jobs hold the names on the right.
_PIECE_OF: dict[Part, str] = {"model": "config", "parallel": "strategy"}


def path_of(target: Target) -> str:
    """Names a target as a saved job does, such as `strategy.context_parallel_size`."""
    return f"{_PIECE_OF.get(target.part, target.part)}.{target.field}"


@dataclass(frozen=True)
class Configs:
    """The pieces of a job, under NeMo's names: all live, or all Fiddle configs. A piece that the job lacks is None."""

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

    def field(self, target: Target) -> str:
        return target.field

    def read(self, target: Target) -> Any:
        return get(self.piece(target), self.field(target))

    def owner_of(self, field: str) -> Any:
        """Finds the piece whose value counts. NeMo copies the precision and the parallelism over the other configs."""
        pieces = (self.precision, self.strategy, self.optimizer, self.ddp, self.config, self.data, self.trainer)
        return next((piece for piece in pieces if has(piece, field)), None)

    def accepts(self, setting: Setting[Any], target: Target, value: Any) -> bool:
        """Tells whether there is a field to write to. Raises JobError if there is none for a value that matters."""
        piece = self.piece(target)
        if piece is None or has(piece, self.field(target)):
            return piece is not None
        if value is None or value == setting.default:
            return False
        message = (
            f"The plan has {setting.name}={value}, but {class_of(piece).__name__} has no field {self.field(target)} "
            "to take it. Use the releases that the README names, and a class that has this field."
        )
        raise JobError(error("setting-has-no-target", message))


def read_micro_batch_size(configs: Configs) -> int:
    size: int = get(sampler_of(configs), "micro_batch_size") or get(configs.data, "micro_batch_size", 1)
    return size


def as_json(value: Any) -> Any:
    """Converts a value to what JSON can hold, since the boot stage has none of NeMo's types."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def sampler_of(configs: Configs) -> Any:
    return get(configs.strategy, "data_sampler") or get(configs.data, "data_sampler")
