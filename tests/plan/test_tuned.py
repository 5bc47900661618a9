"""The key `tuned`, on the stored sample: Llama 3 70B on 8 x 8 H100 and B200, with made-up times."""

import json
from dataclasses import replace

import pytest
import yaml

from nemo_overlap.cli.main import main
from nemo_overlap.node.handoff import Node, Submission
from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.keys import STATE
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.tuned_file import read_tuned_file
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.plan.resume import FROM_THE_RECORD, ResumeState, resolve_resumed
from tests.support.commands import ROOT
from tests.support.plans import codes, job_and_request, message, plan_of

pytestmark = pytest.mark.quick

FILE = ROOT / "tests/stored/tuned_format_1/tuned.json"
H100, B200 = read_tuned_file(FILE).tunings
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def edited(tmp_path, edit):
    stored = json.loads(FILE.read_text())
    edit(stored, stored["tunings"][0])
    (path := tmp_path / "edited.json").write_text(json.dumps(stored))
    return path


def test_each_gpu_takes_its_own_result_with_the_date_and_the_measured_step():
    plan = plan_of(tuned=FILE, hardware=dict(libraries=H100.libraries))
    assert (plan.layout.tp, plan.overlap.bucket_size, plan.env[CONNECTIONS]) == (8, 2**27, "8")
    assert {plan.origins[name] for name in ("tp", "bucket_size", CONNECTIONS)} == {"measured"}
    assert plan.reasons["tp"].startswith(f"Measured on {H100.date} at {H100.step_s:.4g} s a step")
    assert plan.estimate["step_s"] == pytest.approx(H100.step_s)
    assert not codes(plan)
    on_b200 = plan_of(gpu="b200", tuned=FILE)
    assert (on_b200.fingerprint, on_b200.origins["tp"]) == (plan_of(gpu="b200").fingerprint, "measured")


def test_the_result_travels_with_the_job():
    task = Task(*job_and_request(tuned=FILE))
    assert Submission.decode(Submission((task,)).encode()).tasks == (task,)
    assert len(Node(task, None, {}).encode()) < 12_000


def test_the_login_node_shows_a_gpu_that_was_tuned(tmp_path):
    plan = resolve_before_launch(*job_and_request(tuned=edited(tmp_path, lambda stored, _: stored["tunings"].pop(0))))
    assert (plan.gpu, codes(plan)) == ("b200", set())


def test_the_users_keys_and_variables_win_and_the_rest_applies():
    plan = plan_of(tuned=FILE, bucket_size="32M", recompute="full", request=dict(env={CONNECTIONS: "1"}))
    assert (plan.layout.tp, plan.layout.recompute, plan.overlap.bucket_size) == (8, "full", 2**25)
    assert (plan.env[CONNECTIONS], plan.origins["bucket_size"], codes(plan)) == ("1", "user", {"connections"})
    assert (
        f"bucket_size={2**25} recompute=full recompute_layers=80 {CONNECTIONS}=1 in place of what was measured"
        in message(plan, "tuned")
    )


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (dict(name="llama3_8b"), "layers=80 hidden=8192 heads=64, and this job has layers=32"),
        (dict(seq_length=4096), "seq_length=8192, and this job has seq_length=4096"),
        (dict(precision="fp8"), "precision=bf16, and this job has precision=fp8"),
        (dict(gpu="h200"), "no result for this job on h200"),
        (dict(num_nodes=16), "8 x 8 GPUs with a global batch of 128, and this job has 16 x 8"),
        (dict(global_batch_size=256), "a global batch of 256"),
        (dict(tp=2), "its result has tp=8, and this job has tp=2"),
        (dict(hardware=dict(libraries=H100.libraries | {"megatron-core": "0.99"})), "has megatron-core=0.99"),
        (dict(data_path="/data/web", tokenizer="llama", dir="/runs"), "leaves less spare memory"),
        (dict(spare_memory_gib=20), "with its result the job could not run"),
    ],
)
def test_a_file_that_does_not_apply_is_said_not_to_and_changes_no_setting(job, cause):
    plan, untuned = plan_of(tuned=FILE, **job), plan_of(**job)
    assert cause in message(plan, "tuned-not-used")
    assert (plan.fingerprint, plan.env, plan.ok) == (untuned.fingerprint, untuned.env, True)
    assert "tuned-not-used" in codes(plan_of(tuned=FILE, strict=True, **job), "error")


def test_a_setting_that_the_trials_left_to_the_rules_is_named_too():
    assert "tp_comm_overlap=False in place of" in message(plan_of(tuned=FILE, tp_comm_overlap=False), "tuned")


def test_of_several_results_the_fastest_that_suits_the_keys_applies(tmp_path):
    def add_a_slower(stored, tuning):
        stored["tunings"].insert(0, tuning | dict(chosen="default", step_s=99, asked="other"))

    path = edited(tmp_path, add_a_slower)
    assert plan_of(tuned=path).layout.tp == 8
    assert (plan_of(tuned=path, tp=4).estimate["step_s"], codes(plan_of(tuned=path, tp=4))) == (
        pytest.approx(99),
        set(),
    )


def test_a_search_ranks_the_measured_winner(capsys):
    assert main(["search", "llama3_70b_perf", "--gpu=h100", f"tuned={FILE}", "--top=3", "--json"]) == 0
    first = json.loads(capsys.readouterr().out)["candidates"][0]
    assert (first["layout"]["tp"], first["estimate"]["step_s"]) == (8, pytest.approx(H100.step_s))


def test_an_unfinished_tuning_is_not_used(tmp_path):
    plan = plan_of(tuned=edited(tmp_path, lambda _, tuning: tuning.update(state="running")))
    assert "has not finished" in message(plan, "tuned-not-used")


@pytest.mark.parametrize(("nodes", "ratio"), [(16, 1.2), (32, 1.2), (64, 1)])
def test_the_trials_correct_the_estimate_of_neighbouring_sizes(nodes, ratio):
    real = dict(num_nodes=nodes, data_path="/data/web", tokenizer="llama", dir="/runs", spare_memory_gib=0)
    plan, untuned = plan_of(tuned=FILE, **real), plan_of(**real)
    assert plan.estimate["step_s"] / untuned.estimate["step_s"] == pytest.approx(ratio, rel=1e-3)
    assert sum(plan.estimate["step_parts_s"].values()) == pytest.approx(plan.estimate["step_s"])
    assert plan.run.days / untuned.run.days == pytest.approx(ratio, rel=0.02)
    assert ("estimate-corrected" in codes(plan, "note")) == (ratio != 1)


def test_a_resumed_run_keeps_its_layout_until_it_is_given_the_keys_that_the_warning_names():
    def resumed(**keys):
        state = ResumeState(plan_of().pins().only(STATE).because(FROM_THE_RECORD), reshardable=True)
        job, request = job_and_request(tuned=FILE, strict=True, dir="/runs", **keys)
        return resolve_resumed(replace(job, saves=True, spare_memory_gib=0), Hardware(GPUS["h100"]), request, state)

    assert (resumed().ok, resumed().layout.tp) == (True, 4)
    assert "To switch, give tp=8 pp=1 vp=1 cp=1 etp=8 as keys" in message(resumed(), "tuned-not-used")
    assert resumed(tp=8, pp=1, vp=1, cp=1, etp=8).fingerprint == plan_of(tuned=FILE).fingerprint


def test_the_file_may_be_saved_as_yaml(tmp_path):
    (tmp_path / "tuned.yaml").write_text(yaml.safe_dump(json.loads(FILE.read_text())), encoding="utf-16")
    assert read_tuned_file(tmp_path / "tuned.yaml") == read_tuned_file(FILE)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda stored, _: stored.update(format=2), "it has format 2, and this release reads 1"),
        (lambda stored, _: stored.pop("tunings"), "did not write it"),
        (lambda _, tuning: tuning.pop("gpu"), "tunings: entry 1: gpu is missing"),
        (lambda _, tuning: tuning.update(chosen="mine"), "no candidate is named 'mine'"),
        (lambda _, tuning: tuning.update(step_s=-1), "step_s=-1 must be a number above 0"),
        (lambda _, tuning: tuning["candidates"][0]["keys"].update(tp=0), "keys: tp=0 must be"),
        (lambda _, tuning: tuning["candidates"][0]["keys"].update(precision="fp8"), "'precision' has no meaning here"),
        (lambda _, tuning: tuning["candidates"][0]["env"].update(LD_PRELOAD="x"), "'LD_PRELOAD' has no meaning here"),
        (lambda stored, _: stored.update(tunings=stored["tunings"] * 30), "too many to travel with a job"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(tmp_path, edit, cause):
    with pytest.raises(JobError, match=cause):
        job_and_request(tuned=edited(tmp_path, edit))
