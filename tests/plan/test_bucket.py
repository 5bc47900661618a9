from dataclasses import replace

import pytest

from benchmarks import published
from benchmarks.published import usual_overlaps
from nemo_overlap.plan.estimate.bucket import choose_bucket_size
from nemo_overlap.plan.estimate.step_time import estimate_step
from nemo_overlap.plan.records.hardware import CPU, GPUS, identify
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.model import Model
from nemo_overlap.recipes import RECIPES
from tests.support.plans import layout_of

pytestmark = pytest.mark.quick

H100 = GPUS["h100"]
LLAMA = Job(RECIPES["llama3_8b_perf"].model, 2, 8, 1024, 8192)


def bucket(job=LLAMA, gpu=H100, **values):
    return choose_bucket_size(job, gpu, layout_of(job, values))


def test_a_power_of_two_of_a_usual_size_for_every_recommended_layout():
    sizes = {choose_bucket_size(case.job, case.gpu, case.layout) for case in published.recommended_layouts()}
    assert sizes <= {2**power for power in range(22, 30)}


def test_more_ranks_need_larger_buckets():
    assert bucket(replace(LLAMA, num_nodes=4)) > bucket(replace(LLAMA, num_nodes=1))


def test_a_slower_link_is_filled_by_smaller_buckets():
    assert bucket(replace(LLAMA, link_gbps=25)) < bucket()


def test_a_large_ring_still_leaves_several_buckets():
    assert bucket(replace(LLAMA, num_nodes=128)) <= LLAMA.model.parameters / 8


@pytest.mark.parametrize("factor", [1 / 64, 64])
def test_a_much_smaller_or_larger_bucket_exposes_more(factor):
    layout = layout_of(LLAMA, {})

    def exposed(size):
        overlaps = replace(usual_overlaps(LLAMA, H100, layout), bucket_size=int(size))
        return estimate_step(LLAMA, H100, layout, overlaps).exposed_s["dp"]

    assert exposed(bucket() * factor) > 1.2 * exposed(bucket())


def test_an_unknown_gpu_gets_a_usual_size():
    assert 2**22 <= bucket(gpu=identify("NVIDIA X1", (13, 0), 100_000)) <= 2**28


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_a_tiny_model_on_the_cpu_gets_several_buckets(ranks):
    model = Model(layers=4, hidden=128, heads=4, kv_heads=4, ffn=512, vocab=1024, head_dim=32)
    assert 4 <= model.parameters / bucket(Job(model, 1, ranks, 8, 64), CPU) <= 64


def test_cpu_ranks_on_one_node_follow_the_link_rate():
    model = Model(layers=8, hidden=192, heads=8, kv_heads=4, ffn=576, vocab=256, gated_mlp=True, head_dim=24)
    sizes = [bucket(Job(model, 1, 2, 16, 64, "fp32", link_gbps=rate), CPU) for rate in (0.125, 0.25, 0.5)]
    assert sizes == [2**17, 2**17, 2**18]  # the first would be 2**16, which is under half of the MLP's first weight
