"""The pool: who is in it, and drawing tasks from it. Training calls `draw_groups`, at the end of this file.

`from_args` is the pool as the flags name it. `training` is how training meets it, and `validation`
and `unseen` are what training never meets.
"""

from __future__ import annotations

import random
import re
import sys
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from envs import Game, Split
from errors import require

if TYPE_CHECKING:
    from config import Args


class Member(NamedTuple):
    name: str
    opponent: Any
    weight: float  # a pool's weights sum to 1
    deals: Sequence[int] = range(1)  # that it may be played on
    stakes: float = 1.0  # multiplies its rewards in the returns


class Rival(NamedTuple):
    """An opponent that is a language model: `run:FOLDER`, or `self`, `self-2` and so on. See rivals.py."""

    name: str


class Task(NamedTuple):
    """What stays fixed through a meta-episode. The agent is never told the member."""

    member: Member
    seat: int
    deal: int
    successor: Member | None = None  # under --switch-at, who takes over
    later_deals: tuple[int, ...] = ()  # under --deal fresh, if they are not left to luck


def opponent(game: Game, name: str) -> Any:
    if name in game.OPPONENTS or not re.fullmatch(r"run:.+|self(-[2-9])?", name):
        return game.opponent(name)
    require(game.other_side, f"the opponent {name} is a model, which needs a two-player game that defines other_side")
    return Rival(name)


def identity(opponent: Any) -> str:
    """What tells opponents apart, whatever their names."""
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return repr(opponent)


def make_pool(game: Game, names: Sequence[str], weights: Sequence[float] = (), split: Split = "train") -> list[Member]:
    """The named members, less any that have no deals in this split."""
    weights = weights or [game.WEIGHTS.get(name, 1.0) for name in names]
    require(
        len(weights) == len(names), f"--weights has {len(weights)} values for {len(names)} opponents: give one each"
    )
    distinct: dict[str, Member] = {}
    for name, weight in zip(names, weights, strict=True):
        played = opponent(game, name)
        member = Member(name, played, float(weight), game.deals(played, split))
        twin = distinct.setdefault(identity(played), member)
        require(twin is member, f"the opponents {twin.name} and {name} are the same: name it once and use --weights")
    return weighed([member for member in distinct.values() if member.deals])


def weighed(pool: list[Member]) -> list[Member]:
    total = sum(member.weight for member in pool)
    return [member._replace(weight=member.weight / total) for member in pool]


def names(game: Game, args: Args) -> list[str]:
    return [*(args.opponents or game.pool(args.pop_size)), *args.join]


def rivals(game: Game, args: Args) -> list[str]:
    return [name for name in (*args.opponents, *args.join) if isinstance(opponent(game, name), Rival)]


def from_args(game: Game, args: Args, split: Split = "train") -> list[Member]:
    every, weights = names(game, args), args.weights
    if weights and len(weights) == len(every) - len(args.join):  # those who join weigh as the others do on average
        weights += (sum(weights) / len(weights),) * len(args.join)
    return make_pool(game, every, weights, split)


def training(game: Game, args: Args) -> list[Member]:
    """The pool as training meets it. Evaluation meets it balanced and whole, so that variants compare."""
    stakes = dict(zip(names(game, args), args.stakes, strict=False))
    pool = [member._replace(stakes=stakes.get(member.name, 1.0)) for member in from_args(game, args)]
    if args.learners > 1 and game.holds_out_deals:
        pool = [member._replace(deals=member.deals[kept_back(member) :]) for member in pool]
    if args.pool == "skewed":
        return weighed([member._replace(weight=1 / (len(pool) - i) ** 2) for i, member in enumerate(pool)])
    return weighed(pool[:1]) if args.pool == "fixed" else pool


def kept_back(member: Member) -> int:
    """How many of its training deals are for validation, in a game that holds out deals."""
    return min(len(member.deals) // 5, 1024)


def validation(game: Game, args: Args) -> list[Member]:
    """What chooses among learners. It is neither trained on nor part of the final test."""
    if game.holds_out_deals:
        pool = from_args(game, args)
        return weighed([member._replace(deals=member.deals[:n]) for member in pool if (n := kept_back(member))])
    return unseen(game, game.VALIDATION, [*names(game, args), *game.HELD_OUT])


def unseen(game: Game, candidates: Sequence[str], seen: Sequence[str]) -> list[Member]:
    """The candidates, less any that were `seen` under any name."""
    used = {identity(opponent(game, name)) for name in seen} if candidates else set()
    return make_pool(game, [name for name in candidates if identity(game.opponent(name)) not in used], split="test")


def seats(game: Game, choice: str) -> list[int]:
    require(choice != "second" or game.SEATS > 1, "--seat second needs a game with two seats: leave it out")
    return list(range(game.SEATS)) if choice == "both" else [("first", "second").index(choice)]


def yardsticks(game: Game, pool: list[Member], args: Args) -> dict[str, float]:
    """The game's, which know nothing of models or of switches."""
    opponents, weights = [member.opponent for member in pool], [member.weight for member in pool]
    if args.switch_at or any(isinstance(each, Rival) for each in opponents):
        return {}
    found = game.yardsticks(opponents, weights, seats(game, args.seat), args.episodes, args.deal == "fresh")
    return {name: float(value) for name, value in found.items()}


def every_task(game: Game, pool: list[Member], seat: str) -> list[Task]:
    return [Task(member, *parts) for member in pool for parts in product(seats(game, seat), member.deals)]


def draw_tasks(game: Game, pool: list[Member], seat: str, count: int, rng: random.Random) -> list[Task]:
    """Draw each task in proportion to its member's weight, as evenly as `count` allows.

    Independent draws would repeat some tasks and miss others, which is needless noise. So lay the
    shuffled tasks along a line, each as long as its weight, and take evenly spaced points on it.
    """
    places, ranges = seats(game, seat), dict.fromkeys(member.deals for member in pool)
    drawn = {deals: rng.sample(deals, min(len(deals), count)) for deals in ranges}
    deck = [Task(member, *parts) for member in pool for parts in product(places, drawn[member.deals])]
    rng.shuffle(deck)
    tasks: list[Task] = []
    reach = rng.random()
    for task in deck:
        reach += task.member.weight * count / (len(places) * len(drawn[task.member.deals]))
        tasks += [task] * (int(reach) - len(tasks))
    return (tasks + deck[-1:])[:count]  # rounding can leave the last point just past the end


def successors(task: Task, pool: list[Member]) -> list[Member]:
    """Who may take over under --switch-at."""
    return [member for member in pool if member.name != task.member.name]


def pick(pool: list[Member], rng: random.Random) -> Member:
    return rng.choices(pool, [member.weight for member in pool])[0]


def draw_groups(game: Game, args: Args, rng: random.Random) -> list[list[Task]]:
    """A step's tasks. Those of a group are all the same, unless --mixed-groups gives each its own member."""
    pool = training(game, args)

    def varied(task: Task) -> Task:
        member = pick(pool, rng)
        return Task(member, task.seat, task.deal if task.deal in member.deals else rng.choice(member.deals))

    def completed(task: Task) -> Task:
        """A group shares its fresh deals too, so that its baseline takes out the luck of the cards."""
        later = rng.choices(task.member.deals, k=args.episodes - 1) if args.deal == "fresh" else ()
        successor = pick(successors(task, pool), rng) if args.switch_at else None
        return task._replace(successor=successor, later_deals=tuple(later))

    tasks = draw_tasks(game, pool, args.seat, args.groups, rng)
    if args.mixed_groups:
        return [[completed(varied(task)) for _ in range(args.group_size)] for task in tasks]
    return [[completed(task)] * args.group_size for task in tasks]
