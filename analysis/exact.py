"""Exact evaluation: playing out every opponent, seat, deal and turn of luck, each with its chance."""

import random
from collections.abc import Sequence

from .. import envs, population
from ..engine.batching import drive
from ..rollout import Seeds
from ..runner import opponents
from .trial import Trial, Weighted

MOST_BRANCHES = 10_000  # meta-episodes, past which sampling replaces enumeration


class TooManyBranches(BaseException):
    """Not an Exception, so that it passes through a game's own handlers."""


class Branch(envs.Luck):
    """Luck that follows a script, then takes each first possibility and notes the others."""

    def __init__(self, script: tuple[int, ...]) -> None:
        self.script, self.chance = script, 1.0
        self.taken: list[int] = []
        self.others: list[tuple[int, ...]] = []
        self.breadth = 1  # Knuth's estimate of the number of branches

    def pick(self, weights: Sequence[float]) -> int:
        possible = [i for i, weight in enumerate(weights) if weight > 0]
        if len(self.taken) < len(self.script):
            choice = self.script[len(self.taken)]
        else:
            choice, self.breadth = possible[0], self.breadth * len(possible)
            if self.breadth > MOST_BRANCHES:
                raise TooManyBranches
            self.others += [(*self.taken, other) for other in possible[1:]]
        self.taken.append(choice)
        self.chance *= weights[choice] / sum(weights)
        return choice

    def below(self, n: int) -> int:
        if n > 100:
            raise TooManyBranches
        return self.pick([1] * n)

    @property
    def random(self) -> random.Random:  # type: ignore[override]
        raise TooManyBranches


def enumerated(trial: Trial) -> Weighted | None:
    """Every meta-episode that a deterministic policy can play, with its chance; None if there are too many."""
    game, pool, settings = trial.game, trial.pool, trial.settings
    seats = population.seats(game, settings.tasks.seat)
    most = (
        settings.test.eval_tasks if settings.play.style == "think" else MOST_BRANCHES
    )  # long replies make each branch costly
    if (
        len(seats)
        * sum(len(member.deals) ** (settings.play.episodes if settings.play.deal == "fresh" else 1) for member in pool)
        > most
    ):
        return None
    done: Weighted = []
    todo = [(task, Branch(())) for task in opponents.every_task(game, pool, settings.tasks.seat)]
    while todo:
        try:
            metas = drive([trial.start(task, Seeds(luck)) for task, luck in todo], trial.policy)
        except TooManyBranches:
            return None
        if len(done) + sum(luck.breadth for _, luck in todo) > most:
            return None
        chances = [task.member.weight / len(task.member.deals) * luck.chance for task, luck in todo]
        done += zip(metas, chances, strict=True)
        todo = [(task, Branch(script)) for task, luck in todo for script in luck.others]
    return done
