"""Opponents that are language models."""

import json
import random
import re
import shutil

import pytest
import torch
from conftest import POKER, QUICK, ROOT, poker_step, settings, tiny_agent, tiny_learner
from test_rollout import END, TEXT, scripted
from test_runs import lines, outcome

from nanomage import envs, population, train
from nanomage import eval as evaluation
from nanomage.engine.generate import Reply, Sampler
from nanomage.games import poker
from nanomage.options import rivals
from nanomage.runner import agent as agents
from nanomage.runner import loading, opponents


def duel(env, seat, deal, rival, seed=0, **given):
    """A random player against a model's policy. Returns the ends that the first saw, and the second's meta-episode."""
    game, rng = loading.by_name(env), random.Random(seed)
    match, ends = rivals.Match(game, rival, tiny_agent(env=env, **given)[0].prompter, 0), []
    for _ in range(3):
        episode, answer = match.episode(seat, deal, 0), None
        while not isinstance(seen := envs.advance(episode, answer), envs.End):
            answer = rng.choice(seen.actions) if isinstance(seen, envs.Ask) else rival([seen])[0]
        ends.append(seen)
    return ends, match.meta


@pytest.mark.parametrize("env", ["poker", "tictactoe"])
def test_both_sides_agree_on_every_result(env):
    outcomes = set()
    for seed in range(6):
        ends, his = duel(env, seed % 2, seed, scripted(pick=seed // 2 % 2 - 1), seed, memory="both")
        assert [-end.reward for end in ends] == his.rewards and len(his.lessons) == 2
        outcomes |= set(his.rewards)
    assert min(outcomes) < 0 < max(outcomes)


def test_a_rival_sees_its_own_card_and_not_ours():
    prompts = [
        [turn.prompt for turn in duel("poker", 1, poker.HANDS.index((mine, 2)), scripted(pick=0))[1].turns]
        for mine in (0, 1)
    ]
    assert prompts[0][0] == prompts[1][0] and TEXT.decode(prompts[0][0]).endswith("1. King: you")


@pytest.mark.parametrize("seat", [0, 1])
def test_a_rival_that_never_answers_runs_out_of_turns(seat):
    ends, his = duel("tictactoe", seat, 0, lambda _: [Reply(END, (0.0,))], style="think")
    assert [end.reward for end in ends] == [10] * 3 and his.rewards == [-10] * 3


def test_rivals_are_batched_and_only_the_learners_turns_are_trained(monkeypatch):
    learner, batches = tiny_learner(opponents=("self",), groups=24), []
    monkeypatch.setattr(Sampler, "__call__", lambda _, requests: batches.append(len(requests)) or scripted()(requests))
    game = rivals.admit(POKER, learner.agent, learner.settings)
    groups = poker_step(learner.prompter(game), learner.settings, scripted(pick=0), game=game)
    metas = [meta for group in groups for meta in group]
    assert sum(batches) == 96 * 5 and sum(map(bool, batches)) <= 10
    assert all(meta.rewards == [-1] * 3 for meta in metas)  # it checks and folds to a rival that always bets
    assert {TEXT.decode(t.reply.ids) for meta in metas for t in meta.turns if t.kind == "action"} == {" check", " fold"}


def test_snapshots_are_frozen_and_renewed():
    args = settings(groups=4, opponents=("self", "self-2"), snapshot_every=2, memory="history")
    learner, weights = agents.make_learner(agents.load("tiny", POKER, args, training=True), args), []
    for step in range(6):
        weights.append(learner.agent.model.norm.weight.detach().clone())
        rivals.admitted(train.train_step)(learner, POKER, step)
    for name, step in (("self", 4), ("self-2", 2)):
        rival, _ = rivals.load(POKER.opponent(name), learner.agent, POKER, args, learner.snapshots)
        assert torch.equal(rival.model.norm.weight, weights[step]) and not torch.equal(weights[step], weights[5])
    assert len(learner.snapshots) == 2


def test_a_saved_run_joins_the_pool_with_its_own_tokenizer_and_settings(call, refused, tmp_path):
    call(train, *QUICK, "--steps", 1, "--memory", "reflections", "--episodes", 2, "--out", "old")
    call(train, *QUICK, "--steps", 1, "--pop-size", 1, "--join", "run:old", "--eval-tasks", 8, "--out", "new")
    name = f"run:{(tmp_path / 'old').resolve()}"
    assert lines(tmp_path / "new/metrics.jsonl")[0]["reward_by_opponent"].keys() == {"conservative", name}
    report = json.loads(call(evaluation, "--run", "new", "--opponents", "run:old", "--episodes", 4, "--json"))
    assert list(report["by_opponent"]) == [name] and not report["exact"] and not report["yardsticks"]
    assert "plays poker" in refused(train, "--env", "tictactoe", "--join", "run:old")

    shutil.copytree(tmp_path / "new", tmp_path / "unmoved")
    call(train, "--resume", "unmoved", "--steps", 2)
    (tmp_path / "old").rename(tmp_path / "moved")
    call(train, "--resume", "new", "--steps", 2, "--join", "run:moved")
    assert outcome(tmp_path / "new")[2] == outcome(tmp_path / "unmoved")[2]


def test_a_snapshot_that_joins_is_trained_against_and_left_out_of_evaluation():
    args = settings(preset="paper", join=("self",))
    assert [member.weight for member in population.training_pool(POKER, args.tasks)] == pytest.approx(
        [0.225, 0.225, 0.3, 0.25]
    )
    assert [member.weight for member in opponents.tested(POKER, args)[0]] == pytest.approx([0.3, 0.3, 0.4])


def test_a_game_whose_seats_do_not_take_turns_is_refused(refused, tmp_path):
    (tmp_path / "game.py").write_text((ROOT / "games/poker.py").read_text().replace("yield WAIT", '"bet"'))
    assert "yield WAIT" in refused(train, "--env", "game.py", "--model", "tiny")


def test_the_two_seat_game_in_the_docs_plays_against_itself(call, refused, tmp_path):
    source = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-game.md").read_text(), re.DOTALL)[-1]
    (tmp_path / "pennies.py").write_text(source)
    assert "self" in call(train, *QUICK, "--env", "pennies.py", "--opponents", "self", "--steps", 1, "--eval-tasks", 4)
    (tmp_path / "brittle.py").write_text(source.replace("str(his)", "his"))
    assert "line 23" in refused(train, *QUICK, "--env", "brittle.py", "--style", "think")
