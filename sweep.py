"""Run variants over seeds and compare them: `python sweep.py --vary returns differential final -- --model tiny`.

Run it again to go on: finished runs are skipped, and a stopped one resumes. A process claims a run
by locking its folder, so any number can work on one sweep.
"""

import multiprocessing
import re
import runpy
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

if __name__ == "__main__":  # go on as part of the package, where the imports below work
    runpy.run_path(str(Path(__file__).resolve().with_name("__main__.py")), {"SCRIPT": sys.argv[0]}, "__main__")

from .analysis import comparison, plan
from .analysis.plan import Experiment, Run
from .config import Resolved
from .errors import UserError, printable, require
from .runner import commands, runs, signals
from .runner.arguments import SweepFlags

Report = dict[str, Any]
Jobs = list[tuple[Run, Experiment]]


def finished(run: Run) -> dict[str, Report]:
    """Its evaluations from the end of training."""
    reports = runs.read_evaluations(run.folder)
    return {flags: report for flags, report in reports.items() if report.get("step") == run.settings.run.steps}


def result(run: Run, experiment: Experiment) -> Report | None:
    return finished(run).get(commands.conditions(plan.eval_flags(experiment.eval)))


def for_table(run: Run, experiment: Experiment) -> Report | None:
    report = result(run, experiment)
    if report and "minutes" in experiment.measures:
        report["minutes"] = runs.minutes(runs.read_log(run.folder / "metrics.jsonl"))
    return report


def finish(run: Run, experiment: Experiment) -> None:
    from . import eval as evaluation  # only now, since a table needs no torch
    from . import train

    if not finished(run):
        train.run(Resolved(run.settings.but(resume=run.folder), {}, set()), quiet=True)
    if not result(run, experiment):
        given = {"device": run.settings.hardware.device} | plan.eval_flags(experiment.eval) | {"run": run.folder}
        evaluation.run(commands.for_measuring(given))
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
    except KeyboardInterrupt as interrupt:
        for process in helpers:
            process.terminate()  # each saves its run, as at Ctrl-C
        interrupt.add_note("run the same command to go on")
        raise
    finally:
        stop.set()
        for process in helpers:
            process.join()


def main(asked: tuple[SweepFlags, list[str]]) -> None:
    sweep, flags = asked
    experiments = plan.read(sweep.plan) if sweep.plan else plan.varying(sweep.vary[0], sweep.vary[1:])
    for name, each in experiments.items():
        experiments[name] = replace(each, flags=f"{each.flags} {shlex.join(flags)}", seeds=sweep.seeds or each.seeds)
        for what in each.measures:
            require(re.fullmatch(comparison.MEASURES, what), f"{name}: {what} is no measure; see docs/sweeps.md")
    for name in set(sweep.only) - experiments.keys():
        raise UserError(f"--only {name}: the plan has {', '.join(experiments)}")
    out = sweep.out or Path("runs", f"sweep-{plan.slug(sweep.plan.stem if sweep.plan else sweep.vary[0])}")
    tables = {name: x for name, x in plan.lay_out(experiments, out).items() if name in (sweep.only or experiments)}

    jobs = [(run, experiments[name]) for name in tables for own in tables[name].values() for run in own]
    todo = sorted((job for job in jobs if not result(*job)), key=lambda job: job[0].settings.run.seed)
    print(f"{len(jobs) - len(todo)} of {len(jobs)} results are in {printable(str(out))}", file=sys.stderr)
    if todo and sweep.train:
        plan.point_to_shared(tables, out)
        run_all(todo, min(sweep.jobs, len(todo)))
    for name, variants in tables.items():
        each = experiments[name]
        reports = {variant: [for_table(run, each) for run in own] for variant, own in variants.items()}
        tests = [own[0].test for own in variants.values()]
        print(f"## {printable(name)}\n\n{comparison.table(reports, each.measures, tests)}\n")
    print(f"For charts, give report.py {printable(str(out))}, or one experiment's folder in it", file=sys.stderr)
