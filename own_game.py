"""Running a user's game file, so that an error points at the user's line."""

from __future__ import annotations

import math
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from errors import UserError, require

MOST_SECONDS = 5  # for one turn


@contextmanager
def blaming(file: Path) -> Iterator[None]:
    """Report any failure at the line of `file` that raised it, or else at the one that ran last."""
    last, deadline = 0, math.inf

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last, deadline
        if frame.f_code.co_filename != str(file):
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
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        line = error.lineno if isinstance(error, SyntaxError) and not lines else [last, *lines][-1]
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {getattr(error, 'msg', error)}"
        cause = "; ".join([str(cause), *getattr(error, "__notes__", ())])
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
    for name in ("OPPONENTS", "WEIGHTS", "DEFAULTS", "TINY", "TINY_FRESH", "MAGE", "PAPER"):
        require(isinstance(names.get(name, {}), dict), f"{file}: {name} must be a dict")
    return names
