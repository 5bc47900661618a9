"""Sets how one of our recipes saves and resumes."""

from typing import Any

import fiddle as fdl
import nemo_run as run
from nemo import lightning as nl

from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.run_options import RunOptions


def set_checkpoints(graph: Any, job: Job, options: RunOptions) -> None:
    validates = not (job.synthetic_data or job.rehearsal)
    if job.saves:
        graph.log.ckpt.save_optim_on_train_end = True  # so that a finished run can be extended
        if options.save_every:
            fdl.assign(graph.log.ckpt, every_n_train_steps=options.save_every, train_time_interval=None)
        if not validates:  # there is no loss to rank checkpoints by, so only the last is kept
            fdl.assign(graph.log.ckpt, monitor=None, save_top_k=0, filename="{step}")
    else:  # a benchmark must neither resume from a real run's checkpoint, nor leave one for it
        graph.log.ckpt = None
        graph.trainer.enable_checkpointing = False
        graph.resume.resume_if_exists = False
    if options.restore_from:
        graph.resume.restore_config = run.Config(nl.RestoreConfig, path=options.restore_from)
