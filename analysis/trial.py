"""A policy set up to be measured."""

from collections.abc import Callable
from dataclasses import dataclass

from .. import population
from ..config import Settings
from ..engine.generate import Policy
from ..engine.prefix import Ids
from ..envs import Game, Luck
from ..population import Member, Task
from ..prompts import Prompter
from ..rollout import Asks, MetaEpisode, Seeds, meta_episode

Weighted = list[tuple[MetaEpisode, float]]


@dataclass
class Trial:
    game: Game
    pool: list[Member]
    prompter: Prompter
    policy: Policy
    settings: Settings
    lessons: Callable[[Task, Luck], list[Ids]] = lambda _task, _luck: []  # in place of the model's own

    def start(self, task: Task, seeds: Seeds) -> Asks[MetaEpisode]:
        if switch_at := self.settings.tasks.switch_at:
            others = population.others(self.pool, task)
            successor = others[seeds.luck.pick([member.weight for member in others])]
            task = task._replace(successor=successor, switch_at=switch_at)
        return meta_episode(self.game, MetaEpisode(task, lessons=self.lessons(task, seeds.luck)), self.prompter, seeds)
