"""A slow link between CPU ranks: loopback, in a network namespace of this process's own."""

import os
import shutil
import subprocess
import sys

_OUTER = "NEMO_OVERLAP_OUTER_NAMESPACE"
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def _namespace():
    return os.readlink("/proc/self/ns/net")  # noqa: PTH115 (a name, not a path)


def enter_private_network():
    """Starts this command again inside a new namespace, so call it before any slow import."""
    if missing := [name for name in ("unshare", "ip", "tc") if not shutil.which(name, path=_PATH)]:
        sys.exit(f"The benchmark needs Linux with {', '.join(missing)} (Debian: util-linux, iproute2).")
    if _OUTER not in os.environ:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        if subprocess.run([*unshare, "true"], check=False).returncode:
            sys.exit("The benchmark cannot make a network namespace. Run it as root, or allow user namespaces.")
        command = [*unshare, sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {_OUTER: _namespace(), "PATH": _PATH})
    _configure("ip link set lo up")
    _configure("ip address add 127.0.0.2/8 dev lo")  # getaddrinfo ignores IPv4 where 127.0.0.1 is the only address


def shape(gbps):
    """Limits all traffic together to this rate; None lifts the limit."""
    # The burst is two of loopback's packets: a larger one would send a small bucket for free.
    packet = 1500 if gbps and gbps < 0.1 else 65536  # the messages of a very slow link are small too
    queue = f"tbf rate {gbps * 1000:.0f}mbit burst {2 * packet + 100} latency 2000ms" if gbps else "pfifo limit 10000"
    _configure(f"ip link set lo mtu {packet}")
    _configure(f"tc qdisc replace dev lo root {queue}")


def _configure(command):
    if os.environ.get(_OUTER) in (None, _namespace()):
        raise RuntimeError("Refusing to change a network that is not this benchmark's own.")
    subprocess.run(command.split(), check=True)
