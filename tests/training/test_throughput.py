"""Throughput and Profile, in rehearsals with the real NeMo and Megatron."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import fiddle as fdl
import nemo_run as run
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from nemo.collections.llm.recipes.log.default import tensorboard_logger
from nemo.utils import AppState
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nemo_overlap.mcore.access import is_a
from nemo_overlap.mcore.step_times import StepTimes, rates
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.records.hardware import GPUS, identify
from nemo_overlap.recipes import llama3_8b_perf
from nemo_overlap.report.collect import collect
from nemo_overlap.run_files import OUTCOME_FILE
from nemo_overlap.training import throughput
from nemo_overlap.training.profiling import Profile
from nemo_overlap.training.throughput import Throughput
from tests.support.plans import plan_of


def train(folder, *callbacks, measure=None, **keys):
    recipe = llama3_8b_perf(**{"rehearse": True, "dir": str(folder), "num_gpus_per_node": 2, "pp": 1} | keys)
    others = [each for each in recipe.trainer.callbacks if not is_a(each, Throughput)]
    recipe.trainer.callbacks = [*others, measure or run.Config(Throughput), *callbacks]
    recipe.trainer.log_every_n_steps = 2
    recipe.log.tensorboard = tensorboard_logger(name="board")
    fdl.build(recipe)()


def outcome_in(folder):
    return json.loads(next(folder.rglob(OUTCOME_FILE)).read_text())


@pytest.mark.ranks
def test_ten_steps_end_with_their_throughput(tmp_path, monkeypatch, capfd):
    def clock(ticks=itertools.count()):  # noqa: B008
        """Warm-up steps take 100 s; later ones 1 s on rank 0, and 3 s on rank 1."""
        step = next(ticks)
        return 100 * min(step, 3) + max(0, step - 3) * (1 + 2 * torch.distributed.get_rank())

    monkeypatch.setattr(throughput, "perf_counter", clock)
    train(tmp_path, max_steps=10, global_batch_size=8)

    outcome = outcome_in(tmp_path)
    assert (outcome["measured_steps"], outcome["step_s"], outcome["recent_steps_s"]) == (7, 2, [1] * 7)
    assert (outcome["slowest_rank"], outcome["slowest_rank_step_s"]) == (1, 3)
    assert outcome["tokens_per_s_per_gpu"] == 8 * 32 / 2 / 2
    assert "mfu" not in outcome
    assert capfd.readouterr().out.count("7 steps after warm-up: 2.000 s a step, 64 tokens/s a CPU rank") == 1

    board = next(tmp_path.rglob("hparams.yaml"))
    assert "overlap/settings/overlap_grad_reduce: true" in board.read_text()
    scalars = EventAccumulator(str(board.parent)).Reload().Scalars
    assert [(each.step, each.value) for each in scalars("overlap/step_s")] == [(3, 1), (5, 1), (7, 1), (9, 1)]
    assert [each.step for each in scalars("reduced_train_loss")][-4:] == [3, 5, 7, 9]
    assert (scalars("overlap/mean_rank_step_s")[0].value, scalars("overlap/slowest_rank")[0].value) == (2, 1)


class OnAnH100(Throughput):
    """Notes the steps in which the callback touches torch at all."""

    def on_train_start(self, trainer, pl_module):
        super().on_train_start(trainer, pl_module)
        step = replace(plan_of().predicted.step, step_s=1.5, tokens_per_s_per_gpu=1000.0, mfu=0.25)
        self.times = StepTimes(replace(self._plan.job, precision="bf16"), GPUS["h100"], step, print)
        self.touched = set()

    def on_train_batch_end(self, trainer, *arguments):
        with torch.profiler.profile() as profiler:
            super().on_train_batch_end(trainer, *arguments)
        if profiler.events():
            self.touched.add(trainer.global_step)
        Path(AppState().exp_dir, f"touched{trainer.global_rank}").write_text(str(sorted(self.touched)))


@pytest.mark.ranks
def test_only_a_comparing_step_has_a_collective_and_the_estimate_is_logged(tmp_path, capfd):
    train(tmp_path, measure=run.Config(OnAnH100, warmup_steps=1, compare_every=4), max_steps=6)
    assert (tmp_path / "touched0").read_text() == (tmp_path / "touched1").read_text() == "[4]"
    assert "The plan estimated 1.500 s a step, 1,000 tokens/s a GPU, MFU 25.0%." in capfd.readouterr().out
    scalars = EventAccumulator(str(next(tmp_path.rglob("hparams.yaml")).parent)).Reload().Scalars
    assert scalars("overlap/estimated_step_s")[0].value == 1.5
    assert scalars("overlap/mfu")[0].value == pytest.approx(scalars("overlap/tflops_per_gpu")[0].value / 989)


@pytest.mark.ranks
def test_a_pause_for_a_checkpoint_is_not_part_of_a_step(tmp_path, monkeypatch):
    now = [0]

    def advance(seconds):
        now[0] += seconds

    monkeypatch.setattr(throughput, "perf_counter", lambda: now[0])
    clock = LambdaCallback(on_train_batch_start=lambda *_: advance(1), on_save_checkpoint=lambda *_: advance(100))
    train(tmp_path, clock, num_gpus_per_node=1, max_steps=6, save_every=4)
    assert list(tmp_path.rglob("checkpoints/*"))
    assert outcome_in(tmp_path)["recent_steps_s"] == [1, 1, 1]


@pytest.mark.parametrize(("precision", "peak"), [("bf16", 989), ("fp8", 1979)])
def test_rates_agree_with_the_planner(precision, peak):
    plan = plan_of(precision=precision)
    measured = rates(plan.job, GPUS["h100"], plan.estimate["step_s"], plan.job.global_batch_size)
    assert measured["tokens_per_s_per_gpu"] == pytest.approx(plan.estimate["tokens_per_s_per_gpu"])
    assert measured["mfu"] == pytest.approx(plan.estimate["mfu"])
    assert measured["mfu"] == pytest.approx(measured["tflops_per_gpu"] / peak)


def test_what_is_unknown_is_left_out():
    job, h100 = plan_of().job, GPUS["h100"]
    assert set(rates(job, h100, 1, 8)) - set(rates(job, identify("NVIDIA X900", (13, 0), 300_000), 1, 8)) == {"mfu"}
    assert set(rates(replace(job, adapters=True), h100, 1, 8)) == {"step_s", "tokens_per_s_per_gpu"}
    assert set(rates(replace(job, ragged_batches=True), h100, 1, 8)) == {"step_s"}


@pytest.mark.ranks
def test_chosen_steps_and_ranks_are_traced_and_reported(tmp_path):
    train(tmp_path, num_gpus_per_node=4, pp=2, max_steps=8, profile_steps="4-5+8", profile_ranks="0+3")

    report = collect([tmp_path], 100)
    assert [(Path(each.file).name, each.rank, each.steps) for each in report.ranks] == [
        ("rank0_steps4-5.json.gz", 0, 2),
        ("rank0_steps8-8.json.gz", 0, 1),
        ("rank3_steps4-5.json.gz", 3, 2),
        ("rank3_steps8-8.json.gz", 3, 1),
    ]
    assert all({"dp", "pp"} <= set(each.by_kind) and each.compute_s > 0 for each in report.ranks)
    [ours] = report.runs
    assert ours.title == "llama3_8b_perf on 4 x cpu PP2 DP2 VP2"
    assert ours.outcome.measured_steps == 1  # only step 7 is neither warm-up, nor profiled, nor just after
    assert {finding.level for finding in report.findings} <= {"note"}


@pytest.mark.ranks
def test_a_folder_that_cannot_be_written_does_not_end_training(tmp_path, capfd):
    def block(*_):  # permissions would not stop root
        Path(AppState().log_dir, "traces").touch()
        Path(AppState().log_dir, OUTCOME_FILE).mkdir()

    train(
        tmp_path,
        LambdaCallback(on_fit_start=block),
        num_gpus_per_node=1,
        max_steps=4,
        profile_steps="1",
        profile_ranks="0+1",
    )
    assert "Rehearsal finished" in capfd.readouterr().out
    log = next(tmp_path.rglob("nemo_log_globalrank-0*")).read_text()
    for code in ("trace-not-written", "outcome-not-written", "profile-out-of-range"):
        assert f"[{code}]" in log


def test_steps_that_do_not_parse_are_refused():
    with pytest.raises(JobError, match=r"profile_steps='7-5'.*rising ranges"):
        Profile("7-5")
