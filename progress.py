"""What training shows as it goes: the logs, the progress bar, the tables before and after, and the report."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

import board
import eval as evaluation
import flags
import hardware
import report
import runs
import summary
from agent import Agent
from config import VERSION, Resolved
from distributed import RANK, WORLD
from errors import note, printable
from runner import signals

if TYPE_CHECKING:
    from config import Args
    from envs import Game
    from learners import Team


Log = Callable[[dict[str, Any], dict[str, Any]], None]
PATIENCE = 3  # steps with nothing to learn from, before that is said
NO_SIGNAL = (
    f"no turn had an advantage in the last {PATIENCE} steps, since the meta-episodes of each group scored alike. "
    "Unless it plays well already, raise --group-size or --temperature, or add easier tasks or partial rewards"
)


def say(*lines: str) -> None:
    if RANK == 0:
        print(printable("\n".join(lines), keep="\n"), flush=True)


def begin(resolved: Resolved, agent: Agent, game: Game) -> None:
    reads = [f"reading {file}" for file in game.FILES] if len(game.FILES) <= 4 else []
    settings = flags.shown(resolved, flags.unusual(resolved))
    say(f"nanomage {VERSION}; {hardware.described(agent.model.device, agent.model.dtype)}", *reads, settings)


@contextmanager
def logging(run: Path, args: Args, unit: str, step: int, quiet: bool) -> Iterator[tuple[Log, Event]]:
    """A function that takes a step's metrics and transcript, and an event that is set when it is time to stop."""
    silent, alone, idle_steps = quiet or RANK > 0 or step == args.steps, WORLD == 1, []
    saving = "Saving at the end of this step. Press Ctrl-C again to stop without saving."
    saving = saving if alone else "Saving if this step ends within torchrun's shutdown timeout. Continue with --resume."
    with (
        signals.held_back("" if RANK else saving, impatient=alone) as stop,  # torchrun itself repeats a signal
        tqdm(total=args.steps, initial=step, disable=silent or not sys.stderr.isatty(), unit="step") as bar,
        board.opened(run, args.tensorboard and RANK == 0) as plot,
    ):

        def show(row: dict[str, Any]) -> None:
            rewards = " ".join(f"{x:+.2f}" for x in row["reward_by_episode"] if x is not None)
            bar.set_postfix_str(news := printable(f"{unit} by episode {rewards}"), refresh=False)
            bar.update()
            if bar.disable:  # a log file gets lines, where a terminal gets the bar
                print(
                    f"step {row['step']} of {args.steps}, {row['seconds']:.1f} s: {news}", file=sys.stderr, flush=True
                )
            idle_steps.append(not row["turns_with_signal"])
            if idle_steps[-PATIENCE:] == [True] * PATIENCE and not said.is_set():
                said.set()
                note(NO_SIGNAL)

        def log(row: dict[str, Any], transcript: dict[str, Any]) -> None:
            if RANK == 0:
                runs.append(run / "metrics.jsonl", row)
                runs.append(run / "transcripts.jsonl", {"step": row["step"]} | transcript)
            plot(row)
            try:
                if not silent:
                    show(row)
            except OSError:  # whoever read the log has gone
                stop.set()

        said = Event()
        yield log, stop


def evaluate(run: Path, team: Team, game: Game, step: int) -> None:
    best, how_chosen = team.best(step)
    figures = {"step": step, "flags": ""} | how_chosen | evaluation.evaluate(best.agent, game, team.args, team.args)[0]
    if RANK == 0:
        runs.write_evaluation(run, figures, by_training=True)
    say("", summary.table(figures), "")


def finish(run: Path, team: Team, game: Game, step: int) -> None:
    for learner in team.learners:
        learner.optimizer.state.clear()  # it is saved, and evaluation can use the room
    evaluate(run, team, game, step)
    say(f"The run is in {run}")
    if RANK == 0 and report.available():
        say(f"Its report is {report.write([run])}")
