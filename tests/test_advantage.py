"""Returns and advantages, against figures worked by hand."""

import math
import random

import pytest
from conftest import settings

from nanomage.advantage import paper_return, score, turn_returns
from nanomage.population import Member, Task
from nanomage.rollout import MetaEpisode, Turn

PLAIN = dict(returns="paper", episodes=2, gamma_step=0.5, gamma_traj=0.5, rescale=False, anchor="across")


def meta(rewards, anchors, name="x", unplayed=0):
    """`anchors` has a string per episode and a letter per turn. A reflection comes between episodes."""
    turns = []
    for n, letters in enumerate(anchors):
        turns += [Turn("reflection", n - 1)] * (n > 0) + [Turn("action", n, anchor=letter) for letter in letters]
    return MetaEpisode(Task(Member(name, name, 1.0), 0, 0), list(rewards), [], turns, unplayed=unplayed)


def advantages(groups, stats=None, **given):
    groups, after = score(groups, stats or {}, settings(**given).credit)
    if stats is not None:
        stats |= after
    return [[turn.advantage for turn in m.turns] for group in groups for m in group]


def worked_example():
    """A is paid -1, 3. Its returns: 3 in episode 2 and for the reflection; -1 + 3/2 = 0.5, and 0.25 a turn before.

    B is paid 1, 0. Its returns are 1, 0, 0. At gamma_step 1 the episodes open at 0.5, 3 (A) and 1, 0 (B).
    """
    return [[meta([-1, 2], ["ab", "a"]), meta([1, 1], ["a", "a"])]]


def test_returns():
    a, b = worked_example()[0]
    assert turn_returns(a, settings(**PLAIN).credit, 0.5) == [0.25, 0.5, 3, 3]
    assert turn_returns(b, settings(**PLAIN).credit, 0.5) == [1, 0, 0]


def test_grpo():
    assert advantages(worked_example(), estimator="grpo", **PLAIN) == [[-0.25, -0.25, 1.5, 1.5], [0.25, -1.5, -1.5]]


def test_gigpo():
    # Anchor a has returns 0.25, 3, 1, 0, with mean 1.0625. Anchor b is alone. The reflections have 3 and 0.
    expected = [[-0.25 - 0.8125, -0.25, 1.5 + 1.5, 1.5 + 1.9375], [0.25 - 0.0625, -1.5 - 1.5, -1.5 - 1.0625]]
    assert advantages(worked_example(), **PLAIN) == expected


def test_gigpo_with_episodes_apart():
    expected = [[-0.25 - 0.375, -0.25, 3, 3], [0.25 + 0.375, -3, -3]]
    assert advantages(worked_example(), **PLAIN | dict(anchor="episode")) == expected


def test_reinforce_with_a_running_mean_and_deviation():
    stats, given = {}, dict(episodes=1, estimator="reinforce", group_size=1, rescale=True)
    assert advantages([[meta([1], ["a"])], [meta([3], ["a"])]], stats, **given) == [[-1], [1]]
    # The old two now count 0.9 each: the mean is (0.9 * 4 + 5) / 2.8, and the mean square (0.9 * 10 + 25) / 2.8.
    mean = 8.6 / 2.8
    assert advantages([[meta([5], ["a"])]], stats, **given)[0] == pytest.approx(
        [(5 - mean) / math.sqrt(34 / 2.8 - mean**2)]
    )


@pytest.mark.parametrize(
    "given, weights",
    [
        (dict(gamma_traj=0.6), [0.4, 0.24, 0.36]),
        (dict(gamma_traj=0.6, returns="paper"), [0.4, 0.24, 0.36]),
        (dict(gamma_traj=1.0), [0, 0, 1]),
        (dict(gamma_traj=0.6, returns="final"), [0, 0, 0.36]),
        (dict(gamma_traj=0.6, returns="cumulative"), [1, 0.6, 0.36]),
        (dict(returns="single"), [1, 0, 0]),
    ],
)
def test_how_the_first_turn_weighs_the_episodes(given, weights):
    metas = [meta([float(i == n) for i in range(3)], ["ab", "a", "ab"]) for n in range(3)]
    assert [turn_returns(m, settings(**given).credit, 1.0)[0] for m in metas] == pytest.approx(weights)


def test_payments_telescope():
    assert [paper_return([1, -2, 2], n, 0, 0.6) for n in range(3)] == [1, -3, 4]


@pytest.mark.parametrize("estimator", ["grpo", "gigpo"])
def test_equal_returns_give_exactly_zero(estimator):
    group = [meta([0.1, 0.7], ["ab", "c"]) for _ in range(3)]
    assert advantages([group], estimator=estimator) == [[0] * 4] * 3
    assert advantages([[meta([0], ["a"]), meta([0], ["a"])]], estimator=estimator) == [[0], [0]]


@pytest.mark.parametrize("estimator", ["reinforce", "grpo", "gigpo"])
@pytest.mark.parametrize("norm, unchanged", [("agent", True), ("global", False)])
def test_one_opponents_stakes_times_100(estimator, norm, unchanged):
    def run(stakes):
        rng, stats = random.Random(0), {}
        for _ in range(3):
            groups = [
                [meta([rng.randint(-2, 2) * scale for _ in range(2)], ["ab", "a"], name) for _ in range(4)]
                for name, scale in (("x", stakes), ("y", 1))
            ]
            rows = advantages(groups, stats, estimator=estimator, norm=norm, rescale=True)
        return [x for row in rows for x in row]

    assert (run(100) == pytest.approx(run(1))) == unchanged


@pytest.mark.parametrize("estimator", ["reinforce", "grpo", "gigpo"])
def test_a_last_reward_reaches_every_earlier_turn(estimator):
    won, lost = advantages([[meta([0, 0, r], ["ab", "cd", "ef"]) for r in (1, 0)]], estimator=estimator)
    assert all(a > b for a, b in zip(won, lost, strict=True))


def test_a_long_meta_episode_counts_once_in_the_baseline():
    short, long = advantages([[meta([1], ["abc"]), meta([0], ["z" * 20])]], estimator="grpo", **PLAIN)
    assert (short, long) == ([0.5] * 3, [-0.5] * 20)


def test_a_penalty_reaches_both_terms_and_is_not_refunded():
    group = [meta([1, 1], ["a", "b"]) for _ in range(2)]
    group[0].turns[0] = group[0].turns[0]._replace(penalty=0.5)
    assert advantages([group], estimator="grpo", **PLAIN) == [[-0.25, 0, 0], [0.25, 0, 0]]
    assert advantages([group], **PLAIN) == [[-0.5, 0, 0], [0.5, 0, 0]]


def test_an_episode_that_was_not_played_is_absent_from_the_baseline():
    group = [meta([1], ["a"]), meta([-1, 1], ["a", "a"]), meta([-1, -1], ["a", "a"])]
    assert [row[-1] for row in advantages([group], estimator="grpo", **PLAIN)[1:]] == [1, -1]
