"""Reading runs for a report, and grouping those that differ only in their seed. No user's game file is run."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from .. import config, population
from ..config import INCIDENTAL, Settings
from ..errors import note
from ..runner import cli, formats, loading, opponents, runs


class Record:
    def __init__(self, folder: Path) -> None:
        settings, self.unknown = runs.read_settings(folder)
        self.folder, self.settings = folder, config.as_played(Settings.of(settings))
        self.metrics: list[dict[str, Any]] = runs.read_log(folder / "metrics.jsonl")
        for row in self.metrics:
            formats.check_metrics(row, folder / "metrics.jsonl", self.settings.play.episodes)
        lines = runs.whole_lines(log := folder / "transcripts.jsonl")
        self.transcript = runs.parsed(lines[len(lines) // 2], log) if lines else {}  # from the middle of training
        if lines:
            formats.check(
                self.transcript, log, step=int, opponent=str, logs=list[str], rewards=list[float], turns=list[dict]
            )
        if self.unknown:
            note(f"this nanomage lacks {runs.named(self.unknown)}, which {folder} has")
        self.evaluations = runs.read_evaluations(folder)
        self.untrained = runs.untrained_evaluation(folder)
        self.evaluation: dict[str, Any] = {}  # the one to compare, which `read` picks

    def current(self, flags: str) -> dict[str, Any]:
        """Its evaluation under these flags of eval.py's, unless training has gone on since."""
        report = self.evaluations.get(flags, {})
        return report if report.get("step") == len(self.metrics) else {}

    @property
    def unit(self) -> str:
        return next((report["unit"] for report in self.evaluations.values()), "reward")

    @property
    def game(self) -> str:
        return loading.label(self.settings.game.env)

    @property
    def is_mix(self) -> bool:
        return loading.is_mix(self.settings.game.env)

    @property
    def reflects(self) -> bool:
        return bool(self.transcript.get("lessons") or self.evaluations.get("", {}).get("reflections"))

    @property
    def has_opponents(self) -> bool:
        if self.settings.game.env in loading.built_in():
            return loading.definitions(self.settings.game.env).get("SEATS", 1) > 1
        return any(report.get("seats", len(report.get("by_seat", ()))) > 1 for report in self.evaluations.values())

    @property
    def member_word(self) -> str:
        return "opponent" if self.has_opponents else "class of task"

    def mean_rewards(self, late: bool) -> list[float | None]:
        """Of each episode, over the first or the last tenth of training so far."""
        count = max(1, len(self.metrics) // 10)
        rows = [row["reward_by_episode"] for row in (self.metrics[-count:] if late else self.metrics[:count])]
        played = [[row[n] for row in rows if row[n] is not None] for n in range(self.settings.play.episodes)]
        return [fmean(rewards) if rewards else None for rewards in played]

    @cached_property
    def yardsticks(self) -> dict[str, float]:
        """Of the pool as it was trained on."""
        settings = self.settings
        if settings.game.env not in loading.built_in():
            trained = {name for row in self.metrics for name in row["reward_by_opponent"]}
            plain = self.evaluations.get("")
            return plain["yardsticks"] if plain and plain["by_opponent"].keys() == trained else {}
        if "yardsticks" not in loading.definitions(settings.game.env):
            return {}
        game = loading.by_name(settings.game.env)
        return opponents.yardsticks(game, population.training_pool(game, settings.tasks), settings)


Variants = dict[str, list[Record]]  # each label's seeds


def find(folder: Path) -> list[Path]:
    """A run, or the runs beneath a folder."""
    if (folder / "config.json").exists():
        return [folder]
    shared = [file.parent / path for file in folder.rglob("shared.json") for path in json.loads(file.read_bytes())]
    inside = [*shared, *sorted(log.parent for log in folder.rglob("metrics.jsonl"))]
    return [run for run in inside if (run / "config.json").exists()] or [folder]


def read(folders: Sequence[Path]) -> Variants:
    every = list(map(Record, dict.fromkeys(run.resolve() for folder in folders for run in find(folder))))
    flags = usual_flags(every)
    alike: dict[tuple[Settings, str], list[Record]] = {}
    for record in every:
        record.evaluation = record.current(flags)
        alike.setdefault((essence(record.settings), runs.named(record.unknown)), []).append(record)
    groups = [(settings, seeds) for (settings, _), own in alike.items() for seeds in without_repeats(own)]
    return {label: seeds for label, (_, seeds) in zip(labels(groups), groups, strict=True)}


def essence(settings: Settings) -> Settings:
    """Without the seed, and what leaves the learning alone."""
    return settings.but(**{name: Settings.of({}).flat()[name] for name in ("seed", "out", *INCIDENTAL)})


def differing(variants: list[Settings]) -> list[str]:
    return [name for name in variants[0].flat() if len({settings.flat()[name] for settings in variants}) > 1]


def usual_flags(every: list[Record]) -> str:
    """Runs are compared under one set of eval.py's flags: that which most of them have, and if in doubt, none."""
    counts = Counter(flags for run in every for flags in run.evaluations if run.current(flags))
    return max(sorted(counts), key=counts.__getitem__, default="")


def without_repeats(alike: list[Record]) -> list[list[Record]]:
    """A seed that comes twice is a second experiment, as after an edit to the code. Folders tell them apart."""
    if len({run.settings.run.seed for run in alike}) == len(alike):
        return [alike]
    seen: Counter = Counter()
    groups: dict[tuple[Path, int], list[Record]] = {}
    for run in alike:
        seen[key := (run.folder.parent, run.settings.run.seed)] += 1
        groups.setdefault((run.folder.parent, seen[key]), []).append(run)
    return list(groups.values())


def labels(groups: list[tuple[Settings, list[Record]]]) -> list[str]:
    """The first way of naming that tells the variants apart: by a few of their flags, or by their folders."""

    def by_flags(names: Sequence[str]) -> list[str]:
        def shown(name: str, value: Any) -> str:
            return f"no {cli.flag(name)}" if value is None or value == () else cli.spelled({name: value})

        return [" ".join(shown(name, settings.flat()[name]) for name in names) for settings, _ in groups]

    names = differing([settings for settings, _ in groups])
    folders = [seeds[0].folder for _, seeds in groups]
    homes = [folder.parent if folder.name.startswith("seed-") else folder for folder in folders]  # a sweep's variants
    ways = [
        by_flags(names or ("env", "model", "memory")) if len(names) <= 3 else [],
        [home.name for home, folder in zip(homes, folders, strict=True) if home != folder],
        by_flags([name for name in names if name in ("env", "model", "preset", "memory", "style", "deal")]),
        *(["/".join(home.parts[-depth:]) for home in homes] for depth in (1, 2, 3)),
    ]
    return next((way for way in ways if len(set(way)) == len(groups)), list(map(str, folders)))
