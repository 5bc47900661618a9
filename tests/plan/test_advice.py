"""Whatever a refusal proposes gives a job that runs, with the user's other keys kept."""

import re
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.search.layout_keys import keys_to_get, layout_keys
from nemo_overlap.plan.search.ranking import usable_layouts
from nemo_overlap.recipes import RECIPES
from tests.support.plans import codes, job_and_request, message, plan_of
from tests.support.properties import seeded

ADVISING = {"no-layout", "out-of-memory", "spare-memory"}
SAVES = dict(dir="/runs", save_every=100)
size = st.sampled_from([1, 2, 2, 3, 4, 8])
target = dict(
    name=st.sampled_from([name.removesuffix("_perf") for name in RECIPES]),
    gpu=st.sampled_from(["a100", "h100", "b200", "gb200", "b300"]),
    num_nodes=st.sampled_from([1, 2, 3, 8, 13, 32]),
)
pins = dict.fromkeys(("tp", "pp", "vp", "cp", "ep", "micro_batch_size", "recompute_layers", "offload_layers"), size)
pins |= dict.fromkeys(("fsdp", "cuda_graphs", "sequence_parallel", "overlap_p2p_comm"), st.booleans())
pins |= dict(seq_length=st.sampled_from([4092, 32768]), global_batch_size=st.sampled_from([96, 512]))
pins |= dict(precision=st.just("fp8"), spare_memory_gib=st.just(20), saves=st.just(True))


@st.composite
def jobs(draw, most_pins):
    names = draw(st.lists(st.sampled_from(sorted(pins)), max_size=most_pins, unique=True))
    keys = draw(st.fixed_dictionaries(target | {name: pins[name] for name in names}))
    if keys["gpu"] == "a100":
        keys.pop("precision", None)
    return keys | SAVES if keys.pop("saves", False) else keys


def proposals(text):
    if counts := re.search(r"Node counts that work: ([\d, ]+)\.", text):
        return [dict(num_nodes=int(count)) for count in counts[1].split(",")]
    if keys := re.search(r"This would fit: (.*?)\.", text):
        return [dict(pair.split("=") for pair in keys[1].split())]
    return []


def test_every_proposal_runs():
    followed = Counter()

    @seeded(200)
    @given(jobs(most_pins=3))
    def holds(keys):
        plan = plan_of(**keys)
        for code in codes(plan, "error") & ADVISING:
            for change in proposals(message(plan, code)):
                followed["num_nodes" in change, "tp" in change] += 1
                assert codes(plan_of(**keys | change), "error") == set(), change

    holds()
    assert len(followed) == 3  # node counts, a layout, and both
    assert followed.total() > 60


def test_the_keys_of_every_searched_layout_give_that_layout():
    tried = []

    @seeded(60)
    @given(jobs(most_pins=1))
    def holds(keys):
        (job, request), hardware = job_and_request(**keys), Hardware(GPUS[keys["gpu"]])
        for found in islice(usable_layouts(job, hardware, request), 6):
            layout = plan_of(**keys | layout_keys(found).by_name).layout
            tried.append(layout)
            launched = plan_of(**keys | keys_to_get(layout, job, hardware, request).by_name).layout
            assert layout_keys(launched) == layout_keys(layout)

    holds()
    assert len(tried) > 100


@pytest.mark.quick
def test_node_counts_are_those_on_which_the_pins_work():
    keys = dict(name="llama31_405b", num_nodes=2, pp=4)
    changes = proposals(message(plan_of(**keys), "out-of-memory"))
    assert changes
    assert all(plan_of(**keys | change).ok for change in changes)
