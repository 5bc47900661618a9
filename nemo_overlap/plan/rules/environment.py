"""Decides the variables that must be set before torch is imported."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nemo_overlap.plan.findings import Finding, error, note, warning
from nemo_overlap.plan.records.hardware import CPU, Gpu, Hardware, relatives
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import SET_BY_USER, Origin, Why
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.records.site_network import UNSEEN, SiteNetwork
from nemo_overlap.plan.rules import bridge_quirks, nemo_quirks, variables
from nemo_overlap.plan.rules.decisions import Decisions
from nemo_overlap.plan.rules.variables import ALLOCATOR, CONNECTIONS, EXPANDABLE, allocator_setting, expands_segments

_WIDTH_OF_405B = 16384
_NVLS = "NCCL_NVLS_ENABLE"


@dataclass(frozen=True)
class _Environment:
    decisions: Decisions
    inherited: Mapping[str, str]
    network: SiteNetwork

    def put(self, name: str, value: str, reason: str, origin: Origin | None = None, *, needed: bool = False) -> None:
        """Sets a variable, unless the executor has it. What the site has set wins too, unless ours is `needed`."""
        why = Why(reason, origin)
        if name in self.decisions.request.env:
            value, why = self.decisions.request.env[name], SET_BY_USER
        elif needed:
            pass
        elif name in self.inherited:
            value, why = self.inherited[name], Why("Inherited from the shell or the image.")
        elif name in self.network.settings:
            value, why = self.network.settings[name], Why("The site sets it in NCCL's configuration files.")
        elif self.network.plugin and name.startswith("NCCL_"):
            return
        self.decisions.env[name] = value
        self.decisions.whys[name] = why

    def measured_or(self, name: str, value: str, reason: str) -> tuple[str, str, Origin | None]:
        """Returns what a trial or a tuned file has for a variable, and else the rule's value and reason."""
        measured = self.decisions.request.measured
        if measured and name in measured["env"]:
            return measured["env"][name], measured["reason"], "measured"
        return value, reason, None


def decide_environment(hardware: Hardware, layout: Layout, job: Job | None, decisions: Decisions) -> None:
    """Decides every variable. For a script, `job` is None, and `layout` holds only what the user stated."""
    gpu, env = hardware.gpu, _Environment(decisions, hardware.inherited_env, hardware.network)
    older_torch = hardware.torch_version is not None and hardware.torch_version < (2, 9)
    for name, value, reason in _for_hangs(job):
        env.put(name, value, reason)
        if older_torch and name in variables.OLD_NAMES:
            env.put(variables.OLD_NAMES[name], decisions.env[name], "The same, under the name that older torch reads.")
    if job and job.deterministic:
        reason = "With deterministic=True, cuBLAS, TE and NCCL keep to one order of summing."
        for name, value in variables.DETERMINISTIC.items():
            env.put(name, value, reason, needed=True)
    if gpu is CPU:
        env.put("OMP_NUM_THREADS", "1", "Several ranks share a few cores.")
        return
    if nemo_quirks.written_by_plugin(env.inherited):
        decisions.findings.append(nemo_quirks.PLUGIN_LEFT_OVER)

    _decide_connections(gpu, layout, job, env)
    _decide_communication(gpu, layout, env)
    if job:
        _decide_kernels(job, layout, env)
    for name, (value, reason) in variables.ALWAYS.items():
        if not (name.startswith("NEMO_") and job and job.on_bridge):
            env.put(name, value, reason)
    _decide_allocator(gpu, layout, job, env)
    decisions.findings += _site_findings(env)


def _decide_connections(gpu: Gpu, layout: Layout, job: Job | None, env: _Environment) -> None:
    decisions = env.decisions
    if not (job or decisions.request.layout.only([Layout.tp, Layout.pp, Layout.cp, Layout.fsdp])):
        message = f"The script's layout is unknown, so {CONNECTIONS} is left alone. Give PerfEnvPlugin tp, cp and pp."
        decisions.findings.append(note("layout-unknown", message))
        return
    ucc = job is not None and job.config.pipeline_model_parallel_comm_backend == "ucc"
    value, reason = _connections(gpu, layout, ucc)
    if job and decisions[OverlapSettings.ep_overlap] and not gpu.blackwell_or_newer:
        value = "32" if job.config.moe_token_dispatcher_type == "flex" else "8"
        reason = "Expert overlap needs its two streams to run side by side, as in Megatron-Bridge."
    crashes_at_1, chosen = layout.fsdp or ucc, env.measured_or(CONNECTIONS, value, reason)
    value, reason, origin = (value, reason, None) if crashes_at_1 and chosen[0] == "1" else chosen
    env.put(CONNECTIONS, value, reason, origin, needed=True)
    _check_connections(value, reason, crashes_at_1, env.inherited, decisions)


def _decide_communication(gpu: Gpu, layout: Layout, env: _Environment) -> None:
    request = env.decisions.request
    if request.layernorm_sm_margin is not None:
        reason = "Norm kernels leave these SMs to the collectives that run beside them."
        for name in variables.MARGINS:
            margin = str(request.layernorm_sm_margin)
            is_the_users = request.layernorm_sm_margin != Request.layernorm_sm_margin
            env.put(name, *((margin, reason, None) if is_the_users else env.measured_or(name, margin, reason)))
    if layout.pp > 1 and request.p2p_chunk_size:
        env.put(variables.P2P_CHUNK_SIZE, str(request.p2p_chunk_size), *SET_BY_USER, needed=True)
    elif layout.pp > 1:
        reason = "NVIDIA's 2 MiB for pipeline sends. NCCL caps it at an eighth of NCCL_BUFFSIZE, 512 KiB by default."
        env.put(variables.P2P_CHUNK_SIZE, *env.measured_or(variables.P2P_CHUNK_SIZE, str(2 * 1024**2), reason))
    if layout.buffer_registration:
        # A shell may hold the 0 of a job without them. A site that turns it off in a file or a plugin has a reason.
        sites = _NVLS in env.network.settings or env.network.plugin is not None
        env.put(_NVLS, "1", "With registered buffers, an NVLink switch can do the reduction.", needed=not sites)
        env.put("NCCL_CTA_POLICY", "1", "With registered buffers NCCL can leave more SMs to compute.")
    else:
        env.put(_NVLS, "0", "NVLink SHARP costs memory and gains little without registered buffers.")
    if env.decisions[OverlapSettings.tp_comm_overlap]:
        if not gpu.multicast:
            env.put("UB_SKIPMC", "1", f"{gpu.key} has no CUDA multicast, so userbuffers use CUDA IPC.", needed=True)
        _check_skip_multicast(gpu, env.decisions)
    if gpu.rack_scale:
        for name, value in variables.GRACE.items():
            env.put(name, value, "GPUDirect RDMA through the Grace CPU, as in NVIDIA's GB200 runs.")


def _decide_kernels(job: Job, layout: Layout, env: _Environment) -> None:
    if job.config.attention_backend in (None, "auto"):  # Megatron refuses these two beside any other
        for name in variables.ATTENTION:
            env.put(name, "1", "TE may choose between FlashAttention and cuDNN, as in NVIDIA's runs.")
    if _wants_cudnn_norms(job, layout):
        reason = "Norms use cuDNN, as in NVIDIA's runs of Nemotron-4 340B, and of Llama 3.1 405B under FSDP."
        for name in variables.CUDNN_NORMS:
            env.put(name, "1", reason)


def _decide_allocator(gpu: Gpu, layout: Layout, job: Job | None, env: _Environment) -> None:
    """Decides the allocator's setting. It goes under the older name, which every torch reads, and reads first."""
    users, inherited = allocator_setting(env.decisions.request.env), allocator_setting(env.inherited)
    clash = "CUDA graphs" if layout.cuda_graphs else "buffer registration" if layout.buffer_registration else None
    if users is not None:
        env.put(ALLOCATOR, users, *SET_BY_USER, needed=True)
        env.decisions.findings += _allocator_findings(env.decisions.request.env, clash)
    elif inherited is not None and clash and expands_segments(env.inherited):
        rest = [option for option in inherited.replace(" ", "").split(",") if option != EXPANDABLE]
        env.put(
            ALLOCATOR,
            ",".join(rest),
            f"It is the inherited value without {EXPANDABLE}, which crashes with {clash}.",
            needed=True,
        )
    elif inherited is not None:
        env.put(ALLOCATOR, inherited, "Inherited from the shell or the image.")
    # A script may use CUDA graphs for all we know, and NVIDIA's scripts leave it out on B200.
    elif job and not clash and (gpu.rack_scale or "b200" not in relatives(gpu)):
        env.put(ALLOCATOR, EXPANDABLE, "It reduces fragmentation, and NVIDIA's runs set it.")


def _allocator_findings(users: Mapping[str, str], clash: str | None) -> Iterator[Finding]:
    name = ALLOCATOR if ALLOCATOR in users else variables.NEWER_ALLOCATOR
    if clash and expands_segments(users):
        yield error(
            "expandable-segments", f"Your {name}={users[name]} crashes with {clash}. Remove {EXPANDABLE} from it."
        )
    if users.get(variables.NEWER_ALLOCATOR, users[name]) != users[name]:
        message = f"torch reads your {ALLOCATOR}, and ignores your {variables.NEWER_ALLOCATOR}. Keep one of them."
        yield warning("allocator-twice", message)


def _site_findings(env: _Environment) -> Iterator[Finding]:
    """Says where the site's network decides, and where a request goes against it."""
    network, decided = env.network, env.decisions.env
    if network is UNSEEN:
        return
    sites = network.settings | {name: value for name, value in env.inherited.items() if name.startswith("NCCL_")}
    chosen = {name: value for name, value in decided.items() if name.startswith("NCCL_") and value != sites.get(name)}
    if against := [f"{name}={value}" for name, value in chosen.items() if network.plugin or name in network.settings]:
        whose = f"{network.plugin}, which may end the job" if network.plugin else "NCCL's configuration files"
        message = f"This job asks for {', '.join(against)}, which overrides {whose}."
        yield warning("site-overridden", f"{message} To keep the site's, remove the variable or the key that sets it.")
    elif network.plugin:
        yield note("site-network", f"This node has {network.plugin}, so NCCL's variables are left to it.")


def _wants_cudnn_norms(job: Job, layout: Layout) -> bool:
    width = job.model.hidden
    return width > _WIDTH_OF_405B or (width == _WIDTH_OF_405B and layout.fsdp)


def _for_hangs(job: Job | None) -> Iterator[tuple[str, str, str]]:
    reason = "On a timeout, each rank dumps its last collectives, and then ends."
    yield "TORCH_FR_BUFFER_SIZE", "2000", reason
    for name in variables.DUMP_ON_TIMEOUT:
        yield name, "1", reason
    yield (
        variables.ON_ERROR,
        "3",
        "A failed rank ends without aborting NCCL first, which can block it or lose the dump.",
    )
    if job and (job.run_dir or job.recipe):
        run_dir = job.run_dir or f"{nemo_quirks.RUNS_FOLDER}/{job.recipe}"
        yield variables.DUMP_FILE, f"{run_dir}/flight_recorder/rank_", reason
        if job.on_bridge:
            yield from bridge_quirks.DUMP_VARIABLES
    if job and job.recipe and not job.on_bridge:
        yield variables.HEARTBEAT, str(job.startup_timeout_s), nemo_quirks.HEARTBEAT_REASON


def script_environment(request: Request, hardware: Hardware) -> Decisions:
    decisions = Decisions(request)
    decide_environment(hardware, request.layout.laid_over(Layout(gpus=1)), None, decisions)
    return decisions


def _connections(gpu: Gpu, layout: Layout, ucc: bool) -> tuple[str, str]:
    if gpu.blackwell_or_newer:
        return "32", "From Blackwell on, kernels need no forced order, and streams should not share a queue."
    if layout.fsdp or ucc:
        return "8", f"{'FSDP' if layout.fsdp else 'UCC'} needs its streams to run side by side; 8 is CUDA's default."
    if layout.tp > 1 or layout.cp > 1:
        return (
            "1",
            "With TP or CP before Blackwell, one CUDA queue starts each collective before the GEMM that hides it.",
        )
    return "8", "Without TP or CP, kernels need no fixed order; 8 is CUDA's default."


def _check_connections(
    wanted: str, reason: str, crashes_at_1: bool, inherited: Mapping[str, str], decisions: Decisions
) -> None:
    users = decisions.request.env.get(CONNECTIONS)
    if users == "1" and crashes_at_1:
        decisions.findings.append(error("connections", f"Your {CONNECTIONS}=1 cannot work. {reason} Remove it."))
    elif users not in (None, wanted) and (wanted != "8" or users == "1"):
        message = f"Your {CONNECTIONS}={users} is kept, but {wanted} suits this job. {reason} Remove it to get that."
        decisions.findings.append(warning("connections", message))
    elif users is None and inherited.get(CONNECTIONS, wanted) != wanted:
        message = (
            f"The inherited {CONNECTIONS}={inherited[CONNECTIONS]} is corrected to {wanted}. {reason} "
            "To insist, put it in the executor's env_vars."
        )
        decisions.findings.append(note("connections-corrected", message))


def _check_skip_multicast(gpu: Gpu, decisions: Decisions) -> None:
    users = decisions.request.env.get("UB_SKIPMC")
    if users is not None and not (users.isdecimal() and (gpu.multicast or users.strip("0"))):
        message = f"Your UB_SKIPMC={users} fails: TE reads a number, and needs 1 without multicast. Remove it."
        decisions.findings.append(error("skip-multicast", message))
