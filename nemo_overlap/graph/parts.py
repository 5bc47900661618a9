"""The parts of a recipe that keys decide. Our factories are built of them, and `with_overlap` puts them in."""

from pathlib import PurePosixPath
from typing import Any

import fiddle as fdl
import nemo_run as run
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers import AutoTokenizer, SentencePieceTokenizer
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer
from nemo.collections.llm.recipes.log.default import wandb_logger
from nemo.collections.llm.recipes.precision import mixed_precision

from nemo_overlap.mcore.record import wandb_id
from nemo_overlap.plan.blend import is_blend_file, prefix_of, read_blend
from nemo_overlap.plan.records.hardware import Precision
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.rules.nemo_quirks import RUNS_FOLDER
from nemo_overlap.training.synthetic_data import ResumableMockData
from nemo_overlap.training.tokenizer_files import has_weights, without_weights

OPTIMIZER_PRECISION: dict[Precision, str] = {"fp16": "16-mixed", "fp32": "32"}
_PRECISION_PLUGINS: dict[Precision, Any] = {
    "bf16": mixed_precision.bf16_mixed,
    "fp16": mixed_precision.fp16_mixed,
    "fp8": mixed_precision.bf16_with_fp8_mixed,
    "fp8_current": mixed_precision.bf16_with_fp8_current_scaling_mixed,
    "fp8_block": mixed_precision.bf16_with_fp8_subchannel_scaling_mixed,
    "mxfp8": mixed_precision.bf16_with_mxfp8_mixed,
    "nvfp4": mixed_precision.bf16_mixed,
}


def set_model_options(config: Any, job: Job, options: RunOptions) -> None:
    if options.token_dropping:
        fdl.assign(config, moe_expert_capacity_factor=1.0, moe_pad_expert_input_to_capacity=True)
    if job.deterministic:
        fdl.assign(config, deterministic_mode=True, cross_entropy_loss_fusion=False)


def wandb_logger_for(job: Job, project: str, name: str) -> Any:
    logger = wandb_logger(project=project, name=name)
    logger.save_dir = name  # NeMo puts `dir` before it
    if job.saves:  # each requeue continues the same W&B run
        logger.id = wandb_id(job)
    return logger


def precision_plugin(job: Job) -> Any:
    if job.precision == "fp32":
        return run.Config(nl.MegatronMixedPrecision, precision="32")
    plugin = _PRECISION_PLUGINS[job.precision]()
    plugin.grad_reduce_in_fp32 = job.grad_reduce_in_fp32
    if job.precision == "mxfp8":  # with these, NeMo would never copy the updated weights back
        plugin.reuse_grad_buf_for_mxfp8_param_ag = False
        plugin.fp8_param_gather = False
    if job.precision == "nvfp4":  # NeMo has no preset
        fdl.assign(plugin, fp4="e2m1", fp4_recipe="nvfp4")
    return plugin


def data_module(job: Job, options: RunOptions, tokenizer: Any) -> Any:
    if (path := options.data_path) is None:
        mock = ResumableMockData if job.saves else llm.MockDataModule
        return run.Config(mock, seq_length=job.seq_length, tokenizer=tokenizer)
    paths = run.Config(read_blend, path=path) if is_blend_file(path) else [prefix_of(path)]
    # By default the index goes beside the data, which is often read-only.
    index = str(PurePosixPath(options.dir or RUNS_FOLDER, "data_index"))
    return run.Config(
        llm.PreTrainingDataModule,
        paths=paths,
        seed=options.seed,
        seq_length=job.seq_length,
        tokenizer=tokenizer,
        index_mapping_dir=index,
    )


def tokenizer_for(job: Job, source: str | None) -> Any:
    if source is None:
        return run.Config(NullTokenizer, vocab_size=job.model.vocab - 1)  # it adds an end-of-document token
    if source.endswith(".model"):
        return run.Config(SentencePieceTokenizer, model_path=source)
    files = run.Config(without_weights, source) if has_weights(source) else source
    return run.Config(AutoTokenizer, pretrained_model_name=files)
