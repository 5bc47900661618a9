"""Runs a command with loopback as its only network. torchrun listens on every interface that it can see."""

import os
import shutil

import pytest

from tests.support.slurm import ENDS_WITH_US, SYSTEM_PATH, why_unavailable


def isolated():
    """Returns the words to put in front of the command. All that it starts ends with it."""
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This test {reason}")
    ip = shutil.which("ip", path=SYSTEM_PATH)
    # getaddrinfo ignores IPv4 where 127.0.0.1 is the only address.
    prepare = f'{ip} link set lo up; {ip} address add 127.0.0.2/8 dev lo; hostname localhost; "$@"'
    namespaces = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*ENDS_WITH_US, "unshare", *namespaces, "bash", "-c", f"{prepare}; exit", "bash"]
