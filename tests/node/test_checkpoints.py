"""Which checkpoints a folder has, which are deleted, and which one a job resumes from."""

import os
import pickle
import zipfile
from dataclasses import replace

import pytest

from nemo_overlap.node import boot, retention, task_findings
from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.node.going_back import REQUEST_FILE, GoBack, set_aside_after, to_resume_from
from nemo_overlap.node.retention import Retention
from nemo_overlap.node.task import Task
from nemo_overlap.plan.findings import JobError
from tests.support.plans import job_and_request

pytestmark = pytest.mark.quick

BEST = "model_name=0--val_loss=2.31-step={}-consumed_samples=384.0"


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "llama3_70b_perf/checkpoints").mkdir(parents=True)
    return path


def write(folder, name, step=None, **state):
    (folder / name / "weights").mkdir(parents=True)
    if step is not None:
        with zipfile.ZipFile(folder / name / "weights/common.pt", "w") as archive:
            archive.writestr("common/data.pkl", pickle.dumps({"epoch": 0, **state, "global_step": step}, protocol=2))
    return folder / name


def save(folder, policy, *steps):
    for step in steps:
        policy.mark(write(folder, f"step={step}", step), step)
        retention.link_newest(folder)
        for expired in policy.expire(folder):
            retention.delete(expired)


def steps(folder):
    return [checkpoint.step for checkpoint in whole_checkpoints(folder.parent)]


def test_the_newest_is_found_by_its_step_whatever_the_times_and_names_say(folder):
    for age, (name, step) in enumerate(
        [
            ("step=3-last", 4),
            (BEST.format(8), 9),
            (f"{BEST.format(9)}-last", 10),
            ("step=100", 100),
            ("mine-last", 70000),
        ]
    ):
        os.utime(write(folder, name, step), (1000 - age,) * 2)
    write(folder, "step=12-last", 12)  # not every name of NeMo's is off by one
    write(folder, "my_backup", 80000)
    write(folder, "step=90000", 90000)
    (folder / "step=90000-unfinished").touch()
    (folder / "step=90000-last").symlink_to("step=90000")
    assert steps(folder) == [4, 9, 10, 12, 100, 70000]


def test_without_a_readable_state_the_name_gives_the_step(folder):
    write(folder, "step=9-last")
    (write(folder, "step=20") / "weights/common.pt").write_bytes(b"PK cut short")
    assert steps(folder) == [10, 20]
    assert whole_checkpoints(folder / "nothing") == []


def test_reading_the_step_runs_nothing(folder):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    write(folder, "step=1-last", 7, first=Touch())
    assert steps(folder) == [7]
    assert not (folder / "ran").exists()


def test_the_newest_and_the_milestones_stay_and_one_link_names_the_newest(folder):
    save(folder, Retention(keep_last=2, keep_every=5), *range(1, 14))
    assert sorted(path.name for path in folder.iterdir()) == [
        *("step=10", "step=12", "step=12-temporary", "step=13", "step=13-last", "step=13-temporary", "step=5"),
    ]
    assert whole_checkpoints(folder.parent)[-1].path == (folder / "step=13-last").resolve()


def test_a_change_of_keep_every_costs_no_milestone(folder):
    save(folder, Retention(3, keep_every=5), 4, 5, 6)
    save(folder, Retention(1, keep_every=4), 7)
    save(folder, Retention(1), 8, 9)
    assert steps(folder) == [4, 5, 9]


def test_what_was_there_before_or_was_unmarked_is_never_deleted(folder):
    for name, step in [(BEST.format(1), 2), (f"{BEST.format(1)}-last", 2), ("step=2-last", 3), ("step=4", 4)]:
        write(folder, name, step)
    before = set(folder.rglob("*"))
    save(folder, Retention(1), 5)
    (folder / "step=5-temporary").unlink()
    save(folder, Retention(1), 6, 7)
    assert before < set(folder.rglob("*"))
    assert steps(folder) == [2, 3, 4, 5, 7]


def test_a_save_that_is_not_yet_whole_replaces_nothing(folder):
    save(folder, policy := Retention(1), 2)
    policy.mark(write(folder, "step=4", 4), 4)
    (folder / "step=4-unfinished").touch()
    assert policy.expire(folder) == []
    (folder / "step=4-unfinished").unlink()
    assert policy.expire(folder) == [folder / "step=2"]
    assert steps(folder) == [4]  # although it is not yet deleted


def test_only_a_new_request_goes_back(folder):
    save(folder, Retention(9), 2, 4, 6)
    request = GoBack(2, "task", "keys")
    assert to_resume_from(folder, request).step == 2
    first = set_aside_after(folder, 2)
    request.note_granted(folder)
    assert to_resume_from(folder, request).step == 2
    save(folder, Retention(9), 4)

    assert to_resume_from(folder).step == 4
    assert to_resume_from(folder, request).step == to_resume_from(folder, GoBack(2, "task")).step == 4
    assert to_resume_from(folder, GoBack(2, "task", "other keys")).step == 2
    assert to_resume_from(folder, GoBack(2, "another task")).step == 2
    second = set_aside_after(folder, 2)
    assert [sorted(path.name for path in aside.iterdir()) for aside in (first, second)] == [
        ["step=4", "step=6"],
        ["step=4"],
    ]
    assert set_aside_after(folder, 2) is None


def test_a_step_that_is_not_there_is_refused_with_a_way_out_that_works(folder):
    with pytest.raises(JobError, match="It has none"):
        to_resume_from(folder, GoBack(6, None))
    save(folder, Retention(9), 2, 4, 6)
    aside = set_aside_after(folder, 4)
    with pytest.raises(JobError, match=f"resume_step=6.* steps 2, 4\\..*{aside}/step=6.* move it back"):
        to_resume_from(folder, GoBack(6, None))
    (aside / "step=6").rename(folder / "step=6")
    assert to_resume_from(folder, GoBack(6, None)).step == 6


@pytest.mark.parametrize("content", ["", "[]", '{"step": 2}'])
def test_a_damaged_note_of_going_back_is_not_guessed_at(folder, content):
    save(folder, Retention(9), 2, 4)
    (folder / REQUEST_FILE).write_text(content)
    with pytest.raises(JobError, match="is damaged"):
        to_resume_from(folder, GoBack(2, None))
    assert to_resume_from(folder).step == 4


def test_the_boot_stage_plans_for_the_checkpoint_that_will_be_resumed(folder, monkeypatch):
    def planned_for(**keys):
        task = Task(*job_and_request(rehearse=True, dir=str(folder.parents[1]), save_every=2, **keys))
        return boot.inspect_node(task).resume_state.name, task

    monkeypatch.setattr(boot, "read_resume_state", lambda run_dir, checkpoint: checkpoint)
    save(folder, Retention(9), 2, 10)
    assert planned_for()[0] == "step=10"
    name, task = planned_for(resume_step=2)
    assert name == "step=2"
    GoBack(2, task.keys_digest, "keys").note_granted(folder)
    assert planned_for(resume_step=2)[0] == "step=10"
    assert planned_for(resume_step=2, lr=1e-3)[0] == "step=2"
    with_a_new_secret = Task(task.job, replace(task.request, env={"WANDB_API_KEY": "new"}))
    assert boot.inspect_node(with_a_new_secret).resume_state.name == "step=10"
    with pytest.raises(JobError, match="no-such-checkpoint"):
        planned_for(resume_step=3)


def test_an_export_beside_a_checkpoint_is_not_taken_for_one(folder):
    (folder / "step=2-hf").mkdir()
    save(folder, Retention(1), 2)
    assert [path.name for _, path in whole_checkpoints(folder.parent)] == ["step=2"]
    assert (folder / "step=2-last").exists()


def test_a_benchmark_in_a_runs_folder_says_that_it_does_not_resume(folder):
    def found(**keys):
        job, _ = job_and_request(dir=str(folder.parents[1]), **keys)
        return [finding.code for finding in task_findings.in_its_folder(job)]

    assert found() == []
    save(folder, Retention(1), 2)
    assert (found(lr=1e-4), found(save_every=2)) == (["not-resumed"], [])


def test_an_export_is_no_checkpoint_though_its_name_ends_like_one(folder):
    write(folder, "step=11", 11)
    (export := folder / "step=11-hf-last").mkdir()
    (export / "config.json").write_text("{}")
    assert steps(folder) == [11]


@pytest.mark.parametrize(
    ("latest", "files", "whole"),
    [
        ("2", {}, [2]),
        ("2", {"train_state.pt": "state"}, [2]),
        ("", {"train_state.pt": "state"}, [2]),
        ("4", {"train_state.pt": "state"}, [2]),
        ("4", {"train_state.pt": "state", "run_config.yaml.unfinished": "mod"}, [2]),
        (None, {"train_state.pt": "state", "run_config.yaml": "model: {}"}, [2, 4]),
        ("4", {"train_state.pt": "state", "run_config.yaml": "model: {}"}, [2, 4]),
        ("2", {"train_state.pt": "state", "run_config.yaml": "model: {}"}, [2]),  # the user goes back
        ("1", {"train_state.pt": "state", "run_config.yaml": "model: {}"}, [2, 4]),  # the one that it names is gone
        ("1", {}, [2]),
        ("4", {}, [2, 4]),  # as Megatron-LM saves it
    ],
)
def test_a_checkpoint_of_bridges_is_whole_once_its_last_file_is_written(folder, latest, files, whole):
    for step, contents in ((2, {"train_state.pt": "state", "run_config.yaml": "model: {}"}), (4, files)):
        (checkpoint := folder / f"iter_{step:07}").mkdir()
        for name, text in contents.items():
            (checkpoint / name).write_text(text)
    if latest is not None:
        (folder / "latest_checkpointed_iteration.txt").write_text(latest)
    assert [each.step for each in whole_checkpoints(folder.parent)] == whole
