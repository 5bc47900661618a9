"""Builds the ConfigContainer of one of our recipes."""

import math
from pathlib import Path
from typing import Any

import torch
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.training import config as bridge
from megatron.core.activations import squared_relu
from megatron.core.datasets.utils import get_blend_from_list

from nemo_overlap.bridge.architectures import model_fields
from nemo_overlap.bridge.configs import write_plan, write_precision
from nemo_overlap.bridge.job import recipe_of
from nemo_overlap.node.checkpoints import FOLDER
from nemo_overlap.plan.blend import is_blend_file, prefix_of, read_blend
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.schedule import Schedule
from nemo_overlap.plan.rules.nemo_quirks import RUNS_FOLDER

_ACTIVATIONS = {"silu": torch.nn.functional.silu, "squared_relu": squared_relu}
_DECAY_STYLES = {"cosine": "cosine", "constant": "constant", "wsd": "WSD"}
_SAVE_EVERY_S, _SAVE_EVERY_STEPS = 900, 100  # Bridge saves only by steps; the latter is for a job without an estimate
_VALIDATION_BATCHES = 32
_SPLITS = ("train", "validation", "test")


def run_folder(job: Job, options: RunOptions) -> Path:
    return Path(job.run_dir or Path(RUNS_FOLDER, options.name or job.recipe)).absolute()


def config_for(plan: Plan, options: RunOptions) -> Any:
    """The optimizer, the data's split and the other figures are those of the same recipe under NeMo."""
    job, schedule, folder = plan.job, plan.schedule, run_folder(plan.job, options)
    validates = bool(schedule.validate_every)
    config = bridge.ConfigContainer(
        model=_model(job, options),
        train=bridge.TrainingConfig(
            train_iters=schedule.max_steps,
            global_batch_size=job.global_batch_size,
            micro_batch_size=plan.layout.micro_batch_size,
            manual_gc=True,
            manual_gc_interval=100,
            exit_signal_handler=job.saves,
            exit_signal_handler_for_dataloader=job.saves,
        ),
        validation=bridge.ValidationConfig(
            eval_interval=schedule.validate_every or schedule.max_steps, eval_iters=_VALIDATION_BATCHES * validates
        ),
        optimizer=bridge.OptimizerConfig(
            lr=schedule.lr,
            min_lr=schedule.min_lr,
            weight_decay=schedule.weight_decay,
            adam_beta1=0.9,
            adam_beta2=0.95,
            adam_eps=1e-5,
            clip_grad=1.0,
            use_distributed_optimizer=True,
        ),
        scheduler=_scheduler(schedule),
        ddp=bridge.DistributedDataParallelConfig(use_distributed_optimizer=True),
        dataset=_dataset(job, options, validates),
        tokenizer=_tokenizer(job, options.tokenizer),
        checkpoint=_checkpoint(plan, options, folder),
        logger=_logger(job, options, folder),
        rng=bridge.RNGConfig(seed=options.seed),
        dist=bridge.DistributedInitConfig(
            distributed_timeout_minutes=math.ceil(job.startup_timeout_s / 60),
            distributed_timeout_seconds_after_init=options.step_timeout_s,
            use_sharp=options.sharp,
        ),
    )
    write_precision(config, job)
    write_plan(config, plan)
    return config


def _model(job: Job, options: RunOptions) -> Any:
    model, fields = job.model, model_fields(recipe_of(job))
    fields |= {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_dim,
        "ffn_hidden_size": model.ffn,
        "gated_linear_unit": model.gated_mlp,
        "share_embeddings_and_output_weights": model.tied_embeddings,
        "vocab_size": model.vocab,  # Bridge does not pad a vocabulary that is named, so it does not depend on TP
        "seq_length": job.seq_length,
    }
    if model.experts:
        fields |= {"num_moe_experts": model.experts, "moe_router_topk": model.experts_per_token}
        fields["moe_ffn_hidden_size"] = model.ffn
    if "activation_func" in fields:
        fields["activation_func"] = _ACTIVATIONS[fields["activation_func"]]
    if options.token_dropping:
        fields |= {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
    if job.deterministic:
        fields |= {"deterministic_mode": True, "cross_entropy_loss_fusion": False}
    return GPTModelProvider(**fields)


def _scheduler(schedule: Schedule) -> Any:
    wsd = {"lr_wsd_decay_style": "linear", "lr_wsd_decay_iters": max(1, (schedule.max_steps or 0) // 10)}
    return bridge.SchedulerConfig(
        lr_decay_style=_DECAY_STYLES[schedule.lr_schedule or "cosine"],
        lr_warmup_iters=schedule.warmup_steps,
        start_weight_decay=schedule.weight_decay,  # these two count, and not the optimizer's
        end_weight_decay=schedule.weight_decay,
        override_opt_param_scheduler=True,  # a resumed run's plan has already taken what it keeps from the record
        **wsd if schedule.lr_schedule == "wsd" else {},
    )


def blend_of(options: RunOptions) -> list[str] | dict[str, list[str]] | None:
    if (path := options.data_path) is None:
        return None
    return read_blend(path) if is_blend_file(path) else [prefix_of(path)]


def _dataset(job: Job, options: RunOptions, validates: bool) -> Any:
    blend = blend_of(options)
    data: dict[str, Any] = {"split": "900,50,50"}
    if isinstance(blend, dict):
        data = {"blend_per_split": [get_blend_from_list(blend.get(split)) for split in _SPLITS]}
    elif blend:
        data["blend"] = get_blend_from_list(blend)
    if blend:  # by default the index goes beside the data, which is often read-only
        data["path_to_cache"] = str(Path(options.dir or RUNS_FOLDER, "data_index"))
    if job.rehearsal and "blend" in data:  # a small file has too few documents for those shares
        data["split"] = "90,10,0" if validates else "100,0,0"
    return bridge.GPTDatasetConfig(
        seq_length=job.seq_length,
        random_seed=options.seed,
        reset_attention_mask=False,
        reset_position_ids=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        dataloader_type="single",
        **data,
    )


def _tokenizer(job: Job, source: str | None) -> Any:
    if source is None:
        return bridge.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=job.model.vocab - 1)
    kind = "SentencePieceTokenizer" if source.endswith(".model") else "HuggingFaceTokenizer"
    return bridge.TokenizerConfig(tokenizer_type=kind, tokenizer_model=source)


def _checkpoint(plan: Plan, options: RunOptions, folder: Path) -> Any:
    if not plan.job.saves:  # a benchmark must neither resume from a real run's checkpoint, nor leave one for it
        return bridge.CheckpointConfig()
    step = plan.predicted.step
    interval = options.save_every or (max(1, round(_SAVE_EVERY_S / step.step_s)) if step else _SAVE_EVERY_STEPS)
    path = str(folder / FOLDER)
    return bridge.CheckpointConfig(save=path, load=path, save_interval=interval, most_recent_k=options.keep_last)


def _logger(job: Job, options: RunOptions, folder: Path) -> Any:
    wandb = {"wandb_project": options.wandb_project, "wandb_exp_name": folder.name, "wandb_save_dir": str(folder)}
    return bridge.LoggerConfig(
        tensorboard_dir=None if job.rehearsal else str(folder / "tb_logs"), **wandb if options.wandb_project else {}
    )
