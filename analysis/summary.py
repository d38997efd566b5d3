"""From evaluated meta-episodes to a report, and from that to a table. docs/runs.md defines each key."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from .. import envs, population
from ..config import Settings
from ..errors import printable
from ..population import Member, Task
from ..rollout import MetaEpisode
from ..runner import opponents
from .intervals import cell, estimate, merged, shown_episodes
from .trial import Weighted

MOST_BESTS = 32  # members, past which each one's best is not computed


def figures(results: Weighted, exact: bool, episodes: int, by_task: bool = False) -> dict[str, Any]:
    """Each series with its intervals. `by_task`, the plays of one task count as one sample, since they are alike."""

    def task_of(meta: MetaEpisode, n: int) -> Hashable:
        return meta.task.member.name, meta.task.seat, meta.deals[min(n, len(meta.deals) - 1)]

    def column(value: Callable[[MetaEpisode, int], float], n: int, everyone: bool) -> list[tuple[float, float]]:
        samples: dict[Hashable, list[tuple[float, float]]] = {}
        for i, (meta, weight) in enumerate(results):
            if everyone or n < len(meta.rewards):
                samples.setdefault(task_of(meta, n) if by_task else i, []).append((value(meta, n), weight))
        return [merged(own) for own in samples.values()]

    series: dict[str, Callable[[MetaEpisode, int], float]] = {
        "reward_by_episode": lambda meta, n: meta.rewards[n],
        "pass_at": lambda meta, n: any(meta.successes[: n + 1]),
        "success_by_episode": lambda meta, n: meta.successes[n],
        "lost_by_episode": lambda meta, n: meta.rewards[n] < 0 and not meta.successes[n],
    }
    report: dict[str, Any] = {"meta_episodes": len(results), "tasks": len({task_of(meta, 0) for meta, _ in results})}
    for name, value in series.items():
        columns = [column(value, n, everyone=name == "pass_at") for n in range(episodes)]
        pairs = [estimate(each, exact, share=name != "reward_by_episode") for each in columns]
        report |= {name: [mean for mean, _ in pairs], f"{name}_ci": [interval for _, interval in pairs]}
    report["total"], report["total_ci"] = estimate(column(lambda meta, _: sum(meta.rewards), 0, True), exact)
    return report


def summarise(
    results: Weighted, exact: bool, game: envs.Game, pool: list[Member], settings: Settings
) -> dict[str, Any]:
    seats = population.seats(game, settings.tasks.seat)
    # Held-out deals stand for others like them. Any other game's tasks are all that there are.
    of_part = partial(figures, exact=exact, episodes=settings.play.episodes, by_task=game.holds_out_deals)

    def with_seats(part: Weighted) -> dict[str, Any]:
        by_seat = grouped(part, lambda task: task.seat)
        return of_part(part) | {
            "by_seat": {("first", "second")[seat]: of_part(by_seat.get(seat, [])) for seat in seats}
        }

    by_member = grouped(results, lambda task: task.member.name)
    yardsticks = opponents.yardsticks(game, pool, settings)
    report: dict[str, Any] = {"exact": exact} | with_seats(results) | {"yardsticks": yardsticks, "headroom": None}
    best, floor = ceiling(yardsticks), yardsticks.get("memoryless", math.inf)
    # Those who stop at a success are missing from the last episode, so its mean compares with nothing.
    if best is not None and best > floor + 1e-9 and not settings.play.stop_at_success:
        report["headroom"] = (report["reward_by_episode"][-1] - floor) / (best - floor)
    actions = [(turn.valid, weight) for meta, weight in results for turn in meta.turns if turn.kind == "action"]
    forms = [(turn.quotes, weight) for meta, weight in results for turn in meta.turns if turn.quotes is not None]
    return report | {
        "valid_actions": estimate(list(actions), exact=True)[0],
        "true_reflections": estimate(list(forms), exact=True)[0],
        "trimmed_prompts": sum(turn.dropped > 0 for meta, _ in results for turn in meta.turns),
        "by_opponent": {member.name: with_seats(by_member.get(member.name, [])) for member in pool},
    }


def ceiling(yardsticks: dict[str, float]) -> float | None:
    return yardsticks.get("optimal", yardsticks.get("knowing"))


def add_bests(report: dict[str, Any], game: envs.Game, pool: list[Member], settings: Settings) -> None:
    """The best last episode against the pool, and against each member if it were the only one."""
    if (best := ceiling(report["yardsticks"])) is not None and len(pool) <= MOST_BESTS:
        report["best"] = best
        for member in pool:
            alone = opponents.yardsticks(game, population.weighed([member]), settings)
            report["by_opponent"][member.name]["best"] = ceiling(alone)


def grouped(results: Weighted, key: Callable[[Task], Any]) -> dict[Any, Weighted]:
    parts: dict[Any, Weighted] = {}
    for result in results:
        parts.setdefault(key(result[0].task), []).append(result)
    return parts


def which_step(report: dict[str, Any]) -> str:
    ahead = report.get("logged_steps", 0) > report["step"]
    return f"At step {report['step']}" + (f" (the log goes on to step {report['logged_steps']})" if ahead else "")


def table(report: dict[str, Any]) -> str:
    count = len(report["pass_at"])
    shown = shown_episodes(count)
    is_short = count == len(shown)  # or else the total takes the place of the earlier Pass@k
    passes = shown if is_short else shown[-1:]

    def cells(part: dict[str, Any]) -> list[str]:
        rewards = [cell(part["reward_by_episode"][n], part["reward_by_episode_ci"][n], "+.3f") for n in shown]
        total = [] if is_short else [cell(part["total"], part["total_ci"], "+.3f")]
        return [*rewards, *total, *(cell(part["pass_at"][n], part["pass_at_ci"][n], ".0%") for n in passes)]

    head = [*(printable(f"{report['unit']} {n + 1}") for n in shown), *([] if is_short else ["total"])]
    head += [f"Pass@{n + 1}" for n in passes]
    blocks = [which_step(report)] if "step" in report else []
    for title, part in [("pool", report), ("held out", report.get("held_out"))]:
        if not part:
            continue
        rows = [[title, *head]]
        rows += [[printable(name), *cells(own)] for name, own in part["by_opponent"].items()]
        if "second" in part["by_seat"]:
            rows += [[f"{seat} seat", *cells(own)] for seat, own in part["by_seat"].items()]
        rows += [["all", *cells(part)]] * (len(rows) > 2)
        rows += [[f"reflections {how}", *cells(part[how])] for how in ("blanked", "swapped") if part.get(how)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        sampled = f"{part['meta_episodes']} meta-episodes on {part['tasks']} tasks, 95% intervals"
        how = "exact" if part["exact"] else sampled
        notes = [f"temperature {report['temperature']:g}, {how}"]
        notes += [f"{part['split']} deals"] if part.get("split") else []
        notes += [printable(f"{name} {value:+.4f}") for name, value in part["yardsticks"].items()]
        notes += ["the optimum is not computed"] if part["yardsticks"].keys() == {"memoryless"} else []
        notes += [f"headroom gained {part['headroom']:.0%}"] if part["headroom"] is not None else []
        notes += [f"valid actions {part['valid_actions']:.0%}"] if part["valid_actions"] not in (1, None) else []
        notes += [f"true reflections {share:.0%}"] if (share := part["true_reflections"]) is not None else []
        notes += [f"another opponent from episode {report['switch_at']}"] if report["switch_at"] else []
        notes += [f"learner {part['learner']}, the best on validation"] if "learner" in part else []
        notes += [f"{part['trimmed_prompts']} prompts trimmed to fit"] if part["trimmed_prompts"] else []
        shares = [
            f"{word} by episode " + ", ".join(cell(part[key][n], part[f"{key}_ci"][n], ".0%") for n in shown)
            for word, key in (("won", "success_by_episode"), ("below 0", "lost_by_episode"))
        ]
        every = "by episode " + " ".join(cell(mean, None, "+.2f") for mean in part["reward_by_episode"])
        lines.append("; ".join(shares) if is_short else every)
        blocks.append("\n".join([*lines, "; ".join(notes)]))
    return "\n\n".join(blocks)
