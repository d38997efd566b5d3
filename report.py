"""One page about a run, or comparing several: `python report.py RUN [RUN ...]`.

The page is one file with no scripts, and opens offline. Only the run's logs are read, so it may still be training.
"""

import importlib.util
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

if __name__ == "__main__":  # go on as part of the package, where the imports below work
    runpy.run_path(str(Path(__file__).resolve().with_name("__main__.py")), {"SCRIPT": sys.argv[0]}, "__main__")

from .analysis import page, records, stories, tables, verdict
from .analysis.page import text
from .analysis.records import Variants
from .errors import printable, require
from .runner import runs
from .runner.arguments import ReportFlags


def available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def opening(variants: Variants) -> Iterator[str]:
    """The result in words; and of several runs, how they differ."""
    every = tables.every_run(variants)
    for label, seeds in list(variants.items())[:3]:
        name = f"<b>{text(label)}.</b> " if len(variants) > 1 else ""
        yield f'<p class="result">{name}{text(" ".join(verdict.result(seeds)))}</p>'
    whose = f"In {next(iter(variants))}: " if len(variants) > 1 else ""
    yield f"<p>{text(whose + ' '.join(verdict.terms(every[0])))}</p>"
    for unknown in dict.fromkeys(runs.named(run.unknown) for run in every if run.unknown):
        yield f"<p>Trained with settings that this nanomage lacks: {text(unknown)}.</p>"
    if len(every) > 1:
        yield tables.with_intervals("Side by side", ["The mean over seeds, in evaluation."], tables.overview(variants))
    if differing := records.differing([records.essence(seeds[0].settings) for seeds in variants.values()]):
        yield "<h3>The flags that differ</h3>" + tables.settings(variants, differing)


def at_work(variants: Variants) -> Iterator[str]:
    for label, (run, *others) in variants.items():
        shown = "".join([*stories.before_and_after(run), *stories.commonest(run), *stories.rewarded(run)])
        if len(variants) == 1 and not others:
            yield shown
        elif shown:
            yield page.folded(f"The agent at work: {label}, seed {run.settings.run.seed}", shown)


def over_training(variants: Variants) -> Iterator[str]:
    from .analysis import charts

    every = tables.every_run(variants)
    bands = "A band spans the seeds." if len(every) > len(variants) else ""
    teams = any(run.settings.team.learners > 1 for run in every)
    leader = "With several learners, a curve follows the leader, and so changes learner where Learners says." * teams
    sampled = "Training samples its moves, so it scores below a greedy evaluation. The curves are smoothed."
    yield page.drawn(charts.rewards(variants), "Reward over training", sampled, leader, bands)
    rising = "A rising line is adaptation: later episodes gain from earlier ones."
    yield page.drawn(charts.within(variants), "Within a meta-episode", rising, bands)
    switch = min((run.settings.tasks.switch_at for run in every if run.settings.tasks.switch_at), default=0)
    n = min(switch - 2, *(run.settings.play.episodes - 1 for run in every)) if switch else -1
    which = f"Episode {n + 1}, before any switch." if switch else "The last episode."
    yield page.drawn(charts.opponents(variants, n), f"Each {every[0].member_word} over training", which, bands)
    yield page.drawn(charts.health(variants), "Training health", "docs/runs.md says what a bad value means.", bands)
    for label, (run, *_) in variants.items():
        if any("parents" in row for row in run.metrics):
            note = f"{label}, seed {run.settings.run.seed}. Learner 0 leads until the first scoring."
            yield page.drawn(charts.learners(run), "Learners", note) + tables.lineage(run)


def body(variants: Variants) -> Iterator[str]:
    yield from opening(variants)
    yield from at_work(variants)
    yield tables.reflection_test(variants)
    yield from tables.evaluations(variants)
    yield from over_training(variants)
    every_flag = list(tables.every_run(variants)[0].settings.flat())
    yield "<h2>Settings</h2>" + page.folded("Every flag", tables.settings(variants, every_flag))


def write(folders: Sequence[Path], out: Path | None = None) -> Path:
    out = out or (folders[0] if len(folders) == 1 else Path()) / "report.html"
    variants, title = records.read(folders), ", ".join(folder.resolve().name for folder in folders)
    require(
        out.suffix in (".html", ".htm") and out.parent.is_dir() and not out.is_dir(),
        f"--out {out} must be an .html file in a folder that exists",
    )
    from .analysis.charts import styled

    with styled():
        html = page.whole(title, "".join(body(variants)))
    runs.replace(out, lambda draft: draft.write_text(html, "utf-8", "replace"))
    return out


def main(asked: ReportFlags) -> None:
    require(asked.runs, "give at least one run folder")
    require(available(), 'a report needs matplotlib: pip install ".[report]"')
    print(printable(f"The report is {write(asked.runs, asked.out)}"))
