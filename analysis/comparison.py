"""A sweep's table: each variant's mean over seeds, its interval, and its difference from the first variant."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from ..errors import printable
from .intervals import cell, estimate

Report = dict[str, Any]  # from eval.py
Test = dict[str, Any]  # from plan.py
Figure = tuple[float | None, list[float] | None]  # one run's mean, and its interval over tasks
MEASURES = r"last|sum|pass|true|minutes|episode_[1-9]\d*|(held_out|blanked|swapped)(_pass)?"
# A measure that no run has gets no column.
USUAL = ("last", "sum", "pass", "held_out", "blanked", "swapped", "true")
USUAL_WITH_STOPS = ("pass", "held_out_pass", "blanked_pass", "swapped_pass", "true")


def figure(name: str, report: Report | None) -> Figure:
    if not report:
        return None, None
    if name.startswith(("held_out", "blanked", "swapped")):
        return figure("pass" if name.endswith("_pass") else "last", report.get(name.removesuffix("_pass")))
    rewards = report["reward_by_episode"]
    if name == "sum":
        return None if None in rewards else sum(rewards), None
    if name in ("true", "minutes"):
        return report["true_reflections" if name == "true" else name], None
    key, n = "pass_at" if name == "pass" else "reward_by_episode", int(name.partition("_")[2] or len(rewards))
    return (report[key][n - 1], report[f"{key}_ci"][n - 1]) if n <= len(rewards) else (None, None)


def over_seeds(figures: list[Figure]) -> str:
    """Student's interval; or if there is only one run, its own."""
    known = [(mean, interval) for mean, interval in figures if mean is not None]
    return cell(*(known[0] if len(known) == 1 else estimate([(mean, 1.0) for mean, _ in known], exact=False)), ".3f")


def difference(own: list[Figure], control: list[Figure]) -> str:
    """Seed by seed. A lone run is set against each seed, with no interval if it has an error of its own."""
    pairs = zip(*((cycle(own), control) if len(own) == 1 else (own, cycle(control))), strict=False)
    mean, interval = estimate(
        [(a - b, 1.0) for (a, _), (b, _) in pairs if a is not None and b is not None], exact=False
    )
    lone = [side[0][1] for side in (own, control) if len(side) == 1]
    return cell(mean, None if any(ends and ends[0] < ends[1] for ends in lone) else interval, "+.3f")


def unlike(measure: str, own: Test, control: Test) -> list[str]:
    """What keeps two variants' figures from being compared."""
    irrelevant = ["pool" if measure.startswith("held_out") else "held-out pool"]
    irrelevant += ["--stop-at-success"] if measure.endswith("pass") else []  # Pass@k is the same either way
    return [name for name in own if own[name] != control[name] and name not in irrelevant and measure != "minutes"]


def table(reports: dict[str, list[Report | None]], measures: Sequence[str], tests: Sequence[Test]) -> str:
    """In Markdown. A run that has not finished is None. `tests` are what each variant was measured on."""
    # If a success ends a meta-episode, only those who failed play the last episode, so its reward compares nothing.
    stops = any(report and report.get("stop_at_success") for own in reports.values() for report in own)
    columns = {"variant": [printable(name).replace("|", "\\|") for name in reports]}
    columns["seeds"] = [str(sum(map(bool, own))) for own in reports.values()]
    for name in measures or (USUAL_WITH_STOPS if stops else USUAL):
        control, *others = every = [[figure(name, report) for report in own] for own in reports.values()]
        if any(mean is not None for own in every for mean, _ in own):
            columns[name] = list(map(over_seeds, every))
            if others and "difference" not in columns:
                columns["difference"] = [""]
                for own, test in zip(others, tests[1:], strict=True):
                    reasons = " and ".join(unlike(name, test, tests[0]))
                    columns["difference"].append(f"none: another {reasons}" if reasons else difference(own, control))
    rows = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
