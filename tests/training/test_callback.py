import gc
import inspect
import itertools
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from nemo.collections.llm.recipes.tp_overlap_configs import userbuffers as stock_presets
from nemo.lightning import io
from nemo.lightning.pytorch.callbacks import megatron_comm_overlap as stock
from nemo.utils import AppState

from nemo_overlap import CommOverlapCallback, JobError
from nemo_overlap.mcore.ranks import split_tp_group
from nemo_overlap.node.agreement import Vote
from nemo_overlap.plan.parsing.userbuffer_table import read_table
from nemo_overlap.plan.rules.userbuffer_presets import PRESETS
from nemo_overlap.training import userbuffers
from tests.support import te
from tests.support.live import be_on, set_up, trainer_and_model
from tests.support.plans import codes, message

H100_PRESET = stock_presets.userbuffers_bf16_h100_h8192_tp4_mbs1_seqlen8192
OVERLAP = dict(tp_comm_overlap=True, tp_comm_bootstrap_backend="gloo")  # this torch has no NCCL
FP8 = dict(precision="bf16-mixed", params_dtype=torch.bfloat16, fp8="hybrid")
# Written out, so that a name which is missing from our own table cannot pass.
ON_THE_MODEL = (
    *("tp_comm_overlap", "tp_comm_overlap_cfg", "tp_comm_bootstrap_backend", "overlap_p2p_comm", "batch_p2p_comm"),
    *("defer_embedding_wgrad_compute", "wgrad_deferral_limit"),
)
ON_DDP = ("overlap_grad_reduce", "overlap_param_gather", "align_param_gather", "bucket_size")
ON_THE_OPTIMIZER = ("overlap_param_gather", "overlap_param_gather_with_optimizer_step")


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    be_on("h100", monkeypatch)
    return te.install("newest", monkeypatch)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    userbuffers.release()
    dist.destroy_process_group()


def applied(trainer, model):
    values = {name: getattr(model.config, name) for name in ON_THE_MODEL}
    values |= {name: getattr(trainer.strategy.ddp_config, name) for name in ON_DDP}
    return values | {f"optimizer.{name}": getattr(model.optim.config, name) for name in ON_THE_OPTIMIZER}


def test_it_takes_the_stock_arguments_in_the_stock_order():
    theirs = list(inspect.signature(stock.MegatronCommOverlapCallback).parameters)
    assert len(theirs) == 12
    assert list(inspect.signature(CommOverlapCallback).parameters)[:12] == theirs


def corrections(layout, arguments):
    """Every deliberate difference from NeMo's callback, as the value that we give."""
    corrected = {"tp_comm_bootstrap_backend": "nccl"}  # unset, TE would pick MPI
    defers = arguments.get("defer_embedding_wgrad_compute") and layout["pp"] > 1
    corrected["wgrad_deferral_limit"] = arguments.get("wgrad_deferral_limit", 22) if defers else 0  # -1 is invalid
    if layout["pp"] == 1:  # nothing would drain the deferred gradients
        corrected["defer_embedding_wgrad_compute"] = False
    if layout["tp"] == 1 or not layout["sp"]:  # no table is left behind where the overlap is off
        corrected["tp_comm_overlap_cfg"] = None
    if layout["dp"] == 1 and layout["cp"] > 1:  # context ranks reduce gradients too
        corrected |= dict.fromkeys(
            ("overlap_grad_reduce", "overlap_param_gather", "optimizer.overlap_param_gather"), True
        )
        corrected |= {"align_param_gather": bool(layout["vp"]), "bucket_size": arguments.get("bucket_size", 2**27)}
    return corrected


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        dict(tp_comm_overlap=True, tp_comm_overlap_cfg=H100_PRESET, bucket_size=1000),
        dict(defer_embedding_wgrad_compute=True),
        dict(defer_embedding_wgrad_compute=True, wgrad_deferral_limit=5),
    ],
    ids=["defaults", "tp", "deferral", "limit"],
)
def test_it_equals_the_stock_callback_but_for_the_listed_corrections(monkeypatch, arguments):
    monkeypatch.setattr(stock, "HAVE_TE", True)
    # It needs the process groups.
    monkeypatch.setattr("nemo_overlap.training.context.ContextParallelism.prepare", lambda *_: None)
    grid = itertools.product([(1, False), (2, False), (2, True)], [(1, None), (2, None), (4, 2)], [1, 2], [1, 2])
    for (tp, sp), (pp, vp), cp, dp in grid:
        layout = dict(tp=tp, sp=sp, pp=pp, vp=vp, cp=cp, dp=dp)
        for name, size in dict(data_parallel_size=dp, tensor_model_parallel_size=tp, context_parallel_size=cp).items():
            monkeypatch.setattr(AppState(), name, size)
        theirs = applied(*set_up(stock.MegatronCommOverlapCallback(**arguments), **layout))
        if theirs["tp_comm_overlap_cfg"]:
            theirs["tp_comm_overlap_cfg"] = read_table(theirs["tp_comm_overlap_cfg"])
        assert applied(*set_up(CommOverlapCallback(**arguments), **layout)) == theirs | corrections(
            layout, arguments
        ), layout


def test_our_presets_are_nemos():
    theirs = {
        name: read_table(preset) for name, preset in vars(stock_presets).items() if name.startswith("userbuffers_")
    }
    assert len(theirs) == len(PRESETS) == 19
    for preset in PRESETS:
        cp = f"_cp{preset.cp}" * (preset.cp > 1)
        shape = f"h{preset.hidden}_tp{preset.tp}{cp}_mbs{preset.micro_batch_size}_seqlen{preset.seq_length}"
        assert (
            theirs[f"userbuffers_{preset.precision}_{preset.gpu}_{shape}" + "_lora" * preset.adapters] == preset.table
        )


def test_chunks_that_nemo_rebuilds_get_the_same_settings():
    callback = CommOverlapCallback(tp_comm_overlap=True, defer_embedding_wgrad_compute=True)
    _, model = set_up(callback, tp=2, pp=2, vp=2, dp=2)
    rebuilt = io.reinit(model)
    assert [getattr(rebuilt.config, name) for name in ON_THE_MODEL] == [
        callback.plan.settings[name] for name in ON_THE_MODEL
    ]
    assert rebuilt.config.tp_comm_overlap
    assert rebuilt.optim.config.overlap_param_gather


def test_values_on_the_users_configs_stay():
    values = applied(
        *set_up(
            CommOverlapCallback(),
            tp=2,
            pp=4,
            vp=2,
            dp=2,
            ddp={"bucket_size": 777},
            tp_comm_overlap=True,
            overlap_p2p_comm=False,
        )
    )
    assert (values["bucket_size"], values["tp_comm_overlap"], values["overlap_p2p_comm"]) == (777, True, False)


def test_one_callback_serves_another_layout_and_a_second_stage():
    callback = CommOverlapCallback(tp_comm_overlap=True)
    assert not set_up(callback)[1].config.tp_comm_overlap
    trainer, model = set_up(callback, tp=2, pp=2, vp=2)
    first = callback.plan
    callback.setup(trainer, model, "validate")
    assert model.config.tp_comm_overlap
    assert callback.plan == first


def test_bad_arguments_fail_at_once():
    with pytest.raises(JobError, match="bucket_size=True"):
        CommOverlapCallback(bucket_size=True)
    with pytest.raises(JobError, match="needs sequence_parallel"):
        set_up(CommOverlapCallback(tp_comm_overlap=True, strict=True), tp=2, sp=False)


@pytest.mark.parametrize(
    ("at_start", "now", "said"),
    [
        (None, None, "is unset, but this job needs 1"),
        ("32", "32", "is 32"),
        (None, "1", "set inside Python"),
        ("1", "1", None),
    ],
)
def test_it_checks_that_the_environment_was_set_in_time(monkeypatch, at_start, now, said):
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    monkeypatch.setattr("nemo_overlap.mcore.late_environment._starting_environment", lambda: {name: at_start})
    if now:
        monkeypatch.setenv(name, now)
    set_up(callback := CommOverlapCallback(), tp=2)
    assert ("environment-too-late" in codes(callback.plan)) == bool(said)
    if said:
        assert said in message(callback.plan, "environment-too-late")
        assert "PerfEnvPlugin" in message(callback.plan, "environment-too-late")


def test_ranks_with_different_plans_stop(monkeypatch):
    monkeypatch.setattr(
        "nemo_overlap.training.callback.gather",
        lambda mine: [mine, Vote("h100", "other", "n9") if isinstance(mine, Vote) else mine],
    )
    with pytest.raises(JobError, match=r"different plans: .*on n9"):
        set_up(CommOverlapCallback())


def test_our_recipe_without_the_plugin_stops():
    with pytest.raises(JobError, match=r"plugins=\[PerfEnvPlugin\(\)\]"):
        set_up(CommOverlapCallback(recipe={"name": "llama3_70b_perf"}))


def test_a_tp_group_across_nodes_needs_one_fabric():
    assert split_tp_group([("a", "x"), ("b", "x"), ("c", "y"), ("d", "y")], 2) is None
    assert split_tp_group([("a", "x"), ("b", "x"), ("c", "y"), ("d", "y")], 4) == "a, b, c, d"
    assert split_tp_group([("a", None), ("a", None), ("b", None), ("c", None)], 2) == "b, c"


def test_misspellings_in_the_nccl_file(tmp_path):
    (tmp_path / "nccl.yaml").write_text("dpcp: {min_ctas: 2}\ntp: {max_cta: 8}\n")
    trainer, model = trainer_and_model(callback := CommOverlapCallback())
    trainer.strategy.nccl_communicator_config_path = str(tmp_path / "nccl.yaml")
    callback.setup(trainer, model, "fit")
    assert [f.message.split(". ")[-1] for f in callback.plan.findings] == [
        "Did you mean dp_cp?",
        "Did you mean max_ctas?",
    ]


@pytest.mark.parametrize("version", te.VERSIONS)
@pytest.mark.usefixtures("one_rank")
class TestAgainstTransformerEngine:
    def start(self, arguments=None, **job):
        callback = CommOverlapCallback(**OVERLAP | (arguments or {}))
        trainer, model = set_up(callback, **{"tp": 4} | job)
        callback.on_fit_start(trainer, model)
        return callback, trainer, model

    def test_buffers_are_made_once_for_all_stages_and_released(self, monkeypatch, version):
        base = te.install(version, monkeypatch)
        callback, trainer, model = self.start(data={"seq_length": 512})
        made = list(base.made)
        callback.teardown(trainer, model, "fit")
        for stage, hook in {"validate": "validation", "test": "test", "predict": "predict"}.items():
            callback.setup(trainer, model, stage)
            getattr(callback, f"on_{hook}_start")(trainer, model)
            callback.teardown(trainer, model, stage)

        assert len(base.made) == len(made) >= 10
        assert {(tuple(b.shape), b.dtype, b.tp_size) for b in made} == {
            ((1024, 1024), torch.bfloat16, 4)
        }  # the data's 2 x 512
        callback.release()
        assert base._ub_communicators is None

    def test_after_an_exception_nothing_waits_to_free_them(self, monkeypatch, version):
        base, at_exit = te.install(version, monkeypatch), []
        monkeypatch.setattr("atexit.register", at_exit.append)
        monkeypatch.setattr("atexit.unregister", lambda function: at_exit.clear())
        callback, trainer, model = self.start()
        assert userbuffers.release in at_exit
        callback.on_exception(trainer, model, RuntimeError())
        assert (at_exit, bool(base._ub_communicators)) == ([], True)

    def test_after_an_exception_python_does_not_free_them_either(self, monkeypatch, version):
        base = te.install(version, monkeypatch)
        callback, trainer, model = self.start()
        buffer = weakref.ref(base.made[0])
        callback.on_exception(trainer, model, RuntimeError())
        base.made.clear()
        base._ub_communicators = None  # as the interpreter does when it ends
        gc.collect()
        assert buffer() is not None

    def test_every_preset_is_accepted(self, monkeypatch, version):
        base = te.install(version, monkeypatch)
        for preset in PRESETS:
            _, _, model = self.start(
                {"tp_comm_overlap_cfg": preset.table}, precision=FP8 if preset.precision == "fp8" else None
            )
            buffers = {key if isinstance(key, str) else key[0]: b for key, b in base._ub_communicators.items()}
            assert {name: buffers[name].num_comm_sm for name in preset.table} == {
                n: e["num_sm"] for n, e in preset.table.items()
            }
            assert model.config.tp_comm_overlap_rs_dgrad == preset.adapters

    def test_a_bf16_preset_in_fp8_keeps_its_reduce_scatter_in_bf16(self, monkeypatch, version):
        base = te.install(version, monkeypatch)
        self.start({"tp_comm_overlap_cfg": H100_PRESET}, precision=FP8)
        dtypes = {key if isinstance(key, str) else key[0]: b.dtype for key, b in base._ub_communicators.items()}
        assert (dtypes["qkv_fprop"], dtypes["proj_fprop"]) == (torch.uint8, torch.bfloat16)

    def test_fp16(self, monkeypatch, version):
        base = te.install(version, monkeypatch)
        self.start(precision=dict(precision="16-mixed", params_dtype=torch.half))
        assert {buffer.dtype for buffer in base.made} == {torch.half}

    def test_fp8_with_bf16_end_layers(self, monkeypatch, version):
        base = te.install(version, monkeypatch)
        callback, *_ = self.start(precision=FP8 | dict(fp8_recipe="tensorwise", first_last_layers_bf16=True))
        if version == "2.4.0":
            assert not base.made
            assert "tp-overlap-two-precisions" in codes(callback.plan)
        else:
            assert base.get_ub("qkv_fprop", True) is not base.get_ub("qkv_fprop", False)

    def test_a_board_without_multicast(self, monkeypatch, version):
        base = te.install(version, monkeypatch, multicast=False)
        monkeypatch.setattr(os, "environ", dict(os.environ))
        self.start()
        assert base.made
        assert os.environ["UB_SKIPMC"] == "1"

    @pytest.mark.skipif(dist.is_nccl_available(), reason="needs a backend that this torch lacks")
    def test_a_failure_is_explained_and_does_not_block_a_retry(self, monkeypatch, version):
        base = te.install(version, monkeypatch)
        with pytest.raises(JobError, match=r"compiled with 'nccl'.*tp_comm_overlap=False"):
            self.start({"tp_comm_bootstrap_backend": None})
        self.start()
        assert base.made
