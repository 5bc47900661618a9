"""What users stored with an earlier release must open in this one. Add files here; never change them."""

import pkgutil
from dataclasses import make_dataclass, replace
from pathlib import Path

import fiddle as fdl
import nemo_run as run
import pytest
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap import JobError, check
from nemo_overlap.node import run_record
from nemo_overlap.node.handoff import JOB_VARIABLE, NODE_VARIABLE, Node, Submission
from nemo_overlap.node.probe import Nearest, Probe
from nemo_overlap.node.run_record import read_resume_state
from nemo_overlap.plan.parsing.files import read_mapping
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import ObservedConfig

FORMAT_1 = Path(__file__).with_name("format_1")


def load(name):
    return ZlibJSONSerializer().deserialize((FORMAT_1 / name).read_text())


def load_on_a_b200(name, monkeypatch):
    folder = FORMAT_1.with_name(name)
    probed = Probe.from_dict(read_mapping(FORMAT_1 / "probe.json", "a probe"))
    monkeypatch.setattr("nemo_overlap.node.boot.probe", lambda: probed)
    monkeypatch.setenv(JOB_VARIABLE, (folder / "job").read_text())
    monkeypatch.setenv(NODE_VARIABLE, "")
    return ZlibJSONSerializer().deserialize((folder / "recipe").read_text())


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
    later = make_dataclass("ObservedConfig", [("added_later", int, 0)], bases=(ObservedConfig,), frozen=True)
    monkeypatch.setattr("nemo_overlap.node.task.ObservedConfig", later)
    submission = Submission.decode(load("executor").env_vars[JOB_VARIABLE])
    assert submission.tasks[0].job.config.added_later == 0
    assert submission.tasks[0].digest == "207dd798a2d4"
    assert Submission.decode(submission.encode()).tasks[0].digest == "207dd798a2d4"


def test_a_node_refuses_a_recipe_that_it_was_not_booted_for(monkeypatch):
    task = Submission.decode(load("executor").env_vars[JOB_VARIABLE]).tasks[0]
    monkeypatch.setenv(NODE_VARIABLE, Node(replace(task, digest="another"), None, {}).encode())
    with pytest.raises(JobError, match="booted for task another"):
        load("recipe")


def test_a_run_record_opens_after_a_setting_is_added(monkeypatch):
    later = replace(Layout.tp, name="added_later", parse=None, default=3)
    monkeypatch.setattr(run_record, "STATE", (*run_record.STATE, later))
    pins = read_resume_state(FORMAT_1).pins
    assert pins.get(later) == 3
    assert Layout.first_stage_layers not in pins  # the run may have had uneven stages, which were not recorded then


def test_a_probe_with_affinity_and_links_opens():
    probed = Probe.from_dict(read_mapping(FORMAT_1.with_name("format_1_with_links") / "probe.json", "a probe"))
    assert probed.nearest == (Nearest((0, 1), (0,)), Nearest((2, 3), (1,)))
    assert (probed.gpu.key, probed.gpu.nvlink_domain) == ("x900", 2)


def test_a_saved_rehearsal_opens():
    assert check(load("rehearsal")).ok


def test_a_run_record_opens():
    kept = read_resume_state(FORMAT_1).pins.by_name
    assert (kept["pp"], kept["seed"], kept["overlap_grad_reduce"]) == (2, 7, True)


def test_a_saved_emulated_rehearsal_opens_and_finds_its_task_by_the_stored_digest(monkeypatch):
    folder = FORMAT_1.with_name("format_1_with_digest")
    monkeypatch.setenv(JOB_VARIABLE, (folder / "job").read_text())
    monkeypatch.setenv(NODE_VARIABLE, "")
    recipe = ZlibJSONSerializer().deserialize((folder / "emulated_rehearsal").read_text())
    assert type(recipe) is run.Partial
    assert check(recipe).settings["tp_comm_overlap"]


def test_a_job_of_format_2_keeps_its_pins_and_their_origins(monkeypatch):
    recipe = load_on_a_b200("format_2", monkeypatch)
    plan = Node.of_this_process().booted_plan()
    assert (type(recipe), plan.gpu, plan.ok) == (run.Partial, "b200", True)
    assert (recipe.trainer.strategy.num_layers_in_last_pipeline_stage, plan.layout.last_stage_layers) == (17, 17)
    assert plan.overlap.bucket_size == 2**26
    set_by_user = {name for name, origin in plan.origins.items() if origin == "user"}
    assert set_by_user == {"pp", "vp", "last_stage_layers", "bucket_size", "log_every_n_steps"}


def test_a_saved_job_keeps_its_schedule_and_what_it_keeps(monkeypatch):
    recipe = load_on_a_b200("format_2_with_schedule", monkeypatch)
    assert (recipe.trainer.max_steps, recipe.optim.config.lr) == (190_735, 3e-5)
    assert type(fdl.build(recipe.optim.lr_scheduler)).__name__ == "WarmupStableDecay"
    assert (recipe.log.ckpt.keep_last, recipe.log.ckpt.keep_every, recipe.log.wandb.project) == (2, 1000, "overlap")


def test_a_job_of_format_2_keeps_the_overrides_that_are_now_keys(monkeypatch):
    recipe = load_on_a_b200("format_2_with_overrides", monkeypatch)
    layout, config = Node.of_this_process().booted_plan().layout, recipe.model.config
    assert (layout.stated_chunks, layout.recompute_modules) == ((8, 9, 8, 7), "moe_act+layernorm")
    assert recipe.trainer.strategy.pipeline_model_parallel_layout == "Et*8|t*9|t*8|t*7L"
    assert set(config.recompute_modules) == {"layernorm", "moe_act"}
    assert (config.moe_grouped_gemm, config.moe_router_fusion) == (True, False)  # each against our default


def test_a_job_of_format_3_keeps_its_levers(monkeypatch):
    recipe = load_on_a_b200("format_3", monkeypatch)
    plan = Node.of_this_process().booted_plan()
    assert (plan.ok, plan.job.precision, plan.layout.stated_chunks) == (True, "fp8_current", (8, 9, 8, 7))
    assert (plan.settings["ep_overlap"], plan.settings["overlap_p2p_comm_warmup_flush"]) == (True, True)
    assert recipe.trainer.strategy.num_distributed_optimizer_instances == 2
    assert recipe.model.config.recompute_modules == ["layernorm"]


def test_a_run_record_of_format_2_opens_with_its_history():
    folder = FORMAT_1.with_name("format_2_with_schedule")
    resumed = read_resume_state(folder, Path("step=4"))
    assert (resumed.pins.by_name["lr"], resumed.progress) == (1e-3, (4, 64, 2048))
    assert run_record.read_record(folder)["history"][1]["changes"]["lr"] == [1e-2, 1e-3]


NAMED_IN_SAVED_JOBS = """graph.late:ResolvedOnNode plan.blend:read_blend plugins.shipping:WithBootStage
    rehearsal.data:CountingData rehearsal.emulated:emulated_accelerator rehearsal.emulated:emulated_layers
    rehearsal.layers:cpu_layer_spec rehearsal.progress:Progress rehearsal.trainer:RehearsalTrainer
    training.callback:CommOverlapCallback training.garbage:CollectTogether training.profiling:Profile
    training.requeue:SaveBeforeStop training.seeding:Seeded training.starting_point:StartingPoint
    training.throughput:Throughput training.timeouts:Timeouts node.boot:main training.folder_lock:LockingLogger
    training.resuming:ResumeByStep training.saving:SaveByStep training.run_status:RunStatus
    training.schedulers:WarmupStableDecay training.synthetic_data:ResumableMockData"""
IMPORTED_BY_RELEASED_EXAMPLES = """plan.findings:JobError plan.findings:raise_errors plan.keys:parse_keys
    plan.recipe:RECIPES report.runs:OUTCOME_FILE report.runs:read_run"""


@pytest.mark.parametrize("path", NAMED_IN_SAVED_JOBS.split() + IMPORTED_BY_RELEASED_EXAMPLES.split())
def test_a_name_that_users_hold_is_still_at_its_path(path):
    assert pkgutil.resolve_name(f"nemo_overlap.{path}")
