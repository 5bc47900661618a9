import subprocess
import sys
import zipfile

import pytest

from nemo_overlap.emulator import te_source
from nemo_overlap.plan.findings import JobError


def package_in(folder, version="2.9.0+70f53666"):
    (folder / "transformer_engine/pytorch").mkdir(parents=True)
    (folder / f"transformer_engine-{version}.dist-info").mkdir()
    for name in ("__init__.py", "pytorch/__init__.py"):
        (folder / "transformer_engine" / name).touch()
    return folder


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(te_source.SOURCE_VARIABLE, raising=False)


def test_a_named_folder_wins_over_the_installed_package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(package_in(tmp_path / "site"))
    assert te_source.find_source() == tmp_path / "site"
    monkeypatch.setenv(te_source.SOURCE_VARIABLE, str(package_in(tmp_path / "my folder")))
    assert te_source.find_source() == tmp_path / "my folder"
    monkeypatch.setenv(te_source.SOURCE_VARIABLE, str(tmp_path))
    with pytest.raises(JobError, match="holds no transformer_engine"):
        te_source.find_source()


def test_the_wheel_is_fetched_once_and_not_installed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(package_in(tmp_path / "site", "2.21.0"))  # one that the stand-ins do not follow
    folder = te_source.find_source()
    assert folder == tmp_path / "cache/nemo_overlap/transformer-engine-2.9.0"
    assert subprocess.run([sys.executable, "-c", "import transformer_engine"], capture_output=True).returncode == 1
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert te_source.find_source() == folder


def test_without_a_registry_the_way_out_is_a_folder(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(JobError, match=f"cannot fetch it.*set {te_source.SOURCE_VARIABLE}"):
        te_source.find_source()


def test_another_wheel_of_that_name_is_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "transformer_engine-2.9.0-py3-none-any.whl", "w") as wheel:
        info = "transformer_engine-2.9.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: transformer_engine\nVersion: 2.9.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(JobError, match="is not the file that NVIDIA published"):
        te_source.find_source()
    assert list((tmp_path / "cache/nemo_overlap").iterdir()) == []
