import json
import re

import pytest

from nemo_overlap.cli.main import main
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.setting import values_by_name
from nemo_overlap.recipes import RECIPES
from tests.support.commands import command

pytestmark = pytest.mark.quick


@pytest.fixture
def call(capsys):
    def call(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return call


def test_explain_as_json(call):
    status, out, _ = call("explain", "llama3_70b_perf", "--gpu", "h100", "--json")
    plan = json.loads(out)
    assert (status, plan["format"], plan["ok"], plan["gpu"], plan["findings"]) == (0, 1, True, "h100", [])
    assert (
        plan["layout"].items()
        >= dict(
            gpus=64,
            tp=4,
            pp=4,
            vp=5,
            cp=2,
            ep=1,
            dp=2,
            fsdp=False,
            micro_batch_size=1,
            global_batch_size=128,
            seq_length=8192,
        ).items()
    )
    assert list(plan["settings"]) == list(values_by_name(OverlapSettings()))
    assert plan["reasons"].keys() >= {*plan["settings"], *plan["env"], *plan["layout"]}
    assert all(plan["estimate"][name] > 0 for name in ("tokens_per_s_per_gpu", "step_s", "mfu", "peak_memory_gib"))
    assert plan["context_parallel"].keys() >= {"ulysses", "ring", "window", "kv", "dkv"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_explain_fits_on_one_screen(call, recipe):
    status, out, _ = call("explain", recipe, "--gpu", "h100", "data_path=/data/web", "tokenizer=/llama", "dir=/runs")
    lines = out.splitlines()
    assert (status, lines[0].partition(":")[0]) == (0, "The job can run")
    assert [line.split()[0] for line in lines[2:] if line[1:2].isupper()][:4] == ["Layout", "Speed", "Memory", "Run"]
    assert sum(1 + len(line) // 121 for line in lines) <= 30


def test_a_job_that_cannot_run_gets_its_errors_and_no_plan(call):
    status, out, _ = call("explain", "llama31_405b_perf", "--gpu", "h100", "num_nodes=2", "pp=4")
    verdict, _, error = out.splitlines()
    assert (status, verdict) == (1, "The job cannot run: llama31_405b_perf on 2 x 8 h100, bf16.")
    assert error.startswith("error [out-of-memory]") and "Node counts that work" in error


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(key, None) for key in ("num_layers", "rope_theta", "min_steps", "hidden_size", "dp", "sp", "save_last")],
        ("sede", "seed"),
        ("precison", "precision"),
        ("micro_batch", "micro_batch_size"),
        ("tensor_model_parallel_size", "tp"),
        ("learning_rate", "lr"),
    ],
)
def test_a_key_gets_a_hint_only_if_that_is_likely_right(call, typed, meant):
    hint = re.search(r"Did you mean (.*)\?", call("explain", "llama3_8b_perf", f"{typed}=1")[2])
    assert (hint and hint[1]) == meant


def test_another_size_of_a_model_is_no_misspelling(call):
    assert "Choose from" in call("explain", "llama3_13b_perf")[2]


def test_rehearse_refuses_a_bad_job_before_it_loads_anything(call, tmp_path):
    status, _, err = call("rehearse", "llama3_8b_perf", "tp=3", "--log", tmp_path / "log")
    assert (status, "[heads-by-tp]" in err, (tmp_path / "log").exists()) == (1, True, False)


def test_explain_in_full(call):
    status, out, _ = call("explain", "llama3_70b_perf", "--gpu", "b200", "--all")
    assert status == 0
    assert all(text in out for text in ("TP2 PP4 CP2 VP5", "CUDA_DEVICE_MAX_CONNECTIONS", "not a measurement", "###"))
    assert "\x1b" not in out


def test_untidy_words_give_the_same_plan(call):
    tidy = call("explain", "llama3_70b_perf", "--gpu", "h200", "tp=2", "seq_length=16384", "--json")
    assert (
        call("explain", " Llama3-70B_perf", "--json", "TP", "=", "2", "--gpu", "NVIDIA H200", " seq_length = 16K")
        == tidy
    )


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["llama3_70b_perf", "tp=3"], 1, "must divide the 64 attention heads"),
        (["llama3_70b"], 2, "Did you mean llama3_70b_perf?"),
        (["llama3_70b_perf", "tpp=2"], 2, "Did you mean tp?"),
        (["llama3_70b_perf", "tp"], 2, "key=value"),
        (["llama3_70b_perf", "gpu=b200"], 2, "as b200 and as h100"),
        (["llama3_70b_perf", "num_nodes=200000"], 2, "1,048,576"),
        (["llama3_70b_perf", "[bold]x[/]=1"], 2, "[bold]x[/]"),
    ],
)
def test_exit_status(call, words, status, said):
    found, out, err = call("explain", "--gpu", "h100", *words)
    assert found == status
    assert said in (out if status == 1 else err)


def test_list(call):
    assert len(json.loads(call("list", "--json")[1])["recipes"]) == 14
    assert "nemotron4_340b_perf" in call("list")[1]


def test_search_ranks_and_its_launch_line_gives_the_same_layout(call):
    status, out, _ = call("search", "llama3_70b_perf", "--gpu", "h200", "num_nodes=12", "--top", "3", "--json")
    candidates = json.loads(out)["candidates"]
    speeds = [candidate["estimate"]["tokens_per_s_per_gpu"] for candidate in candidates]
    assert (status, len(candidates), speeds) == (0, 3, sorted(speeds, reverse=True))
    for candidate in candidates:
        keys = candidate["launch"].split("(")[1].split(")")[0].split(",")
        assert json.loads(call("explain", "llama3_70b_perf", *keys, "--json")[1])["layout"] == candidate["layout"]
    assert "nemo llm pretrain --factory" in call("search", "llama3_70b_perf", "--gpu", "h200")[1]


def test_a_launch_line_names_a_tables_file_and_says_what_it_cannot_carry(call, tmp_path):
    table = tmp_path / "table.yaml"
    table.write_text("qkv_fprop: {method: ring_exchange, num_sm: 2}\n")
    keys = (f"tp-comm-overlap-cfg={table}", "name=a,b", "CUDA_DEVICE_MAX_CONNECTIONS=8", "tp=4")
    found = json.loads(call("search", "llama3_70b_perf", "--gpu", "h100", *keys, "--top", "1", "--json")[1])
    assert f"(tp_comm_overlap_cfg={table},tp=4," in found["candidates"][0]["launch"]
    comma, variable = (finding["message"] for finding in found["findings"])
    assert "leave out name," in comma
    assert "Put CUDA_DEVICE_MAX_CONNECTIONS=8" in variable


def test_a_search_that_finds_nothing_says_what_would_work(call):
    status, out, _ = call("search", "llama31_405b_perf", "--gpu", "a100", "num_nodes=1")
    assert status == 1
    assert "Node counts that work" in out


@pytest.mark.parametrize(("gpu", "key", "estimated"), [("gb200", "gb200", True), ("future", "x900", False)])
def test_a_probe_feeds_explain(call, driver, tmp_path, gpu, key, estimated):
    probed = command("nemo-overlap", "probe", "--json", env=driver.answer(gpu, count=4, fabric=7))
    (tmp_path / "node.json").write_text(probed.stdout.replace("\n", "\r\n"), encoding="utf-8-sig")
    plan = json.loads(call("explain", "llama3_70b_perf", "--hardware", tmp_path / "node.json", "--json")[1])
    assert (plan["ok"], plan["gpu"], plan["num_gpus_per_node"], plan["env"]["CUDA_DEVICE_MAX_CONNECTIONS"]) == (
        True,
        key,
        4,
        "32",
    )
    assert (plan["estimate"]["step_s"] is not None) == estimated
    assert ("unlisted-gpu" in [finding["code"] for finding in plan["findings"]]) != estimated


def test_exec_sets_the_variables_and_becomes_the_command(driver):
    show = 'echo "$CUDA_DEVICE_MAX_CONNECTIONS $NCCL_NVLS_ENABLE" "$@"; exit 7'
    words = ["llama3_70b_perf", "NCCL_NVLS_ENABLE=1", "--", "sh", "-c", show, "sh", "--json", "--", "a; b"]
    done = command("nemo-overlap", "exec", *words, env=driver.answer("b200") | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    assert (done.returncode, done.stdout) == (7, "32 1 --json -- a; b\n")
    assert "[connections-corrected]" in done.stderr


def test_exec_runs_nothing_for_a_job_that_cannot_work(driver):
    done = command(
        "nemo-overlap", "exec", "llama3_70b_perf", "precision=fp8", "--", "echo", "ran", env=driver.answer("a100")
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert "a100 cannot compute in fp8" in done.stderr


@pytest.mark.parametrize("words", [["list"], ["explain", "llama3_70b_perf"], ["exec", "llama3_70b_perf", "--", "true"]])
def test_nothing_heavy_is_imported(driver, words):
    done = command("nemo-overlap", *words, env=driver.answer("h100") | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "nemo_overlap" in imported
    assert not imported & {"torch", "nemo", "nemo_run", "numpy"}
