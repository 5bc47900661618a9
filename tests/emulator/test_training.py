"""The GPU job's own code path, on CPU ranks: Transformer Engine's layers, userbuffers, loss and optimizer."""

import os
import re
import runpy
import signal

import pytest
from nemo.collections.llm.gpt.model.base import default_layer_spec

from nemo_overlap import JobError, recipes
from nemo_overlap.mcore import gradient_sync
from nemo_overlap.plan.rules import nemo_quirks
from nemo_overlap.plan.search import layout_choice
from nemo_overlap.recipes import gpt3_175b_perf, llama3_8b_perf, llama3_70b_perf, mixtral_8x7b_perf, nemotron3_8b_perf
from nemo_overlap.training import optimizer_state
from tests.support.commands import ROOT, command
from tests.support.emulated import in_own_process
from tests.support.training import NO_OVERLAP, adding, train

pytestmark = pytest.mark.ranks

MAIN_JOB = dict(tp=2, num_gpus_per_node=8)
ALL_OFF = dict(NO_OVERLAP, tp_comm_overlap=False)
FSDP = dict(fsdp=True, num_gpus_per_node=2)
DRAINS = "drains of deferred embedding gradients"
USERBUFFERS = {
    *("ring userbuffer all-gathers", "pipelined userbuffer reduce-scatters"),
    *("bulk userbuffer all-gathers", "bulk userbuffer reduce-scatters"),
}
DP = {"asynchronous gradient reduce-scatters", "asynchronous parameter all-gathers"}
PP = {"asynchronous pipeline exchanges"}


def emulated(factory, edit=None, **keys):
    return in_own_process(train, factory, edit, emulate=True, **keys)


def assert_same_training(one, other):
    """bf16 keeps 8 bits, or 0.4%. Rounding then differs with the order of sums, and each large step amplifies it."""
    assert one.norms[0] == pytest.approx(other.norms[0], rel=4e-3)
    assert one.losses[:2] == pytest.approx(other.losses[:2], rel=4e-4)
    assert one.losses == pytest.approx(other.losses, rel=4e-3)


@pytest.fixture(scope="module")
def main_job():
    return emulated(llama3_70b_perf, **MAIN_JOB)


def test_every_overlap_is_on_and_changes_nothing(main_job):
    off = emulated(llama3_70b_perf, **MAIN_JOB, **ALL_OFF)
    assert set(main_job.issued) - set(off.issued) == USERBUFFERS | DP | PP | {DRAINS}
    assert main_job.losses[-1] < main_job.losses[0] - 1
    assert_same_training(main_job, off)


def with_a_small_loss_scale(recipe):
    recipe.trainer.plugins.fp16_initial_loss_scale = 1024


@pytest.mark.parametrize("factory", [llama3_70b_perf, recipes.mixtral_8x7b_perf])
def test_fp16_has_the_gradients_of_bf16(factory):
    keys = dict(num_gpus_per_node=2, max_steps=4)
    in_bf16, in_fp16 = emulated(factory, **keys), emulated(factory, with_a_small_loss_scale, precision="fp16", **keys)
    assert in_fp16.norms[0] == pytest.approx(in_bf16.norms[0], rel=2e-2)
    assert in_fp16.losses == pytest.approx(in_bf16.losses, rel=2e-2)


def with_the_check_for_nan(recipe):
    recipe.trainer.strategy.ddp.check_for_nan_in_grad = True


def test_fp16_skips_steps_until_its_scale_fits_and_resumes_with_that_scale(tmp_path, output):
    keys = dict(precision="fp16", dir=tmp_path, save_every=30, lr_schedule="constant")
    first = emulated(llama3_70b_perf, with_the_check_for_nan, num_gpus_per_node=1, max_steps=30, **keys)
    assert "[fp16-overflow-check]" in output()
    assert first.losses[5] == pytest.approx(first.losses[0], rel=1e-2)
    assert first.losses[-1] < first.losses[0] - 1
    resumed = emulated(llama3_70b_perf, num_gpus_per_node=2, max_steps=34, **keys)
    assert resumed.losses[-1] < resumed.losses[0] - 0.2


def kill_after_the_save(recipe):
    def kill(trainer, *_):
        trainer.strategy.checkpoint_io.maybe_finalize_save_checkpoint(blocking=True)
        if trainer.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    adding(on_train_batch_start=kill)(recipe)


def test_a_killed_run_resumes_exactly(main_job, tmp_path, output):
    keys = dict(MAIN_JOB, dir=tmp_path, save_every=2)
    with pytest.raises(RuntimeError, match="ended with status -9"):
        emulated(llama3_70b_perf, kill_after_the_save, **keys)
    resumed = emulated(llama3_70b_perf, **keys)
    assert (resumed.losses, resumed.norms) == (main_job.losses[2:], main_job.norms[2:])
    printed = output()
    assert "step 3/" in printed
    assert "-changed]" not in printed


def without_our_loading(recipe):
    optimizer_state.ignore_padding_flags = lambda optimizer: None


def test_without_our_correction_the_precision_aware_optimizer_cannot_resume(tmp_path):
    """If this ever fails, Megatron has mended its loading, and `ignore_padding_flags` can go."""
    keys = dict(num_gpus_per_node=1, dir=tmp_path, save_every=1)
    emulated(llama3_70b_perf, max_steps=1, **keys)
    with pytest.raises(RuntimeError, match="ended with status 1"):
        emulated(llama3_70b_perf, without_our_loading, max_steps=2, **keys)
    assert len(emulated(llama3_70b_perf, max_steps=2, **keys).losses) == 1


def test_the_nemo_command_trains_the_main_job_on_real_text(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/rehearse_on_text.py"))
    example["tokenise"](ROOT / "tests/support/prose.txt", tmp_path / "text")
    data = f"data_path={tmp_path}/text, tokenizer={example['TOKENIZER']}, global_batch_size=8, seq_length=16"
    factory = f"llama3_70b_perf(rehearse=True, emulate=True, tp=2, num_gpus_per_node=8, max_steps=16, {data})"
    done = command("nemo", "llm", "pretrain", "--factory", factory, "-y", cwd=tmp_path)
    said = done.stdout + done.stderr
    assert done.returncode == 0, said
    losses = [float(loss) for loss in re.findall(r"loss: (\d+\.\d{4})\b", said)]
    assert len(losses) == 16
    assert losses[-1] < losses[0] - 2
    shown = (*USERBUFFERS, *DP, *PP, DRAINS, "fusion_impl=native", "use_precision_aware_optimizer=True")
    assert [text for text in shown if text not in said] == []
    assert set(re.findall(r"(\w+)=\S+  # \(user\)", said)) == {"tp", "max_steps"}  # and none of the recipe's own


@pytest.mark.parametrize(
    ("name", "keys", "overlaps"),
    [
        ("llama3_70b_perf", dict(num_gpus_per_node=1), set()),
        ("gpt3_175b_perf", dict(tp=2), USERBUFFERS | PP | {DRAINS}),
        ("nemotron4_340b_perf", dict(tp=2), USERBUFFERS | PP | {DRAINS}),
        ("mixtral_8x7b_perf", {}, DP | PP | {"blocking expert all-to-alls"}),
        ("llama3_8b_perf", dict(cp=2, num_gpus_per_node=2, cp_algorithm="ring"), DP),
        ("llama3_8b_perf", dict(cp=2, num_gpus_per_node=2, cp_algorithm="ulysses"), DP),
        ("llama3_8b_perf", dict(cp=4, cp_algorithm="double_ring"), DP),
        ("llama3_8b_perf", dict(num_gpus_per_node=1, offload_layers=2), set()),
    ],
)
def test_each_family_trains_as_megatrons_own_layers_do(name, keys, overlaps):
    """Those run in plain torch, on one rank, and so check the emulator's kernels too."""
    factory = getattr(recipes, name)
    run = emulated(factory, max_steps=2, **keys)
    assert overlaps <= set(run.issued)
    assert run.losses[1] < run.losses[0] - 0.1
    # An expert's load is balanced over each rank's own tokens, so that layout must stay.
    reference = train(factory, max_steps=2, precision="bf16", num_gpus_per_node=4 if "mixtral" in name else 1)
    assert run.norms[0] == pytest.approx(reference.norms[0], rel=1e-2)
    assert run.losses == pytest.approx(reference.losses, rel=4e-3)


def draw_weights_on_the_gpu(recipe):
    """So that a run with FSDP and one without start alike."""
    config = recipe.model.config
    config.transformer_layer_spec = default_layer_spec
    config.use_cpu_initialization = config.init_model_with_meta_device = False


@pytest.fixture(scope="module")
def replicated():
    return emulated(llama3_8b_perf, draw_weights_on_the_gpu, max_steps=2, num_gpus_per_node=2, pp=1)


@pytest.mark.parametrize("keys", [{}, {"buffer_registration": True}, {"grad_reduce_in_fp32": True}])
def test_fsdp_trains_as_replicas_do(replicated, keys):
    assert_same_training(emulated(llama3_8b_perf, draw_weights_on_the_gpu, max_steps=2, **FSDP, **keys), replicated)


def test_fsdp_in_two_instances_trains_as_replicas_do(replicated):
    keys = dict(max_steps=2, num_gpus_per_node=4, fsdp=True, optimizer_instances=2)
    assert_same_training(emulated(llama3_8b_perf, draw_weights_on_the_gpu, **keys), replicated)


def without_grouped_gemm(recipe):
    recipe.model.config.moe_grouped_gemm = False


def test_experts_overlap_in_bf16_and_resume_on_other_kernels(tmp_path):
    keys = dict(num_gpus_per_node=2, pp=1, lr=1e-3, lr_schedule="constant", warmup_steps=0)
    plain, overlapped = (emulated(mixtral_8x7b_perf, max_steps=3, ep_overlap=on, **keys) for on in (False, True))
    assert (overlapped.losses, overlapped.norms) == (plain.losses, plain.norms)
    assert overlapped.issued["forward passes in expert overlap's schedule"]

    keys |= dict(dir=tmp_path, save_every=1)
    emulated(mixtral_8x7b_perf, without_grouped_gemm, max_steps=1, **keys)
    resumed = emulated(mixtral_8x7b_perf, max_steps=3, **keys | dict(ep=1))
    assert resumed.losses == pytest.approx(plain.losses[1:], rel=4e-3)


def without_our_averaging(recipe):
    gradient_sync.average_fsdp_gradients = lambda chunk: None
    draw_weights_on_the_gpu(recipe)


def test_without_our_correction_fsdp_weighs_micro_batches_wrongly(replicated):
    """If this ever fails, Megatron has mended its scaling, and `average_fsdp_gradients` can go."""
    wrong = emulated(llama3_8b_perf, without_our_averaging, max_steps=1, **FSDP)
    assert wrong.norms[0] != pytest.approx(replicated.norms[0], rel=2e-2)


@pytest.mark.parametrize("factory", [llama3_8b_perf, gpt3_175b_perf])
def test_fsdp_learns_from_the_meta_device_and_ends(factory):
    losses = emulated(factory, tp=2, fsdp=True, buffer_registration=True).losses
    assert losses[-1] < losses[0] - 0.5


def allow_fsdp_to_save(recipe):
    nemo_quirks.why_not_fsdp = layout_choice.why_not_fsdp = lambda job: None


def allow_it_and_kill(recipe):
    allow_fsdp_to_save(recipe)
    adding(on_train_batch_start=lambda trainer, *_: trainer.global_step == 3 and os.kill(os.getpid(), 9))(recipe)


@pytest.mark.parametrize("factory", [llama3_8b_perf, nemotron3_8b_perf], ids=["gated", "ungated"])
def test_nemo_cannot_resume_under_fsdp(factory, tmp_path):
    """If this ever fails, upstream can, and a job that saves may have FSDP."""
    keys = dict(FSDP, dir=tmp_path, save_every=2, max_steps=4)
    with pytest.raises(RuntimeError, match="status -9"):
        emulated(factory, allow_it_and_kill, **keys)
    assert list(tmp_path.rglob("step=2/*.distcp"))
    try:
        resumed = emulated(factory, allow_fsdp_to_save, **keys).losses
    except RuntimeError:
        resumed = None
    assert resumed != emulated(factory, **FSDP, max_steps=4).losses[2:]


def test_a_process_that_has_imported_nemo_is_told_how_to_emulate():
    with pytest.raises(JobError, match="must be set up before NeMo is imported"):
        train(llama3_70b_perf, emulate=True)
