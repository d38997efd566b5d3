"""A population of learners (`--learners K`): trained side by side, scored, and the worst replaced.

Each has its own trained weights, optimiser, running baselines, dice and exploration settings. Under
`--lora` they share one frozen base. A run without the flag is a team of one, which never scores.
"""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import distributed
import eval as evaluation
import population
from agent import Learner, twin
from errors import GameError
from runner import loading
from update import make_optimizer

PERTURB = {"explore": 2.0, "entropy": 2.0, "temperature": 1.2}  # the most that each is multiplied or divided by
Record = dict[str, Any]


def perturbed(learner: Learner, rng: random.Random) -> dict[str, float]:
    return {name: getattr(learner.args, name) * most ** rng.uniform(-1, 1) for name, most in PERTURB.items()}


class Team:
    def __init__(self, first: Learner) -> None:
        """The first keeps the run's own settings and dice. The others start from its weights."""
        self.learners, self.args, self.leader = [first], first.args, 0  # the leader won the last scoring
        self.scored: tuple[int, list[float]] = (-1, [])
        rng = random.Random(f"learners {self.args.seed}")
        for _ in range(1, self.args.learners):
            agent, args = (
                first.agent._replace(model=twin(first.agent.model)),
                replace(self.args, seed=rng.getrandbits(62)),
            )
            self.learners.append(Learner(agent, first.reference, make_optimizer(agent.model, args), args))
            self.learners[-1].adopt(perturbed(first, rng))

    def each(self, train_step: Callable[[Learner, int], tuple[Record, Record]], step: int) -> tuple[Record, Record]:
        """Train all for a step, and select if it is time. Returns the leader's metrics and transcript."""
        if len(self.learners) == 1:
            return train_step(self.learners[0], step)
        before = deepcopy([learner.state() for learner in self.learners])
        try:
            return self.step(train_step, step)
        except GameError:  # some may have taken the step already, and a checkpoint must hold all at one
            for learner, state in zip(self.learners, before, strict=True):
                learner.load(state)
            raise

    def step(self, train_step: Callable[[Learner, int], tuple[Record, Record]], step: int) -> tuple[Record, Record]:
        start = time.perf_counter()
        results = [train_step(learner, step) for learner in self.learners]
        row, transcript = results[self.leader]
        learners = [
            {name: getattr(learner.args, name) for name in PERTURB} | {"reward_by_episode": own["reward_by_episode"]}
            for learner, (own, _) in zip(self.learners, results, strict=True)
        ]
        row = row | {"learner": self.leader, "learners": learners}
        row |= self.select(step + 1) if (step + 1) % self.args.select_every == 0 else {}
        row["rollout_seconds"] = sum(own["rollout_seconds"] for own, _ in results)
        return row | {"seconds": time.perf_counter() - start}, transcript

    def select(self, step: int) -> Record:
        """Replace the worst by perturbed copies of the best, the very worst by the very best."""
        scores, rng = self.scores(step), random.Random(f"select {self.args.seed} {step}")
        ranked = sorted(range(len(scores)), key=lambda i: -scores[i])
        self.leader, parents = ranked[0], list(range(len(scores)))
        count = min(math.ceil(self.args.select_share * len(ranked)), len(ranked) // 2)
        for parent, child in zip(ranked[:count], reversed(ranked), strict=False):
            if scores[parent] > scores[child]:
                self.learners[child].load(self.learners[parent].state())
                self.learners[child].adopt(perturbed(self.learners[parent], rng))
                parents[child] = parent
        self.scored = step, [scores[parent] for parent in parents]
        return {"validation": scores, "parents": parents}

    def scores(self, step: int) -> list[float]:
        """Each one's last episode on the same validation tasks, or its Pass@k if a success ends a meta-episode."""
        if self.scored[0] != step:
            args = replace(self.args, eval_tasks=min(self.args.eval_tasks, self.args.groups * self.args.group_size))
            game = loading.load(args.env, args.levels, args.data, args.variants)
            pool, key = population.validation(game, args), "pass_at" if args.stop_at_success else "reward_by_episode"
            trials = (evaluation.set_up(learner.agent, game, pool, args) for learner in self.learners)
            every = distributed.gather_played(lambda: [[evaluation.measure(trial)[0][key][-1] for trial in trials]])
            self.scored = step, every[0]  # all processes must agree, whatever their rounding
        return self.scored[1]

    def best(self, step: int) -> tuple[Learner, Record]:
        """The learner to export, and how it was chosen. This changes nothing that training depends on."""
        if len(self.learners) == 1 or step == 0:
            return self.learners[0], {}
        scores = self.scores(step)
        index = scores.index(max(scores))
        return self.learners[index], {"learner": index, "validation": scores}
