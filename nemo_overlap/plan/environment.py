"""The variables that must be set before torch is imported."""

from collections.abc import Iterator, Mapping

from nemo_overlap.plan.findings import error, note, warning
from nemo_overlap.plan.hardware import CPU, Gpu, Hardware, relatives
from nemo_overlap.plan.job import Job
from nemo_overlap.plan.layout import Layout
from nemo_overlap.plan.ledger import YOURS, Ledger
from nemo_overlap.plan.request import Request

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_EXPANDABLE = "expandable_segments:True"
_MARGINS = ("NVTE_FWD_LAYERNORM_SM_MARGIN", "NVTE_BWD_LAYERNORM_SM_MARGIN")
_ALWAYS = {
    "TORCH_NCCL_HIGH_PRIORITY": ("1", "NCCL's streams get SMs ahead of compute."),
    "TORCH_NCCL_AVOID_RECORD_STREAMS": ("1", "Memory that a collective used is freed at once."),
    "TOKENIZERS_PARALLELISM": ("False", "Tokenizer threads would compete with the data loader's workers."),
    "NEMO_LOG_MEMORY_USAGE": ("1", "Peak memory is logged on every step, as in NVIDIA's runs."),
}
_ATTENTION = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN")
_CUDNN_NORMS = ("NVTE_NORM_FWD_USE_CUDNN", "NVTE_NORM_BWD_USE_CUDNN")
_WIDTH_OF_405B = 16384
_GRACE = {"NCCL_NET_GDR_LEVEL": "PHB", "NCCL_NET_GDR_C2C": "1"}
DUMP_FILE = "TORCH_FR_DUMP_TEMP_FILE"
_HEARTBEAT = "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"
_OLD_NAMES = {"TORCH_FR_BUFFER_SIZE": "TORCH_NCCL_TRACE_BUFFER_SIZE", DUMP_FILE: "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"}
_DUMP_ON_TIMEOUT = ("TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_ASYNC_ERROR_HANDLING")
_DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "NCCL_ALGO": "Ring"}
MANAGED = (
    *(*_OLD_NAMES, *_OLD_NAMES.values(), *_DUMP_ON_TIMEOUT, _HEARTBEAT, *_DETERMINISTIC),
    *(CONNECTIONS, ALLOCATOR, *_MARGINS, *_ALWAYS, *_ATTENTION, *_CUDNN_NORMS, *_GRACE),
    *("NCCL_P2P_NET_CHUNKSIZE", "NCCL_NVLS_ENABLE", "NCCL_CTA_POLICY", "UB_SKIPMC"),
)
STOCK_PLUGIN_WRITES = (CONNECTIONS, *_MARGINS, "TORCH_NCCL_HIGH_PRIORITY")
STOCK_PLUGIN_LEFT_OVER = warning(
    "stock-plugin",
    f"The variables look like the work of NeMo's own PerfEnvPlugin, whose {CONNECTIONS} ignores the GPU, so they are "
    "not taken as yours. Remove that plugin: nemo_overlap.PerfEnvPlugin replaces it.",
)


def written_by_stock_plugin(env: Mapping[str, str]) -> bool:
    """All that the stock plugin sets by default is here, and nothing that only we and NVIDIA's scripts add."""
    return (
        env.get("TORCH_NCCL_HIGH_PRIORITY") == "1"
        and all(name in env for name in _MARGINS)
        and env[_MARGINS[0]] == env[_MARGINS[1]]
        and env.get(CONNECTIONS, "1") in ("1", "32")
        and "NEMO_LOG_MEMORY_USAGE" not in env
    )


def expands_segments(env: Mapping[str, str]) -> bool:
    return _EXPANDABLE in env.get(ALLOCATOR, "").replace(" ", "")


def decide_environment(hardware: Hardware, layout: Layout, job: Job | None, ledger: Ledger) -> None:
    """For a script, which we cannot see into, `job` is None and `layout` holds only what the user stated."""
    gpu, request, inherited = hardware.gpu, ledger.request, hardware.inherited_env
    knobs = job.knobs if job else None

    def put(name: str, value: str, reason: str, binding: bool = False) -> None:
        if name in request.env:
            value, reason = request.env[name], YOURS
        elif name in inherited and not binding:
            value, reason = inherited[name], "Inherited from the shell or the image."
        ledger.env[name] = value
        ledger.explain(name, reason)

    for name, value, reason in _for_hangs(job):
        put(name, value, reason)
        if name in _OLD_NAMES and hardware.torch_version and hardware.torch_version < (2, 9):
            put(_OLD_NAMES[name], ledger.env[name], "The same, under the name that older torch reads.")
    for name, value in _DETERMINISTIC.items() if job and job.deterministic else ():
        put(name, value, "With deterministic=True, cuBLAS, TE and NCCL keep to one order of summing.", binding=True)
    if gpu is CPU:
        put("OMP_NUM_THREADS", "1", "Several ranks share a few cores.")
        return
    if written_by_stock_plugin(inherited):
        ledger.findings.append(STOCK_PLUGIN_LEFT_OVER)

    if knobs or request.layout.keys() & {"tp", "pp", "cp", "fsdp"}:
        ucc = knobs is not None and knobs.pipeline_model_parallel_comm_backend == "ucc"
        value, reason = _connections(gpu, layout, ucc)
        put(CONNECTIONS, value, reason, binding=True)
        _check_connections(value, reason, crashes_at_1=layout.fsdp or ucc, inherited=inherited, ledger=ledger)
    else:
        message = f"The script's layout is unknown, so {CONNECTIONS} is left alone. Give PerfEnvPlugin tp, cp and pp."
        ledger.findings.append(note("layout-unknown", message))

    for name in _MARGINS if request.layernorm_sm_margin is not None else ():
        reason = "Norm kernels leave these SMs to the collectives that run beside them."
        put(name, str(request.layernorm_sm_margin), reason)
    if layout.pp > 1:
        reason = "Pipeline sends are large, and bigger chunks carry them faster; NVIDIA's scripts use 2 MiB."
        chunk = request.p2p_chunk_size
        put("NCCL_P2P_NET_CHUNKSIZE", str(chunk or 2 * 1024**2), YOURS if chunk else reason, binding=bool(chunk))
    if layout.buffer_registration:
        put("NCCL_NVLS_ENABLE", "1", "With registered buffers the NVLink switch does the reduction.", binding=True)
        put("NCCL_CTA_POLICY", "1", "With registered buffers NCCL can leave more SMs to compute.")
    else:
        put("NCCL_NVLS_ENABLE", "0", "NVLink SHARP costs memory and gains little without registered buffers.")
    if ledger.settings.get("tp_comm_overlap"):
        if not gpu.multicast:
            put("UB_SKIPMC", "1", f"{gpu.key} has no CUDA multicast, so userbuffers use CUDA IPC.", binding=True)
        _check_skip_multicast(gpu, ledger)
    for name, value in _GRACE.items() if gpu.rack_scale else ():
        put(name, value, "GPUDirect RDMA through the Grace CPU, as in NVIDIA's GB200 runs.")
    # Megatron refuses these two beside any other attention_backend.
    for name in _ATTENTION if knobs and knobs.attention_backend in (None, "auto") else ():
        put(name, "1", "TE may choose between FlashAttention and cuDNN, as in NVIDIA's runs.")
    if job and _wants_cudnn_norms(job, layout):
        for name in _CUDNN_NORMS:
            put(name, "1", "cuDNN's norms, as in NVIDIA's runs of Nemotron-4 340B, and of Llama 3.1 405B under FSDP.")
    for name, (value, reason) in _ALWAYS.items():
        put(name, value, reason)

    clash = "CUDA graphs" if layout.cuda_graphs else "buffer registration" if layout.buffer_registration else None
    if not clash:
        # A script may use CUDA graphs for all we know, and NVIDIA's scripts leave it out on B200.
        if knobs and (gpu.rack_scale or "b200" not in relatives(gpu)):
            put(ALLOCATOR, _EXPANDABLE, "Less fragmentation, as in NVIDIA's runs.")
    elif expands_segments(request.env):
        message = f"Your {ALLOCATOR}={request.env[ALLOCATOR]} crashes with {clash}. Remove {_EXPANDABLE} from it."
        ledger.findings.append(error("expandable-segments", message))
    elif expands_segments(inherited):
        rest = [option for option in inherited[ALLOCATOR].replace(" ", "").split(",") if option != _EXPANDABLE]
        put(ALLOCATOR, ",".join(rest), f"As inherited, less {_EXPANDABLE}, which crashes with {clash}.", binding=True)


def _wants_cudnn_norms(job: Job, layout: Layout) -> bool:
    width = job.model.hidden
    return width > _WIDTH_OF_405B or (width == _WIDTH_OF_405B and layout.fsdp)


def _for_hangs(job: Job | None) -> Iterator[tuple[str, str, str]]:
    reason = "On a timeout, each rank dumps its last collectives, and then ends."
    yield "TORCH_FR_BUFFER_SIZE", "2000", reason
    for name in _DUMP_ON_TIMEOUT:
        yield name, "1", reason
    if job and (job.run_dir or job.recipe):
        yield DUMP_FILE, f"{job.run_dir or f'nemo_experiments/{job.recipe}'}/flight_recorder/rank_", reason
    if job and job.recipe:
        reason = "NeMo takes this for the timeout of its first process group, which waits while data is indexed."
        yield _HEARTBEAT, str(job.startup_timeout_s), reason


def script_environment(request: Request, hardware: Hardware) -> Ledger:
    ledger = Ledger(request)
    decide_environment(hardware, Layout(1, **request.layout), None, ledger)
    return ledger


def _connections(gpu: Gpu, layout: Layout, ucc: bool) -> tuple[str, str]:
    if gpu.blackwell_or_newer:
        return "32", "From Blackwell on, kernels need no forced order, and streams should not share a queue."
    if layout.fsdp or ucc:
        return "8", f"{'FSDP' if layout.fsdp else 'UCC'} needs its streams to run side by side; 8 is CUDA's default."
    if layout.tp > 1 or layout.cp > 1:
        return "1", "With TP or CP before Blackwell, one queue starts each collective ahead of the GEMM that hides it."
    return "8", "Without TP or CP no order needs forcing; 8 is CUDA's default."


def _check_connections(
    wanted: str, reason: str, crashes_at_1: bool, inherited: Mapping[str, str], ledger: Ledger
) -> None:
    users = ledger.request.env.get(CONNECTIONS)
    if users == "1" and crashes_at_1:
        ledger.findings.append(error("connections", f"Your {CONNECTIONS}=1 cannot work. {reason} Remove it."))
    elif users not in (None, wanted) and (wanted != "8" or users == "1"):
        message = f"Your {CONNECTIONS}={users} is kept, but {wanted} suits this job. {reason} Remove it to get that."
        ledger.findings.append(warning("connections", message))
    elif users is None and inherited.get(CONNECTIONS, wanted) != wanted:
        message = (
            f"The inherited {CONNECTIONS}={inherited[CONNECTIONS]} is corrected to {wanted}. {reason} "
            "To insist, put it in the executor's env_vars."
        )
        ledger.findings.append(note("connections-corrected", message))


def _check_skip_multicast(gpu: Gpu, ledger: Ledger) -> None:
    users = ledger.request.env.get("UB_SKIPMC")
    if users is not None and not (users.isdecimal() and (gpu.multicast or users.strip("0"))):
        message = f"Your UB_SKIPMC={users} fails: TE reads a number, and needs 1 without multicast. Remove it."
        ledger.findings.append(error("skip-multicast", message))
