"""The estimator against its purpose: on a toy small enough to enumerate, its expected gradient climbs the objective.

The toy has two episodes with a reflection between them, and four coins to learn: the first episode's move, the
reflection, and the second episode's move after each reflection. One move takes two turns.
"""

import random
from itertools import product
from math import prod

import numpy as np
import pytest
from conftest import settings
from test_advantage import meta

from nanomage.advantage import score, turn_returns

GAMMA = 0.6
WEIGHTS = {  # of each episode's reward, as docs/method.md states them
    "differential": (1 - GAMMA, GAMMA),
    "paper": (1 - GAMMA, GAMMA),
    "final": (0, GAMMA),
    "cumulative": (1, GAMMA),
    "single": (1, 0),
}


def paths(toy, odds, stop):
    """Each way to play: its chance, its rewards, and the coin and side behind each turn (None if it is forced)."""
    for first, note, second in product((0, 1), repeat=3):
        turns = [(0, first), *[None] * first]
        rewards = [toy["first"][first]]
        if stop and first:  # that move is the success
            if note or second:
                continue
        else:
            turns += [(1, note), (2 + note, second)]
            rewards.append(toy["second"][first][note][second])
        yield prod(odds[coin] if side else 1 - odds[coin] for coin, side in filter(None, turns)), rewards, turns


def expected_gradient(toy, odds, args):
    gradient = np.zeros(4)
    for group in product(paths(toy, odds, args.play.stop_at_success), repeat=args.tasks.group_size):
        metas = [
            meta(rewards, ["ab"[: 1 + turns[0][1]], "a"][: len(rewards)], unplayed=2 - len(rewards))
            for _, rewards, turns in group
        ]
        [metas], _ = score([metas], {"x": (1e9, 0.3, 1.0)}, args.credit)  # running statistics that have settled
        for (_, _, turns), played in zip(group, metas, strict=True):
            for choice, turn in zip(turns, played.turns, strict=True):
                if choice:
                    gradient[choice[0]] += (
                        prod(path[0] for path in group) * turn.advantage * (choice[1] - odds[choice[0]])
                    )
    return gradient


def true_gradient(toy, odds, kind, stop):
    """The first move is for the weighted sum, in which a success goes on paying. The others are for the last reward."""

    def objective(odds, weights):
        return sum(chance * np.dot(weights, (rewards * 2)[:2]) for chance, rewards, _ in paths(toy, odds, stop))

    slopes = []
    for coin, weights in enumerate([WEIGHTS[kind], *[(0, 1)] * 3]):
        low, high = (objective([*odds[:coin], side, *odds[coin + 1 :]], weights) for side in (0, 1))
        slopes.append((high - low) * odds[coin] * (1 - odds[coin]))
    return np.array(slopes)


@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.parametrize(
    "estimator, anchor", [("reinforce", "episode"), ("grpo", "episode"), ("gigpo", "episode"), ("gigpo", "across")]
)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_the_expected_gradient_points_up_the_objective(kind, estimator, anchor, stop):
    given = dict(returns=kind, estimator=estimator, anchor=anchor, stop_at_success=stop)
    args, rng = settings(episodes=2, group_size=2, gamma_step=1.0, **given), random.Random(0)
    for _ in range(20):
        toy = {
            "first": [rng.gauss(0, 1) for _ in "ab"],
            "second": np.reshape([rng.gauss(0, 1) for _ in range(8)], (2, 2, 2)),
        }
        odds = [rng.uniform(0.2, 0.8) for _ in range(4)]
        got, wanted = expected_gradient(toy, odds, args), true_gradient(toy, odds, kind, stop)
        assert got @ wanted > 0
        if anchor == "episode":  # each coin gets its own slope, times a positive number
            assert (got / wanted > 0.05).all()


def test_a_reflection_that_gains_after_both_pasts_is_reinforced_after_both():
    toy = {"first": [0, 0], "second": [[[0, 0], [1, 1]], [[0, 0], [3, 3]]]}
    args = settings(episodes=2, group_size=2, gamma_step=1.0, estimator="grpo", rescale=False)
    assert expected_gradient(toy, [0.5] * 4, args)[1] / args.tasks.group_size == pytest.approx(0.25)


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("gamma_traj", [0.2, 0.6, 1.0])
@pytest.mark.parametrize("failure, success", [(6, 10), (0.857, 1), (-3, -1), (0, 1)])
def test_succeeding_sooner_is_never_worse(kind, gamma_traj, failure, success):
    args = settings(returns=kind, stop_at_success=True, **{"gamma_traj": gamma_traj} if kind != "single" else {})
    openings = [
        turn_returns(meta([failure] * n + [success], ["a"] * (n + 1), unplayed=2 - n), args.credit, 0.95)[0]
        for n in range(3)
    ]
    assert openings[0] >= openings[1] - 1e-9 and openings[1] >= openings[2] - 1e-9


@pytest.mark.parametrize("reward", [-1, 0, 1])
def test_what_was_won_before_does_not_change_which_play_is_best(reward):
    def gain_from_stalling(before, **given):
        args = settings(episodes=2, **given)
        quick, slow = (
            turn_returns(meta([before, reward], ["a", turns]), args.credit, 0.95)[2] for turns in ("a", "ab")
        )
        return slow - quick

    assert gain_from_stalling(2) == gain_from_stalling(-2)
    assert gain_from_stalling(2, returns="paper") > 0 > gain_from_stalling(-2, returns="paper")


def test_rounding_is_not_scaled_up_into_a_signal():
    metas = [meta([0.1] * 3, ["a"] * 3) for _ in range(2)]
    [metas], _ = score([metas], {}, settings(estimator="reinforce", gamma_traj=0.3).credit)
    assert max(abs(turn.advantage) for played in metas for turn in played.turns) < 1e-12
