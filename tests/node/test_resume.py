"""A run that comes back on other GPUs, as far as the boot stage takes it."""

import pytest

from nemo_overlap.node import boot
from nemo_overlap.node.handoff import JOB_VARIABLE, Submission
from nemo_overlap.node.probe import Probe
from nemo_overlap.node.run_record import write_record
from nemo_overlap.node.task import Task
from nemo_overlap.plan.blend import read_blend
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.records.request import Request
from nemo_overlap.run_files import RECORD_FILE
from tests.support.driver import ANSWERS
from tests.support.plans import job_and_request, message, plan_of

pytestmark = pytest.mark.quick


@pytest.fixture
def run(tmp_path, monkeypatch):
    class Run:
        folder = tmp_path / "llama3_70b_perf"

        def began(self, gpu, **keys):
            plan = plan_of(gpu=gpu, **keys)
            (self.folder / "checkpoints/step=9-last").mkdir(parents=True)
            mathematics = {key: getattr(plan.job, key) for key in ("global_batch_size", "seq_length", "precision")}
            write_record(self.folder, {"plan": plan.to_dict(), "mathematics": mathematics})
            return plan

        def resumes(self, gpu, **keys):
            major, minor, memory, name = ANSWERS[gpu]
            monkeypatch.setattr(boot, "probe", lambda: Probe(name, (major, minor), memory, 8))
            task = Task(*job_and_request(dir=str(tmp_path), save_every=10, **keys))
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
    (run.folder / "checkpoints/step=9-last-unfinished").touch()
    assert run.resumes("b200").layout.tp == 2


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"tp": 4', '"tp": "four"'), "is damaged"),
        (lambda text: text.replace('"mathematics"', '"other"'), "'mathematics' is missing"),
        (lambda text: text.replace('"format": 1', '"format": 2', 1), "newer nemo-overlap"),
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


def test_blends(tmp_path):
    blend = tmp_path / "blend.yaml"
    blend.write_text("/data/web.bin: 0.7\nbooks: 3e-1\n")
    assert read_blend(str(blend)) == ["0.7", "/data/web", "0.3", str(tmp_path / "books")]
    blend.write_text("Train: {/a: 1, /b: 2}\nvalidation: {/c: 1}\ntest: {/c: 1}\n")
    assert read_blend(str(blend))["train"] == ["1.0", "/a", "2.0", "/b"]
    for content, said in {
        "/a: 0": "above 0",
        "train: {/a: 1}": "validation is missing",
        "valid: {/a: 1}": "Did you mean validation",
    }.items():
        blend.write_text(content)
        with pytest.raises(JobError, match=said):
            read_blend(str(blend))
