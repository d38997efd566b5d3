"""The pool: who is in it, and drawing tasks from it."""

from __future__ import annotations

import random
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from envs import Game, Split
from errors import require

if TYPE_CHECKING:
    from train import Args


class Member(NamedTuple):
    name: str
    opponent: Any
    weight: float  # a pool's weights sum to 1
    deals: Sequence[int] = range(1)  # that it may be played on


class Task(NamedTuple):
    """What stays fixed through a meta-episode. The agent is never told the member."""

    member: Member
    seat: int
    deal: int


def make_pool(game: Game, names: Sequence[str], weights: Sequence[float] = (), split: Split = "train") -> list[Member]:
    """The named members, less any that have no deals in this split."""
    weights = weights or [game.WEIGHTS.get(name, 1.0) for name in names]
    require(
        len(weights) == len(names), f"--weights has {len(weights)} values for {len(names)} opponents: give one each"
    )
    distinct: dict[str, Member] = {}
    for name, weight in zip(names, weights, strict=True):
        opponent = game.opponent(name)
        member = Member(name, opponent, weight, game.deals(opponent, split))
        twin = distinct.setdefault(repr(opponent), member)
        require(twin is member, f"the opponents {twin.name} and {name} are the same: name it once and use --weights")
    pool = [member for member in distinct.values() if member.deals]
    total = sum(member.weight for member in pool)
    return [member._replace(weight=member.weight / total) for member in pool]


def from_args(game: Game, args: Args, split: Split = "train") -> list[Member]:
    return make_pool(game, args.opponents or game.pool(args.pop_size), args.weights, split)


def held_out(game: Game, trained_on: Sequence[str]) -> list[Member]:
    """The game's held-out opponents, less any that the user chose to train on."""
    names = [name for name in game.HELD_OUT if game.opponent(name) not in map(game.opponent, trained_on)]
    return make_pool(game, names, split="test")


def seats(game: Game, choice: str) -> list[int]:
    require(choice != "second" or game.SEATS > 1, "--seat second needs a game with two seats: leave it out")
    return list(range(game.SEATS)) if choice == "both" else [("first", "second").index(choice)]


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
