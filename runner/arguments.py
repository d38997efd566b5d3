"""The flags of the commands other than train.py, whose own are the settings in config.py.

Besides its fields, a command takes those `SETTINGS` that mean what they do in training.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from .. import config
from ..envs import Split


@dataclass(frozen=True)
class EvalFlags:
    """Measure a run or a model. A flag that is left out keeps the run's setting, or else train.py's default."""

    SETTINGS = "env levels data preset pop_size weights seat deal switch_at memory stop_at_success style thinking "
    SETTINGS += "reply_tokens prompt_tokens test_reflections device dtype cache_tokens"

    run: Path | None = None
    """A run folder."""
    model: str | None = None
    """A Hugging Face id or folder, or `tiny`, in place of --run."""
    split: Split | None = None
    """Which deals to play, in a game that holds some out: test, or all of a --levels file that was not trained on."""
    opponents: tuple[str, ...] = ()
    """Names, specs or `run:FOLDER` to play, in place of the training and held-out pools."""
    episodes: int | None = None
    """Episodes in a meta-episode."""
    tasks: int | None = None
    """Meta-episodes per pool, where the figures cannot be exact."""
    temperature: float | None = None
    """0 is greedy."""
    top_k: int | None = None
    """Sample among this many likeliest tokens; 0 is all."""
    top_p: float | None = None
    """Sample among the likeliest tokens that have this much probability."""
    seed: int = 0
    """Fixes the sampled tasks and replies, and an untrained tiny model."""
    transcripts: Path | None = None
    """Write the pool's meta-episodes to this new file, one per line."""
    json: bool = False
    """Print one JSON object in place of the table."""


@dataclass(frozen=True)
class PlayFlags:
    """Play a meta-episode against a trained agent. With --opponent, or in a one-player game, watch it play."""

    SETTINGS = "env levels data deal device"

    run: Path | None = None
    """A run folder."""
    opponent: str | None = None
    """Watch the agent against this opponent, or on this class of tasks."""
    seat: Literal["first", "second"] | None = None
    """Where you sit, or the agent when you watch. By default, the agent gets one that it trained in."""
    episodes: int | None = None
    """By default, as it was trained."""
    temperature: float | None = None
    """0 is greedy. By default, as it is evaluated."""
    seed: int | None = None
    """Fixes the seat, the deal and all luck. By default, they are new each time."""


@dataclass(frozen=True)
class ReportFlags:
    """Write report.html. Runs that differ only in their seed are drawn as one line with a band."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders, or folders of them such as a sweep's."""
    out: Path | None = None
    """The file to write. By default report.html, in the folder if one is given and else here."""


@dataclass(frozen=True)
class SweepFlags:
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


@dataclass(frozen=True)
class CheckFlags:
    """Check that nanomage computes a model as transformers does. It needs room for two fp32 copies."""

    SETTINGS = "device"

    model: str = config.Run.model
    """A Hugging Face id or folder."""
