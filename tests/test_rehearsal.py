"""The warm-up for the think style."""

import json
import random

import pytest
from conftest import POKER, QUICK, tiny_learner

from nanomage import population, rollout, train
from nanomage.engine.batching import drive
from nanomage.options import rehearsal
from nanomage.runner import loading


@pytest.mark.parametrize("given", [{"pop_size": 12, "deal": "fresh"}, {"env": "tictactoe", "memory": "reflections"}])
def test_a_retold_meta_episode_is_the_one_that_was_chosen(given):
    learner = tiny_learner(style="think", rehearse=1, **given)
    game, chat = loading.load(learner.settings), learner.agent.chat
    thinking = learner.prompter(game)
    choosing, pool = thinking.but(style="choose"), population.named_pool(game, learner.settings.tasks)
    for seed, task in enumerate(population.draw_tasks(game, pool, "both", 4, random.Random(0))):
        seeds = rollout.Seeds.drawn(random.Random(seed))
        [chosen] = drive([rollout.meta_episode(game, rollout.MetaEpisode(task), choosing, seeds)], learner.sampler())
        [told] = drive([rehearsal.retold(game, task, choosing, thinking, seed)], learner.sampler())
        assert (told.rewards, told.logs) == (chosen.rewards, chosen.logs)
        assert [chat.decode(x).strip() for x in told.lessons] == [chat.decode(x).strip() for x in chosen.lessons]
        assert all(turn.thought and turn.valid for turn in told.turns)


def test_rehearsing_teaches_the_tags():
    def valid_actions(learner):
        groups, _ = train.train_step(learner, POKER, 99)
        actions = [turn.valid for group in groups for meta in group for turn in meta.turns if turn.kind == "action"]
        return sum(actions) / len(actions)

    given = dict(style="think", rehearse=24, steps=24, groups=12, episodes=1, minibatch=6, lr=3e-4)
    learner = tiny_learner(**given)
    for step in range(24):
        rehearsal.rehearse(learner, POKER, step)
    assert valid_actions(tiny_learner(**given)) == 0 and valid_actions(learner) > 0.6


def test_training_follows_the_rehearsal(call, tmp_path):
    call(train, *QUICK, "--style", "think", "--rehearse", 1, "--steps", 2, "--episodes", 1, "--out", "run")
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [row["valid_actions"] for row in rows] == [1, 0]  # retold, and then its own


def test_what_cannot_be_rehearsed_is_refused(refused):
    assert "--style think" in refused(train, *QUICK, "--rehearse", 2)
    assert "--join" in refused(train, *QUICK, "--rehearse", 2, "--style", "think", "--join", "self")
