"""Our factories, against NeMo's and Megatron's own classes."""

import sys
from dataclasses import replace

import fiddle as fdl
import nemo_run as run
import pytest
import yaml
from nemo.collections import llm
from nemo.lightning import io
from nemo_run.cli.cli_parser import parse_cli_args
from nemo_run.core.serialization.yaml import YamlSerializer
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from nemo_overlap import CommOverlapCallback, JobError, check, recipes
from nemo_overlap.graph.pieces import configs_of
from nemo_overlap.mcore import fields
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.recipes import RECIPES, llama3_8b_perf, llama3_70b_perf, llama31_8b_perf, mixtral_8x7b_perf
from nemo_overlap.training.configs import live_configs
from nemo_overlap.training.observe import read_job
from tests.support import te
from tests.support.live import be_on, connected, landing_on, layers_built
from tests.support.plans import codes, plan_of


def sizes(recipe):
    names = ("tensor_model", "pipeline_model", "context", "virtual_pipeline_model")
    return [getattr(recipe.trainer.strategy, f"{name}_parallel_size") for name in names]


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_a_recipe_is_a_plain_partial_of_nemos_own_model(name):
    recipe, ours = getattr(recipes, name)(), RECIPES[name]
    assert type(recipe) is run.Partial
    assert recipe.__fn_or_cls__ is llm.pretrain
    assert ZlibJSONSerializer().deserialize(ZlibJSONSerializer().serialize(recipe)) == recipe
    assert yaml.safe_load(YamlSerializer().serialize(recipe))["model"]["config"]["vocab_size"] == ours.model.vocab

    nemos = read_job(configs_of(recipe), 1, 1, adapters=False).model
    assert replace(nemos, ends_count_as_layers=ours.model.ends_count_as_layers) == ours.model
    assert recipe.model.config.attention_dropout == recipe.model.config.hidden_dropout == ours.dropout
    plan = check(recipe, gpu="h100")
    as_on_a_node = replace(plan, findings=tuple(each for each in plan.findings if each.code != "smaller-gain"))
    assert as_on_a_node.to_dict() == plan_of(name.removesuffix("_perf")).to_dict()


@pytest.mark.parametrize(
    "name", [name for name in recipes.RECIPES if name not in ("llama31_8b_perf", "llama31_70b_perf")]
)
def test_every_variant_meets_its_preconditions(name, monkeypatch):
    monkeypatch.setattr("megatron.core.transformer.transformer_config.is_te_min_version", lambda *_: True)
    variants = [(v.gpu, v.precision, v.gpus, v.global_batch_size) for v in RECIPES[name].variants]
    variants += [(gpu, "bf16", RECIPES[name].gpus, None) for gpu in ("a100", "h200", "b300", "gb300")]
    for gpu, precision, gpus, batch in variants:
        keys = dict(gpu=gpu, precision=precision, num_nodes=gpus // GPUS[gpu].gpus_per_node, global_batch_size=batch)
        recipe = getattr(recipes, name)(**keys, token_dropping=name.startswith("mixtral") or None)
        plan = check(recipe)
        assert plan.ok, (keys, plan.findings)
        with monkeypatch.context() as patch:
            for variable, value in plan.env.items():
                patch.setenv(variable, value)
            trainer, model = connected(recipe)
        strategy, config, ddp, layout = trainer.strategy, model.config, trainer.strategy.ddp_config, plan.layout

        live = live_configs(trainer, model)
        assert fields.read_layout(live).by_name | {"gpus": gpus} == vars(layout), keys
        assert layers_built(config, layout) == config.num_layers
        assert (config.fp8 is not None, ddp.grad_reduce_in_fp32) == (precision != "bf16", False)
        assert not ddp.reuse_grad_buf_for_mxfp8_param_ag
        assert config.use_te_rng_tracker == layout.cuda_graphs
        assert not layout.cuda_graphs or "expandable" not in plan.env.get("PYTORCH_CUDA_ALLOC_CONF", "")
        for_fsdp = (
            ddp.use_megatron_fsdp,
            strategy.save_ckpt_format == "fsdp_dtensor",
            config.init_model_with_meta_device,
        )
        assert for_fsdp == (layout.fsdp,) * 3
        assert (ddp.data_parallel_sharding_strategy == "optim_grads_params") == layout.fsdp


def test_the_older_way_to_ask_for_cuda_graphs_really_fails():
    recipe = llama3_8b_perf(gpu="b200", cuda_graphs=False)
    recipe.model.config.enable_cuda_graph = True
    assert "cuda-graphs-companions" in codes(check(recipe), "error")
    with pytest.raises(AssertionError, match="enable_cuda_graph"):
        connected(recipe)


def test_the_speed_settings_of_nvidias_runs():
    recipe = llama3_70b_perf()
    assert (recipe.model.config.cross_entropy_fusion_impl, recipe.trainer.log_every_n_steps) == ("te", 1)
    assert recipe.optim.config.use_precision_aware_optimizer
    assert not recipe.trainer.strategy.ddp.check_for_nan_in_grad
    assert fdl.build(recipe.data).tokenizer.vocab_size == 128256


def test_real_data():
    recipe = llama3_70b_perf(data_path="/data/web.bin", tokenizer="/models/llama", dir="/runs")
    assert (recipe.data.paths, recipe.data.index_mapping_dir) == (["/data/web"], "/runs/data_index")
    assert recipe.trainer.strategy.ddp.check_for_nan_in_grad
    assert recipe.resume.resume_if_exists
    assert recipe.log.ckpt.save_optim_on_train_end
    with pytest.raises(JobError, match="needs the tokenizer"):
        llama3_70b_perf(data_path="/data/web")


def test_token_dropping_is_opt_in():
    assert mixtral_8x7b_perf().model.config.moe_expert_capacity_factor is None
    assert mixtral_8x7b_perf(token_dropping=True).model.config.moe_expert_capacity_factor == 1


@pytest.mark.parametrize("saved_and_loaded", [False, True])
def test_what_the_user_set_stays_on_another_gpu(monkeypatch, saved_and_loaded):
    overrides = [
        "trainer.strategy.pipeline_model_parallel_size=8",
        "trainer.log_every_n_steps=10",
        "trainer.strategy.ddp.overlap_grad_reduce=False",
    ]
    recipe = parse_cli_args(llama3_70b_perf(cp=2), overrides)
    if saved_and_loaded:
        recipe = ZlibJSONSerializer().deserialize(ZlibJSONSerializer().serialize(recipe))
    landed = landing_on("b200", recipe, monkeypatch)
    assert sizes(landed)[1:3] == [8, 2]
    assert sizes(landed)[0] < 4  # H100's TP was not the user's
    assert landed.trainer.log_every_n_steps == 10
    assert [c.overlap_grad_reduce for c in landed.trainer.callbacks if c.__fn_or_cls__ is CommOverlapCallback] == [
        False
    ]


def test_a_node_undoes_the_provisional_variant(monkeypatch):
    recipe = llama3_8b_perf(precision="fp8")
    assert recipe.trainer.strategy.fsdp == "megatron"
    landed, direct = landing_on("b200", recipe, monkeypatch, nodes=1), llama3_8b_perf(precision="fp8", gpu="b200")
    assert (landed.trainer.strategy, landed.model, landed.data) == (direct.trainer.strategy, direct.model, direct.data)


def test_a_dotted_sequence_length_reaches_the_model(monkeypatch):
    recipe = parse_cli_args(llama31_8b_perf(), ["data.seq_length=32768"])
    assert landing_on("h100", recipe, monkeypatch, nodes=1).model.config.seq_length == 32768


def test_a_saved_context_loads_without_this_package(monkeypatch, tmp_path):
    recipe = landing_on(
        "b200", llama3_70b_perf(save_every=10, dir="/runs", cp=1, tp=2, pp=4, cuda_graphs=True), monkeypatch
    )
    be_on("b200", monkeypatch)
    te.install("newest", monkeypatch)
    monkeypatch.setattr("nemo_overlap.training.userbuffers.acquire", lambda *_: None)
    monkeypatch.setattr("nemo_overlap.mcore.gradient_sync.hold_deferred_bucket", lambda *_: None)
    monkeypatch.setattr("nemo_overlap.mcore.gradient_sync.align_gradient_reduction", lambda *_: None)
    recipe.model.config.gradient_accumulation_fusion = True
    trainer, model = connected(recipe)
    [callback] = [each for each in trainer.callbacks if isinstance(each, CommOverlapCallback)]
    callback.setup(trainer, model, "fit")
    assert model.config.tp_comm_overlap
    assert model.config.defer_embedding_wgrad_compute
    vars(model)["module"] = None  # Megatron's wrapper, which only the repairs above would read
    trainer.strategy.megatron_parallel = [model]
    callback.on_fit_start(trainer, model)
    io.TrainerContext.from_trainer(trainer).io_dump(tmp_path / "context", yaml_attrs=["model"])

    assert not any(b"nemo_overlap" in path.read_bytes() for path in (tmp_path / "context").iterdir())
    for name in [name for name in sys.modules if name.startswith("nemo_overlap")]:
        monkeypatch.setitem(sys.modules, name, None)
    config = io.load_context(tmp_path).model.config
    assert (config.tp_comm_overlap, config.defer_embedding_wgrad_compute, config.cuda_graph_impl) == (
        False,
        False,
        "none",
    )


def test_a_synthetic_run_that_saves_resumes_its_data_as_a_rehearsal_does():
    """The rehearsals show that this resumes exactly. NeMo's own mock data would start again."""
    on_gpus, rehearsed = (llama3_70b_perf(save_every=10, dir="/runs", rehearse=each).data for each in (False, True))
    for method in ("state_dict", "load_state_dict"):
        assert getattr(fdl.get_callable(on_gpus), method) is getattr(fdl.get_callable(rehearsed), method)


@pytest.mark.parametrize("split", ["auto", "even", "Et*40 | t*40L"])
def test_a_split_that_only_the_key_takes_is_refused_as_an_override(split):
    recipe = llama3_70b_perf(gpu="h100")
    recipe.trainer.strategy.pipeline_model_parallel_layout = split
    with pytest.raises(JobError, match="give it as the key pipeline_split"):
        check(recipe)


def test_modules_in_one_string_are_refused_as_an_override():
    recipe = llama3_70b_perf(gpu="h100")
    recipe.model.config.recompute_modules = "mlp"
    with pytest.raises(JobError, match="needs a list"):
        check(recipe)


def test_overlap_in_the_flush_as_an_override_needs_what_megatron_checks_with_it():
    recipe = llama3_70b_perf(gpu="h100")
    recipe.model.config.overlap_p2p_comm_warmup_flush = True
    assert codes(check(recipe), "error") == {"warmup-flush-needs-p2p-overlap"}
    with pytest.raises(ValueError, match="only compatible with overlap_p2p_comm"):
        connected(recipe)
    fdl.assign(recipe.model.config, overlap_p2p_comm=True, batch_p2p_comm=False)
    assert check(recipe).ok and connected(recipe)[1].config.overlap_p2p_comm_warmup_flush


def test_optimizer_instances_that_nemo_overwrites_are_warned_of():
    recipe = llama3_70b_perf(gpu="h100")
    recipe.trainer.strategy.ddp.num_distributed_optimizer_instances = 2
    assert codes(check(recipe), "warning") == {"unknown-key"}
