"""The callback that applies a plan's overlap settings."""

import weakref
from typing import Any

from lightning.pytorch.callbacks import Callback
from megatron.core import ModelParallelConfig
from nemo.lightning import MegatronStrategy
from nemo.utils import logging

from nemo_overlap.node.agreement import Vote, require_agreement
from nemo_overlap.node.handoff import Node
from nemo_overlap.plan.findings import JobError, error, raise_errors, warning
from nemo_overlap.plan.keys import CALLBACK_KEYS, CONTEXT_KEYS, SETTING_KEYS, only, parse_keys
from nemo_overlap.plan.plan import Plan
from nemo_overlap.plan.repairs import REPAIRED
from nemo_overlap.plan.request import Request
from nemo_overlap.plan.tables import reduce_scatter_dgrads
from nemo_overlap.training import context, fields, gradient_sync, live_plan, optimizer_state, ranks, userbuffers
from nemo_overlap.training.fields import Parts, get
from nemo_overlap.training.recording import record_run

# A saved model with one of these fails at another PP size, or without userbuffers or TE's random-number tracker.
_FOR_THIS_RUN_ONLY = (*fields.MODEL_SETTINGS, "tp_comm_overlap_rs_dgrad", "cuda_graph_impl")
_FOR_A_REHEARSAL_ONLY = ("transformer_layer_spec", "gradient_accumulation_fusion")
_FORGOT_PLUGIN = (
    "was started without nemo_overlap.PerfEnvPlugin, which chooses its layout and variables on the compute node. Use "
    "experiment.add(recipe, plugins=[PerfEnvPlugin()]), or start the command through `nemo-overlap exec`."
)


class CommOverlapCallback(Callback):
    """Overlaps tensor-, pipeline- and data-parallel communication with compute, and logs why.

    Takes the arguments of NeMo's `MegatronCommOverlapCallback`; docs/overlap.md has the rule for each. One that is
    left None is chosen for the job and the GPU, unless the model, DDP or optimizer config has a value of its own.

    Args:
        tp_comm_overlap_cfg: one of NeMo's presets, a dict, or the path of a YAML file in Megatron-LM's form.
        bucket_size: in parameter elements.
        cp_algorithm, ulysses, cp_window, cp_send_recv_overlap: see docs/long-context.md.
        link_gbps: the network's rate for each GPU. If given, the bucket size is chosen for it.
        memory_check: False lets a job run that is estimated not to fit.
        strict: stop, where a request would otherwise be turned off with a warning.
        recipe: written by our factories and `with_overlap`; leave it alone.

    Attributes:
        plan: once training is set up, the values in force and the reasons for them.
    """

    def __init__(
        self,
        tp_comm_overlap: bool | None = None,
        tp_comm_overlap_cfg: Any = None,
        tp_comm_bootstrap_backend: Any = None,
        overlap_p2p_comm: bool | None = None,
        batch_p2p_comm: bool | None = None,
        overlap_grad_reduce: bool | None = None,
        overlap_param_gather: bool | None = None,
        overlap_param_gather_with_optimizer_step: bool | None = None,
        align_param_gather: bool | None = None,
        bucket_size: int | None = None,
        defer_embedding_wgrad_compute: bool | None = None,
        wgrad_deferral_limit: int | None = None,
        *,
        cp_algorithm: str | None = None,
        ulysses: int | None = None,
        cp_window: int | None = None,
        cp_send_recv_overlap: bool | None = None,
        link_gbps: float | None = None,
        memory_check: bool = True,
        strict: bool = False,
        recipe: Any = None,
    ) -> None:
        self._keys = parse_keys(only(locals(), CALLBACK_KEYS))
        self._recipe: dict[str, Any] | None = recipe
        self._own_values: tuple[weakref.ref[Any], dict[str, Any]] | None = None
        self.plan: Plan | None = None

        # Building the recipe is the last moment of ours before NeMo creates the process groups.
        node = Node.of_this_process() if recipe else None
        if node and node.task.job:
            ranks.agree_before_groups(Vote.of(node.plan(node.task.job, node.task.request)))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        model = pl_module
        if not (
            isinstance(trainer.strategy, MegatronStrategy) and isinstance(get(model, "config"), ModelParallelConfig)
        ):
            found = f"{type(trainer.strategy).__name__} with {type(model).__name__}"
            message = f"CommOverlapCallback needs MegatronStrategy and a Megatron model, not {found}. Remove it."
            raise JobError(error("not-megatron", message))
        parts = live_plan.live_parts(trainer, model)
        plan = live_plan.resolve_live(parts, model, self._request(parts), self._job_fields())
        findings = list(plan.findings)
        if plan.job.recipe and Node.of_this_process() is None:
            report = warning if plan.job.rehearsal else error  # nothing in a rehearsal depends on a GPU
            findings.append(report("plugin-missing", f"{plan.job.recipe} {_FORGOT_PLUGIN}"))
        require_agreement(ranks.gather(Vote.of(plan)))
        raise_errors(findings)

        if self.plan is None or self.plan.fingerprint != plan.fingerprint:
            logging.info(f"nemo-overlap: {plan}")
            for finding in findings:
                if finding.level == "warning":
                    logging.warning(f"nemo-overlap: {finding}")
        self.plan = plan
        _write(plan, parts, model)
        context.prepare(plan, parts, model)
        # Without us in the saved trainer, a checkpoint's context loads where this package is not installed.
        saved = get(trainer, "__io__")
        if isinstance(get(saved, "callbacks"), list):
            saved.callbacks = [
                each for each in saved.callbacks if not type(each).__module__.startswith("nemo_overlap.")
            ]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(pl_module)
        settings, chunks = self.plan.settings if self.plan else {}, get(trainer.strategy, "megatron_parallel")
        if chunks and settings.get("overlap_grad_reduce"):
            if settings["defer_embedding_wgrad_compute"]:
                gradient_sync.hold_deferred_bucket(chunks[-1])
            if settings["align_param_gather"]:
                gradient_sync.align_gradient_reduction(chunks)
        if chunks and self.plan and self.plan.layout.fsdp:
            gradient_sync.average_fsdp_gradients(chunks[0])
            gradient_sync.order_fsdp_reductions(chunks[0])
        for optimizer in trainer.optimizers:  # Lightning loads their state next
            optimizer_state.ignore_padding_flags(optimizer)
        # The interleaved chunks have been built from this record; from here on it only goes into checkpoints.
        saved = get(get(pl_module, "__io__"), "config") if chunks else None
        context.keep_out_of_checkpoints()
        names = _FOR_THIS_RUN_ONLY + (_FOR_A_REHEARSAL_ONLY if self._job_fields()["rehearsal"] else ())
        for name in set(names) & set(fields.passed(saved)):
            delattr(saved, name)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.plan and trainer.is_global_zero:
            record_run(self.plan, live_plan.live_parts(trainer, pl_module), (self._recipe or {}).get("keys", {}))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        # The last step's weights are gathered only by a next forward pass, which a later stage would not wait for.
        self._gather_weights(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(pl_module)
        # A graph runs the hooks that gather only in training, so other ranks' shards would be a step old.
        if self.plan and self.plan.layout.cuda_graphs and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._gather_weights(trainer)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(pl_module)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(pl_module)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        context.destroy()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        userbuffers.abandon()

    def release(self) -> None:
        """Frees the userbuffers now. They otherwise serve every stage, and go when the process ends."""
        userbuffers.release()

    def _start(self, model: Any) -> None:
        if self.plan and self.plan.settings["tp_comm_overlap"]:
            userbuffers.acquire(self.plan, model.config.params_dtype)

    def _gather_weights(self, trainer: Any) -> None:
        # FSDP gathers each layer as it needs it, and has no room for them all.
        if self.plan and self.plan.settings["overlap_param_gather"] and not self.plan.layout.fsdp:
            trainer.strategy.megatron_parallel.force_param_sync()

    def _request(self, parts: Parts) -> Request:
        # A second stage finds our own values on the configs, and must not take them for the user's.
        if self._own_values is None or self._own_values[0]() is not parts.config:
            self._own_values = weakref.ref(parts.config), fields.read_settings(parts)
        settings = self._own_values[1] | only(self._keys, SETTING_KEYS)
        return Request(
            settings=settings,
            context=only(self._keys, CONTEXT_KEYS),
            strict=self._keys["strict"],
            mode="callback" if self._recipe is None else "tuned",
        )

    def _job_fields(self) -> dict[str, Any]:
        recipe = self._recipe or {}
        return {
            **only(recipe.get("keys", {}), ("deterministic", "startup_timeout_s")),
            "recipe": recipe.get("name", ""),
            "deferral_limit": recipe.get("deferral_limit"),
            "rehearsal": recipe.get("keys", {}).get("rehearse", False),
            "emulated": recipe.get("keys", {}).get("emulate", False),
            **only(self._keys, ("link_gbps", "memory_check")),
        }


def _write(plan: Plan, parts: Parts, model: Any) -> None:
    """To the live configs, and to `__io__`, from which NeMo builds every interleaved chunk but the first."""
    settings, saved = plan.settings, get(model, "__io__")
    for_model = {name: settings[name] for name in fields.MODEL_SETTINGS}
    if reduce_scatter_dgrads(settings["tp_comm_overlap_cfg"] or {}):
        for_model["tp_comm_overlap_rs_dgrad"] = True
    repairs = {name: False for name in REPAIRED if plan.companions.get(name) is False}
    for_model |= repairs
    for_optimizer = only(settings, fields.OPTIMIZER_SETTINGS)
    for config, values in (
        (parts.config, for_model),
        (get(saved, "config"), for_model),
        (parts.ddp, {name: settings[name] for name in fields.DDP_SETTINGS} | repairs),
        (parts.optimizer, for_optimizer),
        (get(get(saved, "optim"), "config"), for_optimizer),
    ):
        for name, value in values.items():
            if hasattr(config, name):
                setattr(config, name, value)
