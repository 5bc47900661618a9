"""Refuses a container image whose name says that it cannot train. Any other is left to the boot stage."""

import re
from collections.abc import Iterator
from typing import Any

from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.versions import BRIDGE_IMAGE_TAG, IMAGE, IMAGE_TAG, bridge_instead

_RELEASE = r"(?P<release>\d\d\.(?:0[1-9]|1[0-2]))"  # year and month
_NAMES = (
    # In a registry, where enroot writes `#` for the first `/`. NVIDIA adds patches and variants after a dot.
    re.compile(rf"(?:.*[/#])?nvidia[/#]nemo:{_RELEASE}(?:\.\w+)*(?:@sha256:\w+)?"),
    re.compile(rf"(?:\w+://)?nemo:{_RELEASE}(?:\.\d+)*(?:@sha256:\w+)?"),
    # A file, as `enroot import` or a person names it. Any further word may mean that the image was changed.
    re.compile(rf"(?:.*/)?(?:(?:[^/]*\+)?nvidia[-+_])?nemo[-+_:.]?v?{_RELEASE}(?:\.\d+)*\.(?:sqsh|sqfs|squashfs)"),
)


def image_of(executor: Any, index: int) -> str | None:
    """Returns the image of the task at `index` of its group."""
    groups = getattr(executor, "resource_group", ())
    own = groups[index] if index < len(groups) else executor
    srun_args = " ".join(getattr(own, "srun_args", None) or ())
    flags = re.findall(r"(?:^| )--container-image[= ](\S+)", srun_args)
    image = flags[-1] if flags else getattr(own, "container_image", None) or getattr(own, "image", None)
    return str(image) if image else None


def release_of(image: str) -> str | None:
    """Returns the release, such as "25.11", if the name is that of NVIDIA's own NeMo image."""
    return next((match["release"] for name in _NAMES if (match := name.fullmatch(image.strip().lower()))), None)


def findings_for_bridge(image: str | None, refuse: bool) -> Iterator[Finding]:
    if image and (release := release_of(image)) and release < BRIDGE_IMAGE_TAG:
        message = f"The image {image} is NeMo's release {release}, whose Megatron-Bridge is too old."
        way_out = (
            f"Use nvidia/nemo:{BRIDGE_IMAGE_TAG} or later; or PerfEnvPlugin(image_check=False) if you have upgraded it."
        )
        yield (error if refuse else warning)("unsupported-image", f"{message} {way_out}")


def findings_for(image: str | None, refuse: bool, recipe: str = "") -> Iterator[Finding]:
    release = release_of(image) if image else None
    if release is None or release == IMAGE_TAG:
        return
    cause = (
        "Earlier ones lack the checkpoint formats and CUDA graph settings that the plan uses"
        if release < IMAGE_TAG
        else "In later ones NeMo 2 cannot build its optimizer, or is gone"
    )
    message = f"The image {image} is NeMo's release {release}, and only {IMAGE_TAG} works. {cause}."
    if refuse:
        way_out = (
            f"Use {IMAGE} from NVIDIA's NGC registry. If you have repaired this one, set "
            "PerfEnvPlugin(image_check=False), or add `run.plugins=perf_env run.plugins.image_check=False` to the "
            "`nemo` command; the node still checks what the image holds."
        )
        instead = f" {bridge_instead(recipe)}" if release >= BRIDGE_IMAGE_TAG else ""
        yield error("unsupported-image", f"{message} {way_out}{instead}")
    else:
        yield warning("unsupported-image", f"{message} With image_check=False, the node checks what it holds.")
