"""What training shows as it goes: the logs, the progress bar, the tables before and after, and the report."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

import board
import eval as evaluation
import report
import runs
import summary
from distributed import RANK
from errors import printable

if TYPE_CHECKING:
    from envs import Game
    from learners import Team
    from train import Args


@contextmanager
def logging(run: Path, args: Args, unit: str, step: int, quiet: bool) -> Iterator[Callable[[Any, Any], None]]:
    """A function that takes a step's metrics and transcript. Only the first process writes."""
    with (
        tqdm(total=args.steps, initial=step, disable=quiet or RANK > 0 or step == args.steps, unit="step") as bar,
        board.opened(run, args.tensorboard and RANK == 0) as plot,
    ):

        def log(row: dict[str, Any], transcript: dict[str, Any]) -> None:
            if RANK == 0:
                runs.append(run / "metrics.jsonl", row)
                runs.append(run / "transcripts.jsonl", {"step": row["step"]} | transcript)
            plot(row)
            rewards = " ".join(f"{x:+.2f}" for x in row["reward_by_episode"] if x is not None)
            bar.set_postfix_str(f"{unit} by episode {rewards}", refresh=False)
            bar.update()

        yield log


def evaluate(run: Path, team: Team, game: Game, step: int) -> None:
    best, how_chosen = team.best(step)
    figures = {"step": step, "flags": ""} | how_chosen | evaluation.evaluate(best.agent, game, team.args, team.args)[0]
    if RANK == 0:
        print(f"\nAt step {step}\n{summary.table(figures)}\n", flush=True)
        runs.write_evaluation(run, figures)


def finish(run: Path, team: Team, game: Game, step: int) -> None:
    for learner in team.learners:
        learner.optimizer.state.clear()  # it is saved, and evaluation can use the room
    evaluate(run, team, game, step)
    if RANK == 0:
        print(printable(f"The run is in {run}"))
        if report.available():
            print(printable(f"Its report is {report.write([run])}"))
