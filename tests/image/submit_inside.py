"""Run in the image's environment: the `nemo` command, and a script that writes a Slurm job."""

import sys

import nemo_run as run
from nemo_run.cli.api import create_cli

from nemo_overlap import JobError, PerfEnvPlugin
from nemo_overlap.recipes import llama3_70b_perf


def write_job(name, image):
    size = dict(nodes=8, ntasks_per_node=8)
    executor = run.SlurmExecutor(account="test", container_image=image, packager=run.Packager(), **size)
    with run.Experiment(name, executor=executor) as experiment:
        experiment.add(llama3_70b_perf(), name=name, plugins=[PerfEnvPlugin()])
        experiment.dryrun(log=False, delete_exp_dir=False)


if __name__ == "__main__":
    write_job("contained", "nvidia/nemo:25.11")
    try:
        write_job("bare", None)
    except JobError as problem:
        print(problem, flush=True)
    create_cli()(sys.argv[1:])
