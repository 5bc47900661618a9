"""The rules, held against Megatron itself."""

import json

import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.parallel_state import RankGenerator
from megatron.core.transformer import TransformerConfig

from nemo_overlap import JobError
from nemo_overlap.plan.keys import KEYS
from nemo_overlap.plan.parsing.recompute_modules import module_list
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.search.layout_keys import layout_keys
from nemo_overlap.recipes import RECIPES
from tests.support.live import layers_built
from tests.support.plans import plan_of
from tests.support.properties import seeded

size = st.sampled_from([1, 1, 2, 2, 3, 4, 8])
targets = dict(
    name=st.sampled_from([name.removesuffix("_perf") for name in RECIPES]), gpu=st.sampled_from(list(GPUS)[:7])
)
jobs = st.fixed_dictionaries(
    targets | dict(num_nodes=st.sampled_from([4, 12, 32, 64])),
    optional=dict.fromkeys(("tp", "pp", "vp", "cp", "ep", "micro_batch_size", "recompute_layers"), size)
    | dict.fromkeys(("fsdp", "overlap_p2p_comm", "defer_embedding_wgrad_compute", "tp_comm_overlap"), st.booleans()),
)


def megatrons_config(plan):
    model, layout = plan.job.model, plan.layout
    settings = ("tp_comm_overlap", "tp_comm_bootstrap_backend", "overlap_p2p_comm", "batch_p2p_comm")
    settings += ("overlap_p2p_comm_warmup_flush", "defer_embedding_wgrad_compute", "wgrad_deferral_limit")
    return TransformerConfig(
        **{name: plan.settings[name] for name in settings},
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vp if layout.vp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        sequence_parallel=layout.sequence_parallel,
        account_for_embedding_in_pipeline_split=layout.embedding_as_layer,
        account_for_loss_in_pipeline_split=layout.loss_as_layer,
        pipeline_model_parallel_layout=layout.pipeline_split if layout.stated_chunks else None,
        num_layers=model.layers,
        hidden_size=model.hidden,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        num_moe_experts=model.experts or None,
        add_bias_linear=False,
        pipeline_dtype=torch.bfloat16,
        gradient_accumulation_fusion=True,
        recompute_granularity=None if layout.recompute == "none" else layout.recompute,
        recompute_modules=module_list(layout.recompute_modules) or None,
        moe_grouped_gemm=model.experts > layout.ep,
        recompute_method="block" if layout.recompute_layers else None,
        recompute_num_layers=layout.recompute_layers or None,
        cpu_offloading=layout.offload_layers > 0,
        cpu_offloading_num_layers=layout.offload_layers,
        cuda_graph_impl="local" if layout.cuda_graphs else "none",
    )


def test_what_we_accept_megatron_accepts_and_resolving_again_changes_nothing():
    accepted = []

    @seeded(150)
    @given(jobs)
    def holds(keys):
        plan = plan_of(**keys)
        if not plan.ok:
            return
        accepted.append(keys)
        layout, config = plan.layout, megatrons_config(plan)
        assert layers_built(config, layout) == config.num_layers
        dense = RankGenerator(layout.tp, 1, layout.dp, layout.pp, layout.cp, "tp-cp-ep-dp-pp")
        replicas = layout.gpus // (layout.etp * layout.ep * layout.pp)
        experts = RankGenerator(layout.etp, layout.ep, replicas, layout.pp, 1, "tp-cp-ep-dp-pp")
        assert dense.world_size == experts.world_size == layout.gpus
        assert dense.get_ranks("pp") == experts.get_ranks("pp")

        again = plan_of(**keys | layout_keys(layout).by_name | plan.settings)
        assert (again.ok, again.layout, again.settings, again.env) == (True, layout, plan.settings, plan.env)

    holds()
    assert len(accepted) > 30


anything = st.one_of(
    st.integers(-2, 2**21), size, st.booleans(), st.floats(), st.text(max_size=8), st.lists(size, max_size=2)
)


@seeded(150)
@given(
    st.fixed_dictionaries(targets),
    st.dictionaries(st.sampled_from(sorted(set(KEYS) - set(targets))), anything, max_size=3),
)
def test_no_input_gives_a_traceback(target, keys):
    try:
        plan = plan_of(**target, **keys)
    except JobError as refusal:
        assert all(finding.level == "error" and finding.message for finding in refusal.findings)
    else:
        assert json.loads(json.dumps(plan.to_dict(), allow_nan=False))["ok"] == plan.ok
        assert str(plan).startswith(plan.title)
