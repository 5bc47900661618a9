"""Refuses a NeMo or Megatron that would otherwise fail much later. Containers bring their own, unseen by pip."""

import functools
import re
from importlib import metadata

from nemo_overlap.plan.findings import error, raise_errors

_SUPPORTED = {"nemo-toolkit": ("2.6", "2.7"), "megatron-core": ("0.15",), "nemo-run": ("0.11",)}


@functools.cache
def require_supported() -> None:
    findings = []
    for name, series in _SUPPORTED.items():
        try:
            installed = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue  # perhaps a checkout on PYTHONPATH, which has no version to ask for
        if ".".join(re.findall(r"\d+", installed)[:2]) not in series:
            message = f"{name} {installed} is installed, and nemo-overlap works with {' and '.join(series)}."
            findings.append(error("unsupported-version", f"{message} Run: pip install '{name}=={series[-1]}.*'"))
    raise_errors(findings)
