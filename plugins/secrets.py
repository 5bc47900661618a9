"""Keeps other users away from the files in which NeMo-Run stores the executor's variables."""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nemo_overlap.plan.findings import Finding, note, warning

_SECRET_NAME = re.compile(r"(?:TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?|AUTH|PASS|PWD|PAT)(?:_|$)", re.IGNORECASE)
_NETWORK_SETTINGS = ("NCCL_", "UCX_")  # such as NCCL_IB_PKEY
_LOGIN_IN_URL = re.compile(r"://[^/\s]+@")
_WRITTEN_OUT = re.compile(r"""(\w+)=["']?([^\s$`"']+)""")  # and not read from a file or another variable
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def secret_names(executor: Any, script_env: Mapping[str, Any]) -> list[str]:
    """Returns the variables that look like secrets, by their name or by a URL with a login."""
    stored = [*script_env.items(), *_WRITTEN_OUT.findall(getattr(executor, "setup_lines", None) or "")]
    for holder in (executor, *getattr(executor, "resource_group", ())):
        stored += holder.env_vars.items()
    return sorted({name for name, value in stored if _is_secret(name, str(value))})


def _is_secret(name: str, value: str) -> bool:
    by_name = _SECRET_NAME.search(name) and not name.upper().startswith(_NETWORK_SETTINGS)
    return bool(by_name or _LOGIN_IN_URL.search(value))


def close_folder(executor: Any, script_env: Mapping[str, Any]) -> None:
    """Closes the experiment's folder to others, if it holds a secret. Its copy on the cluster keeps that mode."""
    if secret_names(executor, script_env):
        folder = Path(executor.experiment_dir)
        folder.chmod(folder.stat().st_mode & ~_OTHERS)


def findings_for(names: list[str], folder_is_closed: bool) -> Iterator[Finding]:
    if not names:
        return
    stored = f"NeMo-Run stores {', '.join(names)} in the experiment's folder"
    if folder_is_closed:
        way_out = "To share its logs, export secrets in the submitting shell instead."
        yield note("secret-stored", f"{stored}, so only you may open that folder. {way_out}")
    elif _others_may_read_new_files():
        way_out = "Run `umask 077` before you submit, or hand the secret to the job in another way."
        yield warning("secret-stored", f"{stored}, in files that others can read. {way_out}")


def _others_may_read_new_files() -> bool:
    umask = os.umask(_OTHERS)  # it can be read only by setting it
    os.umask(umask)
    return bool(~umask & (stat.S_IRGRP | stat.S_IROTH))
