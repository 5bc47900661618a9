"""Real Bridge and Megatron on CPU ranks. Overlap changes when communication happens, and nothing else."""

import json
import os
import signal

import pytest
from megatron.bridge.training.callbacks import Callback

from nemo_overlap.mcore import gradient_sync
from nemo_overlap.plan.findings import JobError
from tests.bridge.training import NO_OVERLAP, STEPS, data_of_one_token, train
from tests.support.commands import command
from tests.support.hf_models import FAMILIES, SMALL, saved_config

DRAINS = "drains of deferred embedding gradients"
LLAMA, MIXTRAL = "llama3_70b_perf", "mixtral_8x7b_perf"


def assert_same_training(one, other):
    assert len(one.losses) == STEPS
    assert one.losses == pytest.approx(other.losses, rel=1e-5)
    assert one.norms == pytest.approx(other.norms, rel=1e-4)  # buckets change the order of that sum
    assert one.losses[-1] < one.losses[0]


def asynchronous(run):
    return {kind for kind in run.issued if kind.startswith("asynchronous")}


@pytest.fixture(scope="module")
def plain_pipeline():
    return train(LLAMA, **NO_OVERLAP)


def test_llama_trains_the_same_with_every_overlap_on_and_off(plain_pipeline):
    everything = train(LLAMA, overlap_p2p_comm_warmup_flush=True)
    assert_same_training(everything, plain_pipeline)
    assert everything.issued[DRAINS] == STEPS
    assert len(asynchronous(everything) - asynchronous(plain_pipeline)) >= 2, everything.issued


def test_without_our_repair_bridge_trains_wrongly_with_deferral(plain_pipeline, monkeypatch):
    monkeypatch.setattr(gradient_sync, "hold_deferred_bucket", lambda chunk: None)
    assert train(LLAMA).norms != pytest.approx(plain_pipeline.norms, rel=1e-2)


def test_deferral_with_tied_embeddings_and_tensor_parallelism():
    deferred = train("gpt3_175b_perf", tp=2)
    assert_same_training(deferred, train("gpt3_175b_perf", tp=2, **NO_OVERLAP))
    assert deferred.issued[DRAINS] == STEPS


def test_mixtral_trains_the_same_with_every_overlap_on_and_off():
    on, off = train(MIXTRAL), train(MIXTRAL, **NO_OVERLAP)
    assert_same_training(on, off)
    assert on.issued["blocking expert all-to-alls"] > 0
    assert asynchronous(on) > asynchronous(off)


def test_the_experts_overlap_changes_nothing():
    on, off = (train(MIXTRAL, precision="bf16", ep_overlap=each) for each in (True, False))
    assert on.plan.overlap.ep_overlap
    assert on.losses == pytest.approx(off.losses, rel=1e-3)  # bf16, and micro-batches in another order
    assert on.norms == pytest.approx(off.norms, rel=1e-2)


class Preempt(Callback):
    def on_train_step_start(self, context):
        if context.state.train_state.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("recipe", [LLAMA, MIXTRAL])
def test_a_preempted_run_resumes_exactly(recipe, tmp_path):
    whole = train(recipe, save_every=100)
    before = train(recipe, callbacks=[Preempt()], dir=tmp_path, name="run", save_every=100)
    after = train(recipe, dir=tmp_path, name="run", save_every=100)
    assert len(before.losses) == 3
    assert before.losses + after.losses == whole.losses
    assert before.norms + after.norms == whole.norms


def test_a_resumed_run_refuses_another_pipeline(tmp_path):
    keys = dict(dir=tmp_path, save_every=2, num_gpus_per_node=2)
    train(LLAMA, max_steps=2, pp=2, **keys)
    with pytest.raises(JobError, match="only the number of replicas may change"):
        train(LLAMA, pp=1, **keys)


def test_it_learns_from_real_data(tmp_path):
    losses = train("llama3_8b_perf", num_gpus_per_node=2, **data_of_one_token(tmp_path)).losses
    assert losses[-1] < losses[0] / 2  # one token over and over, which synthetic data never is


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_a_model_from_its_config_json(family, tmp_path):
    config = saved_config(tmp_path, SMALL | FAMILIES[family] | {"initializer_range": 0.02})
    losses = train("hf_model_perf", model=config, num_gpus_per_node=2).losses
    assert losses[-1] < losses[0]


def test_the_command_trains_and_status_and_report_read_the_run(tmp_path):
    keys = ["rehearse=True", "num_gpus_per_node=2", "global_batch_size=4", "max_steps=8", "save_every=4"]
    keys += ["profile_steps=6", f"dir={tmp_path}", "name=run"]
    done = command("python", "-m", "nemo_overlap.bridge", LLAMA, *keys, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "step 8/8" in done.stdout
    assert (tmp_path / "run/flight_recorder").is_dir()  # NCCL would lose its dumps without it

    status = command("nemo-overlap", "status", tmp_path / "run", "--json")
    assert json.loads(status.stdout)["state"] == "finished"
    report = command("nemo-overlap", "report", tmp_path / "run", "--json", "--html", "page.html", cwd=tmp_path)
    assert report.returncode == 0, report.stderr
    found = json.loads(report.stdout)
    assert [(rank["stage"], rank["steps"], "pp" in rank["by_kind"]) for rank in found["ranks"]] == [
        (0, 1, True),
        (1, 1, True),
    ]
    assert all(text in (tmp_path / "page.html").read_text() for text in ("<figcaption>Loss", "A save at step 4"))


def test_a_key_that_bridge_does_not_honour_is_refused_by_name():
    done = command("python", "-m", "nemo_overlap.bridge", LLAMA, "rehearse=True", "keep_every=10")
    assert done.returncode == 1
    assert "[not-on-bridge] keep_every is not honoured under Bridge" in done.stderr
