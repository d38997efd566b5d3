"""A run's result in words, between its yardsticks."""

from collections.abc import Iterator
from statistics import fmean

from .records import Record


def measure(seeds: list[Record]) -> str:
    """If a success ends a meta-episode, only those who failed play the last one, so its reward compares nothing."""
    return "pass_at" if any(run.settings.play.stop_at_success for run in seeds) else "reward_by_episode"


def result(seeds: list[Record]) -> Iterator[str]:
    """Sentences about one variant."""
    run, key = seeds[0], measure(seeds)
    reports = [each.evaluation for each in seeds if each.evaluation]
    if not reports:
        yield f"It has taken {len(run.metrics)} of {run.settings.run.steps} steps, and has not been evaluated there."
        return

    def mean(parts: list[dict]) -> str:
        return format(fmean(part[key][-1] for part in parts), ".0%" if key == "pass_at" else "+.3f")

    first, count = reports[0], len(reports[0]["pass_at"])
    when = f"After {first['step']} steps" if first["step"] else "With no training"
    when += f", and evaluated with {first['flags']}" if first["flags"] else ""
    whose = f", as the mean of {len(reports)} seeds" if len(reports) > 1 else ""
    if key == "pass_at":
        yield f"{when}, the agent succeeds within {count} episodes in {mean(reports)} of its tasks{whose}."
    else:
        which = f"the last of {count} episodes" if count > 1 else "an episode"
        yield f"{when}, the agent averages {mean(reports)} {first['unit']} in {which}{whose}."
    before = [each.untrained for each in seeds if each.untrained]
    if before and first["step"] and not first["flags"]:
        yield f"Before this run, that figure was {mean(before)}."
    if key != "pass_at":
        yield from bounds(first["yardsticks"], [report["total"] for report in reports if "total" in report])
    if all("blanked" in report for report in reports):
        yield f"With its reflections blanked, the agent's figure is {mean([report['blanked'] for report in reports])}."


def bounds(yardsticks: dict[str, float], totals: list[float]) -> Iterator[str]:
    if "memoryless" in yardsticks:
        yield f"No policy without memory can beat {yardsticks['memoryless']:+.3f}."
    if "optimal" in yardsticks:
        yield f"The best possible is {yardsticks['optimal']:+.3f}."
    if "knowing" in yardsticks:
        yield f"One that was told its opponent could make {yardsticks['knowing']:+.3f}."
    if "optimal_sum" in yardsticks and totals:
        yield f"Its total over the episodes is {fmean(totals):+.3f}, of a possible {yardsticks['optimal_sum']:+.3f}."


def terms(run: Record) -> Iterator[str]:
    """What a newcomer must know in order to read the rest."""
    play, tasks = run.settings.play, run.settings.tasks
    yield f"An episode is one game of {run.game}. A meta-episode is several in a row on one task,"
    yield "against an opponent that the agent is never told." if run.has_opponents else "which the agent is never told."
    yield {
        "reflections": "All that it keeps of an episode is a reflection, which it writes itself.",
        "history": "It remembers the log of each episode.",
        "both": "It remembers the log of each episode, and a reflection that it writes on it.",
        "none": "It remembers nothing between them.",
    }.get(play.memory, "")
    own = run.evaluations.get("", {})
    if play.memory != "none" and own.get("deals_vary", run.game == "poker"):  # format 1 does not say
        yield {
            "replay": "Each episode replays the same deal, so remembering the cards or the level is part of the gain.",
            "fresh": "Each episode has a new deal, so remembering the cards or the level gains nothing.",
            "either": "It trained on both new and replayed deals, and is evaluated on replayed ones.",
        }[play.deal]
    if play.stop_at_success:
        yield "A success ends a meta-episode, so the rewards of later episodes are of those who failed before."
    if tasks.switch_at:
        yield f"From episode {tasks.switch_at} on, another opponent takes over unannounced."
