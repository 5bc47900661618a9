"""Reading a Hugging Face config, and planning for its model, without torch."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from nemo_overlap import JobError
from nemo_overlap.cli.main import main
from nemo_overlap.node.task import Task
from nemo_overlap.plan.from_keys import describe
from nemo_overlap.plan.keys import user_pins
from nemo_overlap.plan.resolve import resolve_before_launch
from nemo_overlap.recipes.huggingface import recipe_for_model
from tests.support.hf_models import FAMILIES, LLAMA_13B, QWEN3_235B, SMALL, saved_config
from tests.support.plans import message

pytestmark = pytest.mark.quick


def plan_for(path, **keys):
    return resolve_before_launch(*describe(recipe_for_model(path), user_pins(keys)))


@pytest.mark.parametrize(("fields", "billions"), [(LLAMA_13B, 13.0), (QWEN3_235B, 235.0)])
def test_a_model_gets_a_layout_for_each_gpu(fields, billions, tmp_path):
    plans = [plan_for(saved_config(tmp_path, fields), gpu=gpu) for gpu in ("h100", "gb300")]
    assert plans[0].job.model.parameters / 1e9 == pytest.approx(billions, abs=0.1)
    assert all(plan.ok and plan.origins["tp"] == "estimated" for plan in plans)
    assert plans[0].layout != plans[1].layout
    task = Task(*describe(recipe_for_model(tmp_path), user_pins({})))
    assert Task.from_dict(json.loads(json.dumps(task.to_dict()))) == task


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("llama", "attention_bias", True),
        ("llama", "mlp_bias", True),
        ("llama", "hidden_act", "gelu"),
        ("llama", "sliding_window", 4096),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "rope_interleaved", True),
        ("llama", "quantization_config", {"bits": 4}),
        ("llama", "auto_map", {"AutoModelForCausalLM": "modeling.Mine"}),
        ("llama", "architectures", ["LlamaForSequenceClassification"]),
        ("llama", "rope_scaling", {"rope_type": "llama3", "factor": 8}),
        ("llama", "num_key_value_heads", 3),
        ("llama", "hidden_size", "wide"),
        ("llama", "num_hidden_layers", 0),
        ("llama", "model_type", "gemma3"),
        ("mixtral", "router_jitter_noise", 0.1),
        ("mixtral", "num_experts_per_tok", 1),
        ("mixtral", "num_experts_per_tok", 5),
        ("qwen2", "use_sliding_window", True),
        ("qwen3", "rope_scaling", {"rope_type": "yarn", "factor": 4.0}),
        ("qwen3", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("qwen3_moe", "decoder_sparse_step", 2),
        ("qwen3_moe", "shared_expert_intermediate_size", 64),
    ],
)
def test_what_nemo_could_not_follow_is_refused_by_name(family, field, value, tmp_path):
    with pytest.raises(JobError, match=rf"unsupported-model.*{field}="):
        recipe_for_model(saved_config(tmp_path, SMALL | FAMILIES[family] | {field: value}))


@pytest.mark.parametrize("field", ["rope_scaling", "rope_parameters"])
def test_following_the_refusal_of_yarn_keeps_the_rotary_base(field, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}
    config = SMALL | FAMILIES["qwen3"] | {"use_qk_norm": True, "rope_theta": 1e6 if field == "rope_scaling" else 1}
    with pytest.raises(JobError, match=f"{field}=.*set its rope_type to 'default'"):
        recipe_for_model(saved_config(tmp_path, config | {field: yarn}))
    followed = recipe_for_model(saved_config(tmp_path, config | {field: yarn | {"rope_type": "default"}}))
    assert followed.model_settings["rotary_base"] == 1e6


def test_advice_names_only_values_that_work(tmp_path):
    nine_heads = dict(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3)
    saved_config(tmp_path, SMALL | nine_heads | dict(model_type="llama"))
    assert message(plan_for(tmp_path, gpu="h100", tp=2), "heads-by-tp").endswith("choose tp from 1.")

    saved_config(tmp_path, LLAMA_13B | dict(model_type="mistral", num_key_value_heads=8))
    keys = dict(gpu="h100", seq_length="32k", cp=8)
    assert "cp_algorithm=ulysses" in message(plan_for(tmp_path, cp_algorithm="ring", **keys), "cp-attention")
    assert plan_for(tmp_path, cp_algorithm="ulysses", **keys).ok
    keys |= dict(num_nodes=4, cp=16)
    way = re.search(r"Set (cp=\d+ \S+),", message(plan_for(tmp_path, **keys), "cp-attention"))[1]
    assert plan_for(tmp_path, **keys | dict(each.split("=") for each in way.split())).ok


def test_a_size_is_never_guessed(tmp_path):
    with pytest.raises(JobError, match="intermediate_size is missing"):
        recipe_for_model(saved_config(tmp_path, {k: v for k, v in LLAMA_13B.items() if k != "intermediate_size"}))


def test_other_spellings_and_harmless_fields_give_the_same_model(tmp_path):
    expected = recipe_for_model(saved_config(tmp_path, LLAMA_13B | {"rope_theta": 5e5}))
    newer = {"rope_parameters": {"rope_type": "default", "rope_theta": 500000}, "dtype": "bfloat16", "pad_token_id": 2}
    newer |= {"attention_bias": False, "_name_or_path": "x", "layer_types": ["full_attention"] * 40}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_13B | newer, indent="\t"), encoding="utf-16")
    assert recipe_for_model(tmp_path) == expected


@pytest.mark.parametrize(("content", "said"), [(None, "No such file"), ("{", "not JSON"), ("[]", "one mapping")])
def test_a_bad_file_is_named(content, said, tmp_path):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(JobError, match=f"config.json.*{said}"):
        recipe_for_model(tmp_path)


def test_nemos_prefix_for_a_model_is_taken(tmp_path):
    assert recipe_for_model(f"hf://{saved_config(tmp_path, LLAMA_13B)}") == recipe_for_model(tmp_path)


def test_a_folder_brings_its_tokenizer_and_a_lone_config_does_not(tmp_path):
    path, keys = saved_config(tmp_path, LLAMA_13B), dict(gpu="h100", data_path="/data/web", dir="/runs")
    with pytest.raises(JobError, match="tokenizer-missing"):
        plan_for(path, **keys)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    assert plan_for(path, **keys).run.steps == 10_000


def test_the_full_size_is_emulated_only_where_it_fits(tmp_path):
    small, large = (
        plan_for(saved_config(tmp_path, each), emulate=True) for each in (SMALL | FAMILIES["qwen2"], QWEN3_235B)
    )
    assert (small.ok, large.job.model.layers) == (True, 94)
    assert [finding.code for finding in large.findings] == ["out-of-memory"]


def test_a_launch_line_has_the_model(tmp_path, capsys):
    model = f"model={saved_config(tmp_path, LLAMA_13B)}"
    assert main(["search", "hf_model_perf", model, "--gpu", "h200", "--top", "3", "--json"]) == 0
    for candidate in json.loads(capsys.readouterr().out)["candidates"]:
        keys = shlex.split(candidate["launch"])[4].partition("(")[2].rstrip(")").split(",")
        assert model in keys
        assert main(["explain", "hf_model_perf", *keys, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["layout"] == candidate["layout"]


@pytest.mark.parametrize(
    ("words", "said"),
    [(["hf_model_perf"], "needs a model"), (["llama3_8b_perf", "model=x"], "use the recipe hf_model")],
)
def test_only_this_recipe_takes_a_model(words, said, capsys):
    assert main(["explain", *words]) == 2
    assert said in capsys.readouterr().err


def test_explain_loads_nothing_heavy(tmp_path):
    words = ["explain", "hf_model_perf", f"model={saved_config(tmp_path, LLAMA_13B)}", "--gpu", "h100"]
    script = f"import sys; from nemo_overlap.cli.main import main; assert main({words}) == 0"
    script += "; print(*sys.modules, file=sys.stderr)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    assert {"torch", "transformers", "huggingface_hub"}.isdisjoint(loaded)
