"""Measure a policy: `python eval.py --run RUN`, or `--model M --env E` for an untrained one.

A greedy policy in a small game is measured exactly, by playing out every opponent, seat, deal and
turn of luck. Anything else is sampled, on tasks that depend on the pool and not on the run.
"""

from __future__ import annotations

import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, Literal

import cli
import envs
import population
import runs
from errors import one_line, printable, require
from population import Member, Task

if TYPE_CHECKING:
    from agent import Agent
    from rollout import MetaEpisode, Policy
    from train import Args

    Weighted = list[tuple[MetaEpisode, float]]

MOST_BRANCHES = 10_000  # meta-episodes, past which sampling replaces enumeration
Z = NormalDist().inv_cdf(0.975)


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
    preset: Literal["paper"] | None = None
    """With --model: the paper's settings."""
    pop_size: int | None = None
    """How many of the game's opponents to play."""
    opponents: tuple[str, ...] = ()
    """Names or specs to play, in place of the training and held-out pools."""
    weights: tuple[float, ...] = ()
    """How much each opponent counts."""
    seat: Literal["both", "first", "second"] | None = None
    """Where the agent sits."""
    deal: Literal["replay", "fresh"] | None = None
    """Whether each episode replays the same deal."""
    episodes: int | None = None
    """Episodes in a meta-episode."""
    memory: Literal["both", "reflections", "history", "none"] | None = None
    """What crosses episodes."""
    stop_at_success: bool = False
    """End a meta-episode at its first success."""
    style: Literal["choose", "think"] | None = None
    """The reply style."""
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
    """Write the pool's meta-episodes to this file, one per line."""
    json: bool = False
    """Print one JSON object in place of the table."""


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


def enumerated(game: envs.Game, pool: list[Member], agent: Agent, policy: Policy, args: Args) -> Weighted | None:
    """Every meta-episode that a deterministic policy can play, with its chance; None if there are too many."""
    from rollout import drive, meta_episode

    seats = population.seats(game, args.seat)
    most = args.eval_tasks if args.style == "think" else MOST_BRANCHES  # long replies make each branch costly
    if len(seats) * sum(len(member.deals) ** (args.episodes if args.deal == "fresh" else 1) for member in pool) > most:
        return None
    done: Weighted = []
    todo = [(task, Branch(())) for task in population.every_task(game, pool, args.seat)]
    while todo:
        try:
            metas = drive(
                [meta_episode(game, task, agent.prompter, luck, 0, 0) for task, luck in todo], policy, args.cache_tokens
            )
        except TooManyBranches:
            return None
        if len(done) + sum(luck.breadth for _, luck in todo) > most:
            return None
        chances = [task.member.weight / len(task.member.deals) * luck.chance for task, luck in todo]
        done += zip(metas, chances, strict=True)
        todo = [(task, Branch(script)) for task, luck in todo for script in luck.others]
    return done


def sampled(game: envs.Game, pool: list[Member], agent: Agent, policy: Policy, args: Args, seed: int) -> Weighted:
    import distributed
    from rollout import drive, meta_episode

    rng = random.Random(f"eval {seed}")
    tasks = population.draw_tasks(game, pool, args.seat, args.eval_tasks, rng)

    def play(tasks: list[Task]) -> list[MetaEpisode]:
        plays = [
            meta_episode(
                game, task, agent.prompter, envs.Luck(rng.getrandbits(62)), rng.getrandbits(62), rng.getrandbits(62)
            )
            for task in tasks
        ]
        return distributed.gather(drive(distributed.share(plays), policy, args.cache_tokens))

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
    luck, chooser = envs.Luck(0), random.Random(0)
    for member, seat, deal in tasks[:8]:
        episode, action = game.play(member.opponent, seat, deal, luck), None
        while isinstance(seen := envs.advance(episode, action), envs.Ask):
            action = chooser.choice(seen.actions)
    return args.deal == "fresh" or luck.random.getstate() != envs.Luck(0).random.getstate()


def student(n: int) -> float:
    """The 97.5th percentile of Student's t for n samples, by its series in 1 / (n - 1)."""
    series = Z + (Z**3 + Z) / (4 * (n - 1)) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * (n - 1) ** 2)
    return {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}.get(n, series)


def estimate(
    values: list[tuple[float, float]], exact: bool, share: bool = False
) -> tuple[float | None, list[float] | None]:
    """The mean of (value, weight) pairs and its 95% interval: Wilson's for a `share`, else Student's."""
    if not values:
        return None, None
    total = math.fsum(weight for _, weight in values)
    mean = math.fsum(value * weight for value, weight in values) / total
    n = round(total**2 / math.fsum(weight**2 for _, weight in values))  # Kish's: uneven weights count as fewer samples
    if exact:
        return mean, [mean, mean]
    if share:
        centre, half = mean + Z**2 / (2 * n), Z * math.sqrt(mean * (1 - mean) / n + (Z / (2 * n)) ** 2)
        return mean, [
            (centre - half) / (1 + Z**2 / n) if mean else 0.0,
            (centre + half) / (1 + Z**2 / n) if mean < 1 else 1.0,
        ]
    if n == 1:
        return mean, None
    half = student(n) * math.sqrt(sum(weight * (value - mean) ** 2 for value, weight in values) / total / (n - 1))
    return mean, [mean - half, mean + half]


def figures(results: Weighted, exact: bool, episodes: int) -> dict[str, Any]:
    def by_episode(value: Callable[[MetaEpisode, int], float]) -> list[list[tuple[float, float]]]:
        return [[(value(meta, n), w) for meta, w in results if n < len(meta.rewards)] for n in range(episodes)]

    series: dict[str, list[list[tuple[float, float]]]] = {
        "reward_by_episode": by_episode(lambda meta, n: meta.rewards[n]),
        "pass_at": [[(any(meta.successes[: n + 1]), w) for meta, w in results] for n in range(episodes)],
        "success_by_episode": by_episode(lambda meta, n: meta.successes[n]),
        "lost_by_episode": by_episode(lambda meta, n: meta.rewards[n] < 0 and not meta.successes[n]),
    }
    report: dict[str, Any] = {"meta_episodes": len(results)}
    for name, columns in series.items():
        pairs = [estimate(column, exact, share=name != "reward_by_episode") for column in columns]
        report |= {name: [mean for mean, _ in pairs], f"{name}_ci": [interval for _, interval in pairs]}
    return report


def summarise(results: Weighted, exact: bool, game: envs.Game, pool: list[Member], args: Args) -> dict[str, Any]:
    seats = population.seats(game, args.seat)

    def with_seats(part: Weighted) -> dict[str, Any]:
        by_seat = grouped(part, lambda task: task.seat)
        return figures(part, exact, args.episodes) | {
            "by_seat": {
                ("first", "second")[seat]: figures(by_seat.get(seat, []), exact, args.episodes) for seat in seats
            }
        }

    by_member = grouped(results, lambda task: task.member.name)
    opponents, weights = [member.opponent for member in pool], [member.weight for member in pool]
    yardsticks = game.yardsticks(opponents, weights, seats, args.episodes, args.deal == "fresh")
    report: dict[str, Any] = {"exact": exact} | with_seats(results) | {"yardsticks": yardsticks, "headroom": None}
    # Those who stop at a success are missing from the last episode, so its mean compares with nothing.
    if (
        yardsticks.get("optimal", -math.inf) > yardsticks.get("memoryless", math.inf) + 1e-9
        and not args.stop_at_success
    ):
        gained = report["reward_by_episode"][-1] - yardsticks["memoryless"]
        report["headroom"] = gained / (yardsticks["optimal"] - yardsticks["memoryless"])
    actions = [(turn.valid, weight) for meta, weight in results for turn in meta.turns if turn.kind == "action"]
    return report | {
        "valid_actions": estimate(list(actions), exact=True)[0],
        "trimmed_prompts": sum(turn.dropped > 0 for meta, _ in results for turn in meta.turns),
        "by_opponent": {member.name: with_seats(by_member.get(member.name, [])) for member in pool},
    }


def grouped(results: Weighted, key: Callable[[Task], Any]) -> dict[Any, Weighted]:
    parts: dict[Any, Weighted] = {}
    for result in results:
        parts.setdefault(key(result[0].task), []).append(result)
    return parts


def evaluate(
    agent: Agent, game: envs.Game, args: Args, trained_on: Sequence[str] | None, seed: int = 0
) -> tuple[dict[str, Any], Weighted]:
    """The report on the pool in `args`, and its meta-episodes. Held-out opponents not in `trained_on` play too."""
    from generate import Sampler, Sampling

    policy = Sampler(agent.model, Sampling(args.eval_temperature, args.eval_top_k, args.eval_top_p), args.cache_tokens)

    def measure(pool: list[Member]) -> tuple[dict[str, Any], Weighted]:
        countable = args.eval_temperature == 0 and not game.holds_out_deals
        every = enumerated(game, pool, agent, policy, args) if countable else None
        results = every or sampled(game, pool, agent, policy, args, seed)
        return summarise(results, every is not None, game, pool, args), results

    splits: list[envs.Split] = [args.eval_split, "all", "train"]  # nothing may be held out, as with a single level
    split = next(split for split in splits if population.from_args(game, args, split))
    report, results = measure(population.from_args(game, args, split))
    report["split"] = split if game.holds_out_deals else None
    if trained_on is not None and (unseen := population.held_out(game, trained_on)):
        report["held_out"] = measure(unseen)[0]
    return {"env": args.env, "unit": game.UNIT, "temperature": args.eval_temperature} | report, results


def table(report: dict[str, Any]) -> str:
    def cells(part: dict[str, Any]) -> list[str]:
        rewards = zip(part["reward_by_episode"], part["reward_by_episode_ci"], strict=True)
        passes = zip(part["pass_at"], part["pass_at_ci"], strict=True)
        return [cell(*pair, "+.3f") for pair in rewards] + [cell(*pair, ".0%") for pair in passes]

    def cell(mean: float | None, interval: list[float] | None, form: str) -> str:
        if mean is None:
            return "-"
        return f"{mean:{form}}" + (
            f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval and interval[0] < interval[1] else ""
        )

    numbers = range(1, len(report["pass_at"]) + 1)
    blocks = []
    for title, part in [("pool", report), ("held out", report.get("held_out"))]:
        if not part:
            continue
        rows = [[title, *(f"{report['unit']} {n}" for n in numbers), *(f"Pass@{n}" for n in numbers)]]
        rows += [[printable(name), *cells(own)] for name, own in part["by_opponent"].items()]
        if "second" in part["by_seat"]:
            rows += [[f"{seat} seat", *cells(own)] for seat, own in part["by_seat"].items()]
        rows += [["all", *cells(part)]] * (len(rows) > 2)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        how = "exact" if part["exact"] else f"{part['meta_episodes']} meta-episodes, 95% intervals"
        notes = [f"temperature {report['temperature']:g}, {how}"]
        notes += [f"{part['split']} deals"] if part.get("split") else []
        notes += [f"{name} {value:+.4f}" for name, value in part["yardsticks"].items()]
        notes += ["optimal too large to compute"] if part["yardsticks"].keys() == {"memoryless"} else []
        notes += [f"headroom gained {part['headroom']:.0%}"] if part["headroom"] is not None else []
        notes += [f"valid actions {part['valid_actions']:.0%}"] if part["valid_actions"] < 1 else []
        notes += [f"{part['trimmed_prompts']} prompts trimmed to fit"] if part["trimmed_prompts"] else []
        shares = [
            f"{word} by episode "
            + ", ".join(cell(*pair, ".0%") for pair in zip(part[key], part[f"{key}_ci"], strict=True))
            for word, key in (("won", "success_by_episode"), ("below 0", "lost_by_episode"))
        ]
        blocks.append("\n".join([*lines, "; ".join(shares), "; ".join(notes)]))
    return "\n\n".join(blocks)


def main() -> None:
    from train import resolve

    with one_line():
        given = cli.given(EvalArgs)
        own = EvalArgs(**given)
        require((own.run is None) != (own.model is None), "give either --run RUN or --model MODEL")
        require(not (own.run and own.preset), "--preset goes with --model: --run has its own settings")
        cli.check_range(own, "tasks", 1)
        cli.check_range(own, "temperature top_k", 0)
        cli.check_range(own, "top_p", 0, 1, above=True)
        renamed = {name: f"eval_{name}" for name in ("tasks", "split", "temperature", "top_k", "top_p")}
        settings = {
            renamed.get(name, name): x for name, x in given.items() if name not in ("run", "transcripts", "json")
        }
        trained = runs.read_config(own.run) if own.run else {}
        if own.levels and str(own.levels.resolve()) != trained.get("levels"):
            settings = {"eval_split": "all"} | settings
        args = resolve(settings | {"device": own.device}, own.run)
        game = envs.load(args.env, args.levels, args.data)
        trained_on = trained.get("opponents", ()) if envs.same_game(trained.get("env", ""), args.env) else ()
        if own.split:
            require(population.from_args(game, args, own.split), f"--split {own.split} has no deals for this pool")
        if own.run:
            require((own.run / "model").is_dir(), f"{own.run} has no saved model yet: train it with --resume {own.run}")
        if own.transcripts:
            require(own.transcripts.parent.is_dir(), f"--transcripts {own.transcripts}: its folder does not exist")
            taken = own.transcripts.is_dir() or runs.is_part_of_run(own.transcripts)
            require(
                not taken,
                f"--transcripts {own.transcripts} is a folder or one of a run's own files: choose another name",
            )

        import agent as agents
        from rollout import transcript

        agent = agents.load(str(own.run / "model") if own.run else args.model, game, args)
        report, results = evaluate(agent, game, args, None if own.opponents else trained_on, own.seed)
        print(runs.to_json(report) if own.json else table(report))
        if own.transcripts:
            total = sum(weight for _, weight in results)
            lines = [runs.to_json(transcript(meta, agent.prompter.chat) | {"weight": w / total}) for meta, w in results]
            own.transcripts.write_text("\n".join(lines) + "\n")
        if own.run:
            try:
                runs.write_json(own.run / "eval.json", report)
            except OSError as error:  # someone else's run can still be measured
                print(f"eval.json was not updated: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
