"""From evaluated meta-episodes to a report, and from that to a table. docs/runs.md defines each key."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import envs
import population
from errors import printable
from intervals import cell, estimate
from population import Member, Task

if TYPE_CHECKING:
    from rollout import MetaEpisode
    from train import Args

    Weighted = list[tuple[MetaEpisode, float]]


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
    yardsticks = population.yardsticks(game, pool, args)
    report: dict[str, Any] = {"exact": exact} | with_seats(results) | {"yardsticks": yardsticks, "headroom": None}
    # Those who stop at a success are missing from the last episode, so its mean compares with nothing.
    if (
        yardsticks.get("optimal", -math.inf) > yardsticks.get("memoryless", math.inf) + 1e-9
        and not args.stop_at_success
    ):
        gained = report["reward_by_episode"][-1] - yardsticks["memoryless"]
        report["headroom"] = gained / (yardsticks["optimal"] - yardsticks["memoryless"])
    actions = [(turn.valid, weight) for meta, weight in results for turn in meta.turns if turn.kind == "action"]
    forms = [(turn.quotes, weight) for meta, weight in results for turn in meta.turns if turn.quotes is not None]
    return report | {
        "valid_actions": estimate(list(actions), exact=True)[0],
        "true_reflections": estimate(list(forms), exact=True)[0],
        "trimmed_prompts": sum(turn.dropped > 0 for meta, _ in results for turn in meta.turns),
        "by_opponent": {member.name: with_seats(by_member.get(member.name, [])) for member in pool},
    }


def grouped(results: Weighted, key: Callable[[Task], Any]) -> dict[Any, Weighted]:
    parts: dict[Any, Weighted] = {}
    for result in results:
        parts.setdefault(key(result[0].task), []).append(result)
    return parts


def table(report: dict[str, Any]) -> str:
    def cells(part: dict[str, Any]) -> list[str]:
        rewards = zip(part["reward_by_episode"], part["reward_by_episode_ci"], strict=True)
        passes = zip(part["pass_at"], part["pass_at_ci"], strict=True)
        return [cell(*pair, "+.3f") for pair in rewards] + [cell(*pair, ".0%") for pair in passes]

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
        rows += [[f"reflections {how}", *cells(part[how])] for how in ("blanked", "swapped") if part.get(how)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        how = "exact" if part["exact"] else f"{part['meta_episodes']} meta-episodes, 95% intervals"
        notes = [f"temperature {report['temperature']:g}, {how}"]
        notes += [f"{part['split']} deals"] if part.get("split") else []
        notes += [f"{name} {value:+.4f}" for name, value in part["yardsticks"].items()]
        notes += ["optimal too large to compute"] if part["yardsticks"].keys() == {"memoryless"} else []
        notes += [f"headroom gained {part['headroom']:.0%}"] if part["headroom"] is not None else []
        notes += [f"valid actions {part['valid_actions']:.0%}"] if part["valid_actions"] < 1 else []
        notes += [f"true reflections {share:.0%}"] if (share := part["true_reflections"]) is not None else []
        notes += [f"another opponent from episode {report['switch_at']}"] if report["switch_at"] else []
        notes += [f"learner {part['learner']}, the best on validation"] if "learner" in part else []
        notes += [f"{part['trimmed_prompts']} prompts trimmed to fit"] if part["trimmed_prompts"] else []
        shares = [
            f"{word} by episode "
            + ", ".join(cell(*pair, ".0%") for pair in zip(part[key], part[f"{key}_ci"], strict=True))
            for word, key in (("won", "success_by_episode"), ("below 0", "lost_by_episode"))
        ]
        blocks.append("\n".join([*lines, "; ".join(shares), "; ".join(notes)]))
    return "\n\n".join(blocks)
