"""The boot stage, in a Python that has only the libraries that each test gives it.

They are the installed NeMo's and Megatron's own files, edited to what other releases have.
"""

import os
import subprocess
import sys

import pynvml
import pytest

from nemo_overlap.node.handoff import JOB_VARIABLE, Submission
from nemo_overlap.node.task import Task
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.recipes import RECIPES, llama3_70b_perf
from nemo_overlap.sources import find_source
from tests.support.commands import ROOT

pytestmark = pytest.mark.quick

STRATEGY = "nemo/lightning/pytorch/strategies/megatron_strategy.py"
CALLER, OPTIMIZER = "nemo/lightning/_strategy_lib.py", "megatron/core/optimizer/__init__.py"
FILES = (
    *(STRATEGY, CALLER, OPTIMIZER),
    "nemo/package_info.py",
    "nemo/collections/llm/__init__.py",
    "megatron/core/package_info.py",
    "megatron/core/optimizer/distrib_optimizer.py",
    "megatron/core/transformer/transformer_config.py",
    "nemo_run/core/runners/fdl_runner.py",
)
JOB = describe(RECIPES[llama3_70b_perf.__name__], user_pins({"rehearse": True}))
# As setuptools writes one: the packages are on no path.
EDITABLE_FINDER = """
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location

class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "megatron":
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = ["placeholder"]
            return spec
        if name in ("nemo", "nemo_run", "megatron.core"):
            return spec_from_file_location(name, "/".join([{folder!r}, *name.split("."), "__init__.py"]))

sys.meta_path.append(Finder)
"""


class Libraries:
    def __init__(self, folder):
        self.folder = folder
        for file in FILES:
            package, _, rest = file.partition("/")
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(find_source(package).read(rest))
        for package in ("nemo", "nemo_run", "megatron/core"):
            (folder / package / "__init__.py").write_text("raise SystemExit('imported')")

    def edit(self, file, old, new):
        text = (self.folder / file).read_text()
        assert old in text
        (self.folder / file).write_text(text.replace(old, new))


@pytest.fixture
def libraries(tmp_path):
    return Libraries(tmp_path / "libraries")


def boot(*path, task=None, cwd="/", prelude="", env=None):
    """What stopped the job, or "started"."""
    code = f"{prelude}\nfrom nemo_overlap.node.boot import main\nmain()"
    variables = {
        JOB_VARIABLE: Submission((task or Task(*JOB),)).encode(),
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path])),
    }
    done = subprocess.run(
        # As under srun, the boot stage's own path does not hold the working folder.
        [sys.executable, "-S", "-c", f"import sys; del sys.path[0]\n{code}", "echo", "started"],
        env=os.environ | variables | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert done.returncode == (0 if done.stdout else 1), done.stderr
    return done.stdout.strip() or done.stderr


def test_a_checkout_passes_whatever_it_calls_itself(libraries):
    libraries.edit("megatron/core/package_info.py", "MINOR = 15", "MINOR = 16")
    assert boot(libraries.folder) == "started"


@pytest.mark.parametrize(
    ("file", "word", "lack", "requirement"),
    [
        (STRATEGY, "fsdp_dtensor", "checkpoints for Megatron's FSDP", "nemo-toolkit[llm]>=2.6,<2.8"),
        (STRATEGY, "dp_reshardable", "optimizer checkpoints", "nemo-toolkit[llm]>=2.6,<2.8"),
        (OPTIMIZER, "no_weight_decay_cond", "get_megatron_optimizer (no_weight_decay_cond)", "megatron-core==0.15.*"),
        ("megatron/core/optimizer/distrib_optimizer.py", "dp_reshardable", "the format", "megatron-core==0.15.*"),
        ("megatron/core/transformer/transformer_config.py", "cuda_graph_impl", "CUDA graphs", "megatron-core==0.15.*"),
    ],
)
def test_what_is_lacking_is_named_with_both_ways_out(libraries, file, word, lack, requirement):
    libraries.edit(file, word, "something_else")
    said = boot(libraries.folder)
    assert said.count("error [unsupported-version]") == 1
    assert all(text in said for text in (lack, str(libraries.folder), "nvidia/nemo:25.11"))
    assert said.endswith(f"pip install '{requirement}'\n")


def test_a_nemo_without_its_llm_collection_is_refused_by_its_own_name(libraries):
    (libraries.folder / "nemo/collections/llm/__init__.py").unlink()
    (libraries.folder / "nemo/package_info.py").write_text("MAJOR = 3\nMINOR = 0\nPATCH = 0\nPRE_RELEASE = 'rc0'\n")
    assert f"NeMo 3.0.0rc0 in {libraries.folder}/nemo lacks nemo.collections.llm." in boot(libraries.folder)


def test_a_nemo_that_was_repaired_for_a_later_megatron_passes(libraries):
    libraries.edit(OPTIMIZER, "no_weight_decay_cond", "something_else")
    libraries.edit(CALLER, "no_weight_decay_cond=no_weight_decay_cond,", "")
    assert boot(libraries.folder) == "started"


def test_an_editable_install_is_read(libraries):
    finder = EDITABLE_FINDER.format(folder=str(libraries.folder))
    assert boot(prelude=finder) == "started"
    libraries.edit(OPTIMIZER, "no_weight_decay_cond", "something_else")
    assert "(no_weight_decay_cond)" in boot(prelude=finder)


def test_a_checkout_that_the_job_ships_wins_over_the_images(libraries, tmp_path):
    libraries.edit(OPTIMIZER, "no_weight_decay_cond", "something_else")
    shipped = Libraries(tmp_path / "code")
    assert boot(libraries.folder, cwd=shipped.folder) == "started"
    assert "unsupported-version" in boot(shipped.folder, cwd=libraries.folder)


def test_without_nemo_only_a_saved_recipe_is_refused(driver, tmp_path):
    (tmp_path / "megatron/core").mkdir(parents=True)  # what an uninstall may leave behind
    said = boot(tmp_path)
    assert all(f"({module}) is not installed" in said for module in ("nemo", "megatron.core", "nemo_run"))

    assert boot(task=Task(*JOB, keys={})) == "started"  # the command of `exec` may bring another Python
    (tmp_path / "pynvml.py").symlink_to(pynvml.__file__)
    assert boot(tmp_path, task=Task(None, Request()), env=driver.answer("h100")) == "started"


def test_a_command_under_exec_and_an_import_are_refused_too(libraries):
    libraries.edit(OPTIMIZER, "no_weight_decay_cond", "something_else")
    assert "unsupported-version" in boot(libraries.folder, task=Task(*JOB, keys={}))
    for package in ("graph", "training"):
        assert "JobError: error [unsupported-version]" in boot(
            libraries.folder, prelude=f"import nemo_overlap.{package}"
        )
