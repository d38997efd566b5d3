"""Reflections that are quoted from the episode, and a saved model that needs no constraint."""

import random

import pytest
import transformers
from conftest import POKER, SMOL, settings, tiny_agent
from test_games import GAMES, flags_for, tasks_of

from nanomage import population, rollout
from nanomage.engine import chat
from nanomage.engine.batching import drive
from nanomage.engine.generate import Sampler, Sampling
from nanomage.envs import Luck
from nanomage.prompts import Prompter

TEXT = chat.Chat(transformers.AutoTokenizer.from_pretrained(SMOL))


def quotes(log, **given):
    spans, count = Prompter(TEXT, "", settings(**given).play, 8192).quotes(TEXT.encode(log))
    return [TEXT.decode(span) for span in spans], count


def test_a_quote_runs_from_a_clause_to_the_end_of_a_sentence():
    spans = [" he calls with King.\n", " he calls with King. Lost -2.\n", " Lost -2.\n"]
    assert quotes(" Queen: you bet, he calls with King. Lost -2.", reflection_tokens=6) == ([spans[0], spans[2]], 1)
    assert spans[1] in quotes(" Queen: you bet, he calls with King. Lost -2.")[0]


def test_a_long_list_may_be_quoted_anywhere_and_earns_more_quotes():
    spans, count = quotes("".join(f" {n},3=1" for n in range(40)) + " you 3,6 3,6=mine. Lost -0.1.")
    assert {" 7,3=1\n", " 3,6=mine.\n"} < set(spans) and count == 3
    assert all(span[0] == " " and span[-2] != " " for span in spans)


def test_any_log_has_quotes_that_are_true_fit_the_budget_and_grow_no_faster_than_it():
    rng = random.Random(0)
    for _ in range(300):
        words = [" he", " 2,5=1", ".", ",", "\n", ";", " é", "字", " ", "x" * 30, ".\n"]
        log, budget = "".join(rng.choices(words, k=rng.randrange(1, 60))), rng.randrange(1, 16)
        spans, _ = Prompter(TEXT, "", settings().but(reflection_tokens=budget).play, 8192).quotes(TEXT.encode(log))
        assert 0 < len(spans) <= budget * len(TEXT.encode(log))
        for span in spans:
            assert len(span) <= budget + 1 and TEXT.decode(span[:-1]) in log and TEXT.decode(span).count("\n") == 1


@pytest.mark.parametrize("env", ["poker", "probe", *GAMES])
def test_in_every_game_only_true_quotes_cross_episodes(tmp_path, env):
    given = flags_for(env, tmp_path) | {"memory": "reflections", "episodes": 2, "stop_at_success": False}
    (game, tasks), (agent, _, _) = tasks_of(given, 3), tiny_agent(**given)
    plays = [rollout.meta_episode(game, rollout.MetaEpisode(x), agent.prompter, rollout.Seeds(Luck(0))) for x in tasks]
    decode = agent.prompter.chat.decode
    for meta in drive(plays, Sampler(agent.model, Sampling(), 100_000)):
        lesson = decode(meta.lessons[0])
        assert lesson and all(quote in decode(meta.logs[0]) for quote in lesson.split(" ..."))
        assert f"\n1. I repeat:{lesson}\n2." in decode(meta.turns[-1].prompt)


def test_the_quotes_of_one_reflection_differ_even_when_greedy():
    agent, _, _ = tiny_agent(env="minesweeper", memory="reflections")
    log = agent.prompter.chat.encode("".join(f" {row},{column}=1" for row in "123456" for column in "123456"))
    play = rollout.reflect(rollout.Turn("reflection", 0, log), None, log, agent.prompter, 0)
    [(turns, _)] = drive([play], Sampler(agent.model, Sampling(0), 100_000))
    first, second, third = ({choice[0] for choice in turn.choices} for turn in turns)
    assert first - second == {turns[0].reply.ids[0]} and second - third == {turns[1].reply.ids[0]}


def test_under_either_deal_about_half_of_the_groups_replay_theirs():
    args = settings(deal="either")
    groups = population.draw_groups(POKER, args.tasks, args.play, random.Random(0))
    assert all(len(set(group)) == 1 for group in groups)
    assert 0.35 < sum(bool(group[0].later_deals) for group in groups) / len(groups) < 0.65
