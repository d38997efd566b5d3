"""Run variants over seeds and compare them: `python sweep.py --vary returns differential final -- --model tiny`.

Run it again to go on: finished runs are skipped, and a stopped one resumes. A process claims a run
by locking its folder, so any number can work on one sweep.
"""

from __future__ import annotations

import multiprocessing
import re
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

import cli
import comparison
import eval as evaluation
import plan
import runs
import train
from config import Resolved
from errors import UserError, one_line, printable, require
from plan import Experiment, Run
from runner import signals

if TYPE_CHECKING:
    from multiprocessing.synchronize import Event

Report = dict[str, Any]
Jobs = list[tuple[Run, Experiment]]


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


def finished(run: Run) -> dict[str, Report]:
    """Its evaluations from the end of training."""
    reports = runs.read_evaluations(run.folder)
    return {flags: report for flags, report in reports.items() if report.get("step") == run.args.steps}


def result(run: Run, experiment: Experiment) -> Report | None:
    return finished(run).get(evaluation.conditions(plan.eval_flags(experiment.eval)))


def for_table(run: Run, experiment: Experiment) -> Report | None:
    report = result(run, experiment)
    if report and "minutes" in experiment.measures:
        report["minutes"] = runs.minutes(runs.read_log(run.folder / "metrics.jsonl"))
    return report


def finish(run: Run, experiment: Experiment) -> None:
    if not finished(run):
        train.train(Resolved(replace(run.args, resume=run.folder), {}, set()), quiet=True)
    if not result(run, experiment):
        evaluation.run({"device": run.args.device} | plan.eval_flags(experiment.eval) | {"run": run.folder})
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
        with signals.as_ctrl_c():
            work(jobs, workers, stop)
    except KeyboardInterrupt:
        for process in helpers:
            process.terminate()  # each saves its run, as at Ctrl-C
        with suppress(OSError):  # the terminal may be gone
            print("Stopped. Run the same command to go on.", file=sys.stderr)
        raise
    finally:
        stop.set()
        for process in helpers:
            process.join()


def main() -> None:
    with one_line():
        split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
        with plan.at("before --, where sweep.py's own flags go"):
            args, flags = SweepArgs(**cli.given(SweepArgs, sys.argv[1:split])), sys.argv[split + 1 :]
        require((args.plan is None) == (len(args.vary) > 1), "give either --plan FILE or --vary FLAG VALUE ...")
        cli.check_range(args, "seeds", 1, plan.MOST_SEEDS)
        cli.check_range(args, "jobs", 1, 256)
        experiments = plan.read(args.plan) if args.plan else plan.varying(args.vary[0], args.vary[1:])
        for name, each in experiments.items():
            experiments[name] = replace(each, flags=f"{each.flags} {shlex.join(flags)}", seeds=args.seeds or each.seeds)
            for what in each.measures:
                require(re.fullmatch(comparison.MEASURES, what), f"{name}: {what} is no measure; see docs/sweeps.md")
        for name in set(args.only) - experiments.keys():
            raise UserError(f"--only {name}: the plan has {', '.join(experiments)}")
        out = args.out or Path("runs", f"sweep-{plan.slug(args.plan.stem if args.plan else args.vary[0])}")
        tables = {name: x for name, x in plan.lay_out(experiments, out).items() if name in (args.only or experiments)}

        jobs = [(run, experiments[name]) for name in tables for own in tables[name].values() for run in own]
        todo = sorted((job for job in jobs if not result(*job)), key=lambda job: job[0].args.seed)
        print(f"{len(jobs) - len(todo)} of {len(jobs)} results are in {printable(str(out))}", file=sys.stderr)
        if todo and args.train:
            plan.point_to_shared(tables, out)
            run_all(todo, min(args.jobs, len(todo)))
        for name, variants in tables.items():
            each = experiments[name]
            reports = {variant: [for_table(run, each) for run in own] for variant, own in variants.items()}
            tests = [own[0].test for own in variants.values()]
            print(f"## {printable(name)}\n\n{comparison.table(reports, each.measures, tests)}\n")
        print(f"For charts, give report.py {printable(str(out))}, or one experiment's folder in it", file=sys.stderr)


if __name__ == "__main__":
    main()
