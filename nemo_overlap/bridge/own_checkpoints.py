"""Where a config of the user's keeps its run, and what its checkpoint asks of a plan."""

from pathlib import Path
from typing import Any

from nemo_overlap.node.checkpoints import FOLDER, checkpoints_in
from nemo_overlap.node.run_record import read_resume_state
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.resume import ResumeState
from nemo_overlap.plan.rules import nemo_quirks

_ONE_BUCKET = Why("The checkpoint was written without it, and so holds its optimizer state in one bucket.", "default")


def run_folder(checkpoints: str | None) -> Path | None:
    """Returns where the record goes: beside Bridge's usual folder of checkpoints, or else inside the user's."""
    if not checkpoints:
        return None
    path = Path(checkpoints).absolute()
    return path.parent if path.name == FOLDER else path


def resuming(config: Any, request: Request, searches: bool) -> tuple[Request, ResumeState | None]:
    """A checkpoint's optimizer state lies in the buckets of the layout that wrote it."""
    load, folder = config.checkpoint.load, run_folder(config.checkpoint.load)
    loads_optimizer = config.checkpoint.load_optim and not config.checkpoint.finetune
    if not (folder and loads_optimizer and (checkpoints := checkpoints_in(Path(load)))):
        return request, None
    if resumed := read_resume_state(folder, checkpoints[-1].path):
        return request, resumed
    if searches:
        message = f"{load} holds a checkpoint without our record, whose optimizer state binds the layout that wrote it."
        raise JobError(error("cannot-resume", f"{message} Drop layout='auto', or save to another folder."))
    return request.with_fallbacks(_buckets_without_us(config, request)), None


def _buckets_without_us(config: Any, request: Request) -> Pins:
    if not (config.comm_overlap or config.ddp.overlap_grad_reduce):
        off = (OverlapSettings.overlap_grad_reduce, OverlapSettings.overlap_param_gather)
        return Pins.named({each.name: False for each in off}, _ONE_BUCKET)
    size = nemo_quirks.BUCKET_SIZE if config.comm_overlap else config.ddp.bucket_size
    if size is None and OverlapSettings.bucket_size not in request.pins:
        message = (
            f"{config.checkpoint.load} holds a checkpoint that was written with Megatron's own bucket size, which it "
            "must keep. Give it: bucket_size=max(40_000_000, 1_000_000 * DP * CP)."
        )
        raise JobError(error("cannot-resume", message))
    return Pins().pin(OverlapSettings.bucket_size, size, nemo_quirks.BUCKET_SIZE_WHY).without_none()
