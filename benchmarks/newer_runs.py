"""The rows of benchmarks/data/more_runs.csv as jobs and layouts, with what each source leaves unsaid filled in."""

from dataclasses import replace

from benchmarks.published import SIZES, Case, job_of, read, usual_overlaps
from nemo_overlap.plan.records.hardware import GPUS
from nemo_overlap.plan.records.layout import make_layout
from nemo_overlap.plan.records.model import Model
from nemo_overlap.plan.records.observed_config import ObservedConfig
from nemo_overlap.plan.records.pins import Pins
from nemo_overlap.recipes import RECIPES

# From nemo-toolkit 2.7.3's configs, and for the 405B from MLPerf's logs.
# fmt: off
MODELS = {
    "qwen3_235b_a22b": Model(94, 4096, 64, 4, 1536, 151936, gated_mlp=True, experts=128, experts_per_token=8,
                             ends_count_as_layers=True),
    "gpt_oss_120b": Model(36, 2880, 64, 8, 2880, 201088, gated_mlp=True, experts=128, experts_per_token=4, head_dim=64,
                          window=128, windowed_layers=18),
    "deepseek_v3": Model(61, 7168, 128, 128, 2048, 129280, gated_mlp=True, experts=256, experts_per_token=8,
                         shared_ffn=2048, dense_layers=3, leading_dense_layers=3, dense_ffn=18432, kv_rank=512,
                         q_rank=1536, rope_dim=64, value_dim=128, prediction_layers=1),
    "llama31_405b_v32k": replace(RECIPES["llama31_405b_perf"].model, vocab=32256),
}
# fmt: on


def newer_runs():
    return [_case(row) for row in read("more_runs.csv")]


def _case(row):
    model = MODELS.get(row["model"]) or RECIPES[row["model"] + "_perf"].model
    if row["note"] == "w/o MTP":
        model = replace(model, prediction_layers=0)
    config = ObservedConfig(
        add_bias_linear=row["model"].startswith("gpt"),
        qk_layernorm=row["model"].startswith("qwen3"),
        moe_token_dispatcher_type="flex" if _has_fused_dispatcher(row) else "alltoall",
        moe_pad_expert_input_to_capacity=row["token_dropping"] == "1",
        moe_router_force_load_balancing=row["forced_balance"] != "0",
    )
    job = job_of(row, model, int(row["gbs"]), config=config)
    values = {"etp": 1} if model.experts else {}
    values |= {name: int(row[name]) for name in SIZES if row[name]}
    values |= dict(micro_batch_size=int(row["mbs"]), recompute=row["recompute"] or "none")
    values |= dict(fsdp=row["fsdp"] == "1", cuda_graphs=_has_cuda_graphs(row))
    if row["recompute"] == "selective":
        values["recompute_modules"] = "layernorm+moe" if "whole MoE" in row["note"] else "moe_act+layernorm"
    if model.kv_rank and values["pp"] > 1:
        values["pipeline_split"] = _even_stages(model, values["pp"] * values["vp"])
    layout, gpu = make_layout(job, Pins.named(values)), GPUS[row["gpu"]]
    return Case(row, job, gpu, layout, replace(usual_overlaps(job, gpu, layout), ep=row["ep_overlap"] == "1"))


def _has_cuda_graphs(row):
    """Where a page does not say, NVIDIA's recommended layouts suggest them beside Grace, whose launches are slow."""
    return row["cuda_graphs"] == "1" if row["cuda_graphs"] else GPUS[row["gpu"]].rack_scale


def _has_fused_dispatcher(row):
    """NVIDIA's pages name none. Its scripts take DeepEP or HybridEP for dropless runs of these models."""
    if row["dispatcher"]:
        return row["dispatcher"] != "alltoall"
    return row["token_dropping"] == "0"


def _even_stages(model, chunks):
    """The pages do not state DeepSeek's stages. With the embedding, the prediction and the loss it has 64 parts."""
    parts = "E" + "t" * model.layers + "mL"
    size = len(parts) // chunks
    split = "|".join(parts[start : start + size] for start in range(0, len(parts), size))
    return split if model.prediction_layers else split.replace("m", "")
