"""What a site has decided about NCCL, outside the job's own variables."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SiteNetwork:
    settings: dict[str, str] = field(default_factory=dict)  # from NCCL's configuration files
    plugin: str | None = None  # a network plugin that tunes NCCL itself; we then set no default of NCCL's


UNSEEN = SiteNetwork(plugin="a network that only the node can see")
"""For variables that have to be chosen on the login node."""
