"""The report's tables: of one run's evaluations, and of several runs side by side."""

import json
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from ..runner import cli, runs
from . import comparison, records
from .intervals import cell, estimate, shown_episodes
from .page import folded, section, table, text
from .records import Record, Variants
from .verdict import measure

Report = dict[str, Any]


def every_run(variants: Variants) -> list[Record]:
    return [run for seeds in variants.values() for run in seeds]


def over_seeds(values: list[float | None]) -> str:
    known = [(x, 1.0) for x in values if x is not None]
    count = f" ({len(known)} of {len(values)} seeds)" * (0 < len(known) < len(values))
    return cell(*estimate(known, exact=False), "+.3f") + count


def test_of(run: Record) -> object:
    """What its evaluation was of. Figures from different tests have no difference."""
    report, settings = run.evaluation, run.settings
    conditions = (
        settings.game,
        settings.play.deal,
        settings.tasks.seat,
        settings.tasks.switch_at,
        settings.tasks.weights,
    )
    return conditions, list(report["by_opponent"]), len(report["pass_at"]), report.get("temperature")


def difference(own: list[Record], control: list[Record], key: str) -> str:
    """From the first variant, paired by seed."""
    by_seed = [{run.settings.run.seed: run for run in side if run.evaluation} for side in (own, control)]
    pairs = [(run, by_seed[1][seed]) for seed, run in by_seed[0].items() if seed in by_seed[1]]
    if any(test_of(a) != test_of(b) for a, b in pairs):
        return "none: another test"
    if not pairs:
        return "none: no seed in common" if all(by_seed) else "-"
    sides = [
        [(run.evaluation[key][-1], run.evaluation[f"{key}_ci"][-1]) for run in side]
        for side in zip(*pairs, strict=True)
    ]
    return comparison.difference(*sides)


def overview(variants: Variants) -> str:
    every, rows = every_run(variants), []
    key, flags, control = measure(every), records.usual_flags(every), next(iter(variants.values()))
    for label, seeds in variants.items():
        measured = {run.settings.run.seed: run.evaluation[key][-1] if run.evaluation else None for run in seeds}
        each = "<br>".join(f"{seed}:&nbsp;{cell(value, None, '+.3f')}" for seed, value in measured.items())
        versus = [] if len(variants) == 1 else ["" if seeds is control else difference(seeds, control, key)]
        minutes = fmean(runs.minutes(run.metrics) for run in seeds)
        rows.append([text(label), over_seeds(list(measured.values())), *versus, each, f"{minutes:.1f}"])
    evaluated = ("Pass@k" if key == "pass_at" else "last episode") + (f" with {flags}" if flags else "")
    return table(["", evaluated, *["less the first, by seed"] * (len(variants) > 1), "each seed", "minutes"], rows)


def settings(variants: Variants, names: list[str]) -> str:
    """Each of these flags, in each variant."""
    values = [seeds[0].settings.flat() for seeds in variants.values()]
    rows = [[cli.flag(name), *(text(json.dumps(own[name], default=str)) for own in values)] for name in names]
    return table(["", *variants], rows)


def parts(report: Report) -> dict[str, Report]:
    """An evaluation's figures, for each member and for each whole."""

    def members(whole: Report, prefix: str) -> dict[str, Report]:
        suffix = ", then another" if report.get("switch_at") else ""
        return {f"{prefix}{name}{suffix}": own for name, own in whole["by_opponent"].items()}

    found = members(report, "") if report else {}
    found |= {"the whole pool": report} if len(found) > 1 else {}
    if unseen := report.get("held_out"):
        found |= members(unseen, "held out: ") | ({"all held out": unseen} if len(unseen["by_opponent"]) > 1 else {})
    return found


def by_episode(rows: dict[str, Report], stops: bool) -> str:
    """Of one run. With many episodes, the total stands for those that are left out."""
    count = len(next(iter(rows.values()))["pass_at"])
    shown, key = shown_episodes(count), "pass_at" if stops else "reward_by_episode"
    columns = {
        f"Pass@{n + 1}" if stops else f"episode {n + 1}": [
            cell(part[key][n], part[f"{key}_ci"][n], ".0%" if stops else "+.3f") for part in rows.values()
        ]
        for n in shown
    }
    if count > len(shown) and all("total" in part for part in rows.values()):
        columns["total"] = [cell(part["total"], part["total_ci"], "+.3f") for part in rows.values()]
    if heading := best_column(rows, stops):
        columns[heading] = [cell(part.get("best"), None, "+.3f") for part in rows.values()]
    return table(["", *columns], zip(map(text, rows), *columns.values(), strict=True))


def best_column(rows: dict[str, Report], stops: bool) -> str:
    """The heading for each row's yardstick, if any has one."""
    if stops or not any("best" in part for part in rows.values()):
        return ""
    told = any("knowing" in part.get("yardsticks", ()) for part in rows.values())
    return "best if told the opponent" if told else "best possible"


def by_variant(columns: dict[str, list[dict[str, Report]]], key: str) -> str:
    """Of several runs: for each variant, each seed's rows."""
    names = dict.fromkeys(name for seeds in columns.values() for own in seeds for name in own)
    rows = [
        [
            text(name),
            *(over_seeds([own[name][key][-1] if name in own else None for own in seeds]) for seeds in columns.values()),
        ]
        for name in names
    ]
    return table(["Pass@k" if key == "pass_at" else "last episode", *columns], rows)


def with_intervals(heading: str, notes: list[str], content: str) -> str:
    return section(heading, *notes, "Brackets are 95% intervals." if "]</td>" in content else "") + content


def swapped(report: Report) -> dict[str, Report]:
    tests = {f"reflections {how}": report[how] for how in ("blanked", "swapped") if how in report}
    return {"its own reflections": report} | tests if tests else {}


def reflection_test(variants: Variants) -> str:
    every = every_run(variants)
    if not any(swapped(run.evaluation) for run in every):
        return ""
    note = "The same evaluation with each reflection blanked, and with one from another task in its place."
    if len(every) == 1:
        content = by_episode(swapped(every[0].evaluation), measure(every) == "pass_at")
    else:
        columns = {label: [swapped(run.evaluation) for run in seeds] for label, seeds in variants.items()}
        content = by_variant(columns, measure(every))
    return with_intervals(
        "Do the reflections matter?", [note, "If they carry the memory, later episodes fall."], content
    )


def evaluations(variants: Variants) -> Iterator[str]:
    """A table for each set of eval.py's flags. A lone run also shows those that training has since passed."""
    every = every_run(variants)
    alone = len(every) == 1
    for flags in sorted({flags for run in every for flags in run.evaluations if run.current(flags) or alone}):
        shown = [run.evaluations[flags] for run in every if run.current(flags) or alone]
        steps = sorted({report["step"] for report in shown})
        notes = [f"With {flags}." if flags else "", f"The weights are those of step {' or '.join(map(str, steps))}."]
        if alone:
            report = every[0].evaluations[flags]
            notes += ["" if every[0].current(flags) else f"The log goes on to step {len(every[0].metrics)}."]
            content = by_episode(parts(report), bool(report.get("stop_at_success")))
        else:
            columns = {label: [parts(run.current(flags)) for run in seeds] for label, seeds in variants.items()}
            content = by_variant(columns, measure(every))
        if "--env" not in flags and any(report.get("held_out") for report in shown):
            notes += ["Those held out were never trained on."]
        if alone and best_column(parts(report), bool(report.get("stop_at_success"))):
            notes += ["The last column is for the last episode, had it trained on that row alone."]
        yield with_intervals(f"By {every[0].member_word}", notes, content)


def lineage(run: Record) -> str:
    """Each scoring of the learners: who won, and who became a copy of whom."""
    rows = []
    for row in run.metrics:
        if "parents" in row:
            copies = [
                f"{child} became a copy of {parent}" for child, parent in enumerate(row["parents"]) if child != parent
            ]
            rows.append([str(row["step"]), str(row["validation"].index(max(row["validation"]))), "; ".join(copies)])
    content = table(["after step", "the leader", "replaced"], rows)
    return content if len(rows) <= 12 else folded(f"All {len(rows)} scorings", content)
