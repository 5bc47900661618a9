"""What `explain` says of a whole run on real data."""

import json

import pytest

from nemo_overlap.cli.main import main
from nemo_overlap.node.retention import Retention, delete
from nemo_overlap.plan.estimate.fitted import DENSE
from nemo_overlap.plan.estimate.memory import fits
from nemo_overlap.plan.records.hardware import GPUS, Hardware
from nemo_overlap.plan.records.run_estimate import in_short
from nemo_overlap.plan.resolve import resolve
from tests.support.plans import job_and_request, plan_of

pytestmark = pytest.mark.quick

DATA = dict(data_path="/data/web", tokenizer="/models/llama3", dir="/runs")
CONTINUED = dict(gpu="h200", num_nodes=24, seq_length=32768, tokens="200B", restore_from="/weights", lr=3e-5, **DATA)


@pytest.fixture
def explain(capsys):
    def explain(*flags, recipe="llama31_70b_perf", **keys):
        main(
            [
                "explain",
                recipe,
                *(f"{key}={value}" for key, value in keys.items() if value is not None),
                *flags,
                "--all",
            ]
        )
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in flags else " ".join(out.split())

    return explain


def test_a_run_of_200b_tokens(explain):
    plan = explain("--json", **CONTINUED, keep_every=2000)
    run, a_step = plan["run"], 384 * 32768
    assert (plan["ok"], plan["findings"]) == (True, [])
    assert (run["steps"], run["tokens"], run["validations"]) == (15_895, 15_895 * a_step, 7)
    assert run["gpu_hours"] == pytest.approx(run["tokens"] / plan["estimate"]["tokens_per_s_per_gpu"] / 3600)
    assert run["days"] == pytest.approx(run["gpu_hours"] / 192 / 24)
    assert run["checkpoint_gib"] == pytest.approx(14 * 70.55e9 / 2**30, rel=1e-3)
    assert run["disk_gib"] == pytest.approx((3 + 7 + 1) * run["checkpoint_gib"])
    assert run["host_gib_per_node"] >= run["checkpoint_gib"] / 24
    spent = explain("--json", **CONTINUED, spare_memory_gib=0)["run"]
    assert run["margin_cost"] == pytest.approx(run["days"] / spent["days"] - 1)


def test_the_same_in_words(explain):
    out, run = explain(**CONTINUED, keep_every=2000), explain("--json", **CONTINUED, keep_every=2000)["run"]
    for words in (
        "tokens 200,000,000,000 user",
        "min_lr 3e-06",
        "before a margin of 9 GiB",
        "15,895 steps of 12.6M tokens, 200B in all",
        f"{run['days']:.1f} days and {run['gpu_hours']:,.0f} GPU-hours",
        f"give or take {DENSE.p90_error:.1%}",
        "without the queue, start-up, 7 validations, saves and restarts",
        "9.9 TiB for up to 11 checkpoints: the newest 3, 7 milestones and one that is being written",
        "go on with 20, 16, 15, 12, 10, 8, 6, 5, 4, 3 or 2,",
        "on 20: TP4 PP5 CP2 DP4, 15.",
    ):
        assert words in out


@pytest.mark.parametrize(
    ("name", "gpu", "nodes"), [("llama31_70b", "h100", 12), ("mixtral_8x7b", "h100", 6), ("gpt3_20b", "gb200", 9)]
)
def test_the_smaller_node_counts_are_just_those_that_get_even_stages_with_room(explain, name, gpu, nodes):
    plan = explain("--json", recipe=f"{name}_perf", gpu=gpu, num_nodes=nodes, tp=4, **DATA)
    batch = plan["layout"]["global_batch_size"]
    job, request = job_and_request(name, gpu=gpu, global_batch_size=batch, pipeline_split="even", **DATA)
    hardware = Hardware(GPUS[gpu])
    tried = {count: resolve(job.on_nodes(count), hardware, request, advise=False) for count in range(1, nodes)}
    working = [count for count, each in tried.items() if each.ok and fits(each.predicted.memory, GPUS[gpu])]
    assert 0 < len(working) < nodes - 1
    assert plan["run"]["smaller_node_counts"] == working[::-1]
    nearest, free = plan["run"]["smaller_runs"][0], job_and_request(name, gpu=gpu, global_batch_size=batch, **DATA)[1]
    there = resolve(job.on_nodes(working[-1]), hardware, free, advise=False)
    assert (nearest["num_nodes"], nearest["layout"], nearest["days"]) == (
        working[-1],
        str(there.layout),
        there.run.days,
    )


def test_a_run_on_the_fewest_nodes_says_so(explain):
    assert "no smaller count has even stages that fit" in explain(gpu="a100-40gb", num_nodes=4, **DATA)


def test_a_compute_node_does_not_look_for_node_counts():
    run = plan_of("llama31_70b", **CONTINUED).to_dict()["run"]
    assert (run["steps"], run["smaller_node_counts"], run["margin_cost"]) == (15_895, None, None)


@pytest.mark.parametrize(
    ("steps", "save_every", "keep_last", "keep_every", "exact"),
    [(40, 4, 3, None, True), (40, 4, 1, 16, True), (8, 4, 3, None, True), (1, 4, 3, 1, True), (40, 4, 3, 6, False)],
)
def test_the_disk_holds_what_the_policy_keeps(tmp_path, steps, save_every, keep_last, keep_every, exact):
    policy, most = Retention(keep_last, keep_every), 0
    for step in range(1, steps + 1):
        if step % save_every == 0 or step == steps or policy.is_milestone(step):
            checkpoint = tmp_path / f"step={step}"
            checkpoint.mkdir()
            policy.mark(checkpoint, step)
            most = max(most, sum(path.is_dir() for path in tmp_path.iterdir()))
            for expired in policy.expire(tmp_path):
                delete(expired)
    keys = dict(max_steps=steps, save_every=save_every, keep_last=keep_last, keep_every=keep_every)
    counted = plan_of(**keys, **DATA).run.most_checkpoints
    assert counted == most if exact else most <= counted <= most + keep_last


def test_a_gpu_without_a_quoted_rate_gets_no_days_but_all_the_rest(explain):
    keys = dict(gpu="rtx-pro-6000", **DATA)
    run = explain("--json", **keys)["run"]
    assert (run["days"], run["gpu_hours"], run["smaller_runs"][0]["days"]) == (None, None, None)
    assert "3.6 TiB for up to 4 checkpoints" in explain(**keys)


def test_a_missing_dir_does_not_hide_the_run(explain):
    plan = explain("--json", **CONTINUED | {"dir": None})
    assert (plan["ok"], plan["run"]["smaller_node_counts"][0]) == (False, 20)


def test_a_job_without_a_layout_has_no_days(explain):
    keys = dict(gpu="h100", num_nodes=1, tp=3, **DATA)
    assert explain("--json", **keys)["run"]["days"] is None
    assert "The job cannot run." in explain(**keys)


@pytest.mark.parametrize("keys", [{"gpu": "h100"}, {"rehearse": True, **DATA}], ids=["benchmark", "rehearsal"])
def test_only_real_training_has_a_run(explain, keys):
    assert "run" not in explain("--json", **keys)


def test_counts_of_tokens_in_short():
    counts = (4096, 999_999, 12_582_912, 999_900_000, 200_005_386_240, 15e12)
    assert list(map(in_short, counts)) == ["4,096", "1M", "12.6M", "1B", "200B", "15T"]
