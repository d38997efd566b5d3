"""From a command's words, or a call's keywords, to what it is asked to do. Nothing here imports torch."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from .. import config, population
from ..config import Resolved, Settings, Values
from ..errors import printable, require
from . import cli, flags, loading, opponents, runs
from .arguments import CheckFlags, EvalFlags, PlayFlags, ReportFlags, SweepFlags

SHOW = {"show_settings": "Print each setting and the layer that gave it, and train nothing."}
INCIDENTAL = ("run", "model", "device", "cache_tokens", "transcripts", "json")  # of eval.py's flags


def from_python(kind: type, keywords: Values) -> Values:
    """Keywords as the command line would give them. None leaves one out, and `env` may be the game itself."""
    loading.forget()  # its files may have been edited since the last call
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if not isinstance(keywords.get("env", ""), str | Path):
        keywords["env"] = loading.adopt(keywords["env"])
    return cli.typed(kind, keywords, "the call")


def for_training(given: Values) -> Resolved:
    if "resume" in given:
        return flags.for_resuming(given, given["resume"])
    if "out" in given:
        runs.check_unused(given["out"])
    return flags.for_new_run(given)


class Measuring(NamedTuple):
    own: EvalFlags
    settings: Settings  # to play under
    trained_on: list[str] | None  # opponents that do not count as held out; None if no held-out one is to play
    conditions: str  # the flags that bear on the figures, as they are typed


def for_measuring(given: Values, saved: Values | None = None) -> Measuring:
    """`saved` stands in for the run's own settings."""
    own: EvalFlags = cli.own(EvalFlags, given)
    require((own.run is None) != (own.model is None), "give either --run RUN or --model MODEL")
    require(not (own.run and "preset" in given), "--preset goes with --model: --run has its own settings")
    cli.check_range(given, "tasks", 1, 100_000)
    cli.check_range(given, "episodes", 1, 1000)
    cli.check_range(given, "temperature top_k", 0)
    cli.check_range(given, "top_p", 0, 1, above=True)
    if file := own.transcripts:
        require(file.parent.is_dir(), f"--transcripts {file}: its folder does not exist")
        taken = file.is_dir() or (file.is_file() and (file.stat().st_size or runs.is_run(file.parent)))
        require(not taken, f"--transcripts {file} exists already: choose another name")

    renamed = {name: f"eval_{name}" for name in ("episodes", "tasks", "split", "temperature", "top_k", "top_p")}
    values = {renamed.get(name, name): x for name, x in given.items() if name not in ("run", "transcripts", "json")}
    values["device"] = given.get("device", "auto")
    if own.run:
        saved = saved or runs.read_settings(own.run)[0]
        resolved = flags.over_run(values, own.run, saved)
    else:
        resolved = flags.for_new_run(({"eval_split": "all"} if "levels" in given else {}) | values, training=False)
    settings = config.as_played(resolved.settings)
    if own.split:
        pool = population.named_pool(loading.load(settings), settings.tasks, own.split)
        require(pool, f"--split {own.split} has no deals for this pool")
    seen = [*saved["opponents"], *saved["join"]] if saved and loading.same_game(saved["env"], settings.game.env) else []
    return Measuring(own, settings, None if own.opponents else seen, conditions(given))


def conditions(given: Values) -> str:
    return cli.spelled({name: x for name, x in given.items() if name not in INCIDENTAL})


def train(words: list[str]) -> Resolved:
    given = cli.given(Settings, words, SHOW)
    if given.pop("show_settings"):
        resolved = for_training(given) if "resume" in given else flags.for_new_run(given)
        print(printable(flags.shown(resolved, cli.names(Settings)), keep="\n"))
        sys.exit()
    return for_training(given)


def play(words: list[str]) -> tuple[PlayFlags, Measuring]:
    given = cli.given(PlayFlags, words)
    require("run" in given, "give the agent's folder: --run RUN")
    own, saved = cli.own(PlayFlags, given), runs.read_settings(given["run"])[0]
    given = {name: x for name, x in given.items() if name not in ("opponent", "seed")} | {"switch_at": 0}
    if saved["deal"] == "either" and not own.opponent:  # a person would rather have new cards
        given.setdefault("deal", "fresh")
    if own.opponent:
        given["opponents"] = (own.opponent,)
    elif any(map(opponents.saved_run, (*saved["opponents"], *saved["join"]))):
        saved |= {"pop_size": 1, "opponents": (), "join": (), "weights": ()}  # the person takes their place
    return own, for_measuring(given, saved)


def report(words: list[str]) -> ReportFlags:
    with cli.box_as_line():
        return ReportFlags(**cli.typed(ReportFlags, vars(tyro.cli(ReportFlags, args=words)), "the command line"))


def sweep(words: list[str]) -> tuple[SweepFlags, list[str]]:
    """Its own flags, and the words after -- that are for train.py."""
    split = words.index("--") if "--" in words else len(words)
    with cli.at("before --, where sweep.py's own flags go"):
        given = cli.given(SweepFlags, words[:split])
    cli.check_range(given, "seeds", 1, flags.MOST_SEEDS)
    cli.check_range(given, "jobs", 1, 256)
    own = SweepFlags(**given)
    require((own.plan is None) == (len(own.vary) > 1), "give either --plan FILE or --vary FLAG VALUE ...")
    return own, words[split + 1 :]


def check(words: list[str]) -> Settings:
    given = cli.given(CheckFlags, words)
    require(
        not config.from_scratch(given.get("model", "")), "--model tiny has no files to check: give a run's model folder"
    )
    return flags.for_new_run(given).settings


COMMANDS: dict[str, Callable[[list[str]], Any]] = {
    "train": train,
    "eval": lambda words: for_measuring(cli.given(EvalFlags, words)),
    "report": report,
    "play": play,
    "sweep": sweep,
    "check": check,
}
