"""Tic-tac-toe and its search, against OpenSpiel."""

import random
from collections import Counter

import pyspiel
import pytest
from conftest import play_out, settings
from scipy import stats

from nanomage import population
from nanomage.envs import Luck
from nanomage.errors import UserError
from nanomage.games import tictactoe as ttt
from nanomage.runner import loading

GAME = pyspiel.load_game("tic_tac_toe")


def position(moves):
    """The cells of the player to move, and of the other."""
    return tuple(sum(1 << cell for cell in moves[(len(moves) + side) % 2 :: 2]) for side in (0, 1))


def after(moves):
    state = GAME.new_initial_state()
    for move in moves:
        state.apply_action(move)
    return state


def spiel_bot(simulations, seed):
    evaluator = pyspiel.RandomRolloutEvaluator(1, seed)
    return pyspiel.MCTSBot(GAME, evaluator, 1.4, simulations, 100, True, seed + 1, False)


@pytest.mark.parametrize("seat", [0, 1])
def test_every_position_agrees_with_openspiel(monkeypatch, seat):
    states, seen = [GAME.new_initial_state()], set()
    for state in states:
        moves = state.history()
        if state.is_terminal() or state.current_player() == seat:
            his = iter(moves[1 - seat :: 2])
            monkeypatch.setattr(ttt, "reply", lambda *_, his=his: next(his))
            last = play_out(ttt.play("random", seat, 0, Luck(0)), [ttt.CELLS[cell] for cell in moves[seat::2]])[-1]
            if state.is_terminal():
                assert (last.reward, last.success) == (10 * state.returns()[seat], state.returns()[seat] > 0)
            else:
                assert last.actions == tuple(ttt.CELLS[cell] for cell in state.legal_actions())
                assert [row[5:] for row in last.view.split()] == str(state).upper().replace(".", "_").split()
        for child in map(state.child, state.legal_actions()):
            if str(child) not in seen:
                seen.add(str(child))
                states.append(child)
    assert len(states) == 5478


@pytest.mark.parametrize("moves", [(), (0,), (1,), (4,), (0, 4, 8), (0, 4, 5), (1, 4, 3), (4, 0, 8, 2), (0, 1)])
def test_the_search_moves_as_often_as_openspiels(moves):
    bot, rng, state = spiel_bot(100, 1), random.Random(0), after(moves)
    theirs = Counter(bot.step(state) for _ in range(1000))
    direct = Counter(ttt.search(*position(moves), 100, rng) for _ in range(1000))
    luck = Luck(0)  # a quarter as many draws as there are searches to reuse, so that few are repeats
    reused = Counter(ttt.reply("mcts-100", *position(moves), luck) for _ in range(ttt.SEARCHES // 4))
    for ours in (direct, reused):
        assert set(ours) <= set(state.legal_actions())
        table = [[counts[cell] for cell in theirs | ours] for counts in (theirs, ours)]
        assert stats.chi2_contingency(table).pvalue > 1e-4


@pytest.mark.parametrize("simulations", [20, 100])
def test_the_search_is_as_strong_as_openspiels(simulations):
    """Each moves second against perfect play that opens in a corner."""
    bot, luck = spiel_bot(simulations, 2), Luck(0)

    def losses(move):
        lost = 0
        for _ in range(600):
            state = after([0])
            while not state.is_terminal():
                perfect = state.current_player() == 0
                state.apply_action(ttt.reply("perfect", *position(state.history()), luck) if perfect else move(state))
            lost += state.returns()[0] > 0
        return lost / 600

    ours = losses(lambda state: ttt.reply(f"mcts-{simulations}", *position(state.history()), luck))
    assert ours > 0.1 and ours == pytest.approx(losses(bot.step), abs=0.09)


def test_a_fixed_order_and_invalid_moves():
    seen = play_out(ttt.play("402681357", 0, 0, Luck(0)), [None, "1,1", None, "1,2", "3,3"])
    assert "".join(ask.text for ask in seen) == " X: you you O=2,2 you you O=1,3 you O=3,1."
    assert seen[-1].reward == -10
    stalled = play_out(ttt.play("random", 0, 0, Luck(0)), [None] * 20)
    assert (len(stalled), stalled[-1].reward) == (ttt.TURNS + 1, -10)


def test_the_pool():
    pool = population.named_pool(loading.by_name("tictactoe"), settings(env="tictactoe").tasks)
    assert (pool[0].name, pool[0].weight, len(pool)) == ("mcts-100", 0.5, 8)
    assert not set(ttt.pool(10_000)) & set(ttt.HELD_OUT)
    for name in ("mcts-1", "mcts-0100", "40268135", "402681355", "mcts"):
        with pytest.raises(UserError, match="unknown opponent"):
            ttt.opponent(name)
