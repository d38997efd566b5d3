"""A population of learners (`--learners K`): trained side by side, scored, and the worst replaced.

Each has its own trained weights, optimiser, running baselines, dice and exploration settings. Under
`--lora` they share one frozen base.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from typing import Any

from ..config import Settings
from ..engine import distributed
from ..envs import Game, Split
from ..errors import GameError
from ..runner.agent import Agent, Learner, Record, make_optimizer, twin
from ..runner.metrics import TakeStep
from ..runner.opponents import kept_back

PERTURB = {"explore": 2.0, "entropy": 2.0, "temperature": 1.2}  # the most that each is multiplied or divided by


def own_settings(learner: Learner) -> dict[str, float]:
    return {name: learner.settings.flat()[name] for name in PERTURB}


def perturbed(learner: Learner, rng: random.Random) -> dict[str, float]:
    return {name: value * PERTURB[name] ** rng.uniform(-1, 1) for name, value in own_settings(learner).items()}


def without_validation(game: Game) -> Game:
    """The game as learners train on it."""
    if not game.holds_out_deals:
        return game

    def deals(opponent: Any, split: Split) -> Sequence[int]:
        every = game.deals(opponent, split)
        return every[kept_back(every) :]

    vars(trained_on := copy(game))["deals"] = deals
    return trained_on


def for_each(take_step: TakeStep) -> Callable[["Team", Game, int], tuple[Record, Record]]:
    """A step for a team, from one for a learner. It returns the leader's metrics and transcript."""

    def team_step(team: Team, game: Game, step: int) -> tuple[Record, Record]:
        start, before = time.perf_counter(), deepcopy(team.state())
        try:
            rows, transcripts = zip(*(take_step(x, without_validation(game), step) for x in team.learners), strict=True)
            learners = [own_settings(learner) for learner in team.learners]
            for own, row in zip(learners, rows, strict=True):
                own["reward_by_episode"] = row["reward_by_episode"]
            row, transcript = (
                rows[team.leader] | {"learner": team.leader, "learners": learners},
                transcripts[team.leader],
            )
            if (step + 1) % team.settings.team.select_every == 0:
                row |= team.select(step + 1)
        except GameError:  # some may have taken the step already, and a checkpoint must hold all at one
            team.load(before)
            raise
        row["rollout_seconds"] = sum(each["rollout_seconds"] for each in rows)
        return row | {"seconds": time.perf_counter() - start}, transcript

    return team_step


class Team:
    def __init__(self, first: Learner, game: Game, validate: Callable[[Agent, Game, Settings], float]) -> None:
        """The first keeps the run's own settings and dice. The others start from its weights."""
        self.learners, self.settings, self.game, self.validate = [first], first.settings, game, validate
        self.leader = 0  # who won the last scoring
        self.scored: tuple[int, list[float]] = (-1, [])
        rng = random.Random(f"learners {self.settings.run.seed}")
        for _ in range(1, self.settings.team.learners):
            agent = first.agent._replace(model=twin(first.agent.model))
            settings = self.settings.but(seed=rng.getrandbits(62), **perturbed(first, rng))
            self.learners.append(Learner(agent, first.reference, make_optimizer(agent.model, settings), settings))

    def select(self, step: int) -> Record:
        """Replace the worst by perturbed copies of the best, the very worst by the very best."""
        scores, rng = self.scores(step), random.Random(f"select {self.settings.run.seed} {step}")
        ranked = sorted(range(len(scores)), key=lambda i: -scores[i])
        self.leader, parents = ranked[0], list(range(len(scores)))
        count = min(math.ceil(self.settings.team.select_share * len(ranked)), len(ranked) // 2)
        for best, worst in zip(ranked[:count], reversed(ranked), strict=False):
            if scores[best] > scores[worst]:
                parent, child, parents[worst] = self.learners[best], self.learners[worst], best
                child.load(parent.state())
                child.settings = child.settings.but(**perturbed(parent, rng))
        self.scored = step, [scores[parent] for parent in parents]
        return {"validation": scores, "parents": parents}

    def scores(self, step: int) -> list[float]:
        def own() -> list[list[float]]:
            return [[self.validate(learner.agent, self.game, self.settings) for learner in self.learners]]

        if self.scored[0] != step:
            self.scored = step, distributed.gather_played(own)[0]  # all processes must agree, whatever their rounding
        return self.scored[1]

    def best(self, step: int) -> tuple[Agent, Record]:
        """The agent to export, and how it was chosen. This changes nothing that training depends on."""
        if step == 0:
            return self.learners[0].agent, {}
        try:
            scores = self.scores(step)
        except GameError:  # which must not cost the checkpoint
            return self.learners[self.leader].agent, {"learner": self.leader, "validation": []}
        index = scores.index(max(scores))
        return self.learners[index].agent, {"learner": index, "validation": scores}

    def state(self, keep: bool = True) -> Record:
        first, *others = (learner.state(keep) | {"settings": own_settings(learner)} for learner in self.learners)
        return first | {"others": others, "leader": self.leader}

    def load(self, state: Record) -> None:
        self.leader = state["leader"]
        for learner, own in zip(self.learners, [state, *state["others"]], strict=True):
            learner.load(own)
            learner.settings = learner.settings.but(**own["settings"])

    def forget_optimizer(self) -> None:
        for learner in self.learners:
            learner.forget_optimizer()
