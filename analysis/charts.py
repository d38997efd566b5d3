"""The report's charts. This is the only file that needs matplotlib."""

import io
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
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..errors import printable
from .intervals import shown_episodes
from .page import Chart
from .records import Record, Variants

HEALTH = """action_entropy reflection_entropy true_reflections valid_actions valid_reflections action_tokens
flat_groups grad_norm clipped logprob_gap kl trimmed_prompts skipped_updates seconds"""
POINTS = 150  # in a line over training
MOST_OPPONENTS = 12
LOOK: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 10, "font.family": "sans-serif"}
LOOK |= {"axes.spines.top": False, "axes.spines.right": False, "axes.formatter.useoffset": False}
styled = partial(matplotlib.rc_context, LOOK)  # for these charts alone, and not for a notebook's own
DASHES = {"-": "solid", "--": "dashed", ":": "dotted"}
Row = dict[str, Any]


def panel(xlabel: str, ylabel: str = "") -> Axes:
    """Margins are set by hand, since having matplotlib find them would take most of the report's time."""
    ax = Figure((3.3, 2.3)).add_axes((0.22 if ylabel else 0.17, 0.2, 0.74 if ylabel else 0.79, 0.75))
    ax.set(xlabel=xlabel, ylabel=printable(ylabel)[:20])
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    ax.yaxis.set_major_locator(MaxNLocator(4))
    return ax


def chart(panels: dict[str, Axes], same_scale: bool = False) -> Chart:
    """Of the panels that have a curve in them."""
    panels = {title: ax for title, ax in panels.items() if any(line.get_gid() == "curve" for line in ax.lines)}
    limits = [limit for ax in panels.values() for limit in ax.get_ylim()]
    result = Chart({}, {})
    for title, ax in panels.items():
        if same_scale:
            ax.set_ylim(min(limits), max(limits))
        for line in ax.lines:
            if not (label := str(line.get_label())).startswith("_child"):  # matplotlib's name for a line with none
                result.key[label] = to_hex(line.get_color()), DASHES[str(line.get_linestyle())]
        with warnings.catch_warnings(action="ignore"):  # about glyphs that the browser will supply
            ax.figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None}, transparent=True)  # type: ignore[union-attr]
        result.panels[title] = file.getvalue()
    return result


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
    marker = "o" if not smooth or len(x) < 3 else ""
    ax.plot(x, values.mean(1), label=label, gid="curve", linewidth=1.3, marker=marker, markersize=4, **look)
    if len(seeds) > 1:
        ax.fill_between(x, values.min(1), values.max(1), color=look["color"], alpha=0.15, linewidth=0)


def over_training(variants: Variants, value: Callable[[Row], float | None], ylabel: str = "") -> Axes:
    ax = panel("step", ylabel)
    for i, (label, seeds) in enumerate(variants.items()):
        draw(ax, [list(map(value, run.metrics)) for run in seeds], label * (len(variants) > 1), **style(i))
    return ax


def mark(ax: Axes, yardsticks: list[dict[str, float]]) -> None:
    """Each yardstick on which all the panel's curves agree, with its value."""
    for name, dashes in (("optimal", "--"), ("knowing", "--"), ("memoryless", ":")):
        values = {round(own[name], 9) if name in own else None for own in yardsticks}
        if len(values) == 1 and (y := values.pop()) is not None:
            ax.axhline(y, color="#666", linestyle=dashes, linewidth=1)
            x, side = (0.98, "right") if name == "memoryless" else (0.02, "left")  # where a rising curve is not
            ax.text(x, y, f"{name} {y:.3f}", color="#444", ha=side, va="bottom", transform=ax.get_yaxis_transform())
            ax.margins(y=0.12)


def in_training(variants: Variants) -> list[dict[str, float]]:
    """Their yardsticks. There are none if a success takes players out of the last episode."""
    return [{} if run.settings.play.stop_at_success else run.yardsticks for run, *_ in variants.values()]


def episode(n: int) -> Callable[[Row], float | None]:
    return lambda row: row["reward_by_episode"][n]


def rewards(variants: Variants) -> Chart:
    """One variant's episodes together; or for several, a panel for the first episode and one for the last."""
    (seeds, *others), yardsticks = variants.values(), in_training(variants)
    if others:
        first, last = (over_training(variants, episode(n), seeds[0].unit) for n in (0, -1))
        mark(first, [{name: x for name, x in own.items() if name == "memoryless"} for own in yardsticks])
        mark(last, yardsticks)
        return chart({"the first episode": first, "the last episode": last}, same_scale=True)
    ax = panel("step", seeds[0].unit)
    for i, n in enumerate(shown_episodes(seeds[0].settings.play.episodes)):
        draw(ax, [list(map(episode(n), run.metrics)) for run in seeds], f"episode {n + 1}", **style(i))
    mark(ax, yardsticks)
    return chart({"each episode's reward": ax})


def within(variants: Variants) -> Chart:
    def trained(run: Record, late: bool) -> Row:
        return {"reward_by_episode": run.mean_rewards(late), "yardsticks": run.yardsticks}

    sources: dict[str, Callable[[Record], Row]] = {
        "early in training": lambda run: trained(run, late=False),
        "late in training": lambda run: trained(run, late=True),
        "evaluation": lambda run: run.evaluation,
        "evaluation, held out": lambda run: run.evaluation.get("held_out", {}),
    }
    panels: dict[str, Axes] = {}
    for title, source in sources.items():
        ax, yardsticks = panels.setdefault(title, panel("episode")), []
        for i, (label, seeds) in enumerate(variants.items()):
            curves = [source(run).get("reward_by_episode", []) for run in seeds]
            if max(map(len, curves)) > 1:
                draw(ax, curves, label * (len(variants) > 1), smooth=False, **style(i))
                yardsticks += [{} if seeds[0].settings.play.stop_at_success else source(seeds[0]).get("yardsticks", {})]
        mark(ax, yardsticks)
    return chart(panels, same_scale=True)


def opponents(variants: Variants, n: int) -> Chart:
    """Episode n against those that were drawn most often."""
    rows = [row for seeds in variants.values() for run in seeds for row in run.metrics]
    counts = Counter(name for row in rows for name in row["reward_by_opponent"])

    def against(name: str) -> Callable[[Row], float | None]:
        return lambda row: row["reward_by_opponent"][name][n] if name in row["reward_by_opponent"] else None

    names = [name for name, _ in counts.most_common(MOST_OPPONENTS)] if len(counts) > 1 else []
    return chart({name: over_training(variants, against(name)) for name in names}, same_scale=True)


def health(variants: Variants) -> Chart:
    """A metric that never moves is left out."""
    rows = [row for seeds in variants.values() for run in seeds for row in run.metrics]
    names = [name for name in HEALTH.split() if len({row.get(name) for row in rows} - {None}) > 1 or name == "seconds"]
    return chart({name: over_training(variants, methodcaller("get", name)) for name in names})


def learners(run: Record) -> Chart:
    scores, budgets = panel("step"), panel("step")
    rounds = [row for row in run.metrics if "parents" in row]
    for i in range(run.settings.team.learners):
        steps, own = [row["step"] for row in rounds], [row["validation"][i] for row in rounds]
        scores.plot(steps, own, label=f"learner {i}", gid="curve", linewidth=1, marker=".", **style(i))
        explore = [row["learners"][i]["explore"] for row in run.metrics]
        budgets.plot([row["step"] for row in run.metrics], explore, gid="curve", drawstyle="steps-pre", **style(i))
    return chart({"validation score, before any is replaced": scores, "exploration budget (--explore)": budgets})
