"""From --env to a Game: one of ours by its name, or a user's from its file or from Python."""

import ast
import hashlib
import importlib
import pkgutil
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import cache
from itertools import zip_longest
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import envs, errors
from ..config import Settings
from ..envs import Game
from ..errors import UserError, require
from . import game_check, mixture, opponents
from .guard import blaming, guarded, guarded_call

Names = dict[str, Any]  # what a game defines
OURS = Path(__file__).resolve().parent.parent
METHODS = ("pool", "opponent", "deals", "yardsticks", "other_side")
TABLES = ("OPPONENTS", "WEIGHTS", "VARIANTS", "DEFAULTS", "TINY", "TINY_FRESH", "MAGE", "PAPER")
BRIDGES = ("openspiel", "textarena")  # `--env BRIDGE:NAME` is what its `from_name` returns. Each is an extra
HELD_OUT = "held-out:"
LENDING = threading.RLock()
ADOPTED: dict[str, Names] = {}  # games that were handed over from Python
NEIGHBOURS: set[str] = set()  # modules that a game's file has imported from beside it


def is_file(env: str) -> bool:
    return env.endswith(".py") and not is_mix(env)


def parts(env: str) -> list[str]:
    """The games that + joins. A file's path may have a + of its own."""
    ours = rf"(?:{'|'.join(built_in())}|(?:{'|'.join(BRIDGES)}):[^+]*)"
    return re.findall(rf"((?:{HELD_OUT})?(?:{ours}|.+?\.py|.+))(?:\+|$)", env) or [env]


def is_mix(env: str) -> bool:
    return len(parts(env)) > 1


def games_in(env: str) -> list[str]:
    return [part.removeprefix(HELD_OUT) for part in parts(env)]


def held_out(env: str) -> list[bool]:
    return [part.startswith(HELD_OUT) for part in parts(env)]


def label(env: str) -> str:
    """A short name, which will do for a folder."""
    names = [Path(game).stem if is_file(game) else game.partition("(")[0].rpartition(":")[2] for game in games_in(env)]
    return "+".join(names)


def is_users(env: str) -> bool:
    return is_file(env) or env.startswith("python:")


def same_game(a: str, b: str) -> bool:
    """One game of a user's in place of another is taken to be the same, moved or edited."""
    pairs = zip_longest(games_in(a), games_in(b), fillvalue="")
    return all(one == other or (is_users(one) and is_users(other)) for one, other in pairs)


@cache
def built_in() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(OURS / "games")]) if module.name not in BRIDGES]


def with_neighbours(game: Path) -> list[Path]:
    """A game's file, and those beside it that it imports."""
    files = [game]
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
            for name in names if game.parent != OURS else ():
                stem = name.partition(".")[0]
                found = [*game.parent.glob(f"{stem}.py"), *sorted(game.parent.glob(f"{stem}/**/*.py"))]
                files += [each for each in found if each not in files]
    return files


@contextmanager
def lent(**modules: ModuleType) -> Iterator[None]:
    """While a game loads, these names are ours, whatever modules the user has under them."""
    with LENDING:
        theirs = {name: sys.modules[name] for name in modules if name in sys.modules}
        sys.modules.update(modules)
        try:
            yield
        finally:
            for name in modules:
                del sys.modules[name]
            sys.modules.update(theirs)


def run(file: Path) -> Names:
    require(file.is_file(), f"--env {file} does not exist: give a game's name or the path of its file")
    module = sys.modules["users_game"] = ModuleType("users_game")
    module.__file__ = str(file)
    with blaming(str(file)):
        code = compile(file.read_bytes(), file, "exec")
        beside = {each.relative_to(file.parent).parts[0].removesuffix(".py") for each in with_neighbours(file)[1:]}
    for name in [name for name in sys.modules if name.partition(".")[0] in NEIGHBOURS & beside]:
        del sys.modules[name]  # it is another game's, or has been edited
    NEIGHBOURS.update(beside - sys.modules.keys())
    ours = {"envs": envs} | ({} if "errors" in beside else {"errors": errors})
    folder = [] if file.parent == OURS else [str(file.parent)]
    sys.path[:0] = folder  # its neighbours come first, as for any script
    try:
        with lent(**ours), blaming(str(file)):
            exec(code, vars(module))
    finally:
        sys.path[:] = [each for each in sys.path if each not in folder] + folder
    return complete(vars(module), str(file))


def complete(names: Names, source: str) -> Names:
    require(isinstance(names.get("RULES"), str), f"{source} must define RULES, a string")
    require(callable(names.get("play")), f"{source} must define play(opponent, seat, deal, luck)")
    for name in TABLES:
        require(isinstance(names.get(name, {}), dict), f"{source}: {name} must be a dict")
    return names


def adopt(game: object) -> str:
    """The --env for a class, module, dict or Game that has a game's names. It ends in a digest of some random play."""
    own = game if isinstance(game, dict) else vars(game) if isinstance(game, Game) else None
    names = complete(dict(own or {name: getattr(game, name) for name in dir(game)}), "the game")
    names["__file__"] = getattr(getattr(names["play"], "__code__", None), "co_filename", "the game")
    game_check.check(built := build(names, users=True), names["__file__"], invalid_moves=False)
    digest = hashlib.sha256(repr([*game_check.sample_texts(built, with_rewards=True)]).encode()).hexdigest()
    ADOPTED[env := f"python:{getattr(game, '__name__', 'game').rpartition('.')[2].lower()}-{digest[:8]}"] = names
    return env


@cache
def definitions(env: str) -> Names:
    if is_mix(env) or env.startswith(HELD_OUT):
        return mixed(env)
    if is_file(env):
        return run(Path(env))
    if is_users(env):
        require(env in ADOPTED, f"the game {env} was defined in Python: pass it again from there, as env=")
        return ADOPTED[env]
    bridge, _, name = env.partition(":")
    if bridge in BRIDGES and name:
        try:
            names = ours(bridge)
        except ImportError as error:
            raise UserError(f"--env {env} needs its extra ({error}): pip install '.[{bridge}]'") from error
        return {"__file__": names["__file__"]} | names["from_name"](name)
    known = ", ".join([*built_in(), *(f"{bridge}:NAME" for bridge in BRIDGES)])
    require(env in built_in(), f"--env {env} is not a game: choose from {known}, or give a .py file")
    return ours(env)


def ours(module: str) -> Names:
    with lent(envs=envs):
        return vars(importlib.import_module(f"nanomage.games.{module}"))


def mixed(env: str) -> Names:
    trained: dict[str, Game] = {}
    unseen: dict[str, Game] = {}
    for game, is_held_out in zip(games_in(env), held_out(env), strict=True):
        require(label(game) not in trained | unseen, f"--env {env} has two games called {label(game)}")
        (unseen if is_held_out else trained)[label(game)] = by_name(game)
    require(trained, f"--env {env} holds out every game: add one to train on, with +")
    return mixture.names(trained, unseen)


def build(names: Names, users: bool, timed: bool = True) -> Game:
    """Code that is not ours may hang, so its turns are `timed`."""
    file = names["__file__"]
    game = Game(**{each.name: names[each.name] for each in fields(Game) if each.init and each.name in names})
    game.holds_out_deals = names.get("holds_out_deals", callable(names.get("deals")))  # a mix says so itself
    for name in METHODS:
        if callable(names.get(name)):
            setattr(game, name, guarded_call(names[name], file) if users else names[name])
    vars(game).update(source=file, play=guarded(game.play, file, timed), opponent=opponents.or_rival(game))
    return game


@cache
def by_name(env: str, levels: Path | None = None, data: Path | None = None, variants: tuple[str, ...] = ()) -> Game:
    """A game that reads files defines `from_levels` or `from_data`, which return the names that depend on them."""
    names = definitions(env)
    for flag, path in (("levels", levels), ("data", data)):
        require(not path or f"from_{flag}" in names, f"--env {env} does not read --{flag}: leave it out")
        if f"from_{flag}" in names:
            with blaming(names["__file__"]) if is_users(env) else nullcontext():
                names = names | (names[f"from_{flag}"](path) or {})
    for variant in variants:
        names = names | names.get("VARIANTS", {}).get(variant, {})
    return build(names, is_users(env), timed=is_users(env) or env.partition(":")[0] in BRIDGES)


def load(settings: Settings) -> Game:
    return by_name(settings.game.env, settings.game.levels, settings.game.data, settings.variants)


def checked(settings: Settings) -> Game:
    """The game, after some random play if it is a user's. That is done once for each reply style."""
    game, style = load(settings), settings.play.style
    passed = vars(game).setdefault("checked_styles", set())
    if style not in passed:
        for env in filter(is_users, games_in(settings.game.env)):
            own = game if env == settings.game.env else by_name(env)
            game_check.check(own, definitions(env)["__file__"], invalid_moves=style == "think")
        passed.add(style)
    return game


def forget() -> None:
    definitions.cache_clear()
    by_name.cache_clear()
