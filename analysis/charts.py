"""The report's figures, each returned as SVG. This is the only file that needs matplotlib."""

import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from operator import methodcaller
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..errors import printable
from .records import Record, Variants

HEALTH = """action_entropy reflection_entropy true_reflections valid_actions valid_reflections action_tokens
flat_groups grad_norm clipped logprob_gap kl trimmed_prompts skipped_updates seconds"""
POINTS = 150  # in a line over training
MOST_OPPONENTS = 12
LOOK: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9, "legend.frameon": False}
LOOK |= {"axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 9}
LOOK |= {"axes.formatter.useoffset": False, "axes.titley": 1.0}
styled = partial(matplotlib.rc_context, LOOK)  # for these charts alone, and not for a notebook's own


def panels(titles: Sequence[str], xlabel: str, height: float = 3.4, share: bool = False) -> tuple[Figure, list[Axes]]:
    """Margins are set in inches, since having matplotlib find them would take most of the report's time."""
    columns = min(len(titles), 4)
    rows = math.ceil(len(titles) / columns)
    figure, total = Figure((11, height * rows + 0.3)), height * rows + 0.3
    figure.subplots_adjust(0.06, 0.5 / total, 0.99, 1 - 0.3 / total, 0.22, 0.6 / (height - 0.6))
    axes: list[Axes] = []
    for i, title in enumerate(titles):
        axes.append(ax := figure.add_subplot(rows, columns, i + 1, sharey=axes[0] if share and axes else None))
        ax.set(title=short(title), xlabel=xlabel if i >= len(titles) - columns else "")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        ax.yaxis.set_major_locator(MaxNLocator(4))
    return figure, axes


def short(name: str) -> str:
    return printable(name if len(name) <= 60 else f"{name[:25]}...{name[-32:]}")


def svg(figure: Figure) -> bytes:
    """With one legend under all the panels."""
    entries = {label: line for ax in figure.axes for line, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    if entries:
        columns = max(1, min(6, 130 // (8 + max(map(len, entries)))))
        height, extra = figure.get_figheight(), 0.1 + 0.2 * math.ceil(len(entries) / columns)
        bottom, top = (
            (x * height + extra) / (height + extra) for x in (figure.subplotpars.bottom, figure.subplotpars.top)
        )
        figure.set_figheight(height + extra)
        figure.subplots_adjust(bottom=bottom, top=top)
        figure.legend(entries.values(), entries, loc="lower center", ncols=columns)
    with warnings.catch_warnings(action="ignore"):  # about glyphs that the browser will supply
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return file.getvalue()


def style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}


def draw(ax: Axes, seeds: Sequence[Sequence[float | None]], label: str, smooth: bool = True, **look: Any) -> None:
    """The mean of the seeds' values, which start at 1, and a band from the least to the most."""
    values = np.ma.masked_invalid(np.array(list(zip_longest(*seeds)), float).reshape(-1, len(seeds)))  # [x, seeds]
    x = np.arange(1, len(values) + 1)
    if not values.count():
        return
    if smooth:
        reach, x = len(values) // 28, np.unique(np.linspace(1, len(values), POINTS).round().astype(int))
        low, high = (x - 1 - reach).clip(min=0), (x + reach).clip(max=len(values))
        sums, counts = (np.pad(a.cumsum(0), ((1, 0), (0, 0))) for a in (values.filled(0), ~np.ma.getmaskarray(values)))
        values = np.ma.divide(sums[high] - sums[low], counts[high] - counts[low])
    x, values = x[values.count(1) > 0], values[values.count(1) > 0]
    ax.plot(
        x, values.mean(1), label=short(label), linewidth=1.3, marker="o" if not smooth or len(x) < 3 else "", **look
    )
    if len(seeds) > 1:
        ax.fill_between(x, values.min(1), values.max(1), color=look["color"], alpha=0.15, linewidth=0)


def over_training(ax: Axes, variants: Variants, value: Callable[[dict[str, Any]], float | None]) -> None:
    for i, (label, seeds) in enumerate(variants.items()):
        draw(ax, [list(map(value, run.metrics)) for run in seeds], label * (len(variants) > 1), **style(i))


def mark_yardsticks(ax: Axes, variants: Variants) -> None:
    """Those of the first variant with the most episodes, unless a success takes players out of the last one."""
    label = max(variants, key=lambda label: variants[label][0].settings.play.episodes)
    run = variants[label][0]
    alike = [seeds[0] for seeds in variants.values() if seeds[0].settings.play.episodes > 1]
    whose = "" if all(other.yardsticks == run.yardsticks for other in alike) else f" for {short(label)}"
    for name, dashes in (("optimal", "--"), ("memoryless", ":")):
        if (y := run.yardsticks.get(name)) is not None and not run.settings.play.stop_at_success:
            ax.axhline(y, color="#555", linestyle=dashes, linewidth=1, label=f"{name} {y:.3f}{whose}")


def rewards(variants: Variants) -> bytes:
    (first, *others), count = variants.values(), max(seeds[0].settings.play.episodes for seeds in variants.values())
    shown = sorted({round(i * (count - 1) / (3 if others else 5)) for i in range(4 if others else 6)})

    def episode(n: int) -> Callable[[dict[str, Any]], float | None]:
        return lambda row: dict(enumerate(row["reward_by_episode"])).get(n)

    figure, axes = panels([f"episode {n + 1}" for n in shown] if others else [""], "step", share=True)
    for i, n in enumerate(shown):
        if others:
            over_training(axes[i], variants, episode(n))
        else:
            draw(axes[0], [list(map(episode(n), run.metrics)) for run in first], f"episode {n + 1}", **style(i))
    for ax in axes:
        mark_yardsticks(ax, variants)
    axes[0].set_ylabel(short(first[0].unit))
    return svg(figure)


def within(variants: Variants) -> bytes:
    curves: dict[str, Callable[[Record], list[float | None]]] = {
        "first tenth of training": lambda run: run.mean_rewards(late=False),
        "last tenth so far": lambda run: run.mean_rewards(late=True),
        "evaluation": lambda run: run.evaluation.get("reward_by_episode", []),
        "evaluation, held out": lambda run: run.evaluation.get("held_out", {}).get("reward_by_episode", []),
    }
    figure, axes = panels(list(curves), "episode", 2.6, share=True)
    for ax, curve in zip(axes, curves.values(), strict=True):
        for i, (label, seeds) in enumerate(variants.items()):
            draw(ax, list(map(curve, seeds)), label * (len(variants) > 1), smooth=False, **style(i))
    for ax in axes[:2]:
        mark_yardsticks(ax, variants)
    return svg(figure)


def opponents(variants: Variants) -> bytes | None:
    """Those that were drawn most often."""
    rows = [row for seeds in variants.values() for run in seeds for row in run.metrics]
    names = [
        name
        for name, _ in Counter(name for row in rows for name in row["reward_by_opponent"]).most_common(MOST_OPPONENTS)
    ]
    if not names:
        return None
    figure, axes = panels([name[-30:] for name in names], "step", 2.0, share=True)
    for ax, name in zip(axes, names, strict=True):
        over_training(ax, variants, lambda row, name=name: row["reward_by_opponent"].get(name, [None])[-1])  # type: ignore[misc]
    return svg(figure)


def health(variants: Variants) -> bytes:
    """A metric that never moves is left out."""
    rows = [row for seeds in variants.values() for run in seeds for row in run.metrics]
    names = [name for name in HEALTH.split() if len({row.get(name) for row in rows} - {None}) > 1 or name == "seconds"]
    figure, axes = panels(names, "step", 2.0)
    for ax, name in zip(axes, names, strict=True):
        over_training(ax, variants, methodcaller("get", name))
    return svg(figure)


def lineage(run: Record) -> bytes:
    figure, (scores, budgets) = panels(["validation score", "exploration budget (--explore)"], "step")
    rounds = [row for row in run.metrics if "parents" in row]
    for i in range(run.settings.team.learners):
        steps, own = [row["step"] for row in rounds], [row["validation"][i] for row in rounds]
        scores.plot(steps, own, label=f"learner {i}", linewidth=1, marker=".", **style(i))
        budgets.plot(
            [row["step"] for row in run.metrics], [row["learners"][i]["explore"] for row in run.metrics], **style(i)
        )
        moves = [
            (row["step"], row["validation"][i], row["validation"][p]) for row in rounds if (p := row["parents"][i]) != i
        ]
        if moves:
            x, old, new = np.array(moves).T
            scores.quiver(
                x, old, 0 * x, new - old, angles="xy", scale_units="xy", scale=1, width=0.004, color=f"C{i % 10}"
            )
    return svg(figure)
