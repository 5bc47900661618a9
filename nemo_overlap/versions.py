"""Refuses a NeMo or Megatron that would otherwise fail much later. Containers bring their own, unseen by pip.

They are judged by their source, because a number says too little: of two Megatrons that call themselves 0.16.0rc0, one
may work and the other not.
"""

import ast
import contextlib
import functools
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.sources import Source, find_source

IMAGE_TAG = "25.11"
BRIDGE_IMAGE_TAG = "26.06"
_BRIDGE_MODULE, _OLDEST_BRIDGE = "megatron.bridge", (0, 5)  # that image's
IMAGE = f"nvidia/nemo:{IMAGE_TAG}"


class _Need(NamedTuple):
    file: str
    word: str  # which the file must hold; empty if it need only exist
    lack: str


class _Library(NamedTuple):
    name: str
    module: str
    requirement: str
    needs: tuple[_Need, ...]


_STRATEGY = "lightning/pytorch/strategies/megatron_strategy.py"
_NEMO = _Library(
    "NeMo",
    "nemo",
    "nemo-toolkit[llm]>=2.6,<2.8",
    (
        _Need("collections/llm/__init__.py", "", "nemo.collections.llm"),
        _Need(_STRATEGY, "fsdp_dtensor", "checkpoints for Megatron's FSDP"),
        _Need(_STRATEGY, "dp_reshardable", "the optimizer checkpoints that resuming counts on"),
    ),
)
_MEGATRON = _Library(
    "Megatron",
    "megatron.core",
    "megatron-core==0.15.*",
    (
        _Need("transformer/transformer_config.py", "cuda_graph_impl", "cuda_graph_impl, which turns CUDA graphs on"),
        _Need("optimizer/distrib_optimizer.py", "dp_reshardable", "the format that NeMo saves the optimizer in"),
    ),
)
_NEMO_RUN = _Library(
    "NeMo-Run", "nemo_run", "nemo-run==0.11.*", (_Need("core/runners/fdl_runner.py", "", "the runner of saved jobs"),)
)
_BUILDER = "get_megatron_optimizer"


@functools.cache
def require_supported() -> None:
    """Raises JobError unless this process would import a NeMo and a Megatron that work.

    It may be a plain script, which needs no NeMo-Run.
    """
    _require({library: find_source(library.module) for library in (_NEMO, _MEGATRON)})


def require_for_saved_job(working_folder: str, recipe: str = "") -> None:
    """Raises JobError unless a saved job would import a NeMo, a Megatron and a NeMo-Run that work.

    The job starts as `python -m`, so a checkout in its working folder wins.
    """
    found = {library: find_source(library.module, [working_folder]) for library in (_NEMO, _MEGATRON, _NEMO_RUN)}
    _require(found, recipe)


def require_bridge() -> None:
    """Raises JobError unless this process would import a Megatron-Bridge that has all that we hook into."""
    source = find_source(_BRIDGE_MODULE, [str(Path.cwd())])
    release = tuple(map(int, re.findall(r"\d+", source.version or "")[:2])) if source else ()
    if source is None or (release and release < _OLDEST_BRIDGE):
        found = f"Megatron-Bridge {source.version} is too old" if source else "Megatron-Bridge is not installed"
        way_out = f"Use NVIDIA's image nvidia/nemo:{BRIDGE_IMAGE_TAG} or later; docs/bridge.md has other ways."
        raise JobError(error("unsupported-version", f"{found}. {way_out}"))


def has_only_bridge() -> bool:
    nemo = find_source(_NEMO.module)
    return not (nemo and nemo.read(_NEMO.needs[0].file) is not None) and find_source(_BRIDGE_MODULE) is not None


def bridge_instead(recipe: str) -> str:
    """Says how to run one of our recipes in an image that has Megatron-Bridge."""
    return (
        f"To train with its Megatron-Bridge, submit run.Script('nemo_overlap.bridge', m=True, entrypoint='python', "
        f"args=['{recipe or 'RECIPE'}', 'key=value']) with PerfEnvPlugin, or run: python -m nemo_overlap.bridge "
        f"{recipe or 'RECIPE'} key=value"
    )


def require_if_installed() -> None:
    """Raises JobError if an installed NeMo or Megatron would not work.

    Neither need be installed, because the command that is being booted may bring a Python of its own.
    """
    _require({library: source for library in (_NEMO, _MEGATRON) if (source := find_source(library.module))})


def library_versions() -> dict[str, str]:
    """Returns the versions that a job's speed depends on, without importing any of those libraries."""
    from importlib import metadata  # slow, and the boot stage of most jobs does without

    sources = {"nemo": find_source(_NEMO.module, [str(Path.cwd())])}
    sources["megatron-core"] = find_source(_MEGATRON.module, [str(Path.cwd())])
    found = {name: source.version for name, source in sources.items() if source and source.version}
    for name in ("torch", "transformer-engine"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _require(found: Mapping[_Library, Source | None], recipe: str = "") -> None:
    faults = {}
    for library, source in found.items():
        if source is None:
            faults[library] = f"{library.name} ({library.module}) is not installed."
        elif lacks := list(_lacks(library, source, found.get(_NEMO))):
            name = " ".join(filter(None, [library.name, source.version]))
            faults[library] = f"{name} in {source.folders[0]} lacks {'; '.join(lacks)}."
    if faults:
        requirements = " ".join(f"'{library.requirement}'" for library in faults)
        install = f"{shlex.quote(sys.executable)} -m pip install {requirements}"  # shows which Python has run
        way_out = f"In a container, use NVIDIA's image {IMAGE}. Elsewhere, run: {install}"
        if find_source(_BRIDGE_MODULE):
            way_out = f"For NeMo, use NVIDIA's image {IMAGE}. {bridge_instead(recipe)}"
        raise JobError(error("unsupported-version", " ".join([*faults.values(), way_out])))


def _lacks(library: _Library, source: Source, nemo: Source | None) -> Iterator[str]:
    for need in library.needs:
        text = source.read(need.file)
        if text is None or need.word not in text:
            yield need.lack
    if library is _MEGATRON and nemo and (unknown := _unknown_arguments(nemo, source)):
        yield f"the arguments that NeMo passes to {_BUILDER} ({', '.join(unknown)})"


def _unknown_arguments(nemo: Source, megatron: Source) -> Sequence[str]:
    """Returns the arguments that NeMo passes to Megatron's builder of optimizers, and that it does not take.

    Both sides are read, so that a repair of either is accepted.
    """
    functions = (node for node in _nodes(megatron.read("optimizer/__init__.py")) if isinstance(node, ast.FunctionDef))
    parameters = next((function.args for function in functions if function.name == _BUILDER), None)
    if parameters is None or parameters.kwarg:
        return ()
    known = {parameter.arg for parameter in (*parameters.args, *parameters.kwonlyargs)}
    unknown_by_call = [
        [keyword.arg for keyword in node.keywords if keyword.arg and keyword.arg not in known]
        for node in _nodes(nemo.read("lightning/_strategy_lib.py"))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == _BUILDER
    ]
    return min(unknown_by_call, key=len, default=[])  # a repaired NeMo may have a call for each Megatron


def _nodes(text: str | None) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(text or ""))
    except SyntaxError:  # the import will say more than we can
        return iter(())
