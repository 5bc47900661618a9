"""Migrates a task of format 1, in which a value did not carry its origin.

The names here are those of that format, and do not follow later changes to the records.
"""

from nemo_overlap.node.task import Stored, digest_of
from nemo_overlap.plan.records.pins import AS_IN_THE_RECIPE

_UNEVEN_STAGES = {
    "num_layers_in_first_pipeline_stage": "first_stage_layers",
    "num_layers_in_last_pipeline_stage": "last_stage_layers",
    "pipeline_model_parallel_layout": "pipeline_layout",
}
# In one of our recipes, these had a value only where the user had overridden them.
_RECIPE_SETTINGS = (
    *("use_te_rng_tracker", "use_megatron_fsdp", "save_ckpt_format", "init_model_with_meta_device"),
    *("data_parallel_sharding_strategy", "gradient_accumulation_fusion", "average_in_collective"),
    *("cross_entropy_fusion_impl", "use_precision_aware_optimizer", "check_for_nan_in_grad", "log_every_n_steps"),
)
_JOB_FIELD_OF_KEY = {"num_gpus_per_node": "gpus_per_node", "rehearse": "rehearsal", "emulate": "emulated"}


def to_format_2(task: Stored) -> Stored:
    request = dict(task["request"])
    layout = request.pop("layout")
    values = {"strict": request.pop("strict")} | layout | request.pop("settings") | request.pop("context")
    job, whys = None, {}
    if task["job"]:
        job = dict(task["job"])
        config, set_by_user = dict(job.pop("knobs")), job.pop("pinned")
        stages = {new: config.pop(old) for old, new in _UNEVEN_STAGES.items()}
        stages = {name: value for name, value in stages.items() if value is not None}
        # Of a key that is no field of the job, only the name was stored. Its value is in the recipe.
        values = {key: job.get(_JOB_FIELD_OF_KEY.get(key, key)) for key in set_by_user} | values | stages
        if job["recipe"]:
            values |= {name: config[name] for name in _RECIPE_SETTINGS if config[name] is not None}
        if not job["variants"]:
            whys = {name: AS_IN_THE_RECIPE for name in layout | stages if name not in set_by_user}
        model = dict(job["model"])
        model["is_standard_transformer"] = model.pop("plain") and "pipeline_layout" not in stages
        job |= {"model": model, "config": config}
    return {
        "job": job,
        "request": request | {"pins": {"values": values, "whys": whys}},
        "keys": task["keys"],
        "digest": task.get("digest") or digest_of(task),
    }
