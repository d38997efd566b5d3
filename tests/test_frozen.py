"""Frozen layers, whose outputs the update takes from the rollout."""

import json

import pytest
import torch
from conftest import POKER, SMOL, poker_step, random_hf, resolve, tiny_learner
from safetensors.torch import load_file

from nanomage import advantage, loss, train
from nanomage import eval as evaluation
from nanomage.runner import agent as agents


@pytest.mark.parametrize("extra", [{}, {"quote": False}, {"cache_tokens": 100}, {"lora": 2}, {"kl": 0.1}])
def test_the_rollouts_outputs_give_the_gradient_of_a_whole_pass(tmp_path, extra):
    random_hf(tmp_path, num_hidden_layers=3)
    gradients = []
    for reuse in (True, False):
        learner = tiny_learner(model=str(tmp_path), frozen=0.7, groups=6, minibatch=0, **extra)
        args, sampler = learner.settings, learner.sampler()
        groups, _ = advantage.score(poker_step(learner.prompter(POKER), args, sampler), {}, args.credit)
        turns = [turn for group in groups for meta in group for turn in meta.turns]
        trainer, before = learner.trainer(), list(sampler.cache.tree.tokens)
        trainer.cache = trainer.cache if reuse else None
        trainer.backward(turns, lambda t: loss.token_losses(t, turns, args.update, args.terms))  # noqa: B023
        gradients.append({name: p.grad for name, p in agents.trained(learner.agent.model).items()})
        if reuse and "cache_tokens" in extra:
            assert sampler.cache.tree.tokens != before  # what it had forgotten
        elif reuse:
            assert sampler.cache.tree.tokens == before
    assert any(gradient.any() for gradient in gradients[0].values())
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("extra", [{}, {"quote": False}, {"cache_tokens": 300}, {"lora": 2}])
def test_a_cache_that_lasts_plays_as_a_new_one_does(tmp_path, extra):
    random_hf(tmp_path, num_hidden_layers=3)
    learner = tiny_learner(model=str(tmp_path), frozen=0.7, groups=6, lr=1e-2, **extra)
    train.train_step(learner, POKER, 0)
    played, caches = [], [learner.cache]
    for _ in range(2):
        groups = poker_step(learner.prompter(POKER), learner.settings, learner.sampler())
        played.append([turn.reply for group in groups for meta in group for turn in meta.turns])
        caches.append(learner.cache)
        learner.cache = None
    assert (caches[0] is caches[1]) == (not extra.keys() & {"quote", "cache_tokens"})
    for old, new in zip(*played, strict=True):
        assert old.ids == new.ids and old.logprobs == pytest.approx(new.logprobs, abs=1e-4)


@pytest.mark.parametrize("flags", [[], ["--learners", 2, "--select-every", 1]])
def test_resuming_restores_the_cache_bit_for_bit(call, tmp_path, flags):
    random_hf(tmp_path / "base", num_hidden_layers=3)
    flags = ["--model", "base", "--frozen", 0.7, "--groups", 6, "--episodes", 2, "--decay-steps", 4, *flags]
    call(train, *flags, "--device", "cpu", "--steps", 4, "--out", "unbroken")
    call(train, *flags, "--device", "cpu", "--steps", 2, "--out", "resumed")
    call(train, "--resume", "resumed", "--steps", 4)
    unbroken, resumed = (load_file(tmp_path / run / "model/model.safetensors") for run in ("unbroken", "resumed"))
    torch.testing.assert_close(unbroken, resumed, atol=0, rtol=0)


@pytest.mark.parametrize("flags", [[], ["--lora", 2]])
def test_only_the_upper_layers_change(call, tmp_path, flags):
    random_hf(tmp_path / "base", num_hidden_layers=3)
    call(train, "--model", "base", "--frozen", 0.7, "--groups", 6, "--episodes", 2, "--steps", 2, "--out", "a", *flags)
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("base", "a/model"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and all(name.startswith(("model.layers.2.", "model.norm.")) for name in changed)
    trained = json.loads((tmp_path / "a/eval.json").read_text())
    assert json.loads(call(evaluation, "--run", "a", "--json"))["reward_by_episode"] == trained["reward_by_episode"]


@pytest.mark.parametrize(
    "given",
    [
        {"model": "tiny"},
        {"model": "Qwen/Qwen3-4B"},
        {"lora": 16},
        {"learners": 2},
        {"style": "think"},
        {"env": "sokoban"},
        {"preset": "paper", "model": SMOL, "style": "choose"},
    ],
)
def test_only_a_small_model_that_chooses_is_frozen_unasked(given):
    assert resolve({}).update.frozen > 0 == resolve(given).update.frozen


def test_the_learning_rate_suits_what_is_trained():
    assert resolve({"frozen": 0}).update.lr < resolve({}).update.lr
