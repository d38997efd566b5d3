"""One page about a run, or comparing several: `python report.py RUN [RUN ...]`.

The page is one file with no scripts, and opens offline. Only the run's logs are read, so it may still be training.
"""

from __future__ import annotations

import base64
import html
import importlib.util
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

import cli
import records
import runs
from errors import one_line, printable, require
from intervals import cell, estimate
from records import Record, Variants

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 1060px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin: 2em 0 0 } h3 { font-size: 1em }
p { color: #555; margin: .3em 0 .7em } img { max-width: 100% } summary { cursor: pointer; color: #555 }
div { overflow-x: auto } table { border-collapse: collapse; margin: .5em 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .2em 1.2em .2em 0; border-bottom: 1px solid #e5e5e5 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0; font-size: 13px }
mark { background: #ffe9a8 } mark.reflection { background: #cfe6ff }
"""
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"  # the page may load and run nothing
SHOWN = 600  # characters at the end of a prompt


@dataclass(frozen=True)
class ReportArgs:
    """Write report.html. Runs that differ only in their seed are drawn as one line with a band."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders, or folders of them such as a sweep's."""
    out: Path | None = None
    """The file to write. By default report.html, in the folder if one is given and else here."""


def available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def text(value: object) -> str:
    """All that a model or a user wrote goes through here."""
    return html.escape(printable(str(value), keep="\n"))


def table(head: Sequence[object], rows: Iterable[Sequence[str]]) -> str:
    """The rows are HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{x}</td>" for x in row) + "</tr>" for row in rows)
    return "<div><table><tr>" + "".join(f"<th>{text(x)}</th>" for x in head) + f"</tr>{body}</table></div>"


def section(title: str, note: str, svg: bytes | None = None) -> str:
    image = f'<img alt="{title}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">' if svg else ""
    return f"<h2>{title}</h2><p>{text(note)}</p>{image}"


def comparable(variants: Variants) -> str:
    """If a success ends a meta-episode, only those who failed play the last episode, so its reward compares nothing."""
    return "pass_at" if any(seeds[0].args.stop_at_success for seeds in variants.values()) else "reward_by_episode"


def overview(variants: Variants) -> str:
    rows, key = [], comparable(variants)
    for label, seeds in variants.items():
        steps = sorted({len(run.metrics) for run in seeds})
        late = [run.mean_rewards(late=True)[-1] for run in seeds]
        minutes = fmean(sum(row["seconds"] for row in run.metrics) for run in seeds) / 60
        progress = f"{' to '.join(map(str, dict.fromkeys([steps[0], steps[-1]])))} of {seeds[0].args.steps}"
        measured = [run.evaluation[key][-1] for run in seeds if run.evaluation and not run.stale]
        rows.append([text(label), str(len(seeds)), progress, f"{minutes:.1f}", *map(over_seeds, (late, measured))])
    evaluated = "Pass@k, evaluated" if key == "pass_at" else "last episode, evaluated"
    return table(["settings", "seeds", "steps", "minutes", "last episode, late in training", evaluated], rows)


def over_seeds(values: list[float | None]) -> str:
    return cell(*estimate([(x, 1.0) for x in values if x is not None], exact=False), "+.3f")


def opponents_table(variants: Variants) -> str:
    """For one run, each episode with its interval. For several, the last episode over seeds."""
    every = [run for seeds in variants.values() for run in seeds]
    names = dict.fromkeys(name for run in every for name in run.evaluated())
    if len(every) > 1:
        key, columns = comparable(variants), []
        for seeds in variants.values():
            parts = [run.evaluated() for run in seeds]
            columns.append([over_seeds([own[name][key][-1] for own in parts if name in own]) for name in names])
        rows = [[text(name), *row] for name, *row in zip(names, *columns, strict=True)]
        return table(["Pass@k" if key == "pass_at" else "last episode", *variants], rows)
    rows = []
    for name, part in every[0].evaluated().items():
        rewards = zip(part["reward_by_episode"], part["reward_by_episode_ci"], strict=True)
        passed = cell(part["pass_at"][-1], part["pass_at_ci"][-1], ".0%")
        rows.append([text(name), *(cell(*pair, "+.3f") for pair in rewards), passed])
    count = len(every[0].evaluation["pass_at"])
    return table(["", *(f"episode {n + 1}" for n in range(count)), f"Pass@{count}"], rows)


def transcript(meta: dict[str, Any]) -> str:
    rows = []
    for turn in meta["turns"]:
        prompt = turn["prompt"][max(turn["prompt"].find("\n1.") + 1, len(turn["prompt"]) - SHOWN) :]
        reply = f'<mark class="{text(turn["kind"])}">{text(turn["reply"])}</mark>'
        kind = turn["kind"] + " (invalid)" * (not turn["valid"])
        rows.append(
            [
                text(turn["episode"] + 1),
                text(kind),
                f"<pre>{text(prompt)}{reply}</pre>",
                f"{turn['advantage'] or 0:+.2f}",
            ]
        )
    rewards = ", ".join(f"{reward:+g}" for reward in meta["rewards"])
    title = f"Step {meta['step']}, against {meta['opponent']}. Rewards: {rewards}"
    first = f"<details><summary>The whole first prompt</summary><pre>{text(meta['turns'][0]['prompt'])}</pre></details>"
    return f"<h3>{text(title)}</h3>{first}" + table(
        ["episode", "turn", "end of the prompt, and the reply", "advantage"], rows
    )


def body(variants: Variants) -> Iterator[str]:
    import charts

    every: list[Record] = [run for seeds in variants.values() for run in seeds]
    bands = " A band spans the seeds." if len(every) > len(variants) else ""
    yield overview(variants)
    if any(run.args.stop_at_success for run in every):
        yield "<p>A success ends a meta-episode here, so later episodes' rewards are of those who failed before.</p>"
    if fade := max(run.args.fade_steps for run in every):
        yield f"<p>Until step {fade}, a falling share of training sees the history in place of its reflections.</p>"
    if any(run.args.switch_at for run in every):
        yield "<p>Opponents switch within a meta-episode, which is listed under the one that it began with.</p>"
    if any(run.metrics for run in every):
        note = "Sampled play, smoothed. Above the memoryless yardstick, the agent provably uses its earlier episodes."
        yield section(
            "Reward over training",
            (note if every[0].yardsticks else "Sampled play, smoothed.") + bands,
            charts.rewards(variants),
        )
    note = "A rising line is adaptation: later episodes gain from earlier ones."
    yield section("Within a meta-episode", note + bands, charts.within(variants))
    note = "The last episode against each opponent or class of tasks, over training."
    yield section("Opponents", note, charts.opponents(variants))
    if evaluated := [run for run in every if run.evaluation]:
        stale = [run for run in evaluated if run.stale]
        note = "The last one, by training or by eval.py. Brackets are 95% intervals."
        note += f" It dates from step {stale[0].evaluation['step']}, and training has gone on since." if stale else ""
        yield section("Evaluation", note) + opponents_table(variants)
    if any(run.metrics for run in every):
        yield section("Training health", "docs/runs.md says what a bad value means." + bands, charts.health(variants))
    for label, (run, *_) in variants.items():
        if any("parents" in row for row in run.metrics):
            note = (
                f"{label}, seed {run.args.seed}. An arrow leads from a learner that was replaced to the one it copied."
            )
            yield section("Learners", note, charts.lineage(run))
    yield section(
        "Transcripts", "Drawn at random in the first, the middle and the last step. The model wrote what is marked."
    )
    for label, (run, *_) in variants.items():
        name, shown = text(f"{label}, seed {run.args.seed}"), "".join(map(transcript, run.transcripts))
        yield f"<details{' open' * (len(variants) == 1)}><summary>{name}</summary>{shown}</details>"
    settings = {label: vars(seeds[0].args) for label, seeds in variants.items()}
    rows = [
        [name, *(text(json.dumps(own[name], default=str)) for own in settings.values())] for name in vars(every[0].args)
    ]
    yield f"<h2>Settings</h2><details><summary>Every flag</summary>{table(['', *settings], rows)}</details>"


def write(folders: Sequence[Path], out: Path | None = None) -> Path:
    out = out or (folders[0] if len(folders) == 1 else Path()) / "report.html"
    variants, title = records.read(folders), text(", ".join(folder.resolve().name for folder in folders))
    require(
        out.suffix in (".html", ".htm") and out.parent.is_dir(),
        f"--out {out} must be an .html file in a folder that exists",
    )
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>{''.join(body(variants))}</html>"
    )
    runs.replace(out, lambda draft: draft.write_text(page, "utf-8", "replace"))
    return out


def main() -> None:
    with one_line():
        with cli.box_as_line():
            args = tyro.cli(ReportArgs)
        require(args.runs, "give at least one run folder")
        require(available(), 'a report needs matplotlib: pip install ".[report]"')
        print(printable(f"The report is {write(args.runs, args.out)}"))


if __name__ == "__main__":
    main()
