"""Rewards to returns to advantages, as functions of plain records. No tokens and no tensors.

Where it departs from the paper's code:
- An episode's return leaves out the reward before it, which no play in it can change.
- A meta-episode that stops at a success is paid as if it had gone on succeeding.
- The group term is an episode's opening return, not its bare payment, so that GRPO too gives
  credit across episodes.
- A baseline counts each meta-episode once, however many turns it took.
- Penalties reach both terms, but never the rewards, where the next payment would refund them.
- Each member of the pool has its own running scale, so that high stakes do not own the gradient.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from .config import Credit
from .errors import function_for

if TYPE_CHECKING:
    from .rollout import Group, MetaEpisode, Turn

Stats = dict[str, tuple[float, float, float]]  # by member: decayed count, mean and variance of its returns
STATS_DECAY = 0.9  # per step in which the member is drawn
ROUNDING = 1e-12  # of a return's size: a smaller difference is no signal, and must not be scaled up into one


# `--returns NAME` is NAME_return: the return at episode n's last turn, given that at the next one's first.


def paper_return(rewards: list[float], n: int, later: float, gamma: float) -> float:
    """Pay each episode its improvement on the one before.

    The payments sum to the last reward, so without a discount an early episode may lose in order
    to learn, at no cost.
    """
    before = rewards[n - 1] if n else 0.0
    return rewards[n] - before + gamma * later


def differential_return(rewards: list[float], n: int, later: float, gamma: float) -> float:
    """The paper's, less the reward before. The discount per turn would shrink that, and so pay for stalling."""
    is_last = n == len(rewards) - 1
    return rewards[n] if is_last else (1 - gamma) * rewards[n] + gamma * later


def final_return(rewards: list[float], n: int, later: float, gamma: float) -> float:
    is_last = n == len(rewards) - 1
    return rewards[n] if is_last else gamma * later


def cumulative_return(rewards: list[float], n: int, later: float, gamma: float) -> float:
    return rewards[n] + gamma * later


def single_return(rewards: list[float], n: int, later: float, gamma: float) -> float:
    return rewards[n]


def episode_rewards(meta: MetaEpisode, credit: Credit) -> list[float]:
    rewards = meta.rewards
    if credit.success_only:
        rewards = [1.0 if success else -1.0 for success in meta.successes]
    rewards = rewards + rewards[-1:] * meta.unplayed  # or stopping at a success would forfeit the rest
    scale = credit.reward_scale * meta.task.member.stakes
    return [scale * reward for reward in rewards]


def turn_returns(meta: MetaEpisode, credit: Credit, gamma_step: float) -> list[float]:
    """An action's return is its episode's, discounted by the turns that are left in it."""
    rewards = episode_rewards(meta, credit)
    episode_return = function_for(globals(), f"{credit.returns}_return")
    actions = grouped((turn.episode, i) for i, turn in enumerate(meta.turns) if turn.kind == "action")

    returns, openings, later = [0.0] * len(meta.turns), {}, 0.0
    for n in reversed(range(len(rewards))):
        value = later = episode_return(rewards, n, later, credit.gamma_traj)
        for i in reversed(actions[n]):
            returns[i] = later = value
            value *= gamma_step
        openings[n] = later
    for i, turn in enumerate(meta.turns):
        if turn.kind == "reflection":  # it takes the opening return of the episode after it
            returns[i] = openings[turn.serves]
    return returns


class Row(NamedTuple):
    """A turn of a group, with its returns less its own penalty."""

    meta: int  # which of the group's meta-episodes it is in
    turn: Turn
    score: float
    undiscounted: float  # the same without the discount per turn, and so its episode's opening return


def rows_of(group: Group, credit: Credit) -> list[Row]:
    rows = []
    for index, meta in enumerate(group):
        returns, undiscounted = turn_returns(meta, credit, credit.gamma_step), turn_returns(meta, credit, 1.0)
        for i, turn in enumerate(meta.turns):
            rows.append(Row(index, turn, returns[i] - turn.penalty, undiscounted[i] - turn.penalty))
    return rows


# `--estimator NAME` is NAME_estimator: an advantage for each row of a group.


def reinforce_estimator(rows: list[Row], running_mean: float, credit: Credit) -> list[float]:
    return [row.score - running_mean for row in rows]


def grpo_estimator(rows: list[Row], running_mean: float, credit: Credit) -> list[float]:
    return group_term(rows)


def gigpo_estimator(rows: list[Row], running_mean: float, credit: Credit) -> list[float]:
    terms = zip(group_term(rows), step_term(rows, credit), strict=True)
    return [by_group + by_step for by_group, by_step in terms]


def group_term(rows: list[Row]) -> list[float]:
    """Each turn's episode, against the same episode in the group's other meta-episodes."""
    episodes = grouped(((row.turn.serves, row.meta), row.undiscounted) for row in rows)
    alike = grouped((n, mean(scores)) for (n, _), scores in episodes.items())
    baseline = {n: mean(scores) for n, scores in alike.items()}
    return [row.undiscounted - baseline[row.turn.serves] for row in rows]


def step_term(rows: list[Row], credit: Credit) -> list[float]:
    """Each turn, against the group's turns at the same anchor."""

    def anchor(turn: Turn) -> Hashable:
        return turn.kind, turn.anchor, turn.serves if credit.anchor == "episode" else 0

    alike = grouped((anchor(row.turn), row.score) for row in rows)
    baseline = {key: mean(scores) for key, scores in alike.items()}
    return [row.score - baseline[anchor(row.turn)] for row in rows]


def grouped(pairs: Iterable[tuple[Hashable, Any]]) -> dict[Any, list[Any]]:
    """The values under each key."""
    values = defaultdict(list)
    for key, value in pairs:
        values[key].append(value)
    return values


def mean(values: list[float]) -> float:
    """Exact when the values are equal, so that such a group's advantages are 0."""
    return values[0] + sum(value - values[0] for value in values) / len(values)


def observe(stats: tuple[float, float, float], metas: list[list[float]]) -> tuple[float, float, float]:
    """Fold a step's scores, a list for each meta-episode, into a running mean and variance."""
    count, old_mean, old_variance = stats
    new_mean = mean([mean(scores) for scores in metas])
    new_variance = mean([mean([(x - new_mean) ** 2 for x in scores]) for scores in metas])
    count = STATS_DECAY * count + len(metas)
    share, shift = len(metas) / count, new_mean - old_mean
    variance = (1 - share) * old_variance + share * new_variance + share * (1 - share) * shift**2
    return count, old_mean + share * shift, variance


def score(groups: list[Group], stats: Stats, credit: Credit) -> tuple[list[Group], Stats]:
    """The groups with every turn's advantage, and the running statistics with this step in them."""
    tables = [rows_of(group, credit) for group in groups]
    owners = [group[0].task.member.name if credit.norm == "agent" else "all" for group in groups]

    stats = dict(stats) if credit.norm == "agent" else {}  # a global norm looks at this batch alone
    seen: dict[str, list[list[float]]] = defaultdict(list)
    for owner, rows in zip(owners, tables, strict=True):
        seen[owner] += grouped((row.meta, row.score) for row in rows).values()
    for owner, metas in seen.items():
        if metas:
            stats[owner] = observe(stats.get(owner, (0, 0, 0)), metas)

    estimator, scored = function_for(globals(), f"{credit.estimator}_estimator"), []
    for group, owner, rows in zip(groups, owners, tables, strict=True):
        _, centre, variance = stats[owner] if credit.norm != "none" and owner in stats else (0, 0.0, 1.0)
        scale = math.sqrt(variance) if credit.rescale and variance > (ROUNDING * centre) ** 2 else 1.0
        turns: list[list[Turn]] = [[] for _ in group]
        for row, value in zip(rows, estimator(rows, centre, credit), strict=True):
            turns[row.meta].append(row.turn._replace(advantage=value / scale))
        scored.append([replace(meta, turns=own) for meta, own in zip(group, turns, strict=True)])
    return scored, stats
