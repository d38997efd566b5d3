"""Train a language model to adapt to an unknown opponent: `python train.py --env poker --pop-size 8`.

`train_step` is the whole algorithm, and `run` is the loop around it. The settings are in config.py.
"""

import random
import runpy
import sys
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # go on as part of the package, where the imports below work
    runpy.run_path(str(Path(__file__).resolve().with_name("__main__.py")), {"SCRIPT": sys.argv[0]}, "__main__")

from . import advantage, config, loss, population, report, rollout
from . import eval as evaluation
from .envs import Game
from .errors import GameError
from .options import learners, rehearsal, rivals
from .runner import agent as agents
from .runner import checkpoint, commands, loading, metrics, opponents, progress
from .runner.agent import Learner, Step


def train_step(learner: Learner, game: Game, step: int) -> Step:
    """Draw tasks, roll out, score, update. Returns the scored meta-episodes, and figures for the log."""
    settings = learner.settings
    rng = random.Random(f"train {settings.run.seed} {step}")  # so a checkpoint need store no random state

    tasks = population.draw_groups(game, settings.tasks, settings.play, rng)

    groups, played = rollout.play_groups(game, tasks, learner.prompter(game), learner.sampler(), rng)

    groups, learner.stats = advantage.score(groups, learner.stats, settings.credit)

    turns = [turn for group in groups for meta in group for turn in meta.turns]
    learned = loss.update(turns, learner.trainer(), learner.optimizer, settings, step)

    return groups, played | learned


def run(resolved: config.Resolved, quiet: bool = False) -> Path:
    """Train, or go on training. A `quiet` run prints nothing, and leaves evaluation and the report to the caller."""
    settings = config.as_played(resolved.settings)
    game = loading.load(settings)
    agent, inputs = checkpoint.start(settings, game)
    if not quiet:
        progress.begin(resolved, agent, game)

    with checkpoint.opened(settings, agent, quiet) as folder:
        learner: Any = agents.make_learner(agent, settings)
        take_step: Any = metrics.measured(rehearsal.before(train_step) if settings.update.rehearse else train_step)
        if opponents.rivals(game, settings.tasks):
            take_step = rivals.admitted(take_step)
        if settings.team.learners > 1:
            learner = learners.Team(learner, game, evaluation.validate)
            take_step = learners.for_each(take_step)

        step = checkpoint.restore(folder, learner, resolved.settings, inputs)
        if step < settings.run.steps and not quiet:
            evaluation.show_progress(folder, learner, game, step)

        with progress.Log(folder, settings, game.UNIT, step, quiet) as log:
            while step < settings.run.steps and not log.told_to_stop():
                if log.time_to_save():
                    checkpoint.save(folder, learner, step)
                try:
                    log.add(*take_step(learner, game, step))
                except GameError:  # it comes before the update, so the last step is whole
                    checkpoint.save(folder, learner, step)
                    raise
                step += 1
            checkpoint.save(folder, learner, step)
        if log.told_to_stop():
            raise KeyboardInterrupt

        if not quiet:
            learner.forget_optimizer()  # it is saved, and evaluation can use the room
            evaluation.show_progress(folder, learner, game, step, final=True)
            progress.say(f"The run is in {folder}")
            if progress.is_first() and report.available():
                progress.say(f"Its report is {report.write([folder])}")
    return folder


def train(**flags: Any) -> Path:
    """`train(model="tiny", steps=20)` is `python train.py --model tiny --steps 20`. Returns the run's folder."""
    return run(commands.for_training(commands.from_python(config.Settings, flags)))


main = run
