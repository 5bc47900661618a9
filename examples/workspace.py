"""An executor for the `nemo` command. Copy this file to the top of your project's git repository, and run

nemo llm pretrain --factory llama3_70b_perf -y run.executor=cluster run.executor.nodes=16
"""

import nemo_run as run


@run.cli.factory
def cluster() -> run.Config[run.SlurmExecutor]:
    return run.Config(
        run.SlurmExecutor,
        account="research",
        nodes=8,
        ntasks_per_node=8,  # one rank for each GPU
        gpus_per_node=8,
        exclusive=True,  # all of each node's CPUs
        mem="0",  # and all of its memory
        time="04:00:00",
        # NVIDIA's nvidia/nemo:25.11, imported from its NGC registry as in docs/launching.md.
        container_image="/images/nemo-25.11.sqsh",
        container_mounts=["/data:/data", "/runs:/runs"],
        srun_args=["--mpi=pmix", "--no-container-mount-home"],
    )
