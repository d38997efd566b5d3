"""One page about a run, or comparing several: `python report.py RUN [RUN ...]`.

The page is one file with no scripts, and opens offline. Only the run's logs are read, so it may still be training.
"""

import base64
import html
import importlib.util
import json
import runpy
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

if __name__ == "__main__":  # go on as part of the package, where the imports below work
    runpy.run_path(str(Path(__file__).resolve().with_name("__main__.py")), {"SCRIPT": sys.argv[0]}, "__main__")

from .analysis import records
from .analysis.intervals import cell, estimate
from .analysis.records import Record, Variants
from .errors import printable, require
from .runner import runs
from .runner.arguments import ReportFlags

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
    return (
        "pass_at" if any(seeds[0].settings.play.stop_at_success for seeds in variants.values()) else "reward_by_episode"
    )


def overview(variants: Variants, flags: str) -> str:
    rows, key = [], comparable(variants)
    for label, seeds in variants.items():
        steps = sorted({len(run.metrics) for run in seeds})
        late = [run.mean_rewards(late=True)[-1] for run in seeds]
        minutes = fmean(runs.minutes(run.metrics) for run in seeds)
        progress = f"{' to '.join(map(str, dict.fromkeys([steps[0], steps[-1]])))} of {seeds[0].settings.run.steps}"
        measured = [run.evaluation[key][-1] if run.evaluation else None for run in seeds]
        rows.append([text(label), str(len(seeds)), progress, f"{minutes:.1f}", *map(over_seeds, (late, measured))])
    evaluated = ("Pass@k" if key == "pass_at" else "last episode") + ", evaluated" + f" with {flags}" * bool(flags)
    return table(["settings", "seeds", "steps", "minutes", "last episode, late in training", evaluated], rows)


def over_seeds(values: list[float | None]) -> str:
    known = [(x, 1.0) for x in values if x is not None]
    count = f" ({len(known)} of {len(values)} seeds)" * (0 < len(known) < len(values))
    return cell(*estimate(known, exact=False), "+.3f") + count


def parts(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """An evaluation's figures, for each opponent and for each whole."""
    found = report["by_opponent"] | {"the whole pool": report} if report else {}
    found |= {f"reflections {how}": report[how] for how in ("blanked", "swapped") if how in report}
    if unseen := report.get("held_out"):
        found |= {f"held out: {name}": own for name, own in unseen["by_opponent"].items()} | {"all held out": unseen}
    return found


def episodes_table(report: dict[str, Any]) -> str:
    """Of one run: each episode with its interval."""
    rows = []
    for name, part in parts(report).items():
        rewards = zip(part["reward_by_episode"], part["reward_by_episode_ci"], strict=True)
        passed = cell(part["pass_at"][-1], part["pass_at_ci"][-1], ".0%")
        rows.append([text(name), *(cell(*pair, "+.3f") for pair in rewards), passed])
    count = len(report["pass_at"])
    return table(["", *(f"episode {n + 1}" for n in range(count)), f"Pass@{count}"], rows)


def seeds_table(variants: Variants, flags: str) -> str:
    """Of several runs: the last episode over seeds."""
    key, columns = comparable(variants), [[parts(run.current(flags)) for run in seeds] for seeds in variants.values()]
    rows = [
        [text(name), *(over_seeds([own[name][key][-1] if name in own else None for own in seeds]) for seeds in columns)]
        for name in dict.fromkeys(name for seeds in columns for own in seeds for name in own)
    ]
    return table(["Pass@k" if key == "pass_at" else "last episode", *variants], rows)


def evaluations(variants: Variants, every: list[Record]) -> Iterator[str]:
    """A table for each set of eval.py's flags. A lone run also shows those that training has since passed."""
    for flags in sorted({flags for run in every for flags in run.evaluations if run.current(flags) or len(every) == 1}):
        steps = sorted({run.evaluations[flags]["step"] for run in every if run.current(flags) or len(every) == 1})
        note = f"With {flags}." if flags else "As the run was set up."
        note += f" The weights are those of step {' or '.join(map(str, steps))}. Brackets are 95% intervals."
        if len(every) > 1:
            yield section("Evaluation", note) + seeds_table(variants, flags)
            continue
        report = every[0].evaluations[flags]
        if not every[0].current(flags):
            note += f" The log goes on to step {len(every[0].metrics)}."
        yield section("Evaluation", note) + episodes_table(report)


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
    first = "".join(
        f"<details><summary>The whole first prompt</summary><pre>{text(turn['prompt'])}</pre></details>"
        for turn in meta["turns"][:1]  # there are none if a thinking opponent forfeits each game before they begin
    )
    head = ["episode", "turn", "end of the prompt, and the reply", "advantage"]
    return f"<h3>{text(title)}</h3>{first}{table(head, rows)}"


def body(variants: Variants) -> Iterator[str]:
    from .analysis import charts

    every: list[Record] = [run for seeds in variants.values() for run in seeds]
    bands = " A band spans the seeds." if len(every) > len(variants) else ""
    yield overview(variants, records.usual_flags(every))
    for unknown in dict.fromkeys(runs.named(run.unknown) for run in every if run.unknown):
        yield f"<p>Trained with settings that this nanomage lacks: {text(unknown)}.</p>"
    if any(run.settings.play.stop_at_success for run in every):
        yield "<p>A success ends a meta-episode here, so later episodes' rewards are of those who failed before.</p>"
    if any(run.settings.tasks.switch_at for run in every):
        yield "<p>Opponents switch within a meta-episode, which is listed under the one that it began with.</p>"
    if any(run.metrics for run in every):
        note = "Sampled play, smoothed. Only an agent that uses its earlier episodes stays above the memoryless line."
        yield section(
            "Reward over training",
            (note if every[0].yardsticks else "Sampled play, smoothed.") + bands,
            charts.rewards(variants),
        )
    note = "A rising line is adaptation: later episodes gain from earlier ones."
    yield section("Within a meta-episode", note + bands, charts.within(variants))
    note = "The last episode against each opponent or class of tasks, over training."
    yield section("Opponents", note, charts.opponents(variants))
    yield from evaluations(variants, every)
    if any(run.metrics for run in every):
        yield section("Training health", "docs/runs.md says what a bad value means." + bands, charts.health(variants))
    for label, (run, *_) in variants.items():
        if any("parents" in row for row in run.metrics):
            note = (
                f"{label}, seed {run.settings.run.seed}. An arrow leads from a replaced learner to the one it copied."
            )
            yield section("Learners", note, charts.lineage(run))
    yield section(
        "Transcripts", "Drawn at random in the first, the middle and the last step. The model wrote what is marked."
    )
    for label, (run, *_) in variants.items():
        name, shown = text(f"{label}, seed {run.settings.run.seed}"), "".join(map(transcript, run.transcripts))
        yield f"<details{' open' * (len(variants) == 1)}><summary>{name}</summary>{shown}</details>"
    settings = {label: seeds[0].settings.flat() for label, seeds in variants.items()}
    rows = [
        [name, *(text(json.dumps(own[name], default=str)) for own in settings.values())]
        for name in every[0].settings.flat()
    ]
    yield f"<h2>Settings</h2><details><summary>Every flag</summary>{table(['', *settings], rows)}</details>"


def write(folders: Sequence[Path], out: Path | None = None) -> Path:
    out = out or (folders[0] if len(folders) == 1 else Path()) / "report.html"
    variants, title = records.read(folders), text(", ".join(folder.resolve().name for folder in folders))
    require(
        out.suffix in (".html", ".htm") and out.parent.is_dir() and not out.is_dir(),
        f"--out {out} must be an .html file in a folder that exists",
    )
    from .analysis.charts import styled

    with styled():
        content = "".join(body(variants))
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>{content}</html>"
    )
    runs.replace(out, lambda draft: draft.write_text(page, "utf-8", "replace"))
    return out


def main(asked: ReportFlags) -> None:
    require(asked.runs, "give at least one run folder")
    require(available(), 'a report needs matplotlib: pip install ".[report]"')
    print(printable(f"The report is {write(asked.runs, asked.out)}"))
