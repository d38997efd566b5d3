"""Run variants over seeds and compare them: `python sweep.py --vary returns differential final -- --model tiny`.

Run it again to go on: finished runs are skipped, and a stopped one resumes. A process claims a run
by locking its folder, so any number can work on one sweep.
"""

from __future__ import annotations

import json
import multiprocessing
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

import cli
import eval as evaluation
import plan
import runs
import train
from errors import UserError, one_line, printable, require
from intervals import cell, estimate
from plan import Experiment, Run

if TYPE_CHECKING:
    from multiprocessing.synchronize import Event

Report = dict[str, Any]
Jobs = list[tuple[Run, Experiment]]
MEASURES: dict[str, Callable[[Report], float | None]] = {  # and episode_1, episode_2 and so on
    "last": lambda report: report["reward_by_episode"][-1],
    "sum": lambda report: None if None in report["reward_by_episode"] else sum(report["reward_by_episode"]),
    "pass": lambda report: report["pass_at"][-1],
    "true": lambda report: report["true_reflections"],
    "minutes": lambda report: report["minutes"],
}


@dataclass(frozen=True)
class SweepArgs:
    """Train variants over seeds, and print means, intervals and differences. Flags after -- go to train.py."""

    plan: Path | None = None
    """A TOML file of experiments, such as experiments/evidence.toml."""
    vary: tuple[str, ...] = ()
    """In place of a plan: one of train.py's flags without its dashes, then its values (on and off, for a switch)."""
    only: tuple[str, ...] = ()
    """The experiments of the plan to run, if not all."""
    seeds: int | None = None
    """How many, from 0. By default, as the plan says, or 3."""
    out: Path | None = None
    """The folder of all the runs. By default, runs/sweep-NAME."""
    jobs: int = 1
    """Runs at a time, which split the cores between them. The tiny model is fastest with one for each core."""
    train: bool = True
    """With --no-train, only print the tables of what has finished."""


def measure(name: str, report: Report) -> float | None:
    if name in ("held_out", "blanked", "swapped"):
        return MEASURES["last"](report[name]) if name in report else None
    if number := re.fullmatch(r"episode_([1-9]\d*)", name):
        return dict(enumerate(report["reward_by_episode"], 1)).get(int(number[1]))
    return MEASURES[name](report)


def results(run: Run) -> dict[str, Report]:
    """A finished run's reports, by the flags that they were evaluated with. eval.json is not safe from eval.py."""
    file = run.folder / "sweep.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def finish(run: Run, experiment: Experiment) -> None:
    if not results(run):
        train.train(replace(run.args, resume=run.folder), quiet=True)
    if experiment.eval not in results(run):
        report = evaluation.run({"device": run.args.device} | plan.eval_flags(experiment) | {"run": run.folder})
        report["minutes"] = sum(row["seconds"] for row in runs.read_log(run.folder / "metrics.jsonl")) / 60
        runs.write_json(run.folder / "sweep.json", results(run) | {experiment.eval: report})
        print(f"finished {printable(str(run.folder))}", file=sys.stderr, flush=True)


def work(jobs: Jobs, workers: int, stop: Event) -> None:
    """Take each run that nobody has. Then the main process waits for the rest, or takes over if they were dropped."""
    import torch

    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    parent = multiprocessing.parent_process()
    for timeout in (0,) if parent else (0, -1):
        for run, experiment in jobs:
            if stop.is_set() or (parent and not parent.is_alive()):
                return
            run.folder.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout), FileLock(run.folder / ".sweep.lock", timeout=timeout):
                finish(run, experiment)


def helper(jobs: Jobs, workers: int, stop: Event) -> None:
    with suppress(KeyboardInterrupt, UserError):  # the main process will meet the same error, and report it once
        work(jobs, workers, stop)


def run_all(jobs: Jobs, workers: int) -> None:
    context = multiprocessing.get_context("spawn")
    stop = context.Event()
    helpers = [context.Process(target=helper, args=(jobs, workers, stop)) for _ in range(workers - 1)]
    for process in helpers:
        process.start()
    try:
        work(jobs, workers, stop)
    except KeyboardInterrupt:
        print("Stopped. Run the same command to go on.", file=sys.stderr)
        raise
    finally:
        stop.set()
        for process in helpers:
            process.join()


def table(variants: dict[str, list[Run]], experiment: Experiment) -> str:
    """Means over seeds with Student's 95% intervals. A difference pairs each seed with the first variant's."""

    def over_seeds(values: list[float | None]) -> str:
        return cell(*estimate([(x, 1.0) for x in values if x is not None], exact=False), ".3f")

    reports = {name: [results(run).get(experiment.eval) for run in own] for name, own in variants.items()}
    values = {
        what: {name: [measure(what, report) if report else None for report in own] for name, own in reports.items()}
        for what in experiment.measures
    }
    columns = {"variant": [printable(name).replace("|", "\\|") for name in variants]}
    columns["seeds"] = [str(sum(map(bool, own))) for own in reports.values()]
    for what, by_variant in values.items():
        if all(x is None for own in by_variant.values() for x in own):
            continue
        columns[what] = [over_seeds(own) for own in by_variant.values()]
        control, *others = by_variant.values()
        if "difference" not in columns and others:
            pairs = [zip(cycle(own), control) if len(own) == 1 else zip(own, cycle(control)) for own in others]
            gaps = [[a - b for a, b in own if a is not None and b is not None] for own in pairs]
            columns["difference"] = ["", *(over_seeds(list(own)) for own in gaps)]
    rows = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def main() -> None:
    with one_line():
        split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
        args, flags = SweepArgs(**cli.given(SweepArgs, sys.argv[1:split])), sys.argv[split + 1 :]
        require((args.plan is None) == (len(args.vary) > 1), "give either --plan FILE or --vary FLAG VALUE ...")
        cli.check_range(args, "seeds jobs", 1)
        experiments = plan.read(args.plan) if args.plan else plan.varying(args.vary[0], args.vary[1:])
        for name, each in experiments.items():
            experiments[name] = replace(each, flags=f"{each.flags} {shlex.join(flags)}", seeds=args.seeds or each.seeds)
            for what in each.measures:
                known = what in (*MEASURES, "held_out", "blanked", "swapped") or re.fullmatch(r"episode_[1-9]\d*", what)
                require(known, f"{name}: {what} is no measure; see docs/sweeps.md")
        for name in set(args.only) - experiments.keys():
            raise UserError(f"--only {name}: the plan has {', '.join(experiments)}")
        out = args.out or Path("runs", f"sweep-{plan.slug(args.plan.stem if args.plan else args.vary[0])}")
        tables = {name: x for name, x in plan.lay_out(experiments, out).items() if name in (args.only or experiments)}

        jobs = [(run, experiments[name]) for name in tables for own in tables[name].values() for run in own]
        todo = sorted((job for job in jobs if job[1].eval not in results(job[0])), key=lambda job: job[0].args.seed)
        print(f"{len(jobs) - len(todo)} of {len(jobs)} results are in {printable(str(out))}", file=sys.stderr)
        if todo and args.train:
            run_all(todo, min(args.jobs, len(todo)))
        print("\n\n".join(f"## {printable(name)}\n\n{table(tables[name], experiments[name])}" for name in tables))


if __name__ == "__main__":
    main()
