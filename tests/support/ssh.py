"""An sshd of the test's own, on loopback, that lets one new key in."""

import contextlib
import getpass
import shutil
import socket
import subprocess
from pathlib import Path

from tests.support.slurm import SYSTEM_PATH
from tests.support.waiting import wait_for


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def sshd(folder, env):
    """Yields how to log in. `folder/client/ssh` is an ssh that keeps its known hosts to itself."""
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    exports = "".join(f"export {name}='{value}'; " for name, value in env.items())
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
        "StrictModes no\nPidFile none\nUsePAM yes\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f'ForceCommand {exports}eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    (client := folder / "client/ssh").parent.mkdir()
    known = f"-o StrictHostKeyChecking=no -o UserKnownHostsFile={folder}/known_hosts"
    client.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {known} "$@"\n')
    client.chmod(0o755)
    Path("/run/sshd").mkdir(exist_ok=True)  # sshd will not start without it
    server = subprocess.Popen([shutil.which("sshd", path=SYSTEM_PATH), "-D", "-f", folder / "sshd_config"])
    try:
        wait_for(lambda: server.poll() is not None or _listens(port), "sshd")
        assert server.poll() is None, "sshd did not start"
        yield {"host": "127.0.0.1", "port": port, "user": getpass.getuser(), "identity": folder / "user_key"}
    finally:
        server.terminate()
        server.wait()
