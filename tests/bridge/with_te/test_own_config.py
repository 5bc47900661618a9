"""What Bridge makes of a config only as it finalises it must be what the plan has counted on."""

import pytest
from megatron.bridge.training.comm_overlap import CommOverlapConfig

from nemo_overlap.bridge import check, with_overlap
from nemo_overlap.plan.findings import JobError
from tests.bridge.own_config import PIPELINE, own_config
from tests.bridge.with_te.test_adopt import errors
from tests.bridge.with_te.test_recipes import assert_bridge_holds

TP = dict(precision="bf16_mixed", tensor_model_parallel_size=2, sequence_parallel=True)
EXPERTS = dict(num_moe_experts=8, moe_router_topk=2, moe_token_dispatcher_type="alltoall", moe_grouped_gemm=True)
NODE = dict(gpu="h100", num_nodes=1)


def test_the_deferral_defect_is_found_when_only_ddp_asks_for_the_distributed_optimizer():
    deferral = CommOverlapConfig(tp_comm_overlap=False, defer_embedding_wgrad_compute=True, wgrad_deferral_limit=3)
    config = own_config(comm_overlap=deferral, **TP, **PIPELINE)
    config.optimizer.use_distributed_optimizer = False
    assert "deferral-not-exact" in errors(check(config, **NODE))


@pytest.mark.parametrize(("fields", "keys"), [(dict(expert_model_parallel_size=4), {}), ({}, dict(ep=4))])
def test_an_unset_etp_is_what_bridge_would_make_it(finalise, fields, keys):
    [callback] = with_overlap(own_config(**TP, **EXPERTS, **fields), **NODE, **keys)
    stock = finalise(own_config(**TP, **EXPERTS, expert_model_parallel_size=4), callback.plan)
    assert callback.plan.layout.etp == stock.model.expert_tensor_parallel_size


def test_a_key_for_etp_holds_even_if_it_equals_tp(finalise):
    [callback] = with_overlap(config := own_config(**TP, **EXPERTS), **NODE, ep=4, etp=2)
    assert finalise(config, callback.plan).model.expert_tensor_parallel_size == 2


@pytest.mark.parametrize("provider", [True, False])
def test_settings_on_either_kind_of_model_stay(finalise, provider):
    asked = dict(defer_embedding_wgrad_compute=True, wgrad_deferral_limit=3, overlap_p2p_comm_warmup_flush=True)
    [callback] = with_overlap(config := own_config(provider=provider, **TP, **PIPELINE, **asked), **NODE)
    assert callback.plan.settings.items() >= asked.items()
    assert_bridge_holds(callback.plan, finalise(config, callback.plan))


def test_only_the_tokenizers_vocabulary_is_padded():
    config = own_config(**TP)
    config.model.vocab_size = config.tokenizer.vocab_size = 50257
    assert "width-by-tp" in errors(check(config, **NODE))
    config.model.vocab_size = None
    assert check(config, **NODE).job.model.vocab == 50432


def test_a_key_turns_off_graphs_of_single_modules():
    config = own_config(**TP, cuda_graph_impl="transformer_engine", use_te_rng_tracker=True)
    config.model.cuda_graph_scope = ["attn"]
    with_overlap(config, **NODE, cuda_graphs=False)
    assert config.model.cuda_graph_impl == "none"


def test_what_could_not_work_is_refused():
    with pytest.raises(JobError, match=r"Set checkpoint\.save"):
        with_overlap(own_config(**TP), **NODE, profile_steps="5")
    (config := own_config(**TP)).dist.use_sharp = True
    assert "SHARP" in errors(check(config, **NODE))["not-on-bridge"]


def test_a_checkpoint_without_our_record_keeps_its_one_bucket_unless_only_its_weights_load(tmp_path):
    def loading(**fields):
        config = own_config(**TP)
        vars(config.checkpoint).update(load=str(tmp_path), **fields)
        return config

    (tmp_path / "iter_0000100").mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("100")
    assert not with_overlap(loading(), **NODE)[0].plan.overlap.overlap_grad_reduce
    assert with_overlap(loading(finetune=True), layout="auto", **NODE)[0].plan.overlap.overlap_grad_reduce
