"""Measure a policy: `python eval.py --run RUN`, or `--model M --env E` for an untrained one.

A greedy policy in a small game is measured exactly, by playing out every opponent, seat, deal and
turn of luck. Anything else is sampled, on tasks that depend on the pool and not on the run.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import cli
import config
import envs
import flags
import population
import runs
import summary
import swaps
from errors import UserError, note, one_line, require
from exact import enumerated
from population import Member, Task
from runner import inputs, loading

if TYPE_CHECKING:
    from agent import Agent
    from config import Args
    from prefix import Ids
    from prompts import Prompter
    from rollout import MetaEpisode, Play, Policy
    from summary import Weighted


@dataclass(frozen=True)
class EvalArgs:
    """Measure a run or a model. A flag that is left out keeps the run's setting, or else train.py's default."""

    run: Path | None = None
    """A run folder."""
    model: str | None = None
    """A Hugging Face id or folder, or `tiny`, in place of --run."""
    env: str | None = None
    """A game's name or file."""
    levels: Path | None = None
    """A file of Sokoban levels."""
    data: Path | None = None
    """The folder of WebShop's or ALFWorld's files."""
    split: Literal["test", "train", "all"] | None = None
    """Which deals to play, in a game that holds some out: test, or all of a --levels file that was not trained on."""
    preset: config.Preset | None = None
    """With --model: the paper's settings, or a baseline's."""
    pop_size: int | None = None
    """How many of the game's opponents to play."""
    opponents: tuple[str, ...] = ()
    """Names, specs or `run:FOLDER` to play, in place of the training and held-out pools."""
    weights: tuple[float, ...] = ()
    """How much each opponent counts."""
    seat: Literal["both", "first", "second"] | None = None
    """Where the agent sits."""
    deal: Literal["replay", "fresh"] | None = None
    """Whether each episode replays the same deal."""
    episodes: int | None = None
    """Episodes in a meta-episode."""
    switch_at: int | None = None
    """From this episode on, another member of the pool takes over unannounced; 0 is never."""
    test_reflections: bool = False
    """Measure again with the reflections blanked, and with them swapped between tasks."""
    memory: Literal["both", "reflections", "history", "none"] | None = None
    """What crosses episodes."""
    stop_at_success: bool = False
    """End a meta-episode at its first success."""
    style: Literal["choose", "think"] | None = None
    """The reply style."""
    thinking: bool = False
    """In the think style, reason at length, in the model's thinking mode if it has one."""
    reply_tokens: int | None = None
    """The longest reply in the think style."""
    prompt_tokens: int | None = None
    """The longest prompt."""
    tasks: int | None = None
    """Meta-episodes per pool, where the figures cannot be exact."""
    temperature: float | None = None
    """0 is greedy."""
    top_k: int | None = None
    """Sample among this many likeliest tokens; 0 is all."""
    top_p: float | None = None
    """Sample among the likeliest tokens that have this much probability."""
    seed: int = 0
    """Fixes the sampled tasks and replies, and an untrained tiny model."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """The first of these that there is."""
    dtype: Literal["auto", "bf16", "fp32"] | None = None
    """For computing."""
    cache_tokens: int | None = None
    """Tokens whose keys and values generation may hold."""
    transcripts: Path | None = None
    """Write the pool's meta-episodes to this new file, one per line."""
    json: bool = False
    """Print one JSON object in place of the table."""


INCIDENTAL = ("run", "model", "device", "cache_tokens", "transcripts", "json")


@dataclass
class Trial:
    """A policy and a pool to measure it on."""

    game: envs.Game
    pool: list[Member]
    prompter: Prompter
    policy: Policy
    args: Args
    lessons: Callable[[Task, envs.Luck], list[Ids]] = lambda _task, _luck: []  # in place of the model's own

    def start(self, task: Task, luck: envs.Luck, seed: int = 0, reflection_seed: int = 0) -> Play:
        from rollout import MetaEpisode, meta_episode

        if self.args.switch_at:
            others = population.successors(task, self.pool)
            task = task._replace(successor=others[luck.pick([member.weight for member in others])])
        meta = MetaEpisode(task, lessons=self.lessons(task, luck))
        return meta_episode(self.game, meta, self.prompter, luck, seed, reflection_seed)


def sampled(trial: Trial, seed: int) -> Weighted:
    import distributed
    from rollout import drive

    game, pool, args, rng = trial.game, trial.pool, trial.args, random.Random(f"eval {seed}")
    tasks = population.draw_tasks(game, pool, args.seat, args.eval_tasks, rng)

    def play(tasks: list[Task]) -> list[MetaEpisode]:
        plays = [
            trial.start(task, envs.Luck(rng.getrandbits(62)), rng.getrandbits(62), rng.getrandbits(62))
            for task in tasks
        ]
        return distributed.gather_played(lambda: drive(distributed.share(plays), trial.policy, args.cache_tokens))

    if args.eval_temperature == 0 and game.holds_out_deals and not uses_luck(game, tasks, args):
        # The same play again would only narrow the intervals, so each task is played once.
        if sum(len(member.deals) for member in pool) <= args.eval_tasks:
            tasks = population.every_task(game, pool, args.seat)
        tasks = list({(task.member.name, task.seat, task.deal): task for task in tasks}.values())
        counts = Counter(task.member.name for task in tasks)
        return [(meta, meta.task.member.weight / counts[meta.task.member.name]) for meta in play(tasks)]
    return [(meta, 1.0) for meta in play(tasks)]


def uses_luck(game: envs.Game, tasks: list[Task], args: Args) -> bool:
    """Whether a task can go two ways, as far as random play of a few shows."""
    if args.deal == "fresh" or population.rivals(game, args):
        return True
    luck, chooser = envs.Luck(0), random.Random(0)
    for task in tasks[:8]:
        list(envs.random_play(game.play(task.member.opponent, task.seat, task.deal, luck), chooser))
    return luck.random.getstate() != envs.Luck(0).random.getstate()


def pool_of(game: envs.Game, args: Args) -> tuple[list[Member], envs.Split]:
    """Snapshots that only joined the pool are left out, so that all checkpoints meet the same opponents."""
    splits: list[envs.Split] = [args.eval_split, "all", "train"]  # nothing may be held out, as with a single level
    pool, split = next((pool, split) for split in splits if (pool := population.from_args(game, args, split)))
    snapshots = [name for name in population.rivals(game, args) if name in args.join and name.startswith("self")]
    return population.weighed([member for member in pool if member.name not in snapshots]) if snapshots else pool, split


def set_up(agent: Agent, game: envs.Game, pool: list[Member], args: Args) -> Trial:
    import rivals
    from generate import Sampler, Sampling

    args = replace(args, episodes=args.eval_episodes or args.episodes)
    sampler = Sampler(agent.model, Sampling(args.eval_temperature, args.eval_top_k, args.eval_top_p), args.cache_tokens)
    agent = agent._replace(prompter=agent.prompter.but(episodes=args.episodes))
    game, policy = rivals.admit(game, sampler, agent, args)
    return Trial(game, pool, agent.prompter, policy, args)


def measure(trial: Trial, seed: int = 0) -> tuple[dict[str, Any], Weighted]:
    countable = trial.args.eval_temperature == 0 and not trial.game.holds_out_deals
    every = enumerated(trial) if countable else None
    results = every or sampled(trial, seed)
    return summary.summarise(results, every is not None, trial.game, trial.pool, trial.args), results


def evaluate(
    agent: Agent, game: envs.Game, args: Args, trained: Args | None, seed: int = 0
) -> tuple[dict[str, Any], Weighted]:
    """The report on the pool in `args`, and its meta-episodes. Held-out opponents that `trained` lacks play too."""
    pool, split = pool_of(game, args)
    trial = set_up(agent, game, pool, args)
    report, results = measure(trial, seed)
    report["split"] = split if game.holds_out_deals else None
    if args.test_reflections and trial.prompter.reflects:
        report |= {name: measure(other, seed)[0] for name, other in swaps.trials(trial, results).items()}
    unseen = population.unseen(game, game.HELD_OUT, [*trained.opponents, *trained.join]) if trained else []
    if len(unseen) > bool(args.switch_at):  # a switch takes two
        report["held_out"] = measure(replace(trial, pool=unseen), seed)[0]
    how = {"env": args.env, "unit": game.UNIT, "temperature": args.eval_temperature, "switch_at": args.switch_at}
    how["stop_at_success"] = args.stop_at_success
    return how | report, results


def prepare(given: dict[str, Any], saved: dict[str, Any] | None = None) -> tuple[Args, Args | None]:
    """Check eval.py's flags. Returns the settings to play under, and those whose pool is not to count as held out."""
    own = EvalArgs(**given)
    require((own.run is None) != (own.model is None), "give either --run RUN or --model MODEL")
    require(not (own.run and own.preset), "--preset goes with --model: --run has its own settings")
    cli.check_range(own, "tasks", 1, 100_000)
    cli.check_range(own, "episodes", 1, 1000)
    cli.check_range(own, "temperature top_k", 0)
    cli.check_range(own, "top_p", 0, 1, above=True)
    renamed = {name: f"eval_{name}" for name in ("episodes", "tasks", "split", "temperature", "top_k", "top_p")}
    settings = {renamed.get(name, name): x for name, x in given.items() if name not in ("run", "transcripts", "json")}
    settings["device"] = own.device
    if own.run:
        saved = saved or runs.read_settings(own.run)[0]
        args = config.as_played(flags.for_measuring(settings, own.run, saved).args)
    else:
        whole_file = {"eval_split": "all"} if own.levels else {}
        args = config.as_played(flags.for_new_run(whole_file | settings, training=False).args)
    if own.split:
        game = loading.load(args.env, args.levels, args.data, args.variants)
        require(population.from_args(game, args, own.split), f"--split {own.split} has no deals for this pool")
    if file := own.transcripts:
        require(file.parent.is_dir(), f"--transcripts {file}: its folder does not exist")
        taken = file.is_dir() or (file.is_file() and (file.stat().st_size or runs.is_run(file.parent)))
        require(not taken, f"--transcripts {file} exists already: choose another name")
    same = saved and envs.same_game(saved["env"], args.env)
    pool: dict[str, Any] = {name: saved[name] if saved and same else () for name in ("opponents", "join")}
    return args, None if own.opponents else replace(args, **pool)


def conditions(given: dict[str, Any]) -> str:
    """Those of eval.py's flags that bear on the figures, as they are typed."""
    return cli.spelled({name: x for name, x in given.items() if name not in INCIDENTAL})


def departures(run: Path, args: Args, game: envs.Game) -> list[str]:
    """How the run differs here from what was trained, without any flag having asked for it. Each is also noted."""
    (saved, unknown), now = runs.read_settings(run), inputs.of_game(args, game)
    for name in ("levels", "data"):
        if getattr(args, name) != saved[name]:
            now.pop(f"--{name}", None)
    found = [f"{name} has changed since training" for name in inputs.changes(inputs.recorded(run), now)]
    found += [f"this nanomage lacks the run's {runs.named(unknown)}"] if unknown else []
    for each in found:
        note(each)
    return found


def run(given: dict[str, Any]) -> dict[str, Any]:
    """Do what eval.py's flags ask, and return the report."""
    own, (args, trained) = EvalArgs(**given), prepare(given)
    if own.run:
        runs.check_has_model(own.run)

    import agent as agents
    import checkpoint
    from rollout import transcript

    game = loading.load(args.env, args.levels, args.data, args.variants)
    changed = departures(own.run, args, game) if own.run else []
    agent = checkpoint.load_agent(own.run, game, args) if own.run else agents.load(args.model, game, args)
    report, results = evaluate(agent, game, args, trained, own.seed)
    step = {} if agent.model.step is None else {"step": agent.model.step}
    if own.transcripts:
        total = sum(weight for _, weight in results)
        lines = [step | transcript(meta, agent.prompter.chat) | {"weight": w / total} for meta, w in results]
        own.transcripts.write_text("".join(runs.to_json(line) + "\n" for line in lines))
    return filed(own.run, step | {"flags": conditions(given)} | report, changed) if own.run else step | report


def filed(run: Path, report: dict[str, Any], changed: list[str]) -> dict[str, Any]:
    """The report with what the run folder knows of its weights, written there."""
    if changed:  # so that it is never taken for training's
        report |= {"flags": "; ".join(filter(None, [report["flags"], *changed])), "changed": changed}
    if (logged := len(runs.whole_lines(run / runs.LOGS[0]))) > report["step"]:
        report["logged_steps"] = logged
    with suppress(UserError):  # a damaged evaluation is no reason not to make a new one
        chosen = runs.read_evaluations(run).get("", {})
        if "learner" in chosen and chosen["step"] == report["step"]:
            report |= {"learner": chosen["learner"], "validation": chosen["validation"]}
    try:
        runs.write_evaluation(run, report, by_training=False)
    except OSError as error:  # someone else's run can still be measured
        note(f"eval.json was not updated: {error}")
    return report


def main() -> None:
    with one_line():
        given = cli.given(EvalArgs)
        report = run(given)
        print(runs.to_json(report) if given.get("json") else summary.table(report))


if __name__ == "__main__":
    main()
