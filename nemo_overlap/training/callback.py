"""The callback that applies a plan's overlap settings."""

import weakref
from typing import Any

from lightning.pytorch.callbacks import Callback
from megatron.core import ModelParallelConfig
from nemo.lightning import MegatronStrategy
from nemo.utils import logging

from nemo_overlap.mcore import fields, gradient_sync
from nemo_overlap.mcore.access import explicit_arguments, get
from nemo_overlap.mcore.ranks import gather
from nemo_overlap.node.agreement import Vote, require_agreement
from nemo_overlap.node.handoff import Node
from nemo_overlap.node.run_record import Record
from nemo_overlap.plan.findings import Finding, JobError, error, raise_errors, warning
from nemo_overlap.plan.keys import CALLBACK_KEYS, user_pins
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.request import Mode, Request
from nemo_overlap.plan.records.setting import settings_of
from nemo_overlap.training import (
    context,
    expert_overlap,
    optimizer_state,
    ranks,
    recording,
    schedule_fields,
    userbuffers,
)
from nemo_overlap.training.configs import NemoConfigs, live_configs, saved_configs
from nemo_overlap.training.live_plan import BeforeTheTrainer, resolve_live
from nemo_overlap.training.loss_scale import connect_loss_scale
from nemo_overlap.training.rates import PlannedRates, unknown_rates
from nemo_overlap.training.recipe_note import RecipeNote
from nemo_overlap.training.weight_cache import forget_quantised_weights

# A saved model with one of these fails at another PP size, or without userbuffers or TE's random-number tracker.
_FOR_THIS_RUN_ONLY = (
    *(target.field for each in settings_of(OverlapSettings) for target in each.targets if target.part == "model"),
    fields.RS_DGRAD,
    "cuda_graph_impl",
)
_FOR_A_REHEARSAL_ONLY = ("transformer_layer_spec", "gradient_accumulation_fusion")
_FORGOT_PLUGIN = (
    "was started without nemo_overlap.PerfEnvPlugin, which chooses its layout and variables on the compute node. Use "
    "experiment.add(recipe, plugins=[PerfEnvPlugin()]), or start the command through `nemo-overlap exec`."
)


class CommOverlapCallback(Callback):
    """Overlaps tensor-, pipeline- and data-parallel communication with compute, and logs why.

    Takes the arguments of NeMo's `MegatronCommOverlapCallback`; docs/overlap.md has the rule for each. One that is
    left None is chosen for the job and the GPU, unless the model, DDP or optimizer config has a value of its own.

    In one of our recipes the constructor blocks until all ranks have compared their plans, or for `startup_timeout_s`.
    Ranks with different layouts would otherwise hang as NeMo creates the process groups.

    Args:
        tp_comm_overlap_cfg: one of NeMo's presets, a dict, or the path of a YAML file in Megatron-LM's form.
        bucket_size: in parameter elements.
        overlap_p2p_comm_warmup_flush, ep_overlap: two overlaps that NeMo's callback lacks.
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
        overlap_p2p_comm_warmup_flush: bool | None = None,
        ep_overlap: bool | None = None,
        cp_algorithm: str | None = None,
        ulysses: int | None = None,
        cp_window: int | None = None,
        cp_send_recv_overlap: bool | None = None,
        link_gbps: float | None = None,
        memory_check: bool = True,
        strict: bool = False,
        recipe: Any = None,
    ) -> None:
        arguments = dict(locals())
        self._arguments = user_pins({name: arguments[name] for name in CALLBACK_KEYS})
        self._mode: Mode = "callback" if recipe is None else "tuned"
        self._on_configs: tuple[weakref.ref[Any], Pins] | None = None
        self._context_parallelism = context.ContextParallelism()
        self._rates: PlannedRates | None = None
        self._record: Record | None = None  # until it is saved
        self._has_stepped = False
        self.plan: Plan | None = None

        note, node = RecipeNote.from_dict(recipe or {}), Node.of_this_process()
        booted_for_it = node and node.task.job and node.task.job.recipe == note.name
        self._before = BeforeTheTrainer(note, node, node.booted_plan() if node and booted_for_it else None)
        # Building the recipe is the last moment of ours before NeMo creates the process groups.
        if note.has_layout_from_node and self._before.plan:
            ranks.agree_before_groups(Vote.of(self._before.plan), self._before.plan.job.startup_timeout_s)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        model = pl_module
        if not (
            isinstance(trainer.strategy, MegatronStrategy) and isinstance(get(model, "config"), ModelParallelConfig)
        ):
            found = f"{type(trainer.strategy).__name__} with {type(model).__name__}"
            message = f"CommOverlapCallback needs MegatronStrategy and a Megatron model, not {found}. Remove it."
            raise JobError(error("not-megatron", message))
        self._context_parallelism.destroy()  # a stage that failed had no teardown, and left our values on the configs
        configs = live_configs(trainer, model)
        plan = resolve_live(configs, model, self._request(configs), self._before)
        findings = list(plan.findings)
        if self._before.note.has_layout_from_node and self._before.node is None:
            report = warning if plan.job.rehearsal else error  # nothing in a rehearsal depends on a GPU
            findings.append(report("plugin-missing", f"{plan.job.recipe or 'The recipe'} {_FORGOT_PLUGIN}"))
        require_agreement(gather(Vote.of(plan)))
        raise_errors(findings)

        if self.plan is None or self.plan.fingerprint != plan.fingerprint:
            logging.info(f"nemo-overlap: {plan}")
            _log_warnings(findings)
        self.plan = plan
        fields.write_to_live_configs(plan, configs)
        fields.write_to_live_configs(plan, saved_configs(model))
        if plan.job.plans_schedule:
            schedule_fields.write_live_schedule(plan.schedule, configs)
        self._context_parallelism.prepare(plan, configs, model)
        # Without us in the saved trainer, a checkpoint's context loads where this package is not installed.
        saved = get(trainer, "__io__")
        if isinstance(get(saved, "callbacks"), list):
            saved.callbacks = [
                each for each in saved.callbacks if not type(each).__module__.startswith("nemo_overlap.")
            ]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(pl_module)
        chunks = get(trainer.strategy, "megatron_parallel")
        self._context_parallelism.keep_out_of_checkpoints()
        if chunks and self.plan:
            _repair_gradient_sync(self.plan, chunks)
            _keep_out_of_checkpoints(self.plan, pl_module)
        self._rates, self._has_stepped = PlannedRates(trainer), False
        if self.plan:
            optimizer_state.prepare(trainer, self.plan)  # Lightning loads it next

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._rates:
            self._rates.note_checkpoint(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not (self.plan and self._rates):
            return
        if self.plan.job.precision == "fp16":
            connect_loss_scale(trainer)
        loaded = self._rates.loaded(trainer)
        if trainer.ckpt_path and self._mode == "tuned":
            _log_warnings(self._rates.restore(trainer, unknown_rates(self.plan, recording.resume_state_of(trainer))))
        elif trainer.ckpt_path:
            _log_warnings(self._rates.compare(trainer))
        if trainer.is_global_zero:
            recording.leave_record_in_place()
            note, node, _ = self._before
            configs = live_configs(trainer, pl_module)
            self._record = recording.make_record(self.plan, configs, note, node.probe if node else None, loaded)
            if not trainer.ckpt_path:  # a job that fails to resume must leave the run's record as it was
                self._save_record(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self.plan and self.plan.job.precision == "nvfp4" and not self._has_stepped:  # validation may have come first
            forget_quantised_weights(trainer.strategy.megatron_parallel)
        self._has_stepped = True

    def on_megatron_step_start(self, step: Any) -> Any:
        if self.plan and self.plan.overlap.ep_overlap and not step.forward_only:
            expert_overlap.switch(step.pipeline, on=True)
            step.forward_step_func = expert_overlap.with_schedule_plans(step.forward_step_func, step.pipeline)
        return step

    def on_megatron_microbatches_end(self, step: Any) -> None:
        if self.plan and self.plan.overlap.ep_overlap:  # so that no checkpoint or later stage finds it on
            expert_overlap.switch(step.pipeline, on=False)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._save_record(trainer)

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
        self._context_parallelism.destroy()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        userbuffers.abandon()

    def release(self) -> None:
        """Frees the userbuffers now. They otherwise serve every stage, and go when the process ends."""
        userbuffers.release()

    def _save_record(self, trainer: Any) -> None:
        if self._record:
            recording.save_record(self._record, trainer)
            self._record = None

    def _start(self, model: Any) -> None:
        if self.plan and self.plan.overlap.tp_comm_overlap:
            userbuffers.acquire(self.plan, model.config.params_dtype)

    def _gather_weights(self, trainer: Any) -> None:
        # FSDP gathers each layer as it needs it, and has no room for them all.
        if self.plan and self.plan.overlap.overlap_param_gather and not self.plan.layout.fsdp:
            trainer.strategy.megatron_parallel.force_param_sync()

    def _request(self, configs: NemoConfigs) -> Request:
        # A second stage finds our own values on the configs, and must not take them for the user's.
        if self._on_configs is None or self._on_configs[0]() is not configs.config:
            self._on_configs = weakref.ref(configs.config), fields.read_overlap_settings(configs)
        return Request(self._on_configs[1] | self._arguments, self._mode)


def _log_warnings(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.level == "warning":
            logging.warning(f"nemo-overlap: {finding}")


def _repair_gradient_sync(plan: Plan, chunks: Any) -> None:
    overlap = plan.overlap
    if overlap.overlap_grad_reduce and overlap.defer_embedding_wgrad_compute:
        gradient_sync.hold_deferred_bucket(chunks[-1].module)
    # Expert overlap's schedule starts no aligned reduction while chunk 0 runs, which is when chunk 1's is due.
    if overlap.overlap_grad_reduce and overlap.align_param_gather and not overlap.ep_overlap:
        gradient_sync.align_gradient_reduction(chunks)
    if plan.layout.fsdp:
        gradient_sync.average_fsdp_gradients(chunks[0])
        gradient_sync.order_fsdp_reductions(chunks[0])


def _keep_out_of_checkpoints(plan: Plan, model: Any) -> None:
    """Removes this run's settings from NeMo's record of the model, once every chunk has been built from it."""
    schedule_fields.keep_out_of_checkpoints(model)
    saved = saved_configs(model).config
    names = set(_FOR_THIS_RUN_ONLY)
    if plan.job.rehearsal:
        names.update(_FOR_A_REHEARSAL_ONLY)
    for name in names.intersection(explicit_arguments(saved)):
        delattr(saved, name)
