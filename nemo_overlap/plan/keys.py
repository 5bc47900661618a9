"""The table of all settings, gathered from their records, and the keys that factories and command lines take."""

from collections.abc import Iterable, Mapping
from typing import Any

from nemo_overlap.plan.findings import Finding, JobError, did_you_mean, error, raise_errors
from nemo_overlap.plan.parsing.values import word
from nemo_overlap.plan.records.context_parallel import ContextParallelRequest
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.records.setting import Setting, settings_of

TOPICS: dict[str, type] = {
    "The job": Job,
    "The run": RunOptions,
    "The schedule": Schedule,
    "Layout": Layout,
    "Context parallelism": ContextParallelRequest,
    "Overlap": OverlapSettings,
}
SETTINGS = tuple(setting for record in (*TOPICS.values(), ObservedConfig) for setting in settings_of(record))
KEYS = {setting.name: setting for setting in SETTINGS if setting.parse}
CALLBACK_KEYS = {setting.name: setting for setting in SETTINGS if setting.callback}
MATHEMATICS = tuple(setting for setting in SETTINGS if setting.kept == "mathematics")
# Megatron's checkpoint holds optimizer state as it lies in the buckets of one layout. Only DP may change.
STATE = tuple(setting for setting in SETTINGS if setting.kept == "state")
SPEED = tuple(setting for setting in SETTINGS if setting.kept == "speed")
RETENTION = tuple(setting for setting in SETTINGS if setting.kept == "retention")

# What Megatron, NeMo and habit call some of our keys.
_OTHER_NAMES: dict[str, Setting[Any]] = {target.field: key for key in KEYS.values() for target in key.targets} | {
    **dict.fromkeys(("learning_rate", "max_lr"), Schedule.lr),
    **dict.fromkeys(("steps", "train_iters"), Schedule.max_steps),
    **dict.fromkeys(("gbs", "batch_size"), Job.global_batch_size),
    **dict.fromkeys(("seq_len", "sequence_length"), Job.seq_length),
    "nodes": Job.num_nodes,
    "gpus_per_node": Job.gpus_per_node,
    "mbs": Layout.micro_batch_size,
    "vpp": Layout.vp,
    "save_interval": RunOptions.save_every,
}

_Typed = Mapping[str, Any] | Iterable[tuple[str, Any]]


def key_name(typed: str) -> str:
    return word(typed).replace("-", "_")


def parse_keys(typed: _Typed) -> dict[str, Any]:
    """Returns the clean form of every key that has a value. Raises one JobError for all that are wrong."""
    parsed: dict[str, Any] = {}
    findings: list[Finding] = []
    pairs = typed.items() if isinstance(typed, Mapping) else typed
    for raw_key, value in pairs:
        key = key_name(raw_key)
        parse = KEYS[key].parse if key in KEYS else None
        if parse is None:
            findings.append(error("unknown-key", f"{raw_key!r} is not a key. {_way_to_a_key(key)}"))
        elif value is not None:
            try:
                clean = parse(value)
            except JobError as problem:
                findings += problem.findings
            except ValueError as rule:
                findings.append(error("bad-value", f"{key}={value!r:.200}: {key} {_as_sentence(rule)}"))
            else:
                earlier = parsed.setdefault(key, clean)
                if earlier != clean:
                    findings.append(error("bad-value", f"{key} is given as {earlier} and as {clean}. Keep one."))
    raise_errors(findings)
    return parsed


def _way_to_a_key(typed: str) -> str:
    if typed in _OTHER_NAMES:
        return f"Did you mean {_OTHER_NAMES[typed].name}?"
    if typed in ("dp", "gpus", "num_gpus"):
        return "The GPUs are num_nodes x num_gpus_per_node, and DP is what tp, pp and cp leave of them."
    return did_you_mean(typed, KEYS) or (
        "`nemo-overlap explain --help` lists the keys. Any other field is set on the recipe, by a dotted override "
        "such as model.config.num_layers=16 after `nemo llm pretrain`."
    )


def _as_sentence(rule: ValueError) -> str:
    return str(rule) if str(rule).endswith("?") else f"{rule}."


def user_pins(typed: _Typed) -> Pins:
    """Parses keys that the user gave."""
    return Pins.named(parse_keys(typed))


def checked(pins: Pins) -> Pins:
    """Puts values that were read from a config or a record through the parsers of their keys, where they have one."""
    clean = parse_keys({name: value for name, value in pins.by_name.items() if name in KEYS})
    return Pins(pins.by_name | clean, pins.whys)


def keys_of(record: type) -> list[Setting[Any]]:
    return [setting for setting in settings_of(record) if setting.parse]


def default_in_words(setting: Setting[Any]) -> str:
    if setting.when_unset:
        return setting.when_unset
    if isinstance(setting.default, bool):
        return "On" if setting.default else "Off"
    return "None" if setting.default is None else f"`{setting.default}`"


def key_lines(record: type) -> list[str]:
    """Describes each key of a record in one line, for docstrings and `--help`."""
    return [f"{key.name}: {key.doc}. Default: {default_in_words(key)}." for key in keys_of(record)]
