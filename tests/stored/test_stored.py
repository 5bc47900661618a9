"""What users stored with an earlier release must open in this one. Add files here; never change them."""

from pathlib import Path

import nemo_run as run
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap import check
from nemo_overlap.node.handoff import JOB_VARIABLE, NODE_VARIABLE
from nemo_overlap.node.probe import Probe
from nemo_overlap.node.run_record import read_kept
from nemo_overlap.plan.files import read_mapping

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


def test_a_saved_rehearsal_opens():
    assert check(load("rehearsal")).ok


def test_a_run_record_opens():
    kept = read_kept(FORMAT_1)
    assert (kept["layout"]["pp"], kept["mathematics"]["seed"], kept["settings"]["overlap_grad_reduce"]) == (2, 7, True)
