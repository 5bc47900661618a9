"""What our attention refuses, how it enters a layer spec, and what needs no second rank."""

import copy
import pickle
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.parallel_state import RankGenerator
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from nemo.collections import llm
from nemo.collections.llm.gpt.model.gemma2 import Gemma2DotProductAttention

from nemo_overlap import CommOverlapCallback
from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.records.context_parallel import ContextParallelPlan, cp_ranks
from nemo_overlap.training.context import ContextParallelism, groups, kernels
from nemo_overlap.training.context.attention import ContextParallelAttention
from nemo_overlap.training.context.groups import RankGroups
from nemo_overlap.training.context.route import Route
from nemo_overlap.training.context.spec import WithContextAttention
from tests.support.live import be_on, set_up


# Once NeMo has instantiated a class, its subclasses in this process record no arguments. These two have none.
class OwnConfig(llm.GPTConfig): ...


class OwnModel(llm.GPTModel): ...


def config(**fields):
    return OwnConfig(num_layers=2, hidden_size=32, num_attention_heads=4, **{"attention_dropout": 0} | fields)


def module(mask=AttnMaskType.causal, kind="self", **fields):
    return ContextParallelAttention(config(**fields), 1, mask, kind)


def core(layer):
    return layer.submodules.self_attention.submodules.core_attention


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (dict(attention_dropout=0.1), "attention_dropout=0.1"),
        (dict(window_size=(128, 0)), "window_size"),
        (dict(softmax_type="learnable"), "learnable"),
        (dict(fp8_dot_product_attention=True), "FP8"),
        (dict(mask=AttnMaskType.padding), "padding"),
        (dict(kind="cross"), "cross"),
    ],
)
def test_a_model_that_it_would_train_wrongly_is_refused(arguments, shown):
    with pytest.raises(JobError, match=shown):
        module(**arguments)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (dict(attn_mask_type=AttnMaskType.no_mask), "no_mask"),
        (dict(attention_bias=torch.zeros(1)), "bias"),
        (dict(packed_seq_params=SimpleNamespace()), "packed"),
        (dict(query=torch.zeros(2, 1, 4, 8)), "2 queries and 4 keys"),
        (dict(attention_mask=torch.zeros(1, 1, 4, 4, dtype=torch.bool)), "not causal"),
    ],
)
def test_a_call_that_it_would_answer_wrongly_is_refused(monkeypatch, arguments, shown):
    monkeypatch.setattr(groups, "_current", RankGroups(ContextParallelPlan(2), [0, 1], 0, None, [], [], ExitStack()))
    with pytest.raises(JobError, match=shown):
        module()(**dict.fromkeys(("query", "key", "value"), torch.zeros(4, 1, 4, 8)) | arguments)


def test_outside_a_trainer_it_says_where_the_groups_went():
    with pytest.raises(RuntimeError, match="CommOverlapCallback"):
        module()(*[torch.zeros(4, 1, 4, 8)] * 3)


def test_nemos_default_spec_gets_our_attention():
    model = config()
    assert core(WithContextAttention.around(model)(model, vp_stage=0)) is ContextParallelAttention


@pytest.fixture
def no_ranks(monkeypatch):
    """Leaves out the process groups themselves, which need ranks."""

    def create(context, tp, stage, *_, **__):
        groups._make_current(RankGroups(context, [], 0, None, [None], [], stage))
        stage.callback(groups._clear_current)

    monkeypatch.setattr(groups, "create", create)
    yield
    groups.close_current_stage()


def test_a_saved_model_keeps_nothing_of_ours(no_ranks):
    model = OwnModel(config(cp_comm_type="p2p"))
    saved, spec = model.__io__.config, model.config.transformer_layer_spec
    before = dict(saved.__arguments__)
    plan = SimpleNamespace(
        context=ContextParallelPlan(4, 2, own_attention=True), layout=SimpleNamespace(tp=1, cuda_graphs=False)
    )
    owner = ContextParallelism()
    owner.prepare(plan, SimpleNamespace(config=model.config, strategy=None), model)
    assert isinstance(saved.transformer_layer_spec, WithContextAttention)
    owner.keep_out_of_checkpoints()
    assert saved.__arguments__ == before
    assert model.config.cp_comm_type == "a2a+p2p"
    owner.destroy()
    assert (model.config.cp_comm_type, model.config.transformer_layer_spec) == ("p2p", spec)


def test_the_callback_can_be_pickled_and_copied_before_setup():
    callback = CommOverlapCallback(cp_algorithm="ring")
    for other in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
        assert isinstance(other._context_parallelism, ContextParallelism)
        assert other._context_parallelism is not callback._context_parallelism


def test_the_values_of_a_failed_stage_are_not_taken_for_the_users(no_ranks, monkeypatch):
    be_on("h100", monkeypatch)
    trainer, model = set_up(
        CommOverlapCallback(cp_algorithm="hybrid", cp_send_recv_overlap=True), cp=4, attention_dropout=0
    )
    assert model.config.cp_comm_type == "a2a+p2p"
    following, fresh = CommOverlapCallback(), CommOverlapCallback()
    following.setup(trainer, model, "fit")  # the first had no teardown
    following.teardown(trainer, model, "fit")
    assert model.config.cp_comm_type is None
    assert "transformer_layer_spec" not in model.__io__.config.__arguments__
    set_up(fresh, cp=4, attention_dropout=0)
    assert following.plan.context == fresh.plan.context


def test_a_users_spec_is_copied_and_not_edited():
    layer = get_gpt_layer_local_spec()
    block = TransformerBlockSubmodules([layer, layer])
    assert core(WithContextAttention(layer)(config())) is ContextParallelAttention
    replaced = WithContextAttention(lambda _: block)(config())
    assert [core(each) for each in replaced.layer_specs] == [ContextParallelAttention] * 2
    assert [core(each) for each in block.layer_specs] == [DotProductAttention] * 2


def test_an_attention_with_mathematics_of_its_own_is_not_replaced():
    layer = get_gpt_layer_local_spec()
    layer.submodules.self_attention.submodules.core_attention = Gemma2DotProductAttention
    with pytest.raises(JobError, match="Gemma2DotProductAttention"):
        WithContextAttention(layer)(config())


@pytest.mark.parametrize("order", ["tp-cp-ep-dp-pp", "tp-cp-ep-pp-dp"])
@pytest.mark.parametrize(("tp", "cp", "dp", "pp"), [(1, 8, 1, 1), (2, 4, 3, 2), (4, 2, 1, 4), (3, 6, 2, 2)])
def test_cp_groups_are_megatrons_in_both_of_nemos_rank_orders(order, tp, cp, dp, pp):
    megatrons = RankGenerator(tp=tp, ep=1, dp=dp, pp=pp, cp=cp, order=order).get_ranks("cp")
    assert cp_ranks(tp * cp * dp * pp, tp, cp) == megatrons


@pytest.mark.parametrize(
    "context",
    [
        ContextParallelPlan(3),
        ContextParallelPlan(6, window=3),
        ContextParallelPlan(9, window=3),
        ContextParallelPlan(24, 2, window=4),
    ],
)
def test_with_send_recv_groups_each_send_meets_its_receive_also_in_odd_rings(context):
    context, ranks = replace(context, send_recv_groups=True), list(range(context.size))
    routes = [Route(RankGroups(context, ranks, rank, None, ["a", "b"], ["c", "d"], ExitStack())) for rank in ranks]
    kinds = ["_onward", "_gradient_onward"]
    if context.window > 1:
        kinds.append("_around")
    for kind in kinds:
        hops = [getattr(route, kind) for route in routes]
        assert all((hops[hop.to].source, hops[hop.to].receives_on) == (i, hop.sends_on) for i, hop in enumerate(hops))
        assert sum(hop.sends_on != hop.receives_on for hop in hops) >= 2 / 3 * context.size


def test_the_cuda_calls_fit_pytorchs_operators():
    """Tensors without data take the CUDA path as far as the operators' schemas and shape functions. No kernel runs."""
    query, key = (torch.empty(n, 2, heads, 64, dtype=torch.bfloat16, device="meta") for n, heads in ((32, 8), (16, 2)))
    output, log_sum, state = kernels.forward(query, key, key, False, None)
    assert (output.shape, log_sum.shape, log_sum.dtype) == (query.shape, (32, 2, 8), torch.float32)
    gradients = kernels.backward((query, key, key), output, output, log_sum, state, False, None)
    assert [gradient.shape for gradient in gradients] == [query.shape, key.shape, key.shape]
