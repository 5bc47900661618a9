"""A run that comes back on other GPUs, as far as the boot stage takes it."""

import pytest

from nemo_overlap.node import boot
from nemo_overlap.node.handoff import JOB_VARIABLE, Submission
from nemo_overlap.node.probe import Probe
from nemo_overlap.node.run_record import write_record
from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.keys import KEYS, MATHEMATICS, user_pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.run_files import RECORD_FILE
from tests.support.driver import ANSWERS
from tests.support.plans import codes, job_and_request, message, plan_of
from tests.support.records import leave_run

pytestmark = pytest.mark.quick


@pytest.fixture
def run(tmp_path, monkeypatch):
    class Run:
        folder = tmp_path / "llama3_70b_perf"

        def began(self, gpu, **keys):
            plan = plan_of(gpu=gpu, **keys)
            leave_run(self.folder, plan, **keys)
            return plan

        def resumes(self, gpu, **keys):
            return self.resumes_with(gpu, keys)

        def resumes_with(self, gpu, keys):
            major, minor, memory, name = ANSWERS[gpu]
            monkeypatch.setattr(boot, "probe", lambda: Probe(name, (major, minor), memory, 8))
            task = Task(*job_and_request(**dict(dir=str(tmp_path), save_every=10) | keys))
            return boot.inspect_node(task).booted_plan()

    return Run()


def test_on_another_gpu_and_node_count_it_keeps_its_state_and_resolves_the_rest(run):
    before = run.began("h100", precision="fp8")
    after = run.resumes("b200", num_nodes=16)
    assert after.ok
    assert (str(before.layout), str(after.layout)) == ("TP4 PP8 VP5 DP2", "TP4 PP8 VP5 DP4")
    assert (after.job.global_batch_size, after.job.precision) == (128, "fp8")
    assert after.settings["bucket_size"] == before.settings["bucket_size"]
    assert after.origins["tp"] == after.origins["bucket_size"] == "record"
    assert after.env["CUDA_DEVICE_MAX_CONNECTIONS"] == "32"
    assert "on b200 in fp8" in after.reasons["tp_comm_overlap_cfg"]


def test_the_user_may_change_the_mathematics_but_not_the_state(run):
    run.began("h100")
    plan = run.resumes("h100", global_batch_size=256)
    assert (plan.ok, plan.job.global_batch_size) == (True, 256)
    assert "global_batch_size=128" in message(plan, "mathematics-changed")
    assert "tp=8 (it was 4)" in message(run.resumes("h100", tp=8), "cannot-resume")
    assert "overlap_grad_reduce=False" in message(run.resumes("h100", overlap_grad_reduce=False), "cannot-resume")
    assert "precision=fp8 (it was bf16)" in message(run.resumes("h100", precision="fp8"), "cannot-resume")


REAL = dict(data_path="/data/web", tokenizer="/models/llama")


def test_a_new_length_keeps_the_warm_up_and_a_new_rate_moves_only_the_usual_minimum(run):
    run.began("h100", max_steps=5000, lr=1e-4, **REAL)
    schedule = run.resumes("h100", max_steps=50_000, lr=1e-6).schedule
    assert (schedule.warmup_steps, schedule.min_lr) == (500, pytest.approx(1e-7))
    assert run.resumes("h100", lr_schedule="constant").schedule.min_lr == 1e-4
    assert run.resumes("h100", max_steps=5).ok  # the trainer then says that the run is over


def test_a_chosen_minimum_stays(run):
    run.began("h100", lr=1e-4, min_lr=5e-5)
    assert run.resumes("h100", lr=2e-4).schedule.min_lr == 5e-5
    assert codes(run.resumes("h100", lr=1e-5), "error") >= {"bad-schedule"}


def test_a_token_budget_counts_what_has_been_trained(run):
    a_step = 128 * 8192
    run.began("h100", tokens=100 * a_step)
    assert run.resumes("h100", num_nodes=16).schedule.max_steps == 100
    assert run.resumes("h100", global_batch_size=256).schedule.max_steps == 10 + 45
    assert run.resumes("h100", tokens=200 * a_step).schedule.max_steps == 200
    longer = run.resumes("h100", max_steps=300)
    assert (longer.ok, longer.schedule.tokens) == (True, None)


def test_a_job_that_cannot_be_this_run_is_refused(run):
    run.began("h100", **REAL)
    assert "set tokenizer=/models/llama" in message(run.resumes("h100", tokenizer="gpt2"), "another-run")
    assert "this job is a rehearsal of" in message(run.resumes("h100", rehearse=True), "another-run")
    assert codes(run.resumes("h100", **REAL)) == set()


def test_a_real_job_is_refused_in_a_rehearsals_folder(run):
    leave_run(run.folder, resolve_before_launch(*job_and_request(rehearse=True)))
    plan = run.resumes("h100")
    assert codes(plan, "error") == {"another-run"}
    assert "holds a rehearsal of llama3_70b_perf" in message(plan, "another-run")


def test_other_starting_weights_are_not_dropped_in_silence(run):
    run.began("h100", restore_from="/weights/a", **REAL)
    assert codes(run.resumes("h100", restore_from="/weights/a", **REAL)) == set()
    assert codes(run.resumes("h100", restore_from="/weights/b", **REAL)) == {"restore-not-used"}


# Each key that the plan shows or the record keeps. tests/graph/test_schedule.py changes the others.
OTHER_VALUES = dict(
    num_nodes=16, num_gpus_per_node=4, global_batch_size=512, seq_length=2048, precision="fp8",
    grad_reduce_in_fp32=True, gpu="b200", link_gbps=100, memory_check=False, spare_memory_gib=1, deterministic=True,
    startup_timeout_s=60, rehearse=True, emulate=True,
    seed=8, data_path="/data/books", tokenizer="gpt2", token_dropping=True,
    tokens="1B", max_steps=20_000, lr=1e-4, min_lr=0, warmup_steps=10, lr_schedule="wsd", weight_decay=0,
    validate_every=100,
    tp=8, pp=2, vp=2, cp=2, ep=4, etp=2, fsdp=True, micro_batch_size=2, sequence_parallel=True, recompute="full",
    recompute_layers=1, offload_layers=1, cuda_graphs=True, buffer_registration=True,
    pipeline_split="Et*9|t*8|t*8|t*7L", optimizer_instances=2, recompute_modules="moe", ep_overlap=True,
    overlap_p2p_comm_warmup_flush=True,
    cp_algorithm="ulysses", ulysses=2, cp_window=2, cp_send_recv_overlap=True,
    tp_comm_overlap=True, tp_comm_overlap_cfg={"qkv_fprop": {"method": "ring_exchange", "num_sm": 3}},
    tp_comm_bootstrap_backend="gloo", overlap_p2p_comm=False, batch_p2p_comm=True, overlap_grad_reduce=False,
    overlap_param_gather=False, overlap_param_gather_with_optimizer_step=True, align_param_gather=False,
    bucket_size="1M", defer_embedding_wgrad_compute=True, wgrad_deferral_limit=5,
)  # fmt: skip
NEEDS = {key: dict(cp=2) for key in ("cp_algorithm", "cp_send_recv_overlap")}


def test_the_table_of_keys_is_whole():
    assert {*OTHER_VALUES, *(each.name for each in settings_of(RunOptions) if each not in MATHEMATICS)} == set(KEYS)


@pytest.mark.parametrize("reshardable", [False, True])
@pytest.mark.parametrize("key", OTHER_VALUES)
def test_a_changed_key_is_applied_warned_of_or_refused(run, monkeypatch, key, reshardable):
    monkeypatch.setattr("nemo_overlap.node.run_record.is_reshardable", lambda _: reshardable)
    run.folder = run.folder.with_name("mixtral_8x7b_perf")
    first = dict(name="mixtral_8x7b", **REAL) | NEEDS.get(key, {})
    before, setting = run.began("h100", **first), KEYS[key]
    asked = user_pins({key: OTHER_VALUES[key]})[setting]
    assert before.pins().get(setting) != asked
    try:
        plan = run.resumes_with("h100", first | {key: OTHER_VALUES[key]})
    except JobError as refusal:
        assert f"{key}=" in str(refusal)
        return
    said = " ".join(finding.message for finding in plan.findings if finding.level != "note")
    if plan.ok and setting.kept == "mathematics":
        assert "mathematics-changed" in codes(plan)
    shown = plan.pins().by_name | dict(
        cp_algorithm=plan.context.algorithm, cp_send_recv_overlap=plan.context.send_recv_groups
    )
    assert not plan.ok or shown.get(key) == asked or key in said


def test_uneven_stages_are_kept(run):
    ends = dict(first_stage_layers=17, last_stage_layers=17)
    run.began("h100", tp=8, pp=4, vp=1, cp=1, config=ends)
    after = run.resumes("h100")
    assert after.ok
    assert after.to_dict()["layout"].items() >= ends.items()
    assert after.origins["first_stage_layers"] == "record"


def test_where_it_cannot_fit_it_stops_and_touches_nothing(run):
    run.began("b200", tp=1, pp=4, cp=1)
    before = (run.folder / RECORD_FILE).read_bytes()
    assert "must keep its layout" in message(run.resumes("h100"), "cannot-resume")
    assert (run.folder / RECORD_FILE).read_bytes() == before


def test_a_run_without_a_whole_checkpoint_is_free(run):
    run.began("h100")
    (run.folder / "checkpoints/step=10-unfinished").touch()
    assert run.resumes("b200").layout.tp == 2


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"tp": 4', '"tp": "four"'), "is damaged"),
        (lambda text: text.replace('"mathematics"', '"other"'), "'mathematics' is missing"),
        (lambda text: text.replace('"format": 2', '"format": 3', 1), "newer nemo-overlap"),
        (lambda text: text.replace('"step": 0', '"step": "none"'), "is damaged"),
    ],
)
def test_a_record_that_cannot_be_trusted(run, damage, said):
    run.began("h100")
    (run.folder / RECORD_FILE).write_text(damage((run.folder / RECORD_FILE).read_text()))
    with pytest.raises(JobError, match=said):
        run.resumes("h100")


def test_a_failed_write_leaves_the_old_record(run, monkeypatch):
    run.began("h100")
    before = {path: path.read_bytes() for path in run.folder.iterdir() if path.is_file()}
    monkeypatch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("full")))
    with pytest.raises(OSError, match="full"):
        write_record(run.folder, {})
    assert {path: path.read_bytes() for path in run.folder.iterdir() if path.is_file()} == before


def test_another_version_on_the_node_is_pointed_out(monkeypatch, capsys):
    monkeypatch.setenv(JOB_VARIABLE, Submission((Task(None, Request()),), version="0.0.1").encode())
    boot.submitted_task([])
    assert "checked by nemo-overlap 0.0.1" in capsys.readouterr().err


def test_a_command_of_a_group_finds_its_own_task_or_fails(monkeypatch):
    tasks = tuple(Task(*job_and_request(tp=tp)) for tp in (2, 4))
    monkeypatch.setenv(JOB_VARIABLE, Submission(tasks).encode())
    assert boot.submitted_task(["python", "/nemo_run/configs/train-1_fn_or_script"]).digest == tasks[1].digest
    for command in (["python", "train.py"], ["python", "train-2_fn_or_script"]):
        with pytest.raises(JobError, match="which of the group's 2 tasks"):
            boot.submitted_task(command)
