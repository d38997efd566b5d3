"""The pool: who is in it, and drawing tasks from it."""

from __future__ import annotations

import random
from collections.abc import Hashable, Sequence
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from envs import Game
from errors import require

if TYPE_CHECKING:
    from train import Args


class Member(NamedTuple):
    name: str
    opponent: Hashable
    weight: float  # a pool's weights sum to 1


class Task(NamedTuple):
    """What stays fixed through a meta-episode. The agent is never told the member."""

    member: Member
    seat: int
    deal: int


def make_pool(game: Game, names: Sequence[str], weights: Sequence[float] = ()) -> list[Member]:
    weights = weights or [1.0] * len(names)
    require(
        len(weights) == len(names), f"--weights has {len(weights)} values for {len(names)} opponents: give one each"
    )
    pool: dict[Hashable, Member] = {}
    total = sum(weights)
    for name, weight in zip(names, weights, strict=True):
        member = Member(name, game.opponent(name), weight / total)
        twin = pool.setdefault(member.opponent, member)
        require(twin is member, f"--opponents {twin.name} and {name} are the same: name it once and use --weights")
    return list(pool.values())


def from_args(game: Game, args: Args) -> list[Member]:
    return make_pool(game, args.opponents or game.pool(args.pop_size), args.weights)


def held_out(game: Game, trained_on: list[Member]) -> list[Member]:
    """The game's held-out opponents, less any that the user chose to train on."""
    seen = {member.opponent for member in trained_on}
    return make_pool(game, [name for name in game.HELD_OUT if game.opponent(name) not in seen])


def seats(game: Game, choice: str) -> list[int]:
    return list(range(game.SEATS)) if choice == "both" else [("first", "second").index(choice)]


def draw_tasks(game: Game, pool: list[Member], seat: str, count: int, rng: random.Random) -> list[Task]:
    """Draw each task in proportion to its member's weight, as evenly as `count` allows.

    Independent draws would repeat some tasks and miss others, which is needless noise. So lay the
    shuffled tasks along a line, each as long as its weight, and take evenly spaced points on it.
    """
    deals, places = rng.sample(range(game.DEALS), min(game.DEALS, count)), seats(game, seat)
    deck = [Task(*parts) for parts in product(pool, places, deals)]
    rng.shuffle(deck)
    tasks: list[Task] = []
    reach = rng.random()
    for task in deck:
        reach += task.member.weight * count / (len(places) * len(deals))
        tasks += [task] * (int(reach) - len(tasks))
    return (tasks + deck[-1:])[:count]  # rounding can leave the last point just past the end
