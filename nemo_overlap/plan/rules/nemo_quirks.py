"""What holds only because the framework is NeMo: its defaults, and the defects of its callback, plugin and strategy.

The other rules hold for Megatron under any framework.
"""

from collections.abc import Iterator, Mapping

from nemo_overlap.plan.findings import Finding, error, warning
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.observed_config import ObservedConfig, RecipeSettings
from nemo_overlap.plan.records.pins import Why
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.setting import Setting
from nemo_overlap.plan.rules.decisions import Obstacle
from nemo_overlap.plan.rules.variables import CONNECTIONS, MARGINS

# Defaults, which hold for a job that we do not tune.

BUCKET_SIZE = 128 * 1024**2
BUCKET_SIZE_WHY = Why(
    "NeMo's default, in parameter elements; a checkpoint resumes only with the size that wrote it.", "default"
)
DEFERRAL_LIMIT = -1  # of its overlap callback
DEFERRAL_LIMIT_WHY = Why("The default of NeMo's callback.", "default")
TP_OVERLAP_REASON = "Off unless asked for, as with NeMo's callback"
RING_WHY = Why("NeMo's default, which stays unless you name another algorithm.", "default")
WITHOUT_FSDP_REASON = "NeMo's default, without FSDP."
RUNS_FOLDER = "nemo_experiments"


# Its overlap callback, in a job that does not have ours.


def tensor_overlap_obstacles(job: Job, request: Request) -> Iterator[Obstacle]:
    if request.corrects or job.on_bridge:
        return
    if job.fp8 and job.config.first_last_layers_bf16:
        why = "FP8 with bf16 end layers needs two sets of buffers, which take TE 2.8 and CommOverlapCallback."
        yield Obstacle("tp-overlap-two-precisions", why, harmful=True)
    if job.precision == "fp16":
        yield Obstacle("tp-overlap-two-precisions", "NeMo's callback makes bf16 buffers for fp16 too.", harmful=True)
    if job.model_seq_length not in (None, job.seq_length):
        why = f"NeMo's callback sizes buffers for the model's {job.model_seq_length} tokens; the data has "
        yield Obstacle("seq-length-mismatch", f"{why}{job.seq_length}.", harmful=True)


def why_no_gradient_overlap(layout: Layout, request: Request) -> str | None:
    if not request.corrects and layout.dp == 1:
        return "NeMo's callback turns it off at DP 1, though CP ranks reduce gradients too."
    return None


def batching_ends_p2p_overlap(request: Request) -> bool:
    """Tells whether asking for batched p2p turns the overlap off. NeMo's callback leaves both on."""
    return request.corrects


# Its strategy and its models.

OPTIMIZER_STEP_OVERLAP = Obstacle(
    "optimizer-step-overlap",
    "Megatron does not support it with distributed checkpoints, and NeMo would turn bucketing off for it.",
)
NO_HIERARCHICAL_GROUPS = error(
    "cp-hierarchy-missing",
    "NeMo builds no groups for cp_comm_type='a2a+p2p', so attention would silently cover only the local "
    "shard. Use p2p or a2a, or let nemo_overlap.with_overlap(recipe) build them.",
)
HEARTBEAT_REASON = "NeMo takes this for the timeout of its first process group, which waits while data is indexed."


def why_not_fsdp(job: Job) -> str | None:
    """Says what rules FSDP out for this job, in any layout."""
    if job.on_bridge:
        return None
    if job.restores:
        return "NeMo cannot load restore_from's checkpoint under FSDP."
    if job.writes_checkpoints:
        return "This job saves, and NeMo cannot resume from what it saves under FSDP."
    return None


def crashes(job: Job, layout: Layout) -> Iterator[tuple[Setting[bool | None], Obstacle]]:
    """Yields each setting that must be turned off, with the reason."""
    if job.on_bridge:
        return
    if job.config.use_transformer_engine_full_layer_spec and job.te_layers:
        why = "Its layer class is in nemo.collections.nlp, which NeMo no longer ships."
        yield ObservedConfig.use_transformer_engine_full_layer_spec, Obstacle("full-layer-spec", why)
    if job.config.gradient_accumulation_fusion is not False and layout.fsdp:
        why = "FSDP cannot run with it, and NeMo turns it off only once the layers are built."
        yield RecipeSettings.gradient_accumulation_fusion, Obstacle("fsdp-companions", why)


def setting_errors(job: Job, layout: Layout) -> Iterator[Finding]:
    config = job.config
    if layout.cuda_graphs and not config.use_te_rng_tracker:
        yield error("cuda-graphs-companions", "CUDA graphs need trainer.strategy.use_te_rng_tracker=True. Set it.")
    if config.enable_cuda_graph:
        yield error(
            "cuda-graphs-companions",
            "enable_cuda_graph=True fails when NeMo validates the config a second time. "
            "Set model.config.cuda_graph_impl='local' in its place.",
        )
    if layout.fsdp:
        yield from _fsdp_errors(job)
    if config.overlap_moe_expert_parallel_comm:
        way_out = "Remove it, and give ep_overlap=True to our recipe or to nemo_overlap.with_overlap."
        message = "overlap_moe_expert_parallel_comm=True needs a forward step with a schedule plan, which NeMo lacks."
        yield error("expert-overlap-unsupported", f"{message} {way_out}")
    if config.delay_wgrad_compute:
        message = "delay_wgrad_compute=True needs a schedule plan before the model is built, which NeMo lacks."
        yield error("expert-overlap-unsupported", f"{message} Remove it; ep_overlap=True works without.")
    if job.precision == "mxfp8" and config.reuse_grad_buf_for_mxfp8_param_ag:
        yield error(
            "mxfp8-reuses-gradient-buffer",
            "With reuse_grad_buf_for_mxfp8_param_ag=True, NeMo never copies the updated weights back, and the loss "
            "stalls or becomes NaN. Turn off that and fp8_param_gather in trainer.plugins.",
        )


def _fsdp_errors(job: Job) -> Iterator[Finding]:
    missing = []
    if not job.config.use_megatron_fsdp:
        missing.append("trainer.strategy.ddp.use_megatron_fsdp=True")
    if job.config.save_ckpt_format != "fsdp_dtensor":
        missing.append("trainer.strategy.save_ckpt_format='fsdp_dtensor'")
    if missing:
        yield error("fsdp-companions", f"FSDP also needs {' and '.join(missing)}.")
    if why := why_not_fsdp(job):
        yield error("fsdp-checkpoint", f"{why} Set fsdp=false, or keep FSDP for runs without checkpoints.")


# Its PerfEnvPlugin.

PLUGIN_WRITES = (CONNECTIONS, *MARGINS, "TORCH_NCCL_HIGH_PRIORITY")
PLUGIN_LEFT_OVER = warning(
    "stock-plugin",
    f"The variables look like the work of NeMo's own PerfEnvPlugin, whose {CONNECTIONS} ignores the GPU, so they are "
    "not taken as yours. Remove that plugin: nemo_overlap.PerfEnvPlugin replaces it.",
)


def written_by_plugin(env: Mapping[str, str]) -> bool:
    """Tells whether all that NeMo's plugin sets by default is here, and nothing that only we and NVIDIA add."""
    return (
        env.get("TORCH_NCCL_HIGH_PRIORITY") == "1"
        and all(name in env for name in MARGINS)
        and env[MARGINS[0]] == env[MARGINS[1]]
        and env.get(CONNECTIONS, "1") in ("1", "32")
        and "NEMO_LOG_MEMORY_USAGE" not in env
    )
