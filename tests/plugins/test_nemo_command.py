"""`nemo llm pretrain`, in this process: each new one would spend twenty seconds on imports."""

import re
import sys

import nemo_run as run
import pytest
import yaml
from nemo_run.cli.api import create_cli
from typer.testing import CliRunner


@pytest.fixture(scope="module")
def nemo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["nemo", "llm"])
        app = create_cli()
    return lambda *words: CliRunner().invoke(app, ["llm", "pretrain", "-y", "--factory", *map(str, words)])


def test_a_dry_run_is_checked_and_shows_the_plan(nemo):
    done = nemo("llama3_70b_perf(gpu=B200, Seq_Length=8k, recompute=none)", "--dryrun")
    assert done.exit_code == 0, done.output
    assert "the job can run. llama3_70b_perf on 8 x 8 b200, bf16: TP2 PP4 CP2 VP5 DP4" in done.output
    assert "recompute=none  # (user)" in done.output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["llama3_70b_perf", "trainer.strategy.tensor_model_parallel_size=3"], "[heads-by-tp]"),
        (
            ["llama3_70b_perf", "trainer.strategy.tensor_model_paralel_size=2"],
            "Did you mean tensor_model_parallel_size?",
        ),
        (["llama3_70b_perf(micro_bach_size=2)"], "Did you mean micro_batch_size?"),
        (["llama3_70b(num_nodes=8,performance_mode=True)", "run.plugins=perf_env"], "[deferral-not-exact]"),
    ],
)
def test_a_dry_run_refuses_a_bad_job(nemo, words, said):
    done = nemo(*words, "--dryrun")
    assert done.exit_code == 1
    assert said in done.output


def test_keys_may_follow_the_factory(nemo):
    done = nemo("llama3_70b_perf(gpu=h100)", "tp=8", "Seq-Length=4k", "trainer.max_steps=7", "--dryrun")
    assert done.exit_code == 0, done.output
    assert all(text in done.output for text in ("tp=8  # (user)", "seq_length=4096", "max_steps=7"))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["llama3_70b_perf", "tpp=8"], "Did you mean tp?"),
        (["llama3_70b_perf(tp=4)", "tp=8"], "tp is given as 4 and as 8"),
        (["llama3_70b_perf", "name=a,b"], "has a comma"),
        (["llama3_70b", "tp=8"], "tp=8 is a key of our recipes, and llama3_70b is not one of them"),
        (["llama3_70b_perf", "model=Qwen/Qwen3-8B"], "use the factory hf_model_perf"),
        (["llama3_70b_perf", "data=/data/web"], "use data_path"),
        (["llama3_70b_perf", "tp=3", "gpu=h100"], "[heads-by-tp]"),
    ],
)
def test_a_wrong_key_there_gets_a_short_answer(nemo, words, said):
    done = nemo(*words, "--dryrun")
    assert (done.exit_code, said in " ".join(done.output.split())) == (1, True), done.output
    assert len(done.output.splitlines()) < 15


def test_a_stock_factory_behaves_as_before(nemo):
    done = nemo("llama3_70b", "--dryrun", "trainer.strategy.tensor_model_parallel_size=3")
    assert done.exit_code == 0
    assert "heads-by-tp" not in done.output


def test_yaml_in_and_out(nemo, tmp_path):
    (tmp_path / "in.yaml").write_text("trainer:\n  strategy:\n    pipeline_model_parallel_size: 8\n")
    assert "pp=8  # (user)" in nemo("llama3_70b_perf(gpu=b200)", "--dryrun", "--yaml", tmp_path / "in.yaml").output
    assert nemo("llama3_70b_perf", "--to-yaml", tmp_path / "out.yaml", "data.seq_length=4096").exit_code == 0
    assert yaml.safe_load((tmp_path / "out.yaml").read_text())["data"]["seq_length"] == 4096


def test_without_a_gpu_or_an_executor_both_ways_on_are_named(nemo, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = nemo("llama3_70b_perf")
    assert done.exit_code == 1
    assert all(
        text in done.output for text in ("no GPU", "nemo-overlap rehearse llama3_70b_perf", "run.executor=cluster")
    )


@pytest.mark.ranks
def test_a_failed_job_is_not_reported_as_a_success(nemo, nemorun_home, tmp_path, monkeypatch):
    (tmp_path / "python").write_text("#!/bin/sh\nexit 3\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    done = nemo("llama3_70b_perf(rehearse=True)")
    assert done.exit_code == 1
    assert "ended as FAILED" in done.output


@run.cli.factory
def research() -> run.Config[run.SlurmExecutor]:
    return run.Config(run.SlurmExecutor, account="research", nodes=8, ntasks_per_node=8)


def test_a_dry_run_shows_one_job(nemo, monkeypatch):
    shown = []
    monkeypatch.setattr(run, "dryrun_fn", lambda task, executor: shown.append(task))
    keys = ("gpu=h100", "seq_length=32k")
    assert nemo("llama3_70b_perf", *keys, "--dryrun").exit_code == 0
    done = nemo("llama3_70b_perf", *keys, "--dryrun", "run.executor=research", "run.executor.nodes=32")
    assert [task.trainer.num_nodes for task in shown] == [8, 32]
    assert [task.model.config.recompute_granularity for task in shown] == ["full", None]
    assert all(text in done.output for text in ("on 32 x 8 h100", "recompute=none", "Estimated: "))


def test_an_image_that_cannot_train_is_refused_and_the_way_through_works(nemo):
    slurm = ("run.executor=research", "run.executor.container_image=registry.test#nvidia/nemo:26.02")
    refused = nemo("llama3_70b_perf", "--dryrun", *slurm)
    assert refused.exit_code == 1
    assert "error [unsupported-image]" in refused.output

    way_through = re.search(r"add `(.*?)`", " ".join(refused.output.split()))[1].split()
    done = nemo("llama3_70b_perf", "--dryrun", *slurm, *way_through)
    assert done.exit_code == 0, done.output
    assert "[unsupported-image]" in done.output
