"""Reading runs for a report, and grouping those that differ only in their seed. No user's game file is run."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, mode
from typing import Any

import cli
import envs
import population
import runs
import train
from errors import UserError


class Record:
    def __init__(self, folder: Path) -> None:
        self.folder, self.args = folder, train.Args(**runs.read_settings(folder, train.Args))
        try:
            self.metrics: list[dict[str, Any]] = runs.read_log(folder / "metrics.jsonl")
            lines = runs.whole_lines(folder / "transcripts.jsonl")
            self.transcripts = [json.loads(lines[i]) for i in sorted({0, len(lines) // 2, len(lines) - 1}) if lines]
            file = folder / "eval.json"
            self.evaluation: dict[str, Any] = json.loads(file.read_bytes()) if file.exists() else {}
        except ValueError as error:
            raise UserError(f"a log in {folder} is not valid JSON: {error}") from error

    @property
    def stale(self) -> bool:
        """Whether training has gone on since its evaluation."""
        return self.evaluation.get("step", len(self.metrics)) != len(self.metrics)

    def mean_rewards(self, late: bool) -> list[float | None]:
        """Of each episode, over the first or the last tenth of training so far."""
        count = max(1, len(self.metrics) // 10)
        rows = [row["reward_by_episode"] for row in (self.metrics[-count:] if late else self.metrics[:count])]
        played = [[row[n] for row in rows if row[n] is not None] for n in range(self.args.episodes)]
        return [fmean(rewards) if rewards else None for rewards in played]

    def evaluated(self) -> dict[str, dict[str, Any]]:
        """The last evaluation's figures, for each opponent and for each whole."""
        report, unseen = self.evaluation, self.evaluation.get("held_out")
        parts = report["by_opponent"] | {"the whole pool": report} if report else {}
        parts |= {f"reflections {how}": report[how] for how in ("blanked", "swapped") if how in report}
        if unseen:
            parts |= {f"held out: {name}": own for name, own in unseen["by_opponent"].items()} | {
                "all held out": unseen
            }
        return parts

    @cached_property
    def yardsticks(self) -> dict[str, float]:
        """Of the pool as it was trained on. eval.json may be about another."""
        args = self.args
        if envs.is_file(args.env):
            trained = {name for row in self.metrics for name in row["reward_by_opponent"]}
            return (
                self.evaluation["yardsticks"]
                if self.evaluation.get("by_opponent", {}).keys() == trained != set()
                else {}
            )
        if "yardsticks" not in envs.definitions(args.env):
            return {}
        game = envs.load(args.env)
        return population.yardsticks(game, population.training(game, args), args)


Variants = dict[str, list[Record]]  # each label's seeds


def find(folder: Path) -> list[Path]:
    """A run, or the runs beneath a folder."""
    if (folder / "config.json").exists():
        return [folder]
    shared = [file.parent / path for file in folder.rglob("shared.json") for path in json.loads(file.read_bytes())]
    inside = [*shared, *sorted(log.parent for log in folder.rglob("metrics.jsonl"))]
    return [run for run in inside if (run / "config.json").exists()] or [folder]


def read(folders: Sequence[Path]) -> Variants:
    groups: dict[train.Args, list[Record]] = {}
    incidental = {name: getattr(train.Args, name) for name in ("seed", "out", *train.INCIDENTAL)}
    for record in map(Record, dict.fromkeys(run.resolve() for folder in folders for run in find(folder))):
        groups.setdefault(replace(record.args, **incidental), []).append(record)
    for seeds in groups.values():
        drop_odd_evaluations(seeds)
    return dict(zip(labels(groups), groups.values(), strict=True))


def drop_odd_evaluations(seeds: list[Record]) -> None:
    """A mean over seeds takes only evaluations that are up to date, and made in the way that most of them were."""

    def way(run: Record) -> tuple | None:
        report = run.evaluation
        return (
            (*report["by_opponent"], report["temperature"], len(report["pass_at"]))
            if report and not run.stale
            else None
        )

    usual = mode([way(run) for run in seeds if way(run)] or [()])
    for run in seeds if len(seeds) > 1 else ():
        run.evaluation = run.evaluation if way(run) == usual else {}


def labels(groups: dict[train.Args, list[Record]]) -> list[str]:
    """The first way of naming that tells the variants apart: by a few of their flags, or by their folders."""

    def by_flags(names: Sequence[str]) -> list[str]:
        def shown(value: Any) -> str:
            return " ".join(map(str, value)) or "none" if isinstance(value, tuple) else str(value)

        return [" ".join(f"{cli.flag(name)} {shown(getattr(args, name))}" for name in names) for args in groups]

    differing = [name for name in vars(next(iter(groups))) if len({getattr(args, name) for args in groups}) > 1]
    folders = [seeds[0].folder for seeds in groups.values()]
    ways = [
        by_flags(differing or ("env", "model", "memory")) if len(differing) <= 2 else [],
        [folder.parent.name for folder in folders if folder.name.startswith("seed-")],  # as a sweep names them
        by_flags([name for name in differing if name in ("env", "model", "preset", "memory", "style", "deal")]),
        [folder.name for folder in folders],
        ["/".join(folder.parts[-3:]) for folder in folders],
    ]
    return next((way for way in ways if len(set(way)) == len(groups)), list(map(str, folders)))
