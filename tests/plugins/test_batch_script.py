"""NeMo-Run's batch script with our lines, run in bash. Slurm's commands answer as a real cluster's can."""

import os
import stat
import subprocess

import nemo_run as run
import pytest
from nemo.collections import llm
from nemo.lightning.run import plugins as stock

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.recipes import llama3_8b_perf
from nemo_overlap.run_files import DEADLINE_VARIABLE, REQUEUE_MARKER_VARIABLE
from tests.support.submitting import REAL_DATA, batch_script, set_up, slurm

SECRET = "hf_0123456789"
COMMANDS = {
    "srun": f"""case "$*" in *overlap_boot*) env -0 > "$HERE/env"; [ "$SAVES" ] && touch "${REQUEUE_MARKER_VARIABLE}"
        exit "${{STATUS:-0}}";; esac""",
    "scontrol": '[ "$1" = requeue ] && echo "$2" >> "$HERE/requeued"; true',
    "sleep": "true",
    # It fails BUSY times, and then prints a line for another part of the job before this one's.
    "squeue": """echo >> "$HERE/asked"; [ "$(wc -l < "$HERE/asked")" -le "${BUSY:-0}" ] && exit 1
        case "$*" in *%e*) printf '8 111\\n7 222\\n';; *) printf '8 PENDING\\n7 %s\\n' "${STATE:-RUNNING}";; esac""",
}


class Script:
    def __init__(self, home, plugins=(), **executor):
        self.folder, recipe = home.parent / "node", llama3_8b_perf(gpu="h100", **REAL_DATA)
        self.folder.mkdir()
        for name, body in COMMANDS.items():
            (self.folder / name).write_text(f"#!/bin/bash\n{body}\n")
            (self.folder / name).chmod(0o755)
        text = batch_script(recipe, slurm(nodes=1, **executor), home, [PerfEnvPlugin(), *plugins])
        (self.folder / "job.sh").write_text(text)
        [self.experiment] = home.glob("experiments/*/*")

    def run(self, attempt=0, **env):
        """Returns the jobs that were requeued."""
        for name in ("requeued", "asked"):
            (self.folder / name).write_text("")
        env |= dict(PATH=f"{self.folder}:{os.defpath}", HERE=self.folder, SLURM_JOB_ID=7, SLURM_RESTART_COUNT=attempt)
        self.done = subprocess.run(
            ["bash", self.folder / "job.sh"], env={k: str(v) for k, v in env.items()}, capture_output=True, text=True
        )
        self.env = dict(entry.split("=", 1) for entry in (self.folder / "env").read_text().split("\0") if entry)
        return (self.folder / "requeued").read_text().split()


def test_the_deadline_and_the_state_are_those_of_this_job(nemorun_home):
    script = Script(nemorun_home)
    assert (script.run(SAVES=1), script.env[DEADLINE_VARIABLE]) == (["7"], "222")
    assert (script.run(1, SLURM_JOB_END_TIME=333), script.env[DEADLINE_VARIABLE]) == ([], "333")
    assert (script.run(2, SAVES=1, BUSY=3), script.env[DEADLINE_VARIABLE]) == (["7"], "222")
    assert script.run(3, SAVES=1, SLURM_ARRAY_JOB_ID=7, SLURM_ARRAY_TASK_ID=2) == ["7_2"]  # and not the whole array
    assert script.run(4, SAVES=1, STATE="COMPLETING") == []
    assert script.run(5, SAVES=1, BUSY=99) == []
    assert "To go on: scontrol requeue 7" in script.done.stdout


def test_our_own_requeues_use_up_no_retries(nemorun_home):
    script = Script(nemorun_home, retries=2)
    saves, fails = dict(SAVES=1), dict(STATUS=3)
    attempts = [script.run(attempt, **env) for attempt, env in enumerate([fails, saves, saves, fails, fails])]
    assert attempts == [["7"], ["7"], ["7"], ["7"], []]
    assert script.done.returncode == 3


def test_a_job_folder_with_a_space_is_warned_of_and_keeps_its_marker_whole(nemorun_home, capsys):
    executor = slurm(nodes=1)
    executor.assign("1", str(nemorun_home / "a b"), "test", "test")
    executor.tunnel.job_dir = executor.experiment_dir
    set_up(llama3_8b_perf(**REAL_DATA), executor)
    assert "warning [job-folder]" in capsys.readouterr().err
    lines = executor.setup_lines.replace("/nemo_run", executor.job_dir)  # as NeMo-Run does without a container
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": "1"}
    done = subprocess.run(
        ["bash", "-c", f'{lines}\necho "${REQUEUE_MARKER_VARIABLE}"'], env=env, capture_output=True, text=True
    )
    assert done.stdout == f"{executor.job_dir}/requeue-7-0\n"


def test_only_a_path_that_starts_in_the_jobs_folder_is_rewritten(nemorun_home):
    texts = {"INSIDE": "/data/nemo_run/x", "LONGER": "/nemo_runs a/nemo_run"}
    script = Script(nemorun_home, env_vars=texts | {"MEANT": "/a b:/nemo_run/code"})
    script.run()
    assert {name: script.env[name] for name in texts} == texts
    assert script.env["MEANT"] == f"/a b:{script.experiment}/test/code"


def others_may_enter(folder):
    return bool(folder.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO))


@pytest.fixture
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.usefixtures("_usual_umask")
class TestSecrets:
    def test_they_reach_the_job_but_neither_the_log_nor_other_users(self, nemorun_home, capsys):
        script = Script(nemorun_home, env_vars={"HF_TOKEN": SECRET}, setup_lines=f"export OTHER={SECRET}")
        script.run()
        assert script.env["HF_TOKEN"] == script.env["OTHER"] == SECRET
        assert SECRET not in script.done.stdout + script.done.stderr + "".join(capsys.readouterr())
        assert "+ srun --output" in script.done.stderr  # the rest is still traced
        holding = [file for file in nemorun_home.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
        assert {file.is_relative_to(script.experiment) for file in holding} == {True}
        assert not others_may_enter(script.experiment)

    def test_so_does_one_that_a_later_plugin_adds(self, nemorun_home, monkeypatch):
        monkeypatch.setenv("WANDB_API_KEY", SECRET)
        script = Script(nemorun_home, [stock.WandbPlugin(name="test", logger_fn=wandb_logger)])
        script.run()
        assert (script.env["WANDB_API_KEY"], SECRET in script.done.stderr) == (SECRET, False)
        assert not others_may_enter(script.experiment)

    @pytest.mark.parametrize(
        ("script_env", "executor", "closed"),
        [
            ({"HF_TOKEN": SECRET}, {}, True),
            ({}, dict(setup_lines=f"export HF_TOKEN='{SECRET}'"), True),
            ({}, dict(setup_lines="export HF_TOKEN=$(cat ~/token)"), False),
            ({}, dict(env_vars={"TOKENIZERS_PARALLELISM": "1", "PYTHONPATH": "/a", "NCCL_IB_PKEY": "1"}), False),
        ],
    )
    def test_the_folder_is_closed_wherever_one_is_written_out_and_only_then(
        self, nemorun_home, script_env, executor, closed
    ):
        batch_script(run.Script(inline="true", env=script_env), slurm(**executor), nemorun_home, [PerfEnvPlugin()])
        [experiment] = nemorun_home.glob("experiments/*/*")
        assert others_may_enter(experiment) != closed

    def test_also_when_only_the_second_job_of_a_name_has_one(self, nemorun_home):
        with run.Experiment("test") as experiment:
            for env in ({}, {"HF_TOKEN": SECRET}):
                experiment.add(run.Script(inline="true"), slurm(env_vars=env), name="same", plugins=[PerfEnvPlugin()])
            experiment.dryrun(log=False, delete_exp_dir=False)
        assert [others_may_enter(folder) for folder in nemorun_home.glob("experiments/*/*")] == [False]

    def test_where_the_folder_cannot_be_closed_the_user_is_told(self, capsys):
        env = {"DATABASE": "postgres://me:word@localhost/runs"}
        set_up(llama3_8b_perf(), run.LocalExecutor(env_vars=dict(env)))
        assert "warning [secret-stored] NeMo-Run stores DATABASE " in capsys.readouterr().err
        os.umask(0o077)
        set_up(llama3_8b_perf(), run.LocalExecutor(env_vars=dict(env)))
        assert "secret-stored" not in capsys.readouterr().err


def wandb_logger(name):
    return llm.recipes.log.default.wandb_logger(project="test", name=name)


def test_the_summary_is_one_more_step_in_the_jobs_container_before_any_requeue(nemorun_home):
    script = Script(nemorun_home, retries=1, container_image="/images/nemo.sqsh", container_mounts=["/runs:/runs"])
    for name in ("srun", "scontrol"):
        noted = f'#!/bin/bash\necho {name} "$@" >> "$HERE/calls"\n{COMMANDS[name]}\n'
        (script.folder / name).write_text(noted)
    script.run(STATUS=3)
    job, summary, requeue = (script.folder / "calls").read_text().splitlines()[-3:]
    options, command = job.split(" python /nemo_run/overlap_boot ")
    assert "--container-image /images/nemo.sqsh" in options
    assert summary.startswith(f"{options} --nodes=1 --ntasks=1 ")
    assert " python /nemo_run/overlap_boot/closing.py " in summary
    assert summary.endswith(f" 3 python /nemo_run/overlap_boot {command}")
    assert (requeue, script.done.returncode) == ("scontrol requeue 7", 3)
    assert "the log has no summary" in script.done.stdout  # this srun fails it too
