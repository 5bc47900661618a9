"""The command and the function, as users call them."""

import json
import re

import pytest

from nemo_overlap import JobError, preflight
from nemo_overlap.cli.main import main
from nemo_overlap.cli.preflight_tables import print_preflight
from nemo_overlap.recipes import llama3_8b_perf
from tests.support.commands import BIN, command
from tests.support.plans import plan_of
from tests.support.records import leave_run

pytestmark = pytest.mark.ranks

SCRIPT = """
from dataclasses import dataclass

import nemo_run as run
from nemo.collections import llm

from nemo_overlap import preflight, with_overlap


@dataclass
class Mine(llm.Llama3Config8B):
    num_layers: int = 6


if __name__ == "__main__":
    recipe = with_overlap(llm.llama3_8b.pretrain_recipe())
    recipe.model.config = run.Config(Mine)
    result = preflight(recipe, gpu="NVIDIA H100 80GB HBM3")
    print("RESULT", result.ok, result.ranks[0].layers)
"""


def test_the_command_prints_json_and_nothing_else(tmp_path):
    keys = ("pp=4", "vp=2", "pipeline_split=even", "tp=2", "CUDA_DEVICE_MAX_CONNECTIONS=8")
    arguments = ("preflight", "llama3_8b_perf", "--gpu", "h100", *keys, "--stages", "1", "--json", "--log", "log")
    done = command("nemo-overlap", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    answer = json.loads(done.stdout)
    assert (answer["format"], answer["ok"], answer["plan"]["env"]["CUDA_DEVICE_MAX_CONNECTIONS"]) == (1, True, "8")
    assert [(rank["rank"], rank["stage"]) for rank in answer["ranks"]] == [(0, 0), (2, 1), (7, 3)]
    assert answer["stages"] == [{"stage": stage, "layers": 8} for stage in range(4)]
    assert set(answer["ranks"][0]["collectives"][0]) == {"kind", "op", "count", "bytes", "overlapped"}
    assert [path.name for path in tmp_path.iterdir()] == ["log"]
    assert "llama3_8b_perf on 1 x 8 h100" in (tmp_path / "log").read_text()  # the boot stage's line


def test_the_table_says_what_was_seen_and_what_was_not(preflight, capsys):
    print_preflight(preflight(llama3_8b_perf(gpu="h100", precision="fp8")))
    said = capsys.readouterr().out
    assert re.search(r"\d\d\.\d GiB +\d\d\.\d GiB", said)
    expected = ("no GPU was used", "overlapped", "blocking", "unseen (streams)", "cannot see", "passed its preflight")
    assert [text for text in expected if text not in said] == []


def test_a_run_in_the_callers_folder_is_not_taken_for_the_jobs(tmp_path):
    leave_run(tmp_path / "run", plan_of("mixtral_8x7b"))
    keys = ("save_every=10", "dir=/runs", "num_nodes=1")
    done = command("nemo-overlap", "preflight", "gpt3_5b_perf", "--gpu", "h100", *keys, cwd=tmp_path)
    assert done.returncode == 0, done.stdout


def test_a_script_with_a_model_of_its_own(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = command("python", "train.py", cwd=tmp_path)
    assert "RESULT True 6" in done.stdout, done.stderr


def test_a_job_that_the_rules_refuse_is_not_run(capsys):
    assert main(["preflight", "llama3_70b_perf", "--gpu", "h100", "tp=3"]) == 1
    assert "heads-by-tp" in capsys.readouterr().out
    refused = preflight(llama3_8b_perf(tp=3), gpu="h100")
    assert (refused.ok, refused.ranks) == (False, ())


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "none is named"),
        (["--gpu", "h100", "rehearse=true"], "Leave out rehearse"),
        (["--gpu", "h100", "--stages", "4"], "Choose from 0 to 3"),
        (["--gpu", "h100", "--stages", "first"], "or all"),
        (["--gpu", "h100", "--log", "/nowhere/log"], "Cannot write the log"),
    ],
)
def test_a_wrong_call_is_answered_at_once(words, said, capsys):
    assert main(["preflight", "llama3_70b_perf", *words]) == 2
    assert said in capsys.readouterr().err


def test_the_function_needs_a_gpu_too():
    with pytest.raises(JobError, match="none is named"):
        preflight(llama3_8b_perf())


def test_a_gpu_run_never_loads_the_emulator(driver):
    code = "import sys, nemo_overlap.recipes as r, nemo_overlap.graph.late; r.llama3_70b_perf(); print(*sys.modules)"
    arguments = ("exec", "llama3_70b_perf", "--", BIN / "python", "-c", code)
    loaded = command("nemo-overlap", *arguments, env=driver.answer("h100")).stdout.split()
    assert "nemo_overlap.training.callback" in loaded
    assert [name for name in loaded if re.match(r"nemo_overlap\.(emulator|preflighting|rehearsal)", name)] == []
