"""The wheel, as a user installs it and a job ships it."""

import ast
import re
import shutil
import sys
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.commands import ROOT, command
from tests.support.te import forbid_in_ranks

SOURCES = sorted(path for folder in ("nemo_overlap", "recipes", "plugins") for path in (ROOT / folder).rglob("*.py"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, outside the checkout."""
    folder = tmp_path_factory.mktemp("build")
    shutil.copytree(
        ROOT, folder / "tree", symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info")
    )
    built = command("python", "-m", "build", "--no-isolation", "--outdir", folder, folder / "tree")
    assert built.returncode == 0, built.stderr
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_whole_tree(wheel):
    files = [path for folder in ("nemo_overlap", "recipes", "plugins") for path in (ROOT / folder).rglob("*")]
    expected = {
        f"nemo_overlap/{path.relative_to(ROOT)}".replace("nemo_overlap/nemo_overlap/", "nemo_overlap/")
        for path in files
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("nemo_overlap/")} == expected


@pytest.mark.ranks
def test_the_installed_wheel_rehearses_through_the_nemo_command(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    forbid_in_ranks(tmp_path / "site")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    found = command("python", "-c", "import nemo_overlap.recipes as r; print(r.__file__)", env=env, cwd=tmp_path)
    assert found.stdout.startswith(str(tmp_path))

    done = command(
        "nemo", "llm", "pretrain", "--factory", "llama3_70b_perf(rehearse=True)", "-y", env=env, cwd=tmp_path
    )
    said = done.stdout + done.stderr
    assert done.returncode == 0, said
    losses = [float(loss) for loss in re.findall(r"loss: (\d+\.\d{4})\b", said)]
    assert len(losses) == 20
    assert losses[-1] < losses[0] - 2
    assert all(text in said for text in ("PP2 VP2 DP2", "asynchronous gradient reduce-scatters", "Needs a GPU"))
    assert "plugin-missing" not in said


def requirements_of(name, extras, seen):
    if (key := (canonicalize_name(name), frozenset(extras))) in seen:
        return
    seen.add(key)
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            requirements_of(requirement.name, requirement.extras, seen)


def test_a_node_imports_only_what_nemo_already_needs():
    """So that a job can ship this package into an unchanged container."""
    needed = set()
    requirements_of("nemo-toolkit", {"llm"}, needed)
    requirements_of("nemo-run", set(), needed)
    providers, on_node = metadata.packages_distributions(), set()
    for path in SOURCES:
        if not {"cli", "report"} & set(path.relative_to(ROOT).parts):
            for node in ast.walk(ast.parse(path.read_text())):
                modules = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [a.name for a in node.names]
                    if isinstance(node, ast.Import)
                    else []
                )
                on_node |= {module.split(".")[0] for module in modules}
    on_node -= {*sys.stdlib_module_names, "nemo_overlap"}
    on_node -= {"transformer_engine", "transformer_engine_torch"}  # the image has them, or the emulator supplies them
    assert {"pynvml", "torch"} <= on_node
    assert {m for m in on_node if not {name for name, _ in needed} & set(map(canonicalize_name, providers[m]))} == set()


def test_the_constraints_name_no_address():
    assert not re.search(r"://|@", (ROOT / "constraints.txt").read_text())
