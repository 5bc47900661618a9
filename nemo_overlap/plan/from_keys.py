"""From a recipe and the user's keys to a job and a request, without NeMo."""

import math
from dataclasses import fields, replace
from pathlib import PurePosixPath
from typing import Any

from nemo_overlap.plan.findings import JobError, error, raise_errors
from nemo_overlap.plan.parsing.pipeline_split import AUTO, EVEN, layers_of_chunks
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.records.job import FULL_PRECISION, MAX_GPUS, Job
from nemo_overlap.plan.records.layout import Layout, layout_pins
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.recipe import Recipe
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.rules.starting_point import starting_point_errors
from nemo_overlap.plan.search.layout_choice import FOR_THE_REHEARSAL

REHEARSAL_LR = 1e-2
_FULL_SIZE_TOKENS = 128  # of a sample, which a CPU takes seconds for
_OBSERVED = {field.name for field in fields(ObservedConfig)}
# The keys of a job that no field of a graph holds, and that `with_overlap` therefore notes.
NOTED_OF_THE_JOB: tuple[Setting[Any], ...] = (
    *(Job.gpu, Job.spare_memory_gib, Job.deterministic, Job.startup_timeout_s, Job.rehearsal, Job.emulated),
)
_NEED_CHECKPOINTS: tuple[Setting[Any], ...] = (RunOptions.keep_last, RunOptions.keep_every, RunOptions.resume_step)


def describe(recipe: Recipe, keys: Pins) -> tuple[Job, Request]:
    """Makes the job of a recipe. A key that is a field of Job sets that field, and the request holds every key."""
    keys = with_own_tokenizer(recipe, keys)
    _check_combination(recipe, keys)
    options, gpu = keys.laid_over(RunOptions()), GPUS.get(keys[Job.gpu])
    gpus_per_node = keys.get(Job.gpus_per_node) or (gpu.gpus_per_node if gpu else 8)
    num_nodes = keys.get(Job.num_nodes) or math.ceil(recipe.gpus / gpus_per_node)
    if num_nodes * gpus_per_node > MAX_GPUS:
        message = f"{num_nodes:,} nodes x {gpus_per_node} GPUs are over the limit of {MAX_GPUS:,}. Lower num_nodes."
        raise JobError(error("bad-value", message))
    worth_saving = options.data_path is not None and (options.dir is not None or not runs_on_the_cpu(keys))
    by_default = Job(
        model=recipe.model,
        num_nodes=num_nodes,
        gpus_per_node=gpus_per_node,
        global_batch_size=recipe.global_batch_size,
        samples_per_gpu=None if Job.global_batch_size in keys else recipe.global_batch_size / recipe.gpus,
        seq_length=recipe.seq_length,
        recipe=recipe.name,
        variants=recipe.variants,
        searches=not recipe.variants,
        published_seq_length=recipe.seq_length,
        recipe_lr=recipe.lr,
        deferral_limit=recipe.deferral_limit,
        synthetic_data=options.data_path is None,
        saves=options.save_every is not None or worth_saving,
        run_dir=str(PurePosixPath(options.dir, options.name or recipe.name)) if options.dir else None,
        restores=options.restore_from is not None,
        config=replace(
            _config_of(recipe),
            moe_pad_expert_input_to_capacity=keys.get(RunOptions.token_dropping),
            use_sharp=keys.get(RunOptions.sharp),
            first_last_layers_bf16=keys[Job.precision] == "fp8_current" or None,  # as in NeMo's preset
        ),
    )
    if not by_default.saves and (idle := keys.only(_NEED_CHECKPOINTS)):
        raise JobError(
            error("bad-value", f"{idle} needs checkpoints, and this job saves none. Add save_every, or drop that.")
        )
    job = keys.laid_over(by_default).on_nodes(num_nodes)
    return rehearsal_of(job, keys) if runs_on_the_cpu(keys) else (job, Request(without_auto(keys)))


def without_auto(keys: Pins) -> Pins:
    """Drops `pipeline_split=auto`, which pins nothing."""
    return keys.without([Layout.pipeline_split]) if keys[Layout.pipeline_split] == AUTO else keys


def with_own_tokenizer(recipe: Recipe, keys: Pins) -> Pins:
    """Adds the model's own tokenizer, to a job that needs one and names none."""
    if recipe.tokenizer and keys.only([RunOptions.data_path, RunOptions.restore_from]):
        return Pins().pin(RunOptions.tokenizer, recipe.tokenizer) | keys
    return keys


def with_noted_keys(job: Job, keys: Pins) -> Job:
    """Completes a job that was read off a recipe which has been through `with_overlap`."""
    job = keys.only(NOTED_OF_THE_JOB).laid_over(job)
    job = replace(job, rehearsal=runs_on_the_cpu(keys), full_size=keys[Job.emulated] and not keys[Job.rehearsal])
    return replace(job, te_layers=job.te_layers and not job.without_gpu)


def runs_on_the_cpu(keys: Pins) -> bool:
    return keys[Job.rehearsal] or keys[Job.emulated]


def _config_of(recipe: Recipe) -> ObservedConfig:
    stated = {name: value for name, value in recipe.model_settings.items() if name in _OBSERVED}
    dropout: dict[str, Any] = {"attention_dropout": recipe.dropout, "hidden_dropout": recipe.dropout}
    return ObservedConfig(**dropout | (stated if recipe.hf_config else {}))


def _check_combination(recipe: Recipe, keys: Pins) -> None:
    raise_errors(list(starting_point_errors(keys[RunOptions.restore_from])))
    for source in (RunOptions.data_path, RunOptions.restore_from):
        if source in keys and RunOptions.tokenizer not in keys:
            message = (
                f"{source.name}={keys[source]!r} needs the tokenizer that made it, which is saved with each "
                "checkpoint. Set tokenizer to a Hugging Face name or folder, or to a SentencePiece .model file."
            )
            raise JobError(error("tokenizer-missing", message))
    if keys[RunOptions.token_dropping] and not recipe.model.experts:
        raise JobError(error("bad-value", f"token_dropping=True needs experts, and {recipe.name} has none. Drop it."))


def rehearsal_of(job: Job, keys: Pins) -> tuple[Job, Request]:
    """Moves the job to a few CPU ranks. Keys stay as they are given."""
    job = replace(job, variants=(), searches=False, samples_per_gpu=None, te_layers=job.emulated)
    job = replace(job, config=replace(job.config, attention_dropout=0.0, hidden_dropout=0.0))
    by_default, pins = _small(job, keys) if keys[Job.rehearsal] else _at_full_size(job, keys)
    if by_default.full_size:  # it is a rehearsal in all but its size, even with rehearse=False
        pins = pins.without([Job.rehearsal])
    pins = layout_pins(pipeline_split=EVEN).because(FOR_THE_REHEARSAL) | pins
    return replace(pins.laid_over(by_default), rehearsal=True), Request(without_auto(pins))


def _at_full_size(job: Job, keys: Pins) -> tuple[Job, Pins]:
    """Takes the fewest ranks and samples that the keys allow."""
    num_nodes, one_replica = keys.get(Job.num_nodes) or 1, keys[Layout.tp] * keys[Layout.pp] * keys[Layout.cp]
    needed = math.lcm(one_replica, (keys.get(Layout.etp) or keys[Layout.tp]) * keys[Layout.pp] * keys[Layout.ep])
    gpus_per_node = keys.get(Job.gpus_per_node) or math.ceil(needed / num_nodes)
    dp = max(1, num_nodes * gpus_per_node // one_replica)
    batch = keys[Layout.micro_batch_size] * dp * keys[Layout.pp]
    sized = replace(job, num_nodes=num_nodes, gpus_per_node=gpus_per_node, global_batch_size=batch)
    return replace(sized, seq_length=min(job.seq_length, _FULL_SIZE_TOKENS), full_size=True), keys


def _small(job: Job, keys: Pins) -> tuple[Job, Pins]:
    """Shrinks the model, and lays it out to use every overlap that the ranks can run."""
    tp, cp, num_nodes = keys[Layout.tp], keys[Layout.cp], keys.get(Job.num_nodes) or 1
    needed = tp * keys[Layout.pp] * max(cp, keys[Layout.ep])
    gpus_per_node = keys.get(Job.gpus_per_node) or math.ceil(needed * max(1, 4 // needed) / num_nodes)
    ranks = num_nodes * gpus_per_node

    needs_one_stage = keys[Layout.fsdp] or keys[Layout.offload_layers]
    pp = keys.get(Layout.pp) or (2 if ranks % (2 * needed) == 0 and not needs_one_stage else 1)
    batched = keys.get(OverlapSettings.overlap_p2p_comm) is False or keys[OverlapSettings.batch_p2p_comm]
    split = keys[Layout.pipeline_split]
    chunks = () if split in (AUTO, EVEN) else layers_of_chunks(split)
    vp = keys.get(Layout.vp) or len(chunks) // pp or (2 if pp > 2 or (pp == 2 and not batched) else 1)
    dp = max(1, ranks // (tp * pp * cp))
    ep = 2 if job.model.experts and dp % 2 == 0 else 1
    pins = layout_pins(pp=pp, vp=vp, micro_batch_size=2, ep=ep).because(FOR_THE_REHEARSAL)
    pins = pins.without([Layout.vp] if split == AUTO else []) | keys

    precision = job.precision if job.emulated or Job.precision in keys else FULL_PRECISION
    by_default = replace(
        job,
        model=_rehearsal_model(job.model, layers=sum(chunks) or math.lcm(4, min(pp * vp, 64))),
        num_nodes=num_nodes,
        gpus_per_node=gpus_per_node,
        global_batch_size=math.lcm(16, pins[Layout.micro_batch_size] * dp * pp),
        seq_length=32,
        precision=precision,
        grad_reduce_in_fp32=precision == FULL_PRECISION,
        recipe_lr=job.recipe_lr and REHEARSAL_LR,
        deferral_limit=3 if job.deferral_limit else None,  # under the micro-batch count, so that both paths run
    )
    return by_default, pins


def _rehearsal_model(model: Model, layers: int) -> Model:
    dense_layers = min(model.dense_layers, 1)
    return replace(
        model,
        layers=layers,
        hidden=64,
        heads=8,
        kv_heads=8 if model.kv_heads == model.heads else 4,
        ffn=256,
        vocab=256,
        experts=min(model.experts, 4),
        experts_per_token=min(model.experts_per_token, 2),
        head_dim=model.head_dim if model.kv_rank else 8,
        ends_count_as_layers=False,
        shared_ffn=min(model.shared_ffn, 256),
        dense_layers=dense_layers,
        leading_dense_layers=dense_layers,
        dense_ffn=256 * dense_layers,
        windowed_layers=min(model.windowed_layers, layers),
    )
