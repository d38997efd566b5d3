"""The centre of the report: the agent at work, in whole meta-episodes."""

from collections.abc import Iterator
from typing import Any

from ..errors import shortened
from .page import grid, section, table, text
from .records import Record

Outline = dict[str, Any]  # see `metrics.outline`
MOST_ROWS = 12


def marked(log: str, lesson: str) -> str:
    """The log, with each quote of the reflection marked where it first occurs."""
    found = [(log.find(quote), len(quote)) for quote in map(str.strip, lesson.split(" ...")) if quote and quote in log]
    parts, done = [], 0
    for start, length in sorted(found):
        start, stop = max(start, done), max(start + length, done)
        parts += [text(log[done:start]), f"<mark>{text(log[start:stop])}</mark>"]
        done = stop
    return "".join([*parts, text(log[done:])])


def judged(turn: dict[str, Any]) -> str:
    """A turn with its advantage."""
    value = round(turn["advantage"] or 0, 2) + 0.0
    reply = "the reflection" if turn["kind"] == "reflection" else shortened(turn["reply"], 80)
    verdict = "good" if value > 0 else "bad" if value < 0 else ""
    return f'{text(reply)}{"" if turn["valid"] else " (invalid)"}&nbsp;<b class="{verdict}">{value:+.2f}</b>'


def card(title: str, meta: Outline, advantages: bool = False) -> str:
    lines, lessons = [], dict(enumerate(meta.get("lessons", [])))
    for n, log in enumerate(meta["logs"]):
        lines.append(f'<div class="log">{n + 1}.{marked(log, lessons.get(n, ""))}</div>')
        if n in lessons:
            lines.append(f"<p>It tells itself: <q>{text(lessons[n].strip())}</q></p>")
        if advantages:
            lines.append(f"<p>{'; '.join(judged(turn) for turn in meta['turns'] if turn['episode'] == n)}</p>")
    return f'<div class="card"><h3>{text(title)}</h3>{"".join(lines)}</div>'


def task_of(meta: Outline, run: Record) -> str:
    if not run.has_opponents:
        return f"A task of the class {meta['opponent']}"
    switch = f", and {meta['successor']} from episode {run.settings.tasks.switch_at}" if "successor" in meta else ""
    seat = "" if run.is_mix else f", moving {('first', 'second')[meta['seat']]}"  # a mix may have one-player games
    return f"Against {meta['opponent']}{switch}{seat}"


def before_and_after(run: Record) -> Iterator[str]:
    reports = {
        report["step"]: report for report in (run.untrained, run.evaluations.get("", {})) if "examples" in report
    }
    if not reports:
        return
    marks = "What a reflection quotes is marked in its episode." if run.reflects else ""
    yield section("The agent at work", "These tasks were drawn at random, whatever happened in them.", marks)
    for metas in zip(*(report["examples"] for report in reports.values()), strict=False):
        titles = [f"After {step} steps" if step else "Before training" for step in reports]
        yield f"<h3>{text(task_of(metas[-1], run))}</h3>{grid(map(card, titles, metas))}"


def rewarded(run: Record) -> Iterator[str]:
    """The middle of training, when there is both something to reward and something to correct."""
    if not run.transcript:
        return
    group, size = run.transcript.get("group", [run.transcript]), run.settings.tasks.group_size
    yield section(
        "What was rewarded",
        f"In step {run.transcript['step']}, the agent played this task {size} times, and here are {len(group)}.",
        "Under each episode are its turns with their advantages: how much better things went from there than in the",
        "other plays. Training makes a turn likelier if that is above 0, and less likely if it is below.",
    )
    titles = [f"Rewards {', '.join(f'{round(reward, 2):+g}' for reward in meta['rewards'])}" for meta in group]
    if run.settings.tasks.mixed_groups:
        titles = [f"{task_of(meta, run)}. {title}" for meta, title in zip(group, titles, strict=True)]
    else:
        yield f"<h3>{text(task_of(group[0], run))}</h3>"
    yield grid(card(title, meta, advantages=True) for title, meta in zip(titles, group, strict=True))


def commonest(run: Record) -> Iterator[str]:
    if written := run.evaluation.get("reflections"):
        yield section("What it tells itself", "Its commonest reflections in evaluation, with their shares.")
        rows = [
            [text(name), "<br>".join(f"{share:.0%} <q>{text(shortened(lesson, 200))}</q>" for lesson, share in own)]
            for name, own in list(written.items())[:MOST_ROWS]
        ]
        yield table([run.member_word, "reflections"], rows)
