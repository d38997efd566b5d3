"""What training shows as it goes: its opening lines, the logs and the progress bar."""

import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .. import __version__
from ..config import Resolved, Settings
from ..engine import distributed, hardware
from ..envs import Game
from ..errors import note, printable
from . import board, flags, runs, signals
from .agent import Agent

PATIENCE = 3  # steps with nothing to learn from, before that is said
NO_SIGNAL = (
    f"no turn had an advantage in the last {PATIENCE} steps, since the meta-episodes of each group scored alike. "
    "Unless it plays well already, raise --group-size or --temperature, or add easier tasks or partial rewards"
)


def is_first() -> bool:
    """Under torchrun, only the first process prints and writes."""
    return distributed.RANK == 0


def say(*lines: str) -> None:
    if is_first():
        print(printable("\n".join(lines), keep="\n"), flush=True)


def begin(resolved: Resolved, agent: Agent, game: Game) -> None:
    reads = [f"reading {file}" for file in game.FILES] if len(game.FILES) <= 4 else []
    device = hardware.described(agent.model.device, agent.model.dtype)
    say(f"nanomage {__version__}; {device}", *reads, flags.shown(resolved, flags.unusual(resolved)))


class Log(ExitStack):
    """Open while steps are taken. It also knows when to save and when to stop."""

    def __init__(self, run: Path, settings: Settings, unit: str, step: int, quiet: bool) -> None:
        super().__init__()
        self.run, self.settings, self.unit = run, settings.run, unit
        self.silent = quiet or not is_first() or step == settings.run.steps
        self.saved, self.idle_steps, self.warned = time.monotonic(), 0, False
        alone = distributed.WORLD == 1
        message = "Saving at the end of this step. Press Ctrl-C again to stop without saving."
        if not alone:  # torchrun itself repeats a signal
            message = "Saving if this step ends within torchrun's shutdown timeout. Continue with --resume."
        self.plot = self.enter_context(board.opened(run, settings.run.tensorboard and is_first()))
        no_bar = self.silent or not sys.stderr.isatty()
        self.bar = self.enter_context(tqdm(total=settings.run.steps, initial=step, disable=no_bar, unit="step"))
        self.stop = self.enter_context(signals.held_back(message if is_first() else "", impatient=alone))

    def told_to_stop(self) -> bool:
        return distributed.anyone(self.stop.is_set())

    def time_to_save(self) -> bool:
        due = distributed.anyone(time.monotonic() - self.saved >= 60 * self.settings.save_minutes)
        self.saved = time.monotonic() if due else self.saved
        return due

    def add(self, row: dict[str, Any], transcript: dict[str, Any]) -> None:
        if is_first():
            runs.append(self.run / "metrics.jsonl", row)
            runs.append(self.run / "transcripts.jsonl", {"step": row["step"]} | transcript)
        self.plot(row)
        try:
            if not self.silent:
                self.show(row)
        except OSError:  # whoever read the log has gone
            self.stop.set()

    def show(self, row: dict[str, Any]) -> None:
        rewards = " ".join(f"{x:+.2f}" for x in row["reward_by_episode"] if x is not None)
        news = printable(f"{self.unit} by episode {rewards}")
        self.bar.set_postfix_str(news, refresh=False)
        self.bar.update()
        if self.bar.disable:  # a log file gets lines, where a terminal gets the bar
            print(f"step {row['step']} of {self.settings.steps}, {row['seconds']:.1f} s: {news}", file=sys.stderr)
        self.idle_steps = 0 if row["turns_with_signal"] else self.idle_steps + 1
        if self.idle_steps == PATIENCE and not self.warned:
            self.warned = True
            note(NO_SIGNAL)
