"""Measure a policy: `python eval.py --run RUN`, or `--model M --env E` for an untrained one.

A greedy policy in a small game is measured exactly, by playing out every opponent, seat, deal and
turn of luck. Anything else is sampled, on tasks that depend on the pool and not on the run.
"""

import json
import random
import runpy
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # go on as part of the package, where the imports below work
    runpy.run_path(str(Path(__file__).resolve().with_name("__main__.py")), {"SCRIPT": sys.argv[0]}, "__main__")

from . import population
from .analysis import examples, summary, swaps
from .analysis.exact import enumerated
from .analysis.trial import Trial, Weighted
from .config import Settings
from .engine.batching import drive_everywhere
from .engine.generate import Sampler, Sampling
from .envs import Game, Luck
from .options import rivals
from .population import Member, Task
from .rollout import Seeds
from .runner import agent as agents
from .runner import checkpoint, commands, inputs, loading, metrics, opponents, progress, runs
from .runner.agent import Agent, Learner, Record
from .runner.game_check import random_play


def set_up(agent: Agent, game: Game, pool: list[Member], settings: Settings) -> Trial:
    test = settings.test
    settings = settings.but(episodes=test.eval_episodes or settings.play.episodes)
    sampling = Sampling(test.eval_temperature, test.eval_top_k, test.eval_top_p)
    sampler = Sampler(agent.model, sampling, settings.hardware.cache_tokens)
    return Trial(rivals.admit(game, agent, settings), pool, agent.prompter(game, settings.play), sampler, settings)


def sampled(trial: Trial, seed: int) -> Weighted:
    game, pool, seat, test = trial.game, trial.pool, trial.settings.tasks.seat, trial.settings.test
    rng = random.Random(f"eval {seed}")
    tasks = population.draw_tasks(game, pool, seat, test.eval_tasks, rng)
    weights = [1.0] * len(tasks)
    if test.eval_temperature == 0 and game.holds_out_deals and not uses_luck(trial, tasks):
        # The same play again would tell nothing new, so each task is played once.
        if sum(len(member.deals) for member in pool) <= test.eval_tasks:
            tasks = opponents.every_task(game, pool, seat)
        tasks = list({(task.member.name, task.seat, task.deal): task for task in tasks}.values())
        counts = Counter(task.member.name for task in tasks)
        weights = [task.member.weight / counts[task.member.name] for task in tasks]
    metas, _ = drive_everywhere([trial.start(task, Seeds.drawn(rng)) for task in tasks], trial.policy)
    return list(zip(metas, weights, strict=True))


def uses_luck(trial: Trial, tasks: list[Task]) -> bool:
    """Whether a task can go two ways, as far as random play of a few shows."""
    if trial.settings.play.deal == "fresh" or opponents.rivals(trial.game, trial.settings.tasks):
        return True
    luck, chooser = Luck(0), random.Random(0)
    for task in tasks[:8]:
        list(random_play(trial.game.play(task.member.opponent, task.seat, task.deal, luck), chooser))
    return luck.random.getstate() != Luck(0).random.getstate()


def measure(trial: Trial, seed: int = 0) -> tuple[Record, Weighted]:
    countable = trial.settings.test.eval_temperature == 0 and not trial.game.holds_out_deals
    every = enumerated(trial) if countable else None
    results = every or sampled(trial, seed)
    return summary.summarise(results, every is not None, trial.game, trial.pool, trial.settings), results


def measure_all(
    agent: Agent, game: Game, settings: Settings, trained_on: Sequence[str] | None, seed: int = 0
) -> tuple[Record, Weighted]:
    """The report on the pool, and its meta-episodes. Held-out opponents that are not `trained_on` play too."""
    pool, split = opponents.tested(game, settings)
    trial = set_up(agent, game, pool, settings)
    report, results = measure(trial, seed)
    report["split"] = split if game.holds_out_deals else None
    report |= {
        "examples": examples.tasks(results, agent.chat),
        "reflections": examples.reflections(results, agent.chat),
    }
    summary.add_bests(report, game, pool, trial.settings)
    if settings.test.test_reflections and trial.prompter.reflects:
        report |= {name: measure(other, seed)[0] for name, other in swaps.trials(trial, results).items()}
    unseen = [] if trained_on is None else opponents.unseen(game, game.HELD_OUT, trained_on)
    if len(unseen) > bool(settings.tasks.switch_at):  # a switch takes two
        report["held_out"] = measure(replace(trial, pool=unseen), seed)[0]
        summary.add_bests(report["held_out"], game, unseen, trial.settings)
    how = {"env": settings.game.env, "unit": game.UNIT, "temperature": settings.test.eval_temperature}
    how |= {"switch_at": settings.tasks.switch_at, "stop_at_success": settings.play.stop_at_success}
    how |= {"seats": game.SEATS, "deals_vary": any(len(member.deals) > 1 for member in pool)}
    return how | report, results


def validate(agent: Agent, game: Game, settings: Settings) -> float:
    """A learner's last episode on the validation tasks, or its Pass@k if a success ends a meta-episode."""
    tasks = settings.tasks
    settings = settings.but(eval_tasks=min(settings.test.eval_tasks, tasks.groups * tasks.group_size))
    report, _ = measure(set_up(agent, game, opponents.validation(game, tasks), settings))
    return report["pass_at" if settings.play.stop_at_success else "reward_by_episode"][-1]


def show_progress(folder: Path, learner: Learner, game: Game, step: int, final: bool = False) -> None:
    """Training's own evaluation. The `final` one tests the reflections, and shows two meta-episodes at random."""
    agent, how_chosen = learner.best(step)
    settings = learner.settings if final else learner.settings.but(test_reflections=False)
    report, results = measure_all(agent, game, settings, settings.tasks.named)
    report = {"step": step, "flags": ""} | how_chosen | report
    if progress.is_first():
        runs.write_evaluation(folder, report, by_training=True)
    for meta, _ in random.Random(settings.run.seed).sample(results, min(2, len(results)) if final else 0):
        progress.say("", metrics.story(meta, agent.chat))
    progress.say("", summary.table(report), "")


def load(asked: commands.Measuring) -> tuple[Agent, Game, list[str]]:
    """The agent and the game that eval.py's flags name, and any inputs that have changed since training."""
    game, folder, settings = loading.load(asked.settings), asked.own.run, asked.settings
    if folder is None:
        return agents.load(settings.run.model, game, settings), game, []
    runs.check_has_model(folder)
    changed = inputs.departures(folder, settings, game)
    return checkpoint.load_agent(folder, game, settings), game, changed


def run(asked: commands.Measuring) -> Record:
    agent, game, changed = load(asked)
    report, results = measure_all(agent, game, asked.settings, asked.trained_on, asked.own.seed)
    step = {} if agent.model.step is None else {"step": agent.model.step}
    if asked.own.transcripts:
        total = sum(weight for _, weight in results)
        lines = [step | metrics.transcript(meta, agent.chat) | {"weight": weight / total} for meta, weight in results]
        asked.own.transcripts.write_text("".join(runs.to_json(line) + "\n" for line in lines))
    if asked.own.run:
        return runs.file_evaluation(asked.own.run, step | {"flags": asked.conditions} | report, changed)
    return step | report


def evaluate(**flags: Any) -> Record:
    """`evaluate(run="runs/a")` returns what `python eval.py --run runs/a --json` prints."""
    return json.loads(runs.to_json(run(commands.for_measuring(commands.from_python(commands.EvalFlags, flags)))))


def main(asked: commands.Measuring) -> None:
    report = run(asked)
    print(runs.to_json(report) if asked.own.json else summary.table(report))
