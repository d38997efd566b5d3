"""OpenSpiel and TextArena by name."""

import json
import random
import socket

import numpy as np
import pyspiel
import pytest
from conftest import QUICK, play_out

from nanomage import eval as evaluation
from nanomage import play, train
from nanomage.envs import LIVE, Ask, Luck, advance
from nanomage.runner import game_check, loading

SMALL = [*QUICK, "--groups", 2, "--episodes", 2, "--eval-tasks", 4, "--steps", 1, "--reply-tokens", 3]


def spiel(name):
    return loading.by_name(f"openspiel:{name}")


@pytest.mark.parametrize(
    "env",
    [f"openspiel:{name}" for name in ("kuhn_poker", "matrix_rps", "tic_tac_toe", "catch(rows=4)", "dark_hex")]
    + ["textarena:TicTacToe", "textarena:GuessTheNumber-v0"],
)
def test_it_passes_a_users_checks_trains_and_evaluates(call, tmp_path, env):
    game = loading.by_name(env)
    if game.pool(1) != ["self"]:
        game_check.check(game, game.source, invalid_moves=True, seeds=10)
    call(train, *SMALL, "--env", env, "--out", "run")
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["update_tokens"] > 0
    assert json.loads(call(evaluation, "--run", "run", "--json")) == json.loads(
        (tmp_path / "run/eval.json").read_text()
    )


def test_leduc_reads_as_english():
    game = spiel("leduc_poker")
    logs = set()
    for deal in range(40):
        first, second, end = play_out(game.play(game.opponent("random/1/1"), 0, deal, Luck(0)), ["bet", "check"])
        assert first.actions == ("check", "bet") and not first.view
        logs.add((f"{first.text} bet{second.text} check{end.text}", end.reward))
    assert (" King: you bet, he calls. Board jack: you check, he checks. He shows Queen.", 3) in logs
    *_, end = play_out(game.play(game.opponent("random/2/1"), 1, 0, Luck(0)), ["fold"])
    assert (end.text, end.reward) == (".", -1)


@pytest.mark.parametrize("name", ["kuhn_poker", "leduc_poker", "liars_dice"])
def test_the_first_turn_tells_nothing_of_his_card(name):
    game, raw, seen = spiel(name), pyspiel.load_game(name), {}
    for deal in range(200):
        dealer, state = random.Random(deal), raw.new_initial_state()
        while state.is_chance_node():
            state.apply_action(*dealer.choices(*zip(*state.chance_outcomes(), strict=True)))
        seen.setdefault(state.history()[0], set()).add(next(game.play(game.opponent("random"), 0, deal, Luck(0)))[:4:3])
    assert len(seen) > 2 and all(len(asks) == 1 for asks in seen.values())


@pytest.mark.parametrize("name", ["matrix_rps", "goofspiel(num_cards=3)"])
def test_a_simultaneous_move_is_unseen_until_both_are_made(name):
    game = spiel(name)
    played = [play_out(game.play(game.opponent(f"random/{his}/1"), 1, 0, Luck(0)), [None]) for his in range(3)]
    assert len({(seen[0].text, seen[0].view) for seen in played}) == 1
    assert len({seen[1].text for seen in played}) == 3


def test_the_yardsticks_match_those_of_our_own_kuhn_poker_and_openspiels_best_response():
    theirs, ours = spiel("kuhn_poker"), loading.by_name("poker")
    pool = [theirs.opponent(name) for name in ("random/0/1", "random/1/1", "random")]
    same = [ours.opponent(name) for name in ("folder", "maniac", ".5,.5,.5/.5,.5,.5")]
    got = theirs.yardsticks(pool, [1, 2, 3], [0, 1], 3, True)
    alone = [ours.yardsticks([each], [1], [0, 1], 1, True)["memoryless"] for each in same]
    assert got["memoryless"] == pytest.approx(ours.yardsticks(same, [1, 2, 3], [0, 1], 1, True)["memoryless"])
    assert got["knowing"] == pytest.approx(np.average(alone, weights=[1, 2, 3]))
    assert "knowing" not in theirs.yardsticks(pool, [1, 2, 3], [0, 1], 3, False)  # remembering the cards beats it

    leduc, raw = spiel("leduc_poker"), pyspiel.load_game("leduc_poker")
    exploitable = pyspiel.exploitability(raw, pyspiel.UniformRandomPolicy(raw))
    assert leduc.yardsticks([leduc.opponent("random")], [1], [0, 1], 1, True)["knowing"] == pytest.approx(exploitable)


def test_a_pool_is_distinct_and_searches_only_where_nothing_is_hidden():
    for name, best in [("kuhn_poker", "cfr"), ("tic_tac_toe", "mcts-10"), ("dark_hex", "random")]:
        game = spiel(name)
        names = [*game.pool(8), *game.HELD_OUT, *game.VALIDATION]
        assert names[0] == best and len({game.opponent(name) for name in names}) == len(names) > 6


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--env openspiel:chesss", "no game"),
        ("--env openspiel:hearts", "4 players"),
        ("--env openspiel:misere", "parameters"),
        ("--env openspiel:kuhn_poker(cards=4)", "no parameter cards"),
        ("--env openspiel:mfg_garnet", "mean-field"),
        ("--env openspiel:dark_hex --opponents mcts-10", "mcts-10"),
        ("--env openspiel:chess --opponents cfr", "too large"),
        ("--env openspiel:repeated_leduc_poker", "folded"),
        ("--env textarena:PublicGoodsGame", "group"),
        ("--env openspiel", "openspiel:NAME"),
        ("--env textarena:Nothing", "no game"),
        ("--env textarena:SecretMafia", "one or two players"),
        ("--env textarena:TicTacToe --opponents random", "self"),
    ],
)
def test_a_refusal_is_one_line(refused, flags, named):
    assert named in refused(train, *flags.split())


@pytest.mark.parametrize(
    "name, named", [("TwentyQuestions", "hosted"), ("Debate", "hosted"), ("Hangman", "word lists")]
)
def test_textarena_never_reaches_for_the_network(refused, monkeypatch, name, named):
    tried = []
    monkeypatch.setenv("OPENROUTER_API_KEY", "set")
    monkeypatch.setattr("nltk.data.path", [])
    monkeypatch.setattr(socket, "getaddrinfo", lambda *where, **_: tried.append(where) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda _, where: tried.append(where))
    assert named in refused(train, "--env", f"textarena:{name}") and not tried


def test_interleaved_textarena_games_are_as_they_would_be_alone():
    game, moves, state = loading.by_name("textarena:2048"), ["up", "left", "down", "right"] * 3, random.getstate()
    alone = [play_out(game.play(None, 0, deal, Luck(0)), moves) for deal in (1, 2)]
    episodes = [game.play(None, 0, deal, Luck(0)) for deal in (1, 2)]
    together = [[advance(episode, move) for episode in episodes] for move in [None, *moves]]
    assert list(map(list, zip(*together, strict=True))) == alone and alone[0] != alone[1]
    assert random.getstate() == state


def test_each_textarena_seat_gets_its_own_rules_and_an_invalid_move_is_counted():
    game = loading.by_name("textarena:TicTacToe")
    first, again, end = play_out(game.play(LIVE, 0, 0, Luck(0)), ["banana", "banana"])
    assert "Player 0" in first.rules and not first.invalid and again.invalid and end.invalid and end.reward == -1
    episode = game.play(LIVE, 1, 0, Luck(0))
    next(episode)
    second = episode.send("4")
    assert isinstance(second, Ask) and "Player 1" in second.rules and "He: [4]" in second.text
    game_check.check_duel(game, 0, 0, 0, Luck(0), invalid_moves=True)


def test_a_person_plays_leduc(call, monkeypatch):
    call(train, *SMALL, "--env", "openspiel:leduc_poker", "--steps", 0, "--pop-size", 1)
    monkeypatch.setattr("builtins.input", lambda _: "c")
    assert "Your reward by episode" in call(play, "--run", "runs/leduc_poker-1")
