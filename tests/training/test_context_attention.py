"""Our attention and its process groups on gloo ranks, against attention in one process and Megatron's own groups."""

import contextlib
import json
import os
import socket
import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.utils import get_batch_on_this_cp_rank

from nemo_overlap.plan.findings import JobError
from nemo_overlap.plan.rules.context_parallel import ContextParallelPlan
from nemo_overlap.training.context import ContextParallelism, groups, kernels, route
from nemo_overlap.training.context.attention import ContextParallelAttention

pytestmark = pytest.mark.ranks

TOKENS, BATCH, HEADS, KV_HEADS, CHANNELS = 48, 2, 16, 8, 8
CONTEXTS = {
    4: [
        ContextParallelPlan(4),
        ContextParallelPlan(4, 4),
        ContextParallelPlan(4, 2),
        ContextParallelPlan(4, window=2),
        ContextParallelPlan(2),
        ContextParallelPlan(2, 2),
    ],
    8: [
        ContextParallelPlan(8),
        ContextParallelPlan(8, 8),
        ContextParallelPlan(8, 2),
        ContextParallelPlan(8, 4),
        ContextParallelPlan(8, window=2),
        ContextParallelPlan(8, window=4),
    ],
}
CONTEXTS[8] += [
    ContextParallelPlan(8, 2, window=2),
    ContextParallelPlan(4, 2),
    ContextParallelPlan(4, window=2),
]  # the last two beside TP 2
CASES = [
    (ranks, replace(context, send_recv_groups=send_recv, own_attention=True))
    for ranks, contexts in CONTEXTS.items()
    for context in contexts
    for send_recv in {False, context.ring > 1}
]
EVERYTHING = ContextParallelPlan(8, 2, window=2, send_recv_groups=True, own_attention=True)
NCCL_FILE = "cp: {max_ctas: 1}\nhcp: {max_ctas: 2}\ncp_ring: {max_ctas: 3}\ncp_window_twin: {max_ctas: 4}"


def name(context):
    shape = f"cp{context.size}-ulysses{context.ulysses}-window{context.window}"
    return f"{shape}-send-recv" if context.send_recv_groups else shape


def prepared(context, tp=1, config=None, nccl_file=None, cuda_graphs=False):
    """Starts a stage under a new owner, as another callback would."""
    plan = SimpleNamespace(context=context, layout=SimpleNamespace(tp=tp, cuda_graphs=cuda_graphs))
    strategy = SimpleNamespace(nccl_communicator_config_path=nccl_file)
    owner = ContextParallelism()
    owner.prepare(plan, SimpleNamespace(config=config or users_config(), strategy=strategy), None)
    dist.barrier()  # or a rank could free a group that a slower one is still connecting to
    return owner


def users_config():
    return SimpleNamespace(cp_comm_type=None, hierarchical_context_parallel_sizes=None, transformer_layer_spec="spec")


def group_count():
    return len(dist.distributed_c10d._world.pg_map)


def module(scale=None):
    config = TransformerConfig(num_layers=1, hidden_size=HEADS * CHANNELS, num_attention_heads=HEADS)
    return ContextParallelAttention(config, 1, AttnMaskType.causal, "self", 0.0, scale)


def own_part(tensor):
    return get_batch_on_this_cp_rank({"tokens": tensor.transpose(0, 1).contiguous()})["tokens"].transpose(0, 1)


def whole_inputs():
    torch.manual_seed(parallel_state.get_tensor_model_parallel_rank())  # each CP group has its own
    return [torch.randn(TOKENS, BATCH, heads, CHANNELS) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]


def plain_attention(query, key, value, scale):
    key, value = (tensor.repeat_interleave(HEADS // KV_HEADS, dim=2) for tensor in (key, value))
    scores = torch.einsum("qbhc,kbhc->bhqk", query, key) * (scale or CHANNELS**-0.5)
    scores = scores.masked_fill(torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("bhqk,kbhc->qbhc", scores.softmax(-1), value).flatten(2)


def results(attention, *tensors):
    *inputs, gradient = tensors
    output = attention(*(tensor.requires_grad_() for tensor in inputs))
    return [output.detach(), *torch.autograd.grad(output, inputs, gradient.flatten(2))]


def errors(dtype=torch.float32, scale=None, arrange=torch.clone):
    """The largest of the output's and of each gradient's."""
    whole = [tensor.to(dtype) for tensor in whole_inputs()]
    expected = results(partial(plain_attention, scale=scale), *(tensor.double() for tensor in whole))
    found = results(module(scale), *(arrange(own_part(tensor)) for tensor in whole))
    return [float((own_part(want) - got).abs().max()) for want, got in zip(expected, found, strict=True)]


def watch_ring():
    """The order of transfers and kernels, and the most received blocks that were alive at once."""
    events, received, alive = [], [], []

    def spy(owner, method, event):
        original = getattr(owner, method)

        def recorded(*args):
            events.append(event)
            result = original(*args)
            if event == ">":
                received.append(weakref.ref(result._incoming))
                alive.append(sum(block() is not None for block in received))
            return result

        return mock.patch.object(owner, method, recorded)

    with spy(route.Hop, "start", ">"), spy(route.Transfer, "wait", "."):
        with spy(kernels, "forward", "F"):
            output = module()(*(own_part(tensor).requires_grad_() for tensor in whole_inputs()[:3]))
        most_alive, kept = max(alive), sum(block() is not None for block in received)
        with spy(kernels, "backward", "B"):
            output.sum().backward()
    return {"events": "".join(events), "alive": most_alive, "kept": kept}


def masks_taken():
    causal = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1)
    documents = causal.clone()
    documents[..., TOKENS // 2 :, : TOKENS // 2] = True
    taken = []
    for kind, mask in {"causal": causal, "documents": documents}.items():
        with contextlib.suppress(JobError):
            module()(*map(own_part, whole_inputs()[:3]), **get_batch_on_this_cp_rank({"attention_mask": mask}))
            taken.append(kind)
    return taken


def watch_groups(folder):
    made, new_group, before = [], dist.new_group, group_count()

    def recorded(ranks, pg_options, group_desc, **others):
        made.append([group_desc, ranks, pg_options.config.max_ctas])
        return new_group(ranks, **others)

    # This build of PyTorch has no NCCL, and so not the class that holds its options.
    nccl = SimpleNamespace(Options=lambda **_: SimpleNamespace(config=SimpleNamespace()))
    with (
        mock.patch.object(dist, "new_group", recorded),
        mock.patch.object(dist, "ProcessGroupNCCL", nccl, create=True),
        mock.patch.object(dist, "get_backend", lambda: "nccl"),
    ):
        first = prepared(replace(EVERYTHING, own_attention=False), nccl_file=folder / "nccl.yaml")
    held_by_te = parallel_state.get_hierarchical_context_parallel_groups()
    first.destroy()
    seen = {"made": made, "left": group_count() - before}
    seen["hierarchy_left"] = parallel_state.get_hierarchical_context_parallel_groups(check_initialized=False)
    second = prepared(ContextParallelPlan(8, 2))
    seen["second_stage"] = [dist.get_process_group_ranks(group) for group in held_by_te]
    second.destroy()
    return seen


def watch_failed_stage():
    """The first owner gets no teardown before the second one's stage, on the same config."""
    config, before = users_config(), group_count()
    failed = prepared(EVERYTHING, config=config)
    following = prepared(ContextParallelPlan(8, 2, own_attention=True), config=config)
    seen = {"groups": group_count() - before, "wrapped": config.transformer_layer_spec.original, "errors": errors()}
    following.destroy()
    failed.destroy()  # it has nothing left to undo
    return seen | {"left": group_count() - before, "restored": config == users_config()}


def groups_kept_for_cuda_graphs():
    before = group_count()
    prepared(ContextParallelPlan(8, 2), cuda_graphs=True).destroy()
    with pytest.raises(RuntimeError, match="CommOverlapCallback"):
        groups.current()
    return group_count() - before


def hierarchy(context):
    ranks = parallel_state.get_context_parallel_global_ranks()
    every = [None] * dist.get_world_size()
    dist.all_gather_object(every, tuple(ranks))
    sizes = [context.ulysses, context.ring]
    megatrons = [parallel_state.create_hierarchical_groups(dist.get_rank(), cp, sizes)[0] for cp in sorted(set(every))]
    levels = parallel_state.get_hierarchical_context_parallel_groups(), next(filter(None, megatrons))
    return [[dist.get_process_group_ranks(group) for group in level] for level in levels]


def as_rank(rank, ranks, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), ranks), rank=rank, world_size=ranks)
    seen = {}
    for size in (ranks // 2, ranks):
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            ranks // size, context_parallel_size=size, create_gloo_process_groups=False
        )
        for context in (context for count, context in CASES if (count, context.size) == (ranks, size)):
            prepared(context, tp=ranks // size)
            seen[name(context)] = {"errors": errors()}
            seen[name(context)] |= watch_ring() if context.ring > 1 else {}
            seen[name(context)] |= {"hierarchy": hierarchy(context)} if context.hierarchical else {}
    owner = prepared(ContextParallelPlan(ranks, own_attention=True))
    seen["bf16"] = errors(torch.bfloat16)
    seen["scaled"] = errors(scale=0.1)
    seen["strided"] = errors(arrange=lambda tensor: tensor.mT.contiguous().mT)
    seen["masks"] = masks_taken()
    owner.destroy()
    if ranks == 8:
        seen["groups"] = watch_groups(folder)
        seen["failed_stage"] = watch_failed_stage()
        seen["kept_for_graphs"] = groups_kept_for_cuda_graphs()
        with pytest.raises(JobError, match="cp-rank-order"):
            prepared(ContextParallelPlan(4), tp=2)
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    dist.barrier()


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """By the number of ranks, what each of them saw."""
    found = {}
    for ranks in CONTEXTS:
        folder = tmp_path_factory.mktemp("ranks")
        (folder / "nccl.yaml").write_text(NCCL_FILE)
        torch.multiprocessing.start_processes(as_rank, (ranks, folder), ranks, start_method="fork")
        found[ranks] = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return found


def cases(wanted=lambda context: True):
    chosen = [pytest.param(*case, id=f"{case[0]}ranks-{name(case[1])}") for case in CASES if wanted(case[1])]
    return pytest.mark.parametrize(("ranks", "context"), chosen)


@cases()
def test_output_and_gradients_are_those_of_one_process(seen, ranks, context):
    assert all(error < 1e-5 for rank in seen[ranks] for error in rank[name(context)]["errors"])


@pytest.mark.parametrize(("kind", "bound"), [("scaled", 1e-5), ("strided", 1e-5), ("bf16", 0.06)])
def test_other_inputs(seen, kind, bound):
    assert all(error < bound for ranks in seen.values() for rank in ranks for error in rank[kind])


@pytest.mark.parametrize(
    ("context", "events"),
    [
        (ContextParallelPlan(4), ">F.>F.>F.F" + ">B>.>B.>.>B.>.B.>."),
        # The block for the next window leaves first, and is not waited for until this window is done.
        (ContextParallelPlan(4, window=2), ">>F.F.>F.F" + ">>B>.B.>.>B.>.B.>."),
    ],
)
def test_each_kernel_runs_while_the_next_block_travels(seen, context, events):
    """> starts a transfer, a dot waits for one, and F and B are the kernels."""
    assert {rank[name(context)]["events"] for rank in seen[4]} == {events}


@cases(lambda context: context.ring == 8)
def test_the_whole_sequence_is_never_held(seen, ranks, context):
    for rank in seen[ranks]:
        assert rank[name(context)]["alive"] <= (4 if context.window > 1 else 3)
        assert rank[name(context)]["kept"] == 0


def test_a_mask_that_separates_documents_is_refused(seen):
    assert all(rank["masks"] == ["causal"] for rank in seen[4])


@cases(lambda context: context.hierarchical)
def test_the_hierarchy_is_the_one_that_megatron_would_build(seen, ranks, context):
    for rank in seen[ranks]:
        ours, megatrons = rank[name(context)]["hierarchy"]
        assert ours == megatrons


def test_every_rank_creates_every_group_in_one_order_with_its_options(seen):
    windows = [[0, 2], [4, 6], [1, 3], [5, 7]]
    rings = [[0, 2, 4, 6], [1, 3, 5, 7]]
    expected = [
        *(["cp_ulysses", ranks, 2] for ranks in ([0, 1], [2, 3], [4, 5], [6, 7])),  # from hcp
        *(["cp_ring", ranks, 3] for ranks in rings),
        *(["cp_window", ranks, 3] for ranks in windows),
        *(["cp_ring_twin", ranks, 3] for ranks in rings),
        *(["cp_window_twin", ranks, 4] for ranks in windows),
    ]
    assert all(rank["groups"]["made"] == expected for rank in seen[8])


def test_no_group_outlives_the_stage(seen):
    assert all((rank["groups"]["left"], rank["groups"]["hierarchy_left"]) == (0, None) for rank in seen[8])


def test_a_stage_that_failed_under_another_callback_leaves_nothing_to_the_next(seen):
    for stage in (rank["failed_stage"] for rank in seen[8]):
        assert (stage["groups"], stage["wrapped"], stage["left"], stage["restored"]) == (2, "spec", 0, True)
        assert max(stage["errors"]) < 1e-5


def test_groups_that_a_cuda_graph_may_have_captured_are_not_freed(seen):
    assert all(rank["kept_for_graphs"] == 2 for rank in seen[8])


def test_attention_that_was_built_earlier_gets_the_next_stages_groups(seen):
    assert seen[8][5]["groups"]["second_stage"] == [[4, 5], [1, 3, 5, 7]]
