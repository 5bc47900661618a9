"""Finds what the site has set for NCCL. Its files and plugins give way to any variable, so ours must give way first."""

import contextlib
import os
import pwd
from collections.abc import Iterator
from pathlib import Path

from nemo_overlap.plan.records.site_network import SiteNetwork
from nemo_overlap.plan.rules.variables import MANAGED

SYSTEM_FILE = Path("/etc/nccl.conf")
RDMA_DEVICES = Path("/sys/class/infiniband")
# Google's shim ends a job whose variables are not those that it enforces.
_GOOGLE_PREFIXES = ("NCCL_SHIMNET_", "NCCL_FASTRAK_", "NCCL_GPUDIRECTTCPX_")


def site_network() -> SiteNetwork:
    in_files: dict[str, str] = {}
    for file in _configuration_files():
        for name, value in _settings_in(file):
            in_files.setdefault(name, value)  # as in NCCL, the first one wins
    ours = {name: value for name, value in in_files.items() if name in MANAGED and name.startswith("NCCL_")}
    return SiteNetwork(ours, _plugin(in_files | dict(os.environ)))


def _configuration_files() -> Iterator[Path]:
    """Yields the files in the order in which NCCL reads them."""
    if named := os.environ.get("NCCL_CONF_FILE"):
        yield Path(named)
    else:
        with contextlib.suppress(KeyError):  # in a container, the user may have no entry
            yield Path(pwd.getpwuid(os.getuid()).pw_dir, ".nccl.conf")
    yield SYSTEM_FILE


def _settings_in(file: Path) -> Iterator[tuple[str, str]]:
    """Reads a file as NCCL does: `NAME=value`, with nothing trimmed. Any other line has no effect there either."""
    with contextlib.suppress(OSError):
        for line in file.read_text(encoding="utf-8", errors="replace").splitlines():
            name, is_setting, value = line.partition("=")
            if is_setting:
                yield name, value


def _plugin(variables: dict[str, str]) -> str | None:
    if variables.get("NCCL_NET") == "gIB" or any(name.startswith(_GOOGLE_PREFIXES) for name in variables):
        return "Google Cloud's network plugin"
    # NVIDIA's image holds the plugin on every cluster, so only the adapter shows that it will be used.
    drivers = {driver.resolve().name for driver in RDMA_DEVICES.glob("*/device/driver")}
    if "efa" in drivers or variables.get("FI_PROVIDER") == "efa":
        return "AWS's network plugin"
    return None
