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
        ntasks_per_node=8,
        gpus_per_node=8,
        time="04:00:00",
        launcher="torchrun",
        # NVIDIA's nvidia/nemo:25.11, imported from its NGC registry as in docs/launching.md:
        # container_image="/images/nemo-25.11.sqsh",
        # container_mounts=["/data:/data", "/runs:/runs"],
    )
