"""How a setting is declared: as one field of a frozen dataclass.

On a record, `layout.tp` is the value. On its class, `Layout.tp` is the `Setting`, which code passes around in place of
the name "tp", so that mypy checks both the name and the type of the value.
"""

from dataclasses import MISSING, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar, cast, overload

from nemo_overlap.plan.parsing.values import Parser

T = TypeVar("T")
_Record = TypeVar("_Record", bound=type)

# The first five are Megatron's configs, whichever framework holds them. Only NeMo has the last three.
Part = Literal["model", "parallel", "ddp", "optimizer", "data", "strategy", "trainer", "scheduler"]
# mathematics: it bears on what is learned. state: the checkpoint's optimizer state depends on it.
# retention: a job without it would delete checkpoints that the run meant to keep.
# speed: it changes only how fast the run is, and a run that goes on as it was should not change that by itself.
Kept = Literal["mathematics", "state", "retention", "speed"]
REQUIRED: Any = MISSING


class Target(NamedTuple):
    """A field of one of the framework's configs."""

    part: Part
    field: str


@dataclass(frozen=True, eq=False)
class Setting(Generic[T]):
    name: str  # in keys, JSON and messages
    attribute: str  # on its record
    default: T
    parse: Parser | None  # None: no key sets it
    targets: tuple[Target, ...]
    kept: Kept | None
    callback: bool
    doc: str
    when_unset: str | None

    if TYPE_CHECKING:  # at run time the instance's own attribute hides the class's, to the same effect

        @overload
        def __get__(self, record: None, owner: type) -> "Setting[T]": ...
        @overload
        def __get__(self, record: object, owner: type) -> T: ...
        def __get__(self, record: object, owner: type) -> Any: ...
        def __set__(self, record: object, value: T) -> None: ...

    def of(self, record: object) -> T:
        """Returns this setting's value in `record`."""
        return cast(T, getattr(record, self.attribute))

    def __repr__(self) -> str:
        return self.name


def setting(
    default: T,
    parse: Parser | None = None,
    *,
    to: tuple[Part | Target, ...] = (),
    kept: Kept | None = None,
    callback: bool = False,
    name: str = "",
    doc: str = "",
    when_unset: str | None = None,
) -> Setting[T]:
    """Declares a field of a class that is decorated with `declares_settings`.

    Args:
        parse: makes it a key of the factories and the commands.
        to: where the value goes. A part alone stands for that part's field of the same name.
        kept: why a resumed run takes it from the run's record, if it does.
        callback: whether it is also an argument of `CommOverlapCallback`.
        name: the key's name, where that is not the field's.
        doc: the key's line in the docs, in `--help` and in each factory's docstring.
        when_unset: what holds without the key, in words, where that is not simply `default`.
    """

    def declare(attribute: str) -> Setting[T]:
        targets = tuple(each if isinstance(each, Target) else Target(each, attribute) for each in to)
        return Setting(name or attribute, attribute, default, parse, targets, kept, callback, doc, when_unset)

    return cast(Setting[T], field(default=default, metadata={"declare": declare}))


def declares_settings(record: _Record) -> _Record:
    """Makes each `setting(...)` of a dataclass available as an attribute of the class."""
    declared = []
    for each in fields(record):
        if "declare" not in each.metadata:
            continue
        inherited = getattr(record, each.name, None)
        if not isinstance(inherited, Setting):
            setattr(record, each.name, each.metadata["declare"](each.name))
        declared.append(getattr(record, each.name))
    _DECLARED[record] = tuple(declared)
    return record


_DECLARED: dict[type, tuple[Setting[Any], ...]] = {}


def settings_of(record: type) -> tuple[Setting[Any], ...]:
    """Returns a record's settings, in the order of their declaration."""
    return _DECLARED[record]


def values_by_name(record: object) -> dict[str, Any]:
    return {each.name: each.of(record) for each in settings_of(type(record))}
