"""Finds the executor that the command names, as the `nemo` command would."""

from typing import Any

import fiddle as fdl
import nemo_run as run
from nemo_run.cli import api as cli

from nemo_overlap.graph.read import read_recipe
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.tuning.locally import executor_for


def local_executor(recipe: Any, dryrun: bool) -> Any:
    return executor_for(read_recipe(recipe, Pins()).job, dryrun)


def named_executor(name: str, nodes: int | None) -> Any:
    """`nodes` is the key num_nodes, which takes the place of the factory's own count."""
    workspace = cli._search_workspace_file()
    try:
        cli._load_workspace()
        executor = fdl.build(cli.RunContext(name="tune").parse_executor(name))
    except Exception as problem:  # the file is the user's code
        cause = " ".join(str(problem).split())[:300].rstrip(".")
        where = f"in {workspace}: {cause}" if workspace else "because no workspace.py is here or in a folder above"
        way_out = "Name a function with @run.cli.factory that returns a run.Config of a SlurmExecutor, or local."
        raise JobError(error("bad-value", f"Cannot make the executor {name!r} {where}. {way_out}")) from None
    if nodes and isinstance(executor, run.SlurmExecutor):
        executor.nodes = nodes
    return executor
