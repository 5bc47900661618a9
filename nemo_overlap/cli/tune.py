"""`nemo-overlap tune`. NeMo loads only once the call is known to be well formed."""

import argparse
import contextlib
import json
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_overlap.command_line import factory_keys, read_env, read_keys, read_recipe
from nemo_overlap.plan.findings import printable
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.records.hardware import CPU
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.tuned_file import TunedFile
from nemo_overlap.plan.records.tuning import Tuning

if TYPE_CHECKING:
    from nemo_overlap.tuning.preview import Preview

_LOCAL = "local"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = f"a factory in workspace.py, or {_LOCAL} for this machine (default: {_LOCAL})"
    parser.add_argument("--executor", default=_LOCAL, metavar="NAME", help=where)
    parser.add_argument("--minutes", required=True, metavar="N", help="the budget")
    parser.add_argument("--out", metavar="FILE", default="tuned.json", help="the file for tuned= (default: tuned.json)")
    parser.add_argument("--gpu", help="the GPU to check for, and to list a dry run for; the node's own is tuned")
    parser.add_argument("--dryrun", action="store_true", help="list the trials and their cost, and run none")


def tune(arguments: argparse.Namespace) -> int:
    """Measure layouts and overlap settings on your own GPUs, and write the fastest to a file."""
    recipe, keys = read_recipe(arguments), read_keys(arguments)
    describe(recipe, keys)
    with contextlib.redirect_stdout(sys.stderr):  # NeMo and NeMo-Run print there
        with _without_stderr():
            from nemo_overlap import recipes
            from nemo_overlap.tuning import api, workspace

        graph = getattr(recipes, recipe.name)(**factory_keys(arguments).by_name)
        if arguments.executor.strip().lower() == _LOCAL:
            executor = workspace.local_executor(graph, arguments.dryrun)
        else:
            executor = workspace.named_executor(arguments.executor.strip(), keys.get(Job.num_nodes))
        executor.env_vars |= read_env(arguments)
        result = api.tune(graph, executor, minutes=arguments.minutes, out=arguments.out, dryrun=arguments.dryrun)
    if not isinstance(result, Tuning):
        _print_json(result.to_dict()) if arguments.json else _print_preview(result)
        return 0
    if arguments.json:
        _print_json(TunedFile([result]).to_dict())
    elif result.state == "running":
        print(f"The job ended after {len(result.trials)} trials, and before the search. The same command goes on.")
    else:
        print(printable(result.verdict))
        if result.gpu == CPU.key:
            print("These are times of CPU ranks, which say nothing of a GPU.")
    if result.has_answer and not arguments.json:
        out = shlex.quote(arguments.out)
        print(f"Give a job the result with the key tuned={out}. To see the trials: nemo-overlap report {out}")
    return 0 if result.has_answer else 1


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Hides what NeMo says of itself as it loads. Its logger keeps the stream, so the descriptor is what changes."""
    original = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def _print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2))


def _print_preview(preview: "Preview") -> None:
    from nemo_overlap.cli.listings import print_tuning_preview

    print_tuning_preview(preview)
