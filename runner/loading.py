"""From --env to a Game: one of ours by its name, or a user's from its file."""

from __future__ import annotations

import importlib
import math
import pkgutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from envs import Game, is_file
from errors import GameError, require
from runner.guard import blame, guarded, guarded_call

MOST_SECONDS = 5  # for one turn of the check
METHODS = ("pool", "opponent", "deals", "yardsticks")  # of Game, which a file may replace
TABLES = ("OPPONENTS", "WEIGHTS", "VARIANTS", "DEFAULTS", "TINY", "TINY_FRESH", "MAGE", "PAPER")


@contextmanager
def blaming(file: str) -> Iterator[None]:
    """Follow `file` line by line, so that any failure can be laid at the line that ran last."""
    last, deadline = 0, math.inf

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last, deadline
        if frame.f_code.co_filename != file:
            return None
        if event == "call" and frame.f_back and frame.f_back.f_code.co_name == "advance":  # a turn begins
            deadline = time.monotonic() + MOST_SECONDS
        last = frame.f_lineno or last
        require(time.monotonic() < deadline, f"a turn took over {MOST_SECONDS} seconds: does this loop end?")
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    except GameError:  # it has its line already
        raise
    except (Exception, SystemExit) as error:
        raise blame(error, file, last) from error
    finally:
        sys.settrace(before)


def run(file: Path) -> dict[str, Any]:
    require(file.is_file(), f"--env {file} does not exist: give a game's name or the path of its file")
    module = sys.modules["users_game"] = ModuleType("users_game")
    module.__file__ = str(file)
    sys.path.append(str(file.parent))  # so that it can import its neighbours
    with blaming(str(file)):
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    names = vars(module)
    require(isinstance(names.get("RULES"), str), f"{file} must define RULES, a string")
    require(callable(names.get("play")), f"{file} must define play(opponent, seat, deal, luck)")
    for name in TABLES:
        require(isinstance(names.get(name, {}), dict), f"{file}: {name} must be a dict")
    return names


def built_in() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent.parent / "games")])]


@cache
def definitions(env: str) -> dict[str, Any]:
    """What a game's file defines."""
    if is_file(env):
        return run(Path(env))
    known = built_in()
    require(env in known, f"--env {env} is not a game: choose from {', '.join(known)}, or give a .py file")
    return vars(importlib.import_module(f"games.{env}"))


@cache
def load(env: str, levels: Path | None = None, data: Path | None = None, variants: tuple[str, ...] = ()) -> Game:
    """A game that reads files defines `from_levels` or `from_data`, which return the names that depend on them."""
    names, users = definitions(env), is_file(env)
    file = names["__file__"]
    for flag, path in (("levels", levels), ("data", data)):
        require(not path or f"from_{flag}" in names, f"--env {env} does not read --{flag}: leave it out")
        if f"from_{flag}" in names:
            with blaming(file) if users else nullcontext():
                names = names | (names[f"from_{flag}"](path) or {})
    for variant in variants:
        names = names | names.get("VARIANTS", {}).get(variant, {})
    game = Game(**{each.name: names[each.name] for each in fields(Game) if each.name in names})
    for name in (*METHODS, "other_side"):
        if callable(names.get(name)):
            setattr(game, name, guarded_call(names[name], file) if users else names[name])
    game.play = guarded(game.play, file, timed=users)
    return game
