"""A run that goes on with another layout, on real CPU ranks."""

from itertools import pairwise

import pytest
from nemo.collections.llm import GPTModel

from nemo_overlap.node.checkpoint_format import is_reshardable
from nemo_overlap.node.checkpoints import whole_checkpoints
from nemo_overlap.recipes import gpt3_175b_perf, llama3_70b_perf, mixtral_8x7b_perf
from nemo_overlap.training import optimizer_state
from tests.support.emulated import in_own_process
from tests.support.relay import LEG, leg
from tests.support.training import train

pytestmark = pytest.mark.ranks


def on(ranks, **layout):
    return dict(num_gpus_per_node=ranks, tp=1, pp=1) | layout


def assert_state_is_handed_on(legs):
    for earlier, later in pairwise(legs):
        assert len(earlier.left) > 100_000
        assert len(earlier.left ^ later.loaded) == 0


def losses_of(legs):
    return [loss for each in legs for loss in each.losses]


def relay(factory, folder, *layouts):
    keys = dict(max_steps=LEG * len(layouts), global_batch_size=24)
    legs = [leg(factory, dir=folder, **keys, **layout) for layout in layouts]
    unbroken = train(factory, **keys, **layouts[0])
    assert_state_is_handed_on(legs)
    assert losses_of(legs) == pytest.approx(unbroken.losses, rel=1e-5)
    return legs


def test_gated_layers_in_padded_buckets(tmp_path):
    first, second, _ = relay(
        llama3_70b_perf,
        tmp_path,
        on(3, bucket_size=9000),  # a third of a bucket ends in the middle of a row
        on(4, tp=2, bucket_size=5000),
        on(2, pp=2, vp=2),
    )
    assert first.padding and second.padding


def test_tied_embeddings_and_biases(tmp_path):
    relay(gpt3_175b_perf, tmp_path, on(1), on(4, tp=2, pp=2, vp=2), on(2, overlap_grad_reduce=False))


def test_experts_with_and_without_an_optimizer_of_their_own(tmp_path):
    relay(mixtral_8x7b_perf, tmp_path, on(2, ep=2), on(2, pp=2, ep=1), on(4, ep=2, etp=2, bucket_size=5000))


def with_whole_master_weights(recipe):
    recipe.optim.config.use_precision_aware_optimizer = False


def test_bf16_with_the_remainders_of_precision_aware_adam(tmp_path):
    keys = dict(emulate=True, max_steps=4 * LEG, global_batch_size=24)

    def emulated(layout, edit=None):
        return in_own_process(leg, llama3_70b_perf, edit, dir=tmp_path, **keys, **layout)

    legs = [
        emulated(on(3, bucket_size=9000)),
        emulated(on(2, tp=2)),
        emulated(on(2, pp=2, vp=2), with_whole_master_weights),
        emulated(on(1)),
    ]
    assert legs[0].padding
    assert [each.dtypes for each in legs] == [{"torch.int16"}, {"torch.int16"}, {"torch.float32"}, {"torch.int16"}]
    assert_state_is_handed_on(legs)
    unbroken = in_own_process(train, llama3_70b_perf, **keys, **on(1))
    assert losses_of(legs) == pytest.approx(unbroken.losses, rel=4e-3)  # bf16 keeps 8 bits


def test_a_checkpoint_without_an_index_binds_the_run_until_its_next_save(tmp_path, monkeypatch, output):
    keys = dict(dir=tmp_path, max_steps=4 * LEG)

    def by_megatron_alone(layout):
        with monkeypatch.context() as patch:
            patch.setattr(optimizer_state, "make_reshardable", lambda *_: None)
            return leg(llama3_70b_perf, **keys, **layout)

    def newest_is_reshardable():
        return is_reshardable(whole_checkpoints(tmp_path / "llama3_70b_perf")[-1].path)

    legs = [by_megatron_alone(on(1))]
    assert not newest_is_reshardable()
    with pytest.raises(RuntimeError, match="ended with status 1"):
        leg(llama3_70b_perf, **keys, **on(2, tp=2))
    assert "cannot be loaded with tp=2 (it was 1)" in output()

    legs.append(leg(llama3_70b_perf, **keys, **on(1)))
    assert newest_is_reshardable()
    legs += [leg(llama3_70b_perf, **keys, **on(2, tp=2)), by_megatron_alone(on(2, tp=2))]
    assert_state_is_handed_on(legs)
    assert losses_of(legs) == pytest.approx(train(llama3_70b_perf, max_steps=4 * LEG, **on(1)).losses, rel=1e-5)


def test_an_embedding_that_was_frozen_does_not_resume_from_zeros(tmp_path, output):
    def freeze(model, _configure=GPTModel.configure_model, **keywords):
        _configure(model, **keywords)
        model.module.embedding.requires_grad_(False)

    keys = dict(dir=tmp_path, save_every=1, **on(1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GPTModel, "configure_model", freeze)
        train(llama3_70b_perf, max_steps=1, **keys)
    with pytest.raises(RuntimeError, match="ended with status 1"):
        train(llama3_70b_perf, max_steps=2, **keys)
    assert "lacks optimizer state for module.embedding.word_embeddings.weight" in output()
