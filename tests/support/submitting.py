"""Submission, as far as it goes without a cluster."""

import nemo_run as run

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.node.handoff import JOB_VARIABLE, Submission

REAL_DATA = dict(data_path="/data/web", tokenizer="/models/llama", dir="/runs")


def slurm(**arguments):
    usual = dict(account="a", nodes=8, ntasks_per_node=8, exclusive=True, mem="0", time="4:00:00")
    return run.SlurmExecutor(**usual | {"packager": run.Packager()} | arguments)


def set_up(recipe, executor, plugin=None):
    (plugin or PerfEnvPlugin()).setup(recipe, executor)
    return Submission.decode(executor.env_vars[JOB_VARIABLE]).tasks[-1]


def batch_script(task, executor, home, plugins):
    with run.Experiment("test", executor=executor) as experiment:
        experiment.add(task, name="test", plugins=plugins)
        experiment.dryrun(log=False, delete_exp_dir=False)
    return next(home.rglob("*_sbatch.sh")).read_text()
