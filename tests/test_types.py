"""mypy, as `make lint` runs it, against mistakes in our own data."""

import re

from tests.support.commands import ROOT, command

HEAD = """
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout, layout_pins
from nemo_overlap.plan.records.overlap_settings import OverlapSettings
from nemo_overlap.plan.records.pins import Pins, Why
from nemo_overlap.plan.records.plan import Plan
from nemo_overlap.plan.records.run_options import RunOptions
from nemo_overlap.plan.records.setting import Target
from nemo_overlap.plan.rules.decisions import Decisions

def use(plan: Plan, keys: Pins, decisions: Decisions) -> None:
"""
# Each is a statement, a part of it, and that part misspelt.
MISTAKES = [
    ("print(plan.overlap.align_param_gather)", "gather", "gahter"),
    ("print(decisions[OverlapSettings.align_param_gather])", "gather", "gahter"),
    ("print(keys.get(RunOptions.seed))", "seed", "sead"),
    ("print(keys.get(RunOptions.seed))", "RunOptions.seed", "'seed'"),
    ("print(plan.layout.recompute == 'selective')", "selective", "selectve"),
    ("print(plan.job.precision == 'mxfp8')", "mxfp8", "mxpf8"),
    ("print(keys[Job.precision] == 'mxfp8')", "mxfp8", "mxpf8"),
    ("print(plan.job.gpus_per_node)", "gpus", "gpu"),
    ("print(plan.job.config.use_sharp)", "sharp", "shrap"),
    ("print(layout_pins(micro_batch_size=2))", "micro_batch", "microbatch"),
    ("print(layout_pins(recompute='full'))", "full", "ful"),
    ("print(keys.pin(Layout.tp, 2))", "2", "'2'"),
    ("decisions.decide(OverlapSettings.tp_comm_bootstrap_backend, 'nccl', '')", "nccl", "ncll"),
    ("print(Why('', 'published'))", "published", "publshed"),
    ("print(Target('optimizer', 'lr'))", "optimizer", "optimiser"),
]


def test_mypy_refuses_each_mistake_and_nothing_else(tmp_path):
    wrong = [statement.replace(part, misspelt) for statement, part, misspelt in MISTAKES]
    right = [statement for statement, _, _ in MISTAKES]
    lines = [*HEAD.splitlines(), *(f"    {statement}" for statement in right + wrong)]
    (tmp_path / "mistakes.py").write_text("\n".join(lines))
    done = command("mypy", "--cache-dir", tmp_path / "cache", tmp_path / "mistakes.py", cwd=ROOT)
    refused = {lines[int(number) - 1].strip() for number in re.findall(r"mistakes\.py:(\d+): error", done.stdout)}
    assert refused == set(wrong), done.stdout
