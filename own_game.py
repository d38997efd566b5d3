"""Running a user's game file, and checking it before any training. Errors point at the user's line."""

from __future__ import annotations

import math
import sys
import time
import traceback
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from envs import BLANK, Ask, End, Game, Luck, advance
from errors import UserError, require

MOST_TURNS, MOST_SECONDS = 1000, 5  # in an episode; for one turn


@contextmanager
def blaming(file: Path) -> Iterator[None]:
    """Report any failure at the line of `file` that raised it, or else at the one that ran last."""
    last, deadline = 0, math.inf

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last, deadline
        if frame.f_code.co_filename != str(file):
            return None
        if event == "call" and frame.f_back and frame.f_back.f_code is advance.__code__:  # a turn begins
            deadline = time.monotonic() + MOST_SECONDS
        last = frame.f_lineno or last
        require(time.monotonic() < deadline, f"a turn took over {MOST_SECONDS} seconds: does this loop end?")
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        line = error.lineno if isinstance(error, SyntaxError) and not lines else [last, *lines][-1]
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {getattr(error, 'msg', error)}"
        raise UserError(f"{file}, line {line}: {cause}" if line else f"{file}: {cause}") from error
    finally:
        sys.settrace(before)


def run(file: Path) -> dict[str, Any]:
    require(file.is_file(), f"--env {file} does not exist: give a game's name or the path of its file")
    module = sys.modules["users_game"] = ModuleType("users_game")
    module.__file__ = str(file)
    sys.path.append(str(file.parent))  # so that it can import its neighbours
    with blaming(file):
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    names = vars(module)
    require(isinstance(names.get("RULES"), str), f"{file} must define RULES, a string")
    require(callable(names.get("play")), f"{file} must define play(opponent, seat, deal, luck)")
    for name in ("OPPONENTS", "WEIGHTS", "DEFAULTS", "TINY", "PAPER"):
        require(isinstance(names.get(name, {}), dict), f"{file}: {name} must be a dict")
    return names


def check(game: Game, file: Path, seeds: int = 200) -> None:
    """Play at random against every opponent, twice from each seed and side by side, as training does."""
    require(game.SEATS in (1, 2), f"{file}: SEATS must be 1 or 2")
    require(isinstance(game.DEALS, int) and 0 < game.DEALS < 2**63, f"{file}: DEALS must be a positive whole number")
    require(not isinstance(game.HELD_OUT, str), f"{file}: HELD_OUT must be a tuple of names, not one name")
    positive = all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in game.WEIGHTS.values())
    require(positive, f"{file}: WEIGHTS must be above 0")
    with blaming(file):
        require(game.pool(8), "OPPONENTS must be a dict with at least one name that is not in HELD_OUT")
        names, start = [*dict.fromkeys([*game.pool(8), *game.OPPONENTS]), *game.HELD_OUT], time.monotonic()
        require(all(isinstance(name, str) for name in names), "the opponents' names must be strings")
        opponents = [game.opponent(name) for name in names]
        for seed in range(seeds):
            chooser, opponent = Luck(-seed - 1), opponents[seed % len(opponents)]
            deals = game.deals(opponent, "all")
            task = opponent, chooser.below(game.SEATS), deals[chooser.below(len(deals))]
            check_episode([game.play(*task, Luck(seed)) for _ in range(2)], chooser)
            if time.monotonic() > start + 2:
                break


def check_episode(twins: list[Any], chooser: Luck) -> None:
    require(isinstance(twins[0], Generator), "play must be a generator: it yields an Ask for each turn")
    action = None
    for turn in range(MOST_TURNS):
        seen, again = (well_formed(twin, action) for twin in twins)
        same = "the same seed gave two different episodes: take all chance from `luck`, and keep no state outside play"
        require(seen == again, same)
        if isinstance(seen, End):
            require(turn, "the episode ended before the agent had a turn")
            return
        action = chooser.random.choice(seen.actions).replace(BLANK, "words")
    raise UserError(f"an episode had not ended after {MOST_TURNS} turns: give it a limit")


def well_formed(episode: Any, action: str | None) -> Ask | End:
    seen = advance(episode, action)
    if episode.gi_frame is None:
        require(isinstance(seen, End), f"play must return End(text, reward, success), not {seen!r}")
        finite = isinstance(seen.reward, Real) and math.isfinite(seen.reward)
        require(finite, f"a reward must be a finite number, not {seen.reward!r}")
    else:
        require(isinstance(seen, Ask), f"play must yield Ask(text, actions), not {seen!r}")
        actions = seen.actions if isinstance(seen.actions, list | tuple) else ()
        distinct = all(isinstance(x, str) and x.strip() for x in actions) and 0 < len(set(actions)) == len(actions)
        require(distinct, f"actions must be a tuple or list of different strings, not {seen.actions!r}")
        require(isinstance(seen.view, str) and isinstance(seen.picture, str), "a view or a picture must be a string")
        hash(seen.anchor)
    require(isinstance(seen.text, str), f"the text must be a string, not {seen.text!r}")
    return seen
