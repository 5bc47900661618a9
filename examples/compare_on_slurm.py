"""Trains one recipe three times on Slurm, and prints one table. Run it on the login node:

    python examples/compare_on_slurm.py llama3_70b_perf gpu=h100 num_nodes=8 \\
        --account ACCOUNT --partition PARTITION --image /images/nemo-25.11.sqsh --dir /shared/compare

The image is nvidia/nemo:25.11, imported from NVIDIA's NGC registry as in docs/launching.md.

The jobs share the model, the layout, the synthetic data and the plugin, and differ in their callback:

    off     NeMo's, with every overlap turned off
    stock   NeMo's with its defaults, and TP overlap where the layout allows it
    ours    CommOverlapCallback

This has run on CPU ranks only (with rehearse=True), never on a GPU.
"""

import argparse
import sys
from pathlib import Path

import nemo_run as run
from nemo.collections import llm  # noqa: F401 (NeMo's callback cannot be imported before it)
from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback

from nemo_overlap import CommOverlapCallback, PerfEnvPlugin, check, recipes
from nemo_overlap.plan.findings import JobError, raise_errors
from nemo_overlap.plan.keys import parse_keys
from nemo_overlap.recipes import RECIPES
from nemo_overlap.report.runs import OUTCOME_FILE, read_run

VARIANTS = ("off", "stock", "ours")
NO_OVERLAP = dict(
    tp_comm_overlap=False, overlap_grad_reduce=False, overlap_param_gather=False, align_param_gather=False
)


def recipe_for(variant, factory, keys):
    recipe = factory(**keys | {"name": variant})
    plan = check(recipe)
    raise_errors(plan.findings)
    if variant == "ours":
        return recipe
    arguments = {"tp_comm_overlap": plan.settings["tp_comm_overlap"]}
    if variant == "off":
        arguments = NO_OVERLAP | {"overlap_p2p_comm": False, "batch_p2p_comm": plan.layout.pp > 1}
        if plan.layout.pp == 2:  # two stages cannot interleave without overlap
            recipe.trainer.strategy.virtual_pipeline_model_parallel_size = None
    stock = run.Config(MegatronCommOverlapCallback, **arguments)
    callbacks = recipe.trainer.callbacks
    recipe.trainer.callbacks = [stock if each.__fn_or_cls__ is CommOverlapCallback else each for each in callbacks]
    return recipe


def executor_for(recipe, options):
    gpus = recipe.trainer.devices
    return run.SlurmExecutor(
        account=options.account,
        partition=options.partition,
        time=options.time,
        nodes=recipe.trainer.num_nodes,
        ntasks_per_node=gpus,
        gpus_per_node=gpus,
        exclusive=True,
        mem="0",
        container_image=options.image,
        container_mounts=[f"{options.dir}:{options.dir}"] if options.image else [],
        srun_args=["--mpi=pmix", *(["--no-container-mount-home"] if options.image else [])],
        packager=run.Packager(),
        poll_estimated_start_time=False,
    )


def submit_and_wait(options, keys):
    factory = getattr(recipes, options.recipe)
    jobs = {variant: recipe_for(variant, factory, keys) for variant in VARIANTS}
    options.dir.mkdir(parents=True, exist_ok=True)
    with run.Experiment("compare_overlap") as experiment:
        for variant, recipe in jobs.items():
            experiment.add(recipe, executor_for(recipe, options), name=variant, plugins=[PerfEnvPlugin()])
        experiment.run()


def print_table(folder):
    """Returns whether every job has a result."""
    outcomes = {}
    for variant in VARIANTS:
        found = sorted((folder / variant).rglob(OUTCOME_FILE))
        outcomes[variant] = read_run(found[-1].parent)[0].outcome if found else None
    print(f"{'':6}{'device':>8}{'step, s':>10}{'tokens/s/GPU':>14}{'MFU':>8}{'step / stock':>14}")
    for variant, outcome in outcomes.items():
        if outcome is None:
            print(f"{variant:6}  no result: the job failed or has not ended. Its log is in NeMo-Run's folder.")
            continue
        mfu = f"{outcome.mfu:.1%}" if outcome.mfu else "-"
        ratio = f"{outcome.step_s / outcomes['stock'].step_s:.2f}" if outcomes["stock"] else "-"
        print(
            f"{variant:6}{outcome.gpu:>8}{outcome.step_s:10.3f}{outcome.tokens_per_s_per_gpu:14,.0f}{mfu:>8}{ratio:>14}"
        )
    return all(outcomes.values())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=sorted(RECIPES), metavar="RECIPE", help="from `nemo-overlap list`")
    parser.add_argument("keys", nargs="*", metavar="key=value", help="the factory's keys; gpu= is required")
    parser.add_argument("--dir", required=True, type=lambda path: Path(path).absolute(), help="a new, shared folder")
    parser.add_argument("--account", required=True)
    parser.add_argument("--partition")
    parser.add_argument("--image", help="a copy of nvidia/nemo:25.11; without one, the nodes use this environment")
    parser.add_argument("--time", default="00:30:00", help="the limit of each job (default: %(default)s)")
    parser.add_argument("--table-only", action="store_true", help="submit nothing; read what is in --dir")
    options = parser.parse_intermixed_args(argv)
    if not options.table_only:
        if used := [variant for variant in VARIANTS if (options.dir / variant).exists()]:
            parser.error(f"{options.dir / used[0]} exists. Choose a new --dir, or add --table-only.")
        try:
            keys = parse_keys(word.partition("=")[::2] for word in options.keys) | {"dir": str(options.dir)}
            if keys.get("gpu", "auto") == "auto" and not keys.get("rehearse"):
                parser.error("Name the GPU, as in gpu=h100: NeMo's callback cannot choose a layout on the node.")
            submit_and_wait(options, keys)
        except JobError as problem:
            parser.error(str(problem))
    return 0 if print_table(options.dir) else 1


if __name__ == "__main__":
    sys.exit(main())
