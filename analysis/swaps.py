"""The test of whether reflections matter: the same trial with them blanked, and with another task's in their place."""

from collections import defaultdict
from dataclasses import replace
from functools import cache

from ..engine.prefix import Ids
from ..envs import Luck
from ..population import Task
from .trial import Trial, Weighted


def trials(trial: Trial, results: Weighted) -> dict[str, Trial]:
    """`results` supplies the lessons to swap. They come from the same seat, another opponent and another deal.

    Where there is only one opponent, or only one deal, the other of the two must differ.
    """
    blanks: list[Ids] = [()] * trial.settings.play.episodes
    one_opponent = len({meta.task.member.name for meta, _ in results}) == 1
    one_deal = len({meta.task.deal for meta, _ in results}) == 1

    @cache
    def written_elsewhere(name: str, seat: int, deal: int) -> tuple[list[tuple[Ids, ...]], list[float]]:
        chances: dict[tuple[Ids, ...], float] = defaultdict(float)
        for meta, weight in results:
            other = (meta.task.member.name != name or one_opponent) and (meta.task.deal != deal or one_deal)
            if other and meta.task.seat == seat and meta.lessons:
                chances[tuple(meta.lessons)] += weight
        return list(chances) or [()], list(chances.values()) or [1.0]

    def swapped(task: Task, luck: Luck) -> list[Ids]:
        lessons, chances = written_elsewhere(task.member.name, task.seat, task.deal)
        return [*lessons[luck.pick(chances)], *blanks]  # the other may have stopped sooner

    tests = {"blanked": replace(trial, lessons=lambda _task, _luck: blanks)}
    return tests if one_opponent and one_deal else tests | {"swapped": replace(trial, lessons=swapped)}
