"""What a Slurm executor asks for is checked as the recipe is."""

import re
import runpy

import fiddle as fdl
import nemo_run as run
import pytest
from nemo.collections import llm
from nemo.lightning.run import plugins as stock

from nemo_overlap import JobError, PerfEnvPlugin
from nemo_overlap.recipes import llama3_8b_perf, llama3_70b_perf
from tests.support.commands import ROOT
from tests.support.submitting import REAL_DATA, batch_script, set_up, slurm

TORCHRUN = dict(launcher="torchrun")
TEMPLATE = dict(launcher=run.SlurmTemplate(template_inline="numactl {{command}}"))
SHARED_NODE = dict(exclusive=None)
CONTAINER = dict(container_image="image")
OF_THE_RECIPE = ("no-layout", "memory-tight", "tp-overlap-beyond-nvlink")  # at the odd sizes of these executors


def found(executor, **keys):
    """Returns the levels and codes of the warnings and errors that the executor adds, and what they say."""
    recipe = llama3_70b_perf(**{"gpu": "h100"} | keys)
    findings = [f for f in PerfEnvPlugin().preview(recipe, executor).findings if f.level != "note"]
    added = [f for f in findings if f.code not in OF_THE_RECIPE]
    return {(f.level, f.code) for f in added}, " ".join(f.message for f in added)


def test_the_example_has_nothing_to_warn_of():
    executor = fdl.build(runpy.run_path(str(ROOT / "examples/workspace.py"))["cluster"]())
    assert found(executor, **REAL_DATA)[0] == set()


@pytest.mark.parametrize(
    ("executor", "started"),
    [
        (dict(gpus_per_node=8), "#SBATCH --ntasks-per-node=8"),
        (dict(gpus_per_node=8, **TORCHRUN), "--nproc-per-node 8"),
        (dict(ntasks_per_node=1, gpus_per_node=8, torchrun_nproc_per_node=8, **TORCHRUN), "--nproc-per-node 8"),
        (dict(gpus_per_task=8, **TORCHRUN), "--nproc-per-node 8"),
        (dict(gpus_per_task=1, srun_args=["--gpu-bind=none"]), "#SBATCH --ntasks-per-node=8"),
        (dict(nodes=32, segment=16, gpus_per_node=8, srun_args=["--nodes=8", "--ntasks=64"]), "--ntasks=64"),
        (dict(nodes=16, additional_parameters={"gpus": 128}, srun_args=["--nodes=8"]), "--nodes=8"),
        (dict(gpus_per_node=16, srun_args=["--gres=gpu:8"]), "--gres=gpu:8"),
        (dict(ntasks_per_node=1, additional_parameters={"ntasks_per_node": 8}), "#SBATCH --ntasks-per-node=8"),
        (dict(ntasks_per_node=16, srun_args=["-n", "64"]), " -n 64 "),
    ],
)
def test_the_plan_is_for_the_ranks_that_the_script_starts(nemorun_home, executor, started):
    assert found(slurm(**executor))[0] == set()
    assert set_up(llama3_70b_perf(), slurm(**executor)).job.gpus_per_node == 8
    assert started in batch_script(llama3_70b_perf(), slurm(**executor), nemorun_home, [PerfEnvPlugin()])


def test_a_launcher_that_another_plugin_has_set_up_keeps_its_ranks():
    recipe, executor = llama3_70b_perf(), slurm(gpus_per_node=8, **TORCHRUN)
    stock.NsysPlugin(start_step=1, end_step=2).setup(recipe, executor)
    assert (executor.ntasks_per_node, set_up(recipe, executor).job.gpus_per_node) == (1, 8)


@pytest.mark.parametrize(
    ("executor", "finding", "said", "mended"),
    [
        (dict(ntasks_per_node=1, gpus_per_node=8, **TORCHRUN), "error executor-ranks", "ntasks_per_node=8", None),
        (dict(ntasks_per_node=1, gpus_per_node=8), "error executor-ranks", "ntasks_per_node=8", None),
        (dict(ntasks_per_node=1, gres="gpu:h100:8"), "error executor-ranks", "ntasks_per_node=8", None),
        (dict(gpus_per_node=4), "error executor-ranks", "ntasks_per_node=4", None),
        (dict(ntasks_per_node=4, gpus_per_node=8), "warning executor-ranks", "ntasks_per_node=8", None),
        (dict(srun_args=["--ntasks=60"]), "error executor-ranks", "--ntasks=60", dict(srun_args=[])),
        (
            dict(srun_args=["--ntasks-per-node", "8"], **TORCHRUN),
            "error executor-ranks",
            "8 launchers",
            dict(srun_args=[]),
        ),
        (dict(gpus_per_task=1), "error gpu-binding", "gpus_per_task=1", dict(gpus_per_task=None, gpus_per_node=8)),
        (dict(gpus_per_task=1, **TORCHRUN), "error gpu-binding", "gpus_per_task=1", dict(gpus_per_task=None)),
        (dict(srun_args=["--gpu-bind", "closest"]), "error gpu-binding", "--gpu-bind=closest", dict(srun_args=[])),
        (
            dict(additional_parameters={"tres-per-task": "gres/gpu:1"}),
            "error gpu-binding",
            "tres-per-task=gres/gpu:1 in additional_parameters",
            dict(additional_parameters=None),
        ),
        (dict(gpus_per_task=1, **TEMPLATE), "error gpu-binding", "gpus_per_task=1", dict(gpus_per_task=None)),
        (dict(torchrun_nproc_per_node=2), "warning executor-ranks", "no effect", dict(torchrun_nproc_per_node=None)),
        (dict(srun_args=["-c1"]), "warning few-cpus", "Remove that", dict(srun_args=[])),
        (SHARED_NODE | TORCHRUN, "warning few-cpus", "cpus_per_task=32", None),
        (SHARED_NODE, "warning few-cpus", "cpus_per_task=4", None),
        (dict(exclusive="user", cpus_per_gpu=1), "warning few-cpus", "cpus_per_gpu=4", None),
        (dict(mem=None), "warning little-memory", 'mem="0"', dict(mem="0")),
        (dict(mem="16000"), "warning little-memory", 'mem="64G"', dict(mem="64G")),
        (dict(mem=None, mem_per_gpu="2G"), "warning little-memory", "16 GiB", dict(mem_per_gpu=None, mem="0")),
        (dict(segment=3), "error segment", "segment=8", None),
    ],
)
def test_a_bad_allocation_names_its_field_and_the_way_out_works(executor, finding, said, mended):
    codes, messages = found(slurm(**executor))
    assert codes == {tuple(finding.split())}
    assert said in messages
    if mended is None:
        field, value = said.split("=")
        mended = {field: int(value)}
    assert found(slurm(**executor | mended))[0] == set()


def test_a_save_needs_room_on_the_host():
    assert found(slurm(mem="100G"))[0] == set()
    assert found(slurm(mem="100G"), **REAL_DATA)[0] == {("warning", "little-memory")}


@pytest.mark.parametrize(
    ("gpu", "nodes", "segment", "warns"),
    [
        *(("gb200", 32, None, True), ("auto", 32, None, True), ("gb300", 32, 32, True)),
        *(("gb200", 32, 16, False), ("gb200", 16, None, False), ("h100", 32, None, False)),
    ],
)
def test_beyond_one_rack_a_job_needs_a_segment(gpu, nodes, segment, warns):
    codes, messages = found(slurm(nodes=nodes, ntasks_per_node=4, segment=segment), gpu=gpu)
    assert (codes, "segment=16" in messages) == ({("warning", "segment")} if warns else set(), warns)


@pytest.mark.parametrize(
    ("mounts", "code"),
    [
        (["/scratch:/runs:ro"], "dir-read-only"),
        (["/a:/a,/scratch:/runs:rprivate+ro"], "dir-read-only"),
        (["/scratch:/runs", "/old:/runs/llama3_70b_perf:ro"], "dir-read-only"),
        (["/$nemo_run/runs:/runs"], "dir-not-kept"),
        (["/:/:ro", "/scratch:/runs"], None),
        (["/runs"], None),
    ],
)
def test_the_runs_folder_must_be_writable_and_stay(mounts, code):
    codes, _ = found(slurm(container_mounts=mounts, **CONTAINER), **REAL_DATA)
    assert codes == ({("error", code)} if code else set())


def test_mounts_in_srun_args_count():
    executor = slurm(srun_args=["--container-image=image", "--container-mounts=/runs:/runs:ro"])
    assert found(executor, **REAL_DATA)[0] == {("error", "dir-read-only")}


@pytest.mark.parametrize(
    ("executor", "finding"),
    [
        (TORCHRUN, ("warning", "save-cut-short")),
        (dict(launcher="ft"), ("error", "cannot-requeue")),
        (dict(launcher="ft", retries=2), ("warning", "cannot-requeue")),
    ],
)
def test_a_launcher_that_spoils_a_requeue_matters_only_to_a_job_that_saves(executor, finding):
    assert found(slurm(**executor), **REAL_DATA)[0] == {finding}
    assert found(slurm(**executor))[0] == set()


def test_nemos_fault_tolerance_plugin_is_the_way_out(capsys):
    recipe, executor = llama3_70b_perf(**REAL_DATA), slurm(launcher="ft")
    stock.FaultTolerancePlugin().setup(recipe, executor)
    assert set_up(recipe, executor).job.gpus_per_node == 8
    assert "cannot-requeue" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("executor", "retries", "code"),
    [({}, 0, "cannot-requeue"), (dict(ntasks_per_node=4, torchrun_nproc_per_node=8), 2, "executor-size")],
)
def test_a_launcher_that_a_later_plugin_sets_is_checked_too(nemorun_home, executor, retries, code):
    plugins = [PerfEnvPlugin(), stock.FaultTolerancePlugin(num_job_retries_on_failure=retries)]
    with pytest.raises(JobError, match=code):
        batch_script(llama3_8b_perf(gpu="h100", **REAL_DATA), slurm(**executor), nemorun_home, plugins)


def test_a_script_is_only_warned(capsys):
    set_up(run.Script(inline="true"), slurm(ntasks_per_node=1, gpus_per_node=8, mem=None, **SHARED_NODE | TORCHRUN))
    assert set(re.findall(r"warning \[(.*?)\]", capsys.readouterr().err)) == {
        "executor-ranks",
        "few-cpus",
        "little-memory",
    }
    set_up(run.Script(inline="torchrun"), slurm(ntasks_per_node=1, gpus_per_node=8))
    assert capsys.readouterr().err == ""


def test_the_variables_of_a_groups_second_executor_are_quoted_once(nemorun_home):
    with run.Experiment("test") as experiment:
        scripts, executors = [run.Script(inline="true") for _ in "ab"], [slurm(), slurm(env_vars={"TEXT": "a b"})]
        experiment.add(scripts, executors, name="test", plugins=[PerfEnvPlugin()])
        assert experiment.jobs[0].executors.resource_group[1].env_vars["TEXT"] == "'a b'"


def test_each_part_of_a_heterogeneous_job_has_its_own_size(nemorun_home):
    executors = [slurm(heterogeneous=True), slurm(heterogeneous=True, nodes=2, ntasks_per_node=4)]
    with run.Experiment("test") as experiment:
        experiment.add([llama3_70b_perf(), llama3_8b_perf()], executors, name="test", plugins=[PerfEnvPlugin()])
        sizes = [(task.trainer.num_nodes, task.trainer.devices) for task in experiment.jobs[0].tasks]
    assert sizes == [(8, 8), (2, 4)]


def test_a_stock_recipe_is_checked_too():
    plan = PerfEnvPlugin().preview(llm.llama3_8b.pretrain_recipe(), slurm(nodes=1, gpus_per_task=1))
    assert "gpu-binding" in [finding.code for finding in plan.findings]


@pytest.mark.parametrize("image", [CONTAINER, dict(srun_args=["--container-image=image"])], ids=["field", "flag"])
def test_the_users_variables_beat_the_images_but_for_one_that_extends_itself(nemorun_home, capsys, image):
    executor = slurm(env_vars={"nccl_debug": "INFO", "PATH": "/opt/bin:$PATH"}, **image)
    script = batch_script(run.Script(inline="true", env={"OWN": "1"}), executor, nemorun_home, [PerfEnvPlugin()])
    [listed] = re.findall(r"--container-env[= ](\S+)", script)
    assert {"NCCL_DEBUG", "OWN", "PATH"} & set(listed.split(",")) == {"NCCL_DEBUG", "OWN"}
    assert "warning [variable-extends-host] Your value of PATH " in capsys.readouterr().err
