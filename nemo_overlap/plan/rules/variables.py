"""The environment variables that a plan sets."""

from collections.abc import Mapping

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
P2P_CHUNK_SIZE = "NCCL_P2P_NET_CHUNKSIZE"
ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
NEWER_ALLOCATOR = "PYTORCH_ALLOC_CONF"
EXPANDABLE = "expandable_segments:True"
MARGINS = ("NVTE_FWD_LAYERNORM_SM_MARGIN", "NVTE_BWD_LAYERNORM_SM_MARGIN")
ALWAYS = {
    "TORCH_NCCL_HIGH_PRIORITY": ("1", "NCCL's streams get SMs ahead of compute."),
    "TORCH_NCCL_AVOID_RECORD_STREAMS": ("1", "Memory that a collective used is freed at once."),
    "TOKENIZERS_PARALLELISM": ("False", "Tokenizer threads would compete with the data loader's workers."),
    "NEMO_LOG_MEMORY_USAGE": ("1", "Peak memory is logged on every step, as in NVIDIA's runs."),
}
ATTENTION = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN")
CUDNN_NORMS = ("NVTE_NORM_FWD_USE_CUDNN", "NVTE_NORM_BWD_USE_CUDNN")
GRACE = {"NCCL_NET_GDR_LEVEL": "PHB", "NCCL_NET_GDR_C2C": "1"}
DUMP_FILE = "TORCH_FR_DUMP_TEMP_FILE"
HEARTBEAT = "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"
OLD_NAMES = {"TORCH_FR_BUFFER_SIZE": "TORCH_NCCL_TRACE_BUFFER_SIZE", DUMP_FILE: "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"}
DUMP_ON_TIMEOUT = ("TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_ENABLE_MONITORING")
EXTRA_DUMP, ONLY_ACTIVE = "TORCH_NCCL_EXTRA_DUMP_ON_EXEC", "TORCH_INCLUDE_ONLY_ACTIVE"
ON_ERROR = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "NCCL_ALGO": "Ring"}
MANAGED = (
    *(*OLD_NAMES, *OLD_NAMES.values(), *DUMP_ON_TIMEOUT, EXTRA_DUMP, ONLY_ACTIVE, ON_ERROR, HEARTBEAT, *DETERMINISTIC),
    *(CONNECTIONS, ALLOCATOR, NEWER_ALLOCATOR, *MARGINS, *ALWAYS, *ATTENTION, *CUDNN_NORMS, *GRACE),
    *(P2P_CHUNK_SIZE, "NCCL_NVLS_ENABLE", "NCCL_CTA_POLICY", "UB_SKIPMC"),
)


def allocator_setting(env: Mapping[str, str]) -> str | None:
    """Returns the setting that torch would take from these variables."""
    return env.get(ALLOCATOR, env.get(NEWER_ALLOCATOR))


def expands_segments(env: Mapping[str, str]) -> bool:
    return EXPANDABLE in (allocator_setting(env) or "").replace(" ", "")
