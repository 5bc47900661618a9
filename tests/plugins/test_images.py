from types import SimpleNamespace

import pytest

from nemo_overlap.plugins.images import findings_for, image_of
from nemo_overlap.versions import IMAGE
from tests.support.commands import ROOT

pytestmark = pytest.mark.quick

DIGEST = "sha256:" + "0a" * 32
FORMS = [
    "nemo:{}",
    "nvidia/nemo:{}",
    "nvidia/nemo:{}.01",
    "nvidia/nemo:{}.nemotron_3_nano",
    "registry.test/nvidia/nemo:{}",
    "registry.test:5000/mirror/nvidia/nemo:{}",
    "registry.test#nvidia/nemo:{}",
    "registry.test#nvidia#nemo:{}",
    "docker://me@registry.test#nvidia/nemo:{}.02",
    "dockerd://nemo:{}",
    f"registry.test/nvidia/nemo:{{}}@{DIGEST}",
    "/images/nvidia+nemo+{}.sqsh",
    "./registry.test+nvidia+nemo+{}.01.sqsh",
    "/images/25.11/nemo_{}.sqsh",
    "NeMo-{}.squashfs",
    "/images/nvidia_nemo_v{}.sqsh",
]


@pytest.mark.parametrize("form", FORMS)
def test_only_one_release_passes(form):
    assert list(findings_for(form.format("25.11"), refuse=True)) == []
    for release, cause in ("24.12", "Earlier"), ("25.09", "Earlier"), ("26.02", "later"), ("27.01", "later"):
        [finding] = findings_for(image := form.format(release), refuse=True)
        assert (finding.level, finding.code) == ("error", "unsupported-image")
        assert all(text in finding.message for text in (image, cause, "Use nvidia/nemo:25.11", "image_check=False"))


@pytest.mark.parametrize(
    "image",
    [
        None,
        "nvidia/nemo",
        "nvidia/nemo:dev",
        "nvidia/nemo:2.6",
        f"nvidia/nemo@{DIGEST}",
        "nvidia/nemo:26.02-repaired",
        "nvidia/nemo-rl:26.02",
        "nvidia/pytorch:25.09",
        "our-nvidia/nemo:26.02",
        "registry.test/our-team/nemo:26.02",
        "/images/nemo.sqsh",
        "/images/nemo-26.02-repaired.sqsh",
        "/images/our-nemo-26.02.sqsh",
        "/images/our-team+nemo+26.02.sqsh",
        "/images/nemo-25.09/latest.sqsh",
        "/images/nemo-25.13.sqsh",
    ],
)
def test_any_other_image_is_left_to_the_node(image):
    assert list(findings_for(image, refuse=True)) == []


def test_the_image_is_found_wherever_an_executor_keeps_it():
    assert image_of(None, 0) is None
    assert image_of(SimpleNamespace(image="kubeflow"), 0) == "kubeflow"
    assert image_of(SimpleNamespace(container_image="first", srun_args=["--container-image=last"]), 0) == "last"


@pytest.mark.parametrize("page", [ROOT / "docs/launching.md", *ROOT.glob("examples/*.py")], ids=lambda page: page.name)
def test_the_manual_and_every_example_name_the_image(page):
    assert IMAGE in page.read_text()
