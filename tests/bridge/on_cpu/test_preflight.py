"""The jobs at their full size, with every GPU setting on, as Bridge runs them over Transformer Engine's Python."""

import json

import pytest

from tests.support.commands import command


@pytest.mark.parametrize(
    ("job", "kinds"),
    [
        ("llama3_70b_perf --gpu h100", {"tp", "pp", "cp", "dp"}),
        ("llama3_70b_perf cuda_graphs=False --gpu b200", {"tp", "pp", "cp", "dp"}),
        ("mixtral_8x7b_perf --gpu h100", {"pp", "dp", "ep"}),
    ],
)
def test_a_recipe_passes(job, kinds, tmp_path):
    done = command("nemo-overlap", "preflight", *job.split(), "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    result = json.loads(done.stdout)
    assert (result["verdict"], result["plan"]["framework"]) == ("passed", "bridge")
    assert len(result["ranks"]) == 2
    for rank in result["ranks"]:
        assert rank["weights_updated"]
        assert kinds <= {each["kind"] for each in rank["collectives"]}


def test_with_cuda_graphs_it_says_that_it_cannot_tell(tmp_path):
    done = command("nemo-overlap", "preflight", "llama3_8b_perf", "cuda_graphs=True", "--gpu", "b200", cwd=tmp_path)
    assert "lacks Transformer Engine's CUDA graphs" in " ".join(done.stdout.split()), done.stdout + done.stderr
    assert "cannot tell" in done.stdout


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_run_with_real_data_also_validates_and_saves(tmp_path, fsdp):
    keys = ["data_path=/data/text", "tokenizer=gpt2", "dir=/runs", f"fsdp={fsdp}"]
    done = command("nemo-overlap", "preflight", "llama3_8b_perf", *keys, "--gpu", "h100", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert all(rank["validated"] and rank["saved"] for rank in json.loads(done.stdout)["ranks"])
    assert not list(tmp_path.iterdir())
