"""Keeps other users away from the files in which NeMo-Run stores the executor's variables."""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nemo_overlap.plan.findings import Finding, note, warning

_SECRET_NAME = re.compile(r"(?:TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?|AUTH|PASS|PWD|PAT)(?:_|$)", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"://[^/\s]+@")
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def secret_names(env: Mapping[str, Any]) -> list[str]:
    """Returns the variables that look like secrets, by their name or by a URL with a login."""
    return [name for name, value in env.items() if _SECRET_NAME.search(name) or _LOGIN_IN_URL.search(str(value))]


def close_folder(executor: Any) -> None:
    """Closes the experiment's folder to others, if it holds a secret. Its copy on the cluster keeps that mode."""
    if any(secret_names(each.env_vars) for each in (executor, *executor.resource_group)):
        folder = Path(executor.experiment_dir)
        folder.chmod(folder.stat().st_mode & ~_OTHERS)


def findings_for(env: Mapping[str, Any], folder_is_closed: bool) -> Iterator[Finding]:
    if not (names := secret_names(env)):
        return
    stored = f"NeMo-Run stores {', '.join(names)} in the experiment's folder"
    if folder_is_closed:
        way_out = "To share its logs, export secrets in the submitting shell and not in env_vars."
        yield note("secret-stored", f"{stored}, so only you may open that folder. {way_out}")
    elif _others_may_read_new_files():
        way_out = "Run `umask 077` before you submit, or hand the secret to the job in another way than env_vars."
        yield warning("secret-stored", f"{stored}, in files that others can read. {way_out}")


def _others_may_read_new_files() -> bool:
    umask = os.umask(_OTHERS)  # it can be read only by setting it
    os.umask(umask)
    return bool(~umask & (stat.S_IRGRP | stat.S_IROTH))
