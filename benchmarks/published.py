"""The rows of benchmarks/data as jobs and layouts, with what each source leaves unsaid filled in."""

import csv
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nemo_overlap.plan.estimate.memory import estimate_memory
from nemo_overlap.plan.estimate.overlaps import Overlaps
from nemo_overlap.plan.records.hardware import GPUS, Gpu, Hardware
from nemo_overlap.plan.records.job import Job
from nemo_overlap.plan.records.layout import Layout, make_layout
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.plan.records.request import Request
from nemo_overlap.plan.rules.expected_overlaps import expected_overlaps
from nemo_overlap.plan.search.ranking import fit_to_memory
from nemo_overlap.recipes import RECIPES

DATA = Path(__file__).parent / "data"
SIZES = ("tp", "pp", "cp", "vp", "ep", "etp")
REFUSED_ABOVE = 1.1  # of the GPU's memory


class Case(NamedTuple):
    row: dict[str, str]
    job: Job
    gpu: Gpu
    layout: Layout
    overlaps: Overlaps

    @property
    def arguments(self):
        """Of estimate_step and estimate_memory."""
        return self[1:]

    @property
    def configuration(self):
        """Rows that share it differ only in scale or release."""
        row = self.row
        stated = (row[key] for key in ("model", "gpu", "precision", "seq", "mbs", "tp", "pp", "cp", "vp", "ep"))
        return *stated, self.layout.fsdp, row.get("recompute")

    @property
    def model(self):
        """What is left out of a fit as one. MLPerf's 405B is Llama's, with a smaller vocabulary."""
        return self.row["model"].removesuffix("_v32k")

    @property
    def years(self):
        """How much later than NeMo 2's last image, 25.11, the run's software came. HybridEP stands for 26.02."""
        row = self.row
        stated = re.search(r"(\d\d)\.(\d\d)", "26.02" if row.get("dispatcher") == "hybridep" else row["container"])
        return max(0, int(stated[1]) - 25 + (int(stated[2]) - 11) / 12) if stated else 0

    @property
    def memory_share(self):
        return estimate_memory(*self.arguments).total_gib / self.gpu.memory_gib

    def __str__(self):
        return f"{self.row['model']} {self.gpu.key} {self.job.precision} {self.job.gpus} GPUs, {describe(self.layout)}"


def usual_overlaps(job, gpu, layout):
    """Returns what the rules give when nothing is pinned."""
    return expected_overlaps(job, Hardware(gpu), Request(), layout).overlaps


def describe(layout):
    extras = {"MBS": layout.micro_batch_size, "recompute": layout.recompute_layers, "offload": layout.offload_layers}
    return " ".join([str(layout), *(f"{name}={size}" for name, size in extras.items() if size)])


def read(name):
    with (DATA / name).open(newline="") as file:
        return list(csv.DictReader(file))


def job_of(row, model, batch, **fields):
    gpus, per_node = int(row["gpus"]), GPUS[row["gpu"]].gpus_per_node
    return Job(model, gpus // per_node, per_node, batch, int(row["seq"]), row["precision"], **fields)


def _case(row, values, **job_fields):
    job = job_of(row, RECIPES[row["model"] + "_perf"].model, int(row["gbs"]), **job_fields)
    stated = {name: int(row[name]) for name in SIZES if row[name]}
    layout = make_layout(
        job, Pins.named(values | stated | {"micro_batch_size": int(row["mbs"]), "fsdp": row["fsdp"] == "1"})
    )
    return Case(row, job, GPUS[row["gpu"]], layout, usual_overlaps(job, GPUS[row["gpu"]], layout))


def recommended_layouts():
    """NVIDIA measured Mixtral with token dropping, which is what lets it use CUDA graphs."""
    return [
        _case(
            row,
            dict(
                cuda_graphs=row["cuda_graphs"] == "1",
                recompute_layers=int(row["recompute_layers"]),
                offload_layers=int(row["activation_offload_layers"]),
                keep_fp8_transpose_cache=row["keep_fsdp_fp8_transpose_cache"] == "1",
                buffer_registration=row["use_user_buffer_registration"] == "1",
            ),
            config=ObservedConfig(moe_pad_expert_input_to_capacity=int(row["ep"]) > 1),
        )
        for row in read("recommended_layouts.csv")
    ]


def published_runs():
    graphed = {_shape(case.row) for case in recommended_layouts() if case.layout.cuda_graphs}
    return [_a100_run(row) if row["gpu"] == "a100" else _nemo_run(row, graphed) for row in read("published_runs.csv")]


def _shape(row):
    return tuple(row[key] for key in ("model", "gpu", "tp", "pp", "cp", "ep"))


def _nemo_run(row, graphed):
    """CUDA graphs and ETP are taken from NVIDIA's recommended layouts, and memory is saved where it has to be."""
    values = {"cuda_graphs": _shape(row) in graphed} | ({"etp": 1} if int(row["ep"]) > 1 else {})
    case = _case(row, values, config=ObservedConfig(moe_pad_expert_input_to_capacity=int(row["ep"]) > 1))
    if case.memory_share <= REFUSED_ABOVE:
        return case
    return case._replace(layout=fit_to_memory(case.job, Hardware(case.gpu), Request(), case.layout))


def _a100_run(row):
    """From before fused attention, overlap and, but for one row, sequence parallelism."""
    values = dict(recompute=row["recompute"], sequence_parallel="sequence parallelism on" in row["note"])
    link_gbps = 100 if "800 Gb/s per node" in row["note"] else None
    case = _case(
        row, values, te_layers=False, link_gbps=link_gbps, config=ObservedConfig(use_distributed_optimizer=False)
    )
    return case._replace(overlaps=Overlaps(tp=False, p2p=False, grad_reduce=False, param_gather=False))


def memory_runs():
    """Megatron-LM with fp32 gradients, fp32 master weights, all-to-all CP and no TP overlap."""
    config = ObservedConfig(cp_comm_type="a2a", use_precision_aware_optimizer=False)
    cases = []
    for row in read("measured_memory.csv"):
        model = RECIPES[row["base_model"] + "_perf"].model
        model = replace(model, layers=int(row["layers"]), kv_heads=int(row["kv_heads"]))
        batch = int(row["microbatches"]) * int(row["dp"])
        job = job_of(row, model, batch, grad_reduce_in_fp32=True, config=config)
        layout, gpu = (
            make_layout(job, Pins.named({name: int(row[name]) for name in ("tp", "pp", "cp")})),
            GPUS[row["gpu"]],
        )
        cases.append(Case(row, job, gpu, layout, replace(usual_overlaps(job, gpu, layout), tp=False)))
    return cases


def full_size_peaks():
    """The source states neither the optimizer nor the loss kernel, so these are Megatron's defaults."""
    config = ObservedConfig(use_precision_aware_optimizer=False, cross_entropy_fusion_impl="native")
    return [_case(row, {}, config=config) for row in read("full_size_peaks.csv")]
