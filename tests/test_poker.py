"""Poker against OpenSpiel, its yardsticks against exact figures, and the pool."""

import random
from collections import Counter
from itertools import product

import pyspiel
import pytest
from conftest import POKER
from open_spiel.python import policy
from open_spiel.python.algorithms import exploitability

from nanomage import population
from nanomage.analysis.exact import Branch
from nanomage.envs import Ask, advance
from nanomage.errors import UserError
from nanomage.games import poker
from nanomage.runner.opponents import unseen

COIN = poker.opponent(".5,.5,.5/.5,.5,.5")


def spiel_histories(state):
    if state.is_terminal():
        yield state
    for action in state.legal_actions():
        yield from spiel_histories(state.child(action))


def replay(cards, moves, seat):
    """Play a history, with the opponent's moves scripted. Returns the asks and the end."""
    deal = poker.HANDS.index((cards[seat], cards[1 - seat]))
    luck, asks = Branch(tuple(moves[1 - seat :: 2])), []
    episode = poker.play(COIN, seat, deal, luck)
    seen = next(episode)
    for move in moves[seat::2]:
        asks.append(seen)
        seen = advance(episode, seen.actions[move])
    assert not isinstance(seen, Ask) and luck.taken == moves[1 - seat :: 2]
    return asks, seen


def test_every_history_agrees_with_openspiel():
    ends = list(spiel_histories(pyspiel.load_game("kuhn_poker").new_initial_state()))
    assert len(ends) == 30
    for end, seat in product(ends, (0, 1)):
        ours = replay(end.history()[:2], end.history()[2:], seat)[1]
        assert (ours.reward, ours.success) == (end.returns()[seat], end.returns()[seat] > 0)


def test_the_text_tells_apart_exactly_what_the_player_can():
    ends = list(spiel_histories(pyspiel.load_game("kuhn_poker").new_initial_state()))
    for seat in (0, 1):
        pairs = set()
        for end in ends:
            cards, moves = end.history()[:2], end.history()[2:]
            asks, last = replay(cards, moves, seat)
            shown = None if moves[-2:] == [1, 0] else cards[1 - seat]
            pairs.add(((end.information_state_string(seat), shown), (*asks, last, tuple(moves[seat::2]))))
        assert len(pairs) == len({known for known, _ in pairs}) == len({text for _, text in pairs})


def test_nash_is_an_equilibrium():
    game = pyspiel.load_game("kuhn_poker")
    table = policy.TabularPolicy(game)
    for key in table.state_lookup:
        chip = poker.chance_of_chip(poker.opponent("nash"), key[1:], int(key[0]))
        table.policy_for_key(key)[:] = [1 - chip, chip]
    assert exploitability.exploitability(game, table) == pytest.approx(0, abs=1e-12)
    assert poker.yardsticks([poker.NASH], [1], [0], 1, False)["memoryless"] == pytest.approx(-1 / 18)


@pytest.mark.parametrize(
    "weights, memoryless, replayed, fresh",
    [([1] * 8, 0.2083, 0.5417, 0.3553), ([0.3, 0.3, 0.4], 0.1250, 0.3833, 0.2380)],
)
def test_exact_yardsticks(weights, memoryless, replayed, fresh):
    opponents = [poker.opponent(name) for name in poker.pool(len(weights))]
    for is_fresh, optimal in ((False, replayed), (True, fresh)):
        got = poker.yardsticks(opponents, weights, [0, 1], 3, is_fresh)
        assert got == pytest.approx({"memoryless": memoryless, "optimal": optimal}, abs=5e-5)


@pytest.mark.parametrize("fresh", [False, True])
def test_more_hands_are_worth_more_up_to_knowing_the_opponent(fresh):
    opponents = [poker.opponent(name) for name in poker.pool(8)]
    values = [poker.yardsticks(opponents, [1] * 8, [0, 1], n, fresh)["optimal"] for n in (1, 2, 3, 5, 8)]
    assert values[0] == pytest.approx(0.2083, abs=5e-5)
    assert all(b >= a - 1e-6 for a, b in zip(values, values[1:], strict=False))  # noqa: RUF007
    known = sum(poker.yardsticks([one], [1], [0, 1], 8, fresh)["optimal"] for one in opponents) / 8
    assert values[-1] <= known + 1e-6


def test_an_optimum_too_large_to_compute_is_left_out(monkeypatch):
    monkeypatch.setattr(poker, "MOST_NUMBERS", 10)
    assert poker.yardsticks([COIN], [1], [0], 3, False).keys() == {"memoryless"}


def test_pools_are_distinct_nested_and_never_held_out():
    names = poker.pool(3000)
    opponents = {poker.opponent(name) for name in names}
    assert len(opponents) == 3000 and names[:20] == poker.pool(20) and names[:8] == list(poker.NAMED)
    assert not opponents & {poker.opponent(name) for name in poker.HELD_OUT}
    trained_on = ["Nash", "maniac"]
    assert [member.name for member in unseen(POKER, poker.HELD_OUT, trained_on)] == list(poker.HELD_OUT[1:])


@pytest.mark.parametrize("spec", ["0,0,1/0,0,1", " 0, 0, 1 / 0.0, .0, 1.00 ", "Conservative"])
def test_spellings_of_an_opponent(spec):
    assert poker.opponent(spec) == ((0, 0, 1, 0, 0, 1),) * 2


@pytest.mark.parametrize(
    "spec", ["", "shark", "0,0,1", "0,0/0,0,1", "0,0,2/0,0,1", "nan,0,0/0,0,0", "0,0,1/0,0,1/0,0,1"]
)
def test_bad_opponents(spec):
    with pytest.raises(UserError, match="unknown opponent"):
        poker.opponent(spec)


def test_a_full_batch_holds_each_task_once():
    pool = population.make_pool(POKER, poker.pool(8))
    for seed in range(20):
        assert len(set(population.draw_tasks(POKER, pool, "both", 96, random.Random(seed)))) == 96


@pytest.mark.parametrize("count", [1, 5, 100])
def test_tasks_follow_the_weights(count):
    pool, rng = population.make_pool(POKER, poker.pool(3), [1, 2, 7]), random.Random(0)
    tasks = [task for _ in range(4000 // count) for task in population.draw_tasks(POKER, pool, "second", count, rng)]
    assert len(tasks) == 4000 and {task.seat for task in tasks} == {1}
    members, deals = Counter(task.member for task in tasks), Counter(task.deal for task in tasks)
    assert [members[member] / 4000 for member in pool] == pytest.approx([0.1, 0.2, 0.7], abs=0.025)
    assert [deals[deal] / 4000 for deal in range(6)] == pytest.approx([1 / 6] * 6, abs=0.025)
