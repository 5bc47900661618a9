"""Submits llama3_70b_perf to Slurm, from a login node or, with --host, from a laptop.

python examples/slurm_experiment.py --account research --image /images/nemo-25.11.sqsh
python examples/slurm_experiment.py --account research --host login1 --user me --job-dir /scratch/me/jobs

The image is nvidia/nemo:25.11, imported from NVIDIA's NGC registry as in docs/launching.md.
"""

import argparse
import sys

import nemo_run as run

from nemo_overlap import PerfEnvPlugin
from nemo_overlap.recipes import llama3_70b_perf


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--account", required=True)
    parser.add_argument("--nodes", type=int, default=8)
    for option in ("--image", "--host", "--user", "--job-dir", "--identity"):
        parser.add_argument(option)
    parser.add_argument("--port", type=int)
    options = parser.parse_args()

    tunnel = run.LocalTunnel(job_dir="")
    if options.host:
        login = {key: getattr(options, key) for key in ("host", "user", "port", "identity", "job_dir")}
        tunnel = run.SSHTunnel(**login)
    executor = run.SlurmExecutor(
        account=options.account,
        nodes=options.nodes,
        ntasks_per_node=8,
        gpus_per_node=8,
        exclusive=True,  # all of each node's CPUs
        mem="0",  # and all of its memory
        time="00:30:00",
        container_image=options.image,
        srun_args=["--mpi=pmix", *(["--no-container-mount-home"] if options.image else [])],
        tunnel=tunnel,
        packager=run.Packager(),  # no code of your own to ship
    )
    with run.Experiment("llama3_70b", executor=executor) as experiment:
        experiment.add(llama3_70b_perf(), name="pretrain", plugins=[PerfEnvPlugin()], tail_logs=True)
        experiment.run()
    sys.exit(str(experiment.jobs[0].state) != "SUCCEEDED")  # NeMo-Run itself raises nothing for a failed job


# Every rank runs this file's top level again.
if __name__ == "__main__":
    main()
