"""The pools beside training's: opponents that are models, the test's, the held-out and validation's."""

import re
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from .. import population
from ..config import Settings, Tasks
from ..envs import Game, Split
from ..errors import require
from ..population import Member, Task, identity, make_pool, named_pool, weighed


class Rival(NamedTuple):
    """An opponent that is a language model: a saved run, or a snapshot of the learner. See options/rivals.py."""

    name: str
    folder: Path | None  # of `run:FOLDER`
    age: int  # 1 for `self`, 2 for `self-2`; 0 for a saved run


def saved_run(name: str) -> Path | None:
    return Path(name.removeprefix("run:")) if name.startswith("run:") else None


def or_rival(game: Game) -> Callable[[str], Any]:
    """The game's `opponent`, which also knows the names of models."""
    scripted = game.opponent

    def opponent(name: str) -> Any:
        snapshot = re.fullmatch(r"self(?:-([2-9]))?", name)
        if name in game.OPPONENTS or not (snapshot or saved_run(name)):
            return scripted(name)
        require(game.other_side, f"the opponent {name} is a model, which needs a two-player game with other_side")
        return Rival(name, saved_run(name), int(snapshot[1] or 1) if snapshot else 0)

    return opponent


def rivals(game: Game, tasks: Tasks) -> list[Rival]:
    return [each for each in map(game.opponent, population.names(game, tasks)) if isinstance(each, Rival)]


def tested(game: Game, settings: Settings) -> tuple[list[Member], Split]:
    """Snapshots that only joined the pool are left out, so that all checkpoints meet the same opponents."""
    splits: list[Split] = [settings.test.eval_split, "all", "train"]  # nothing may be held out, as with a single level
    split = next(split for split in splits if named_pool(game, settings.tasks, split))
    pool = named_pool(game, settings.tasks, split)
    joined = [rival.name for rival in rivals(game, settings.tasks) if rival.age and rival.name in settings.tasks.join]
    return weighed([member for member in pool if member.name not in joined]) if joined else pool, split


def unseen(game: Game, candidates: Sequence[str], seen: Sequence[str]) -> list[Member]:
    """The candidates, less any that were `seen` under any name."""
    used = {identity(game.opponent(name)) for name in seen} if candidates else set()
    return make_pool(game, [name for name in candidates if identity(game.opponent(name)) not in used], split="test")


def kept_back(deals: Sequence[int]) -> int:
    """How many of a class's training deals are for validation, in a game that holds out deals."""
    return min(len(deals) // 5, 1024)


def validation(game: Game, tasks: Tasks) -> list[Member]:
    """What chooses among learners. It is neither trained on nor part of the final test."""
    if not game.holds_out_deals:
        return unseen(game, game.VALIDATION, [*population.names(game, tasks), *game.HELD_OUT])
    pool = [member._replace(deals=member.deals[: kept_back(member.deals)]) for member in named_pool(game, tasks)]
    return weighed([member for member in pool if member.deals])


def every_task(game: Game, pool: list[Member], seat: str) -> list[Task]:
    return [Task(member, *parts) for member in pool for parts in product(population.seats(game, seat), member.deals)]


def yardsticks(game: Game, pool: list[Member], settings: Settings) -> dict[str, float]:
    """The game's, which know nothing of models or of switches."""
    opponents, weights = [member.opponent for member in pool], [member.weight for member in pool]
    if settings.tasks.switch_at or any(isinstance(each, Rival) for each in opponents):
        return {}
    seats, play = population.seats(game, settings.tasks.seat), settings.play
    found = game.yardsticks(opponents, weights, seats, play.episodes, play.deal == "fresh")
    return {name: float(value) for name, value in (found or {}).items()}
