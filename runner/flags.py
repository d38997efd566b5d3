"""From the flags that were given to all of a run's settings."""

import os
from collections.abc import Iterable
from pathlib import Path

from .. import config
from ..config import Resolved, Settings, Values
from ..errors import UserError, require
from . import checks, cli, inputs, loading, opponents, runs

RECIPES = ("DEFAULTS", "TINY", "TINY_FRESH", "MAGE", "PAPER")  # the settings that a game's file may give
MOST_SEEDS = 1000  # in a sweep


def for_new_run(given: Values, training: bool = True) -> Resolved:
    given = with_full_paths(given)
    env = given.get("env", config.Source.env)
    game = loading.definitions(env)
    recipes = {name: with_full_paths(cli.typed(Settings, game.get(name, {}), f"{name} of {env}")) for name in RECIPES}
    return checks.checked(config.resolve(given, game | recipes), training)


def over_run(given: Values, run: Path, saved: Values) -> Resolved:
    """Flags over a run's settings. Another game, or other levels, leave the run's pool behind."""
    given, layers = with_full_paths(given), [("run", saved)]
    env = (saved | given)["env"]
    if given.get("levels", saved["levels"]) != saved["levels"]:
        game = loading.by_name(env, given["levels"], given.get("data", saved["data"] if env == saved["env"] else None))
        split = {} if inputs.shares_levels(run, given["levels"], game) else {"eval_split": "all"}
        layers.append(("recipe", config.whole_pool(loading.definitions(env)) | split))
    if not loading.same_game(env, saved["env"]):
        fresh = {"levels": None, "data": None, "seat": "both", "form": False, "switch_at": 0}
        layers.append(("recipe", fresh | config.whole_pool(loading.definitions(env))))
    return checks.checked(config.stack(layers, given), training=False)


def for_resuming(given: Values, run: Path) -> Resolved:
    """A run goes on as it began. Only its length, how it uses the hardware and where its files lie may change."""
    saved, unknown = runs.read_settings(run)
    require(not unknown, f"{run} has settings that this nanomage lacks ({runs.named(unknown)}): resume it in its fork")
    given = with_full_paths(given)
    for name in given.keys() - {"resume", "steps", *config.INCIDENTAL}:
        same = given[name].resolve() == run.resolve() if name == "out" else given[name] == saved[name]
        if not (same or inputs.may_have_moved(run, name, saved[name], given[name])):
            raise UserError(f"--resume cannot change {cli.flag(name)}: start a new run with --model {run / 'model'}")
    sources = dict.fromkeys(saved, "run") | dict.fromkeys(given, "command line")
    return checks.checked(Resolved(Settings.of(saved | given), sources, set()), training=True)


def with_full_paths(values: Values) -> Values:
    """So that a run can be resumed or measured from any folder."""

    def full(path: str) -> str:
        return str(Path(os.path.expanduser(path)).resolve())

    def full_game(part: str) -> str:
        game = part.removeprefix(loading.HELD_OUT)
        return part.removesuffix(game) + full(game) if loading.is_file(game) else part

    paths: Values = {name: values[name].resolve() for name in ("levels", "data") if values.get(name)}
    if "env" in values:
        paths["env"] = "+".join(map(full_game, loading.parts(values["env"])))
    if not config.from_scratch(values.get("model", "tiny")) and Path(full(values["model"])).is_dir():
        paths["model"] = full(values["model"])
    for name in values.keys() & {"opponents", "join"}:
        paths[name] = tuple(f"run:{full(str(run))}" if (run := opponents.saved_run(x)) else x for x in values[name])
    return values | paths


def shown(resolved: Resolved, names: Iterable[str]) -> str:
    """A line for each of these settings: its flag, its value and the layer that gave it."""
    rows = []
    for name in names:
        value = resolved.settings.flat()[name]
        text = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        rows.append(f"{cli.flag(name):20} {text or '()':16} {resolved.sources[name]}")
    return "\n".join(rows)


def unusual(resolved: Resolved) -> list[str]:
    """The settings that differ from the dataclass's."""
    return [name for name, value in Settings.of({}).flat().items() if resolved.settings.flat()[name] != value]
