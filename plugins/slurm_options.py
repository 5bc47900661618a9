"""Reads what a Slurm executor asks for in its fields, its `additional_parameters` and its `srun_args`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import nemo_run as run

_SHORT_FLAGS = {"nodes": "-N", "ntasks": "-n", "cpus-per-task": "-c", "gpus": "-G"}
# What each part of a heterogeneous job asks for by itself. NeMo-Run takes the rest from the first executor.
_FOR_EACH_PART = ("nodes", "ntasks_per_node", "gpus_per_node", "gpus_per_task")

LauncherKind = Literal["srun", "torchrun", "ft", "template"]


class Option(NamedTuple):
    value: str
    source: str  # as the user wrote it, so that a message can name what to change

    @property
    def number(self) -> int | None:
        """The count in a value such as `8`, `h100:8` or `gpu:h100:8`."""
        count = self.value.rpartition(":")[2]
        return int(count) if count.isdecimal() else None


@dataclass(frozen=True)
class SlurmTask:
    """The part of an executor that holds for the task at `index` of its group."""

    executor: Any
    index: int = 0

    @property
    def own(self) -> Any:
        """What holds this task's container, variables and `srun_args`."""
        groups = self.executor.resource_group
        return groups[self.index] if self.index < len(groups) else self.executor

    @property
    def launcher(self) -> LauncherKind:
        launcher = self.executor.launcher
        if launcher == "ft" or isinstance(launcher, run.FaultTolerance):
            return "ft"
        if launcher == "torchrun" or isinstance(launcher, run.Torchrun):
            return "torchrun"
        return "template" if isinstance(launcher, run.SlurmTemplate) else "srun"

    @property
    def launches_ranks(self) -> bool:
        """Whether each node has one task, which starts the ranks."""
        return self.launcher == "torchrun" or self.launcher == "ft"

    @property
    def allocated_nodes(self) -> int:
        """The nodes of the whole job, of which this task may use fewer."""
        option = self.on_sbatch("nodes")
        return (option and option.number) or int(self.executor.nnodes())

    def option(self, flag: str) -> Option | None:
        """Returns the value of one of Slurm's flags that is in force, such as that of `gpus-per-node`."""
        return self.last_on_srun(flag) or self.on_sbatch(flag)

    def number(self, flag: str) -> int | None:
        option = self.option(flag)
        return option.number if option else None

    def on_srun(self, flag: str) -> list[Option]:
        values = _values_of(flag, [str(word) for word in self.own.srun_args or ()])
        return [Option(value, f"--{flag}={value} in srun_args") for value in values]

    def last_on_srun(self, flag: str) -> Option | None:
        return next(reversed(self.on_srun(flag)), None)

    def on_sbatch(self, flag: str) -> Option | None:
        field = flag.replace("-", "_")
        if self.executor.heterogeneous and field in _FOR_EACH_PART:
            return _field(self.own, field)
        additional = self.executor.additional_parameters or {}
        for name in (flag, field):
            if additional.get(name) is not None:
                return Option(str(additional[name]), f"{name}={additional[name]} in additional_parameters")
        return _field(self.executor, field)


def _field(holder: Any, name: str) -> Option | None:
    value = getattr(holder, name, None)
    return None if value is None else Option(str(value), f"{name}={value}")


def _values_of(flag: str, words: list[str]) -> Iterator[str]:
    short = _SHORT_FLAGS.get(flag)
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word in (f"--{flag}", short):
            yield following
        elif word.startswith(f"--{flag}="):
            yield word.partition("=")[2]
        elif short and word.startswith(short):
            yield word.removeprefix(short).strip()
