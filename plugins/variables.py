"""Carries the executor's variables to the job: as text, past the image's own values, and out of the log."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nemo_overlap.node.handoff import JOB_VARIABLE
from nemo_overlap.plan.findings import Finding, note, warning
from nemo_overlap.plan.rules.variables import MANAGED

_MACROS = "head_node_ip_var|nproc_per_node_var|num_nodes_var|node_rank_var|het_group_host_var"
_JOB_FOLDER = r"(?<![^\s:=,])/nemo_run(?![^\s:,/])"  # where a path starts with it
# NeMo-Run's script echoes each export into the log. This one comes first and ends that, up to our own setup lines.
_PAUSE_TRACING = {"NEMO_OVERLAP_QUIET": "1; set +xv"}
RESUME_TRACING = "set -xv"
OURS = (JOB_VARIABLE, *_PAUSE_TRACING)


def as_text(text: str) -> str:
    """Quotes text for the batch script, in which NeMo-Run turns `$$` into `$` and may rewrite `/nemo_run`."""
    return shlex.quote(text).replace("$", "$''").replace("/nemo_run", "/nemo''_run") if text else ""


def for_sbatch(name: str, value: Any) -> str:
    """Quotes a value, which NeMo-Run would write as `export NAME=value` with no quoting.

    Three kinds of reference stay live: to the variable itself, as in `PATH=/x:$PATH`, to the job's folder, and
    NeMo-Run's own macros.
    """
    pieces = re.split(rf"({_reference_to(name)}|{_JOB_FOLDER}|(?:\$\$)?\$\{{(?:{_MACROS})\}})", str(value))
    pieces[0::2] = map(as_text, pieces[0::2])
    pieces[1::2] = [f'"{reference}"' for reference in pieces[1::2]]
    return "".join(pieces)


def _reference_to(name: str) -> str:
    return rf"\$\{{{re.escape(name)}\}}|\${re.escape(name)}\b"


def _extends_itself(name: str, value: Any) -> bool:
    return re.search(_reference_to(name), str(value)) is not None


def exports(env: Mapping[str, Any], encoded: str, already_escaped: Iterable[str]) -> dict[str, str]:
    """Returns a Slurm executor's `env_vars`, with the job that is submitted."""
    done = set(already_escaped)
    users = {
        name: value if name in done else for_sbatch(name, value) for name, value in env.items() if name not in OURS
    }
    return _PAUSE_TRACING | users | {JOB_VARIABLE: encoded}


def passed_into_container(env: Mapping[str, Any]) -> list[str]:
    """Returns the names for pyxis's `--container-env`. For any other, the image's value wins over the job's.

    One that extends itself is left out. It would hold the host's value, and a host's PATH hides the image's Python.
    """
    users = [name.upper() for name, value in env.items() if name not in OURS and not _extends_itself(name, value)]
    return [JOB_VARIABLE, *MANAGED, *users]


def findings_for(env: Mapping[str, Any], contained: bool) -> Iterator[Finding]:
    """Checks the variables of a Slurm executor, as the user gave them."""
    literal = [name for name, value in env.items() if "$''" in for_sbatch(name, value)]
    if literal:
        message = f"The `$` in {', '.join(literal)} reaches the job as text. To expand it, export it in setup_lines."
        yield note("literal-dollar", message)
    extended = [name for name, value in env.items() if _extends_itself(name, value)]
    if extended and contained:
        message = (
            f"Your value of {', '.join(extended)} refers to itself, which is expanded outside the container. Where the "
            "image sets it, yours is lost; listed in container_env, the host's replaces the image's."
        )
        yield warning("variable-extends-host", f"{message} Write out the whole value, with the image's part.")
