"""What users stored with an earlier release must open in this one. Add files here; never change them."""

from dataclasses import make_dataclass, replace
from pathlib import Path

import nemo_run as run
import pytest
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap import JobError, check
from nemo_overlap.node import run_record
from nemo_overlap.node.handoff import JOB_VARIABLE, NODE_VARIABLE, Node, Submission
from nemo_overlap.node.probe import Probe
from nemo_overlap.node.run_record import read_kept
from nemo_overlap.plan.files import read_mapping
from nemo_overlap.plan.job import Knobs

FORMAT_1 = Path(__file__).with_name("format_1")


def load(name):
    return ZlibJSONSerializer().deserialize((FORMAT_1 / name).read_text())


def test_a_saved_job_opens_and_still_resolves_on_a_node(monkeypatch):
    assert check(load("recipe"), gpu="h100").layout.pp == 4
    executor = load("executor")
    assert executor.packager.inner.__fn_or_cls__ is run.GitArchivePackager

    probed = Probe.from_dict(read_mapping(FORMAT_1 / "probe.json", "a probe"))
    monkeypatch.setattr("nemo_overlap.node.boot.probe", lambda: probed)
    monkeypatch.setenv(JOB_VARIABLE, executor.env_vars[JOB_VARIABLE])
    monkeypatch.setenv(NODE_VARIABLE, "")
    recipe = load("recipe")
    assert type(recipe) is run.Partial
    assert recipe.trainer.strategy.tensor_model_parallel_size == 2


def test_a_saved_job_finds_its_task_after_a_field_is_added(monkeypatch):
    later = make_dataclass("Knobs", [("added_later", int, 0)], bases=(Knobs,), frozen=True)
    monkeypatch.setattr("nemo_overlap.node.handoff.Knobs", later)
    submission = Submission.decode(load("executor").env_vars[JOB_VARIABLE])
    assert submission.tasks[0].job.knobs.added_later == 0
    assert submission.tasks[0].digest == "207dd798a2d4"
    assert Submission.decode(submission.encode()).tasks[0].digest == "207dd798a2d4"


def test_a_node_refuses_a_recipe_that_it_was_not_booted_for(monkeypatch):
    task = Submission.decode(load("executor").env_vars[JOB_VARIABLE]).tasks[0]
    monkeypatch.setenv(NODE_VARIABLE, Node(replace(task, digest="another"), None, {}).encode())
    with pytest.raises(JobError, match="booted for task another"):
        load("recipe")


def test_a_run_record_opens_after_a_name_is_added(monkeypatch):
    monkeypatch.setattr(run_record, "LAYOUT_OF_STATE", (*run_record.LAYOUT_OF_STATE, "first_stage_layers"))
    assert read_kept(FORMAT_1)["layout"]["first_stage_layers"] is None


def test_a_saved_rehearsal_opens():
    assert check(load("rehearsal")).ok


def test_a_run_record_opens():
    kept = read_kept(FORMAT_1)
    assert (kept["layout"]["pp"], kept["mathematics"]["seed"], kept["settings"]["overlap_grad_reduce"]) == (2, 7, True)


def test_a_saved_emulated_rehearsal_opens_and_finds_its_task_by_the_stored_digest(monkeypatch):
    folder = FORMAT_1.with_name("format_1_with_digest")
    monkeypatch.setenv(JOB_VARIABLE, (folder / "job").read_text())
    monkeypatch.setenv(NODE_VARIABLE, "")
    recipe = ZlibJSONSerializer().deserialize((folder / "emulated_rehearsal").read_text())
    assert type(recipe) is run.Partial
    assert check(recipe).settings["tp_comm_overlap"]
