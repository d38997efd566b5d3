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
from collections.abc import Hashable
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Args
    from rollout import MetaEpisode

Stats = dict[str, tuple[float, float, float]]  # by member: decayed count, mean and variance of its returns
ROUNDING = 1e-12  # of a return's size: a smaller difference is no signal, and must not be scaled up into one
STATS_DECAY = 0.9  # per step in which the member is drawn


def episode_payments(rewards: list[float], kind: str, gamma_traj: float) -> list[float]:
    """The paper pays each episode its improvement on the one before.

    Those payments sum to the last reward, so without a discount an early episode may lose in
    order to learn, at no cost. But the -R(n-1) in a payment shrinks with the discount per turn,
    which pays for stalling after a win. So `differential` books it to the episode that earned it.
    """
    if kind == "differential":
        return [(1 - gamma_traj) * reward for reward in rewards[:-1]] + rewards[-1:]
    if kind == "paper":
        return [now - before for before, now in pairwise([0.0, *rewards])]
    if kind == "final":
        return [0.0] * (len(rewards) - 1) + rewards[-1:]
    if kind in ("cumulative", "single"):
        return rewards
    raise NotImplementedError(f"--returns {kind} has no branch here")


def turn_returns(meta: MetaEpisode, args: Args, gamma_step: float) -> list[float]:
    """G(n, t) = gamma_step ^ (turns left) * (payment(n) + gamma_traj * G(n + 1, first turn))."""
    rewards = [1.0 if success else -1.0 for success in meta.successes] if args.success_only else meta.rewards
    rewards = rewards + rewards[-1:] * (args.episodes - len(rewards))  # or stopping early would forfeit the rest
    scale = args.reward_scale * meta.task.member.stakes
    payments = episode_payments([scale * reward for reward in rewards], args.returns, args.gamma_traj)
    gamma_traj = 0.0 if args.returns == "single" else args.gamma_traj
    returns, opening, i = [0.0] * len(meta.turns), 0.0, len(meta.turns) - 1
    for episode in reversed(range(len(payments))):
        value = opening = payments[episode] + gamma_traj * opening
        while i >= 0 and meta.turns[i].serves == episode:
            if meta.turns[i].kind == "action":
                opening, value = value, value * gamma_step
            returns[i], i = opening, i - 1  # a reflection takes the opening return of the episode after it
    return returns


def turn_scores(meta: MetaEpisode, args: Args, gamma_step: float) -> list[float]:
    """Each turn's return, less its own penalty."""
    return [g - turn.penalty for g, turn in zip(turn_returns(meta, args, gamma_step), meta.turns, strict=True)]


def mean(values: list[float]) -> float:
    """Exact when the values are equal, so that such a group's advantages are 0 and can be skipped."""
    return values[0] + sum(value - values[0] for value in values) / len(values)


def group_term(group: list[MetaEpisode], args: Args) -> list[list[float]]:
    """Each turn's episode, against the same episode in the group's other meta-episodes."""
    scores = [turn_scores(meta, args, 1.0) for meta in group]
    by_episode = defaultdict(list)
    for meta, row in zip(group, scores, strict=True):
        own = defaultdict(list)
        for turn, score in zip(meta.turns, row, strict=True):
            own[turn.serves].append(score)
        for episode, values in own.items():
            by_episode[episode].append(mean(values))
    baseline = {episode: mean(values) for episode, values in by_episode.items()}
    return [
        [score - baseline[turn.serves] for turn, score in zip(meta.turns, row, strict=True)]
        for meta, row in zip(group, scores, strict=True)
    ]


def step_term(group: list[MetaEpisode], scores: list[list[float]], args: Args) -> list[list[float]]:
    """Each turn, against the group's turns at the same anchor."""
    apart = args.anchor == "episode"
    anchors = [[(turn.kind, turn.anchor, turn.serves if apart else 0) for turn in meta.turns] for meta in group]
    by_anchor: dict[Hashable, list[float]] = defaultdict(list)
    for keys, row in zip(anchors, scores, strict=True):
        for key, score in zip(keys, row, strict=True):
            by_anchor[key].append(score)
    baseline = {key: mean(values) for key, values in by_anchor.items()}
    return [
        [score - baseline[key] for key, score in zip(keys, row, strict=True)]
        for keys, row in zip(anchors, scores, strict=True)
    ]


def observe(stats: tuple[float, float, float], rows: list[list[float]]) -> tuple[float, float, float]:
    """Fold a step's returns, one row per meta-episode, into a running mean and variance."""
    count, old_mean, old_variance = stats
    new_mean = mean([mean(row) for row in rows])
    new_variance = mean([mean([(x - new_mean) ** 2 for x in row]) for row in rows])
    count = STATS_DECAY * count + len(rows)
    share, shift = len(rows) / count, new_mean - old_mean
    variance = (1 - share) * old_variance + share * new_variance + share * (1 - share) * shift**2
    return count, old_mean + share * shift, variance


def assign(groups: list[list[MetaEpisode]], stats: Stats, args: Args) -> None:
    """Fold this step into the running `stats`, then set every turn's `advantage`."""
    scores = [[turn_scores(meta, args, args.gamma_step) for meta in group] for group in groups]
    owners = [group[0].task.member.name if args.norm == "agent" else "all" for group in groups]
    rows: dict[str, list[list[float]]] = defaultdict(list)
    for owner, group_scores in zip(owners, scores, strict=True):
        rows[owner] += [row for row in group_scores if row]
    if args.norm != "agent":  # a global norm looks at this batch alone
        stats.clear()
    stats |= {owner: observe(stats.get(owner, (0, 0, 0)), rows[owner]) for owner in rows if rows[owner]}

    for group, owner, group_scores in zip(groups, owners, scores, strict=True):
        _, centre, variance = stats[owner] if args.norm != "none" and owner in stats else (0, 0.0, 1.0)
        scale = math.sqrt(variance) if args.rescale and variance > (ROUNDING * centre) ** 2 else 1.0
        if args.estimator == "reinforce":
            terms = [[[score - centre for score in row] for row in group_scores]]
        elif args.estimator == "grpo":
            terms = [group_term(group, args)]
        elif args.estimator == "gigpo":
            terms = [group_term(group, args), step_term(group, group_scores, args)]
        else:
            raise NotImplementedError(f"--estimator {args.estimator} has no branch here")
        for meta, *parts in zip(group, *terms, strict=True):
            for turn, *values in zip(meta.turns, *parts, strict=True):
                turn.advantage = sum(values) / scale
