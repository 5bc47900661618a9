"""Migrates a task of format 2, in which the levers for speed were fields of the job's config, and no keys.

The names here are those of that format, and do not follow later changes to the records.
"""

from nemo_overlap.node.task import Stored
from nemo_overlap.plan.parsing.pipeline_split import pipeline_split
from nemo_overlap.plan.parsing.recompute_modules import recompute_modules
from nemo_overlap.plan.records.pins import Why

_AS_SUBMITTED = Why("As the job was submitted.", "default")
_PRECISIONS = {"tensorwise": "fp8_current", "blockwise": "fp8_block"}  # by fp8_recipe; both were called fp8


def to_format_3(task: Stored) -> Stored:
    """A job that is already queued keeps even stages, as it was checked."""
    if not task["job"]:
        return task
    job, pins = dict(task["job"]), task["request"]["pins"]
    config, values, whys = dict(job["config"]), dict(pins["values"]), dict(pins["whys"])
    whys.pop("pipeline_layout", None)
    levers = {
        "pipeline_split": pipeline_split(values.pop("pipeline_layout", None) or "even"),
        "optimizer_instances": config.pop("num_distributed_optimizer_instances", None) or 1,
    }
    if config.pop("overlap_p2p_comm_warmup_flush", None):
        levers["overlap_p2p_comm_warmup_flush"] = True
    modules = config.pop("recompute_modules", None)
    if modules and values.get("recompute") == "selective":
        levers["recompute_modules"] = recompute_modules(modules)
    if job.get("precision") == "fp8":
        job["precision"] = _PRECISIONS.get(config.get("fp8_recipe") or "", "fp8")
    elif config.get("fp4"):
        job["precision"] = "nvfp4"
    pins = {"values": values | levers, "whys": whys | dict.fromkeys(levers, _AS_SUBMITTED)}
    return task | {"job": job | {"config": config}, "request": task["request"] | {"pins": pins}}
