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
        trainer, before = learner.trainer(), sampler.cache.computed
        trainer.rollout = trainer.rollout if reuse else None
        trainer.backward(turns, lambda t: loss.token_losses(t, turns, args.update, args.terms))  # noqa: B023
        gradients.append({name: p.grad for name, p in agents.trained(learner.agent.model).items()})
        if reuse and "cache_tokens" in extra:
            assert sampler.cache.computed > before  # what it had forgotten
        elif reuse:
            assert sampler.cache.computed == before
    assert any(gradient.any() for gradient in gradients[0].values())
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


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
