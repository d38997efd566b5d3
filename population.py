"""The pool: who is in it, and drawing tasks from it. Training calls `draw_groups`, at the end of this file."""

import random
import sys
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .config import Play, Tasks
from .envs import Game, Luck, Split
from .errors import require


class Member(NamedTuple):
    name: str
    opponent: Any  # in a one-player game, a class of tasks
    weight: float  # a pool's weights sum to 1
    deals: Sequence[int] = range(1)  # that it may be played on
    stakes: float = 1.0  # multiplies its rewards in the returns


class Task(NamedTuple):
    """What stays fixed through a meta-episode. The agent is never told the member."""

    member: Member
    seat: int
    deal: int
    later_deals: tuple[int, ...] = ()  # under --deal fresh, if they are not left to luck
    successor: Member | None = None  # who takes over unannounced
    switch_at: int = 0  # and in which episode, counting from 1

    def facing(self, n: int) -> Member:
        """The opponent in episode n, counting from 0."""
        return self.successor if self.successor and n + 1 >= self.switch_at else self.member

    def episode(self, n: int, fresh: bool, luck: Luck) -> tuple[Member, int]:
        """Its opponent and its deal."""
        member = self.facing(n)
        if n and self.later_deals:
            return member, self.later_deals[n - 1]
        if n and fresh:
            return member, member.deals[luck.below(len(member.deals))]
        return member, self.deal


def identity(opponent: Any) -> str:
    """What tells opponents apart, whatever their names."""
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return repr(opponent)


def make_pool(game: Game, names: Sequence[str], weights: Sequence[float] = (), split: Split = "train") -> list[Member]:
    """The named members, less any that have no deals in this split."""
    weights = weights or [game.WEIGHTS.get(name, 1.0) for name in names]
    require(len(weights) == len(names), f"--weights has {len(weights)} values for {len(names)} opponents")
    distinct: dict[str, Member] = {}
    for name, weight in zip(names, weights, strict=True):
        opponent = game.opponent(name)
        member = Member(name, opponent, float(weight), game.deals(opponent, split))
        twin = distinct.setdefault(identity(opponent), member)
        require(twin is member, f"the opponents {twin.name} and {name} are the same: name it once and use --weights")
    return weighed([member for member in distinct.values() if member.deals])


def weighed(pool: list[Member]) -> list[Member]:
    total = sum(member.weight for member in pool)
    return [member._replace(weight=member.weight / total) for member in pool]


def names(game: Game, tasks: Tasks) -> list[str]:
    return [*(tasks.opponents or game.pool(tasks.pop_size)), *tasks.join]


def named_pool(game: Game, tasks: Tasks, split: Split = "train") -> list[Member]:
    """The pool as the flags name it, which is how evaluation meets it."""
    every, weights = names(game, tasks), tasks.weights
    if weights and len(weights) == len(every) - len(tasks.join):  # those who join weigh as the others do on average
        weights += (sum(weights) / len(weights),) * len(tasks.join)
    return make_pool(game, every, weights, split)


def training_pool(game: Game, tasks: Tasks) -> list[Member]:
    """The pool as training meets it, with its stakes and its skew."""
    stakes = dict(zip(names(game, tasks), tasks.stakes, strict=False))
    pool = [member._replace(stakes=stakes.get(member.name, 1.0)) for member in named_pool(game, tasks)]
    if tasks.pool == "skewed":
        return weighed([member._replace(weight=1 / (len(pool) - i) ** 2) for i, member in enumerate(pool)])
    if tasks.pool == "fixed":
        return weighed(pool[:1])
    return pool


def seats(game: Game, choice: str) -> list[int]:
    require(choice != "second" or game.SEATS > 1, "--seat second needs a game with two seats: leave it out")
    return list(range(game.SEATS)) if choice == "both" else [("first", "second").index(choice)]


def draw_tasks(game: Game, pool: list[Member], seat: str, count: int, rng: random.Random) -> list[Task]:
    """Draw each task in proportion to its member's weight, as evenly as `count` allows.

    Independent draws would repeat some tasks and miss others, which is needless noise. So lay the
    shuffled tasks along a line, each as long as its weight, and take evenly spaced points on it.
    """
    places = seats(game, seat)
    ranges = dict.fromkeys(member.deals for member in pool)
    drawn = {deals: rng.sample(deals, min(len(deals), count)) for deals in ranges}
    deck = [Task(member, place, deal) for member in pool for place, deal in product(places, drawn[member.deals])]
    rng.shuffle(deck)
    tasks: list[Task] = []
    reach = rng.random()
    for task in deck:
        reach += task.member.weight * count / (len(places) * len(drawn[task.member.deals]))
        tasks += [task] * (int(reach) - len(tasks))
    return (tasks + deck[-1:])[:count]  # rounding can leave the last point just past the end


def others(pool: list[Member], task: Task) -> list[Member]:
    return [member for member in pool if member.name != task.member.name]


def pick(pool: list[Member], rng: random.Random) -> Member:
    return rng.choices(pool, [member.weight for member in pool])[0]


def draw_groups(game: Game, tasks: Tasks, play: Play, rng: random.Random) -> list[list[Task]]:
    """A step's tasks. Those of a group are all the same, unless --mixed-groups gives each its own member."""
    pool = training_pool(game, tasks)

    def with_any_member(task: Task) -> Task:
        member = pick(pool, rng)
        deal = task.deal if task.deal in member.deals else rng.choice(member.deals)
        return Task(member, task.seat, deal)

    def with_later_episodes(task: Task) -> Task:
        if play.deal == "fresh" or (play.deal == "either" and rng.random() < 0.5):
            # A group shares these too, so that its baseline takes out the luck of the cards.
            task = task._replace(later_deals=tuple(rng.choices(task.member.deals, k=play.episodes - 1)))
        if tasks.switch_at:
            task = task._replace(successor=pick(others(pool, task), rng), switch_at=tasks.switch_at)
        return task

    groups = []
    for task in draw_tasks(game, pool, tasks.seat, tasks.groups, rng):
        if tasks.mixed_groups:
            groups.append([with_later_episodes(with_any_member(task)) for _ in range(tasks.group_size)])
        else:
            groups.append([with_later_episodes(task)] * tasks.group_size)
    return groups
