"""A game is never trusted. Each thing that it yields is checked, and any failure points at its line."""

import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

from ..envs import LIVE, WAIT, Ask, End, Episode, advance
from ..errors import GameError, UserError, require

MOST_TURNS = 1000  # in an episode
PATIENCE = 60  # seconds for one turn of a user's game
MOST_SECONDS = 5  # the same in the check before training


class TooSlow(BaseException):
    """Not an Exception, so that a game's own retry loop does not swallow it."""


FAILURES = (Exception, SystemExit, TooSlow)


def blame(error: BaseException, file: str, last_line: int | None = None) -> GameError:
    """The failure at the line of `file` that raised it, or else at the one that ran last."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    line = error.lineno if isinstance(error, SyntaxError) and not lines else [last_line, *lines][-1]
    cause = (
        error if isinstance(error, UserError | TooSlow) else f"{type(error).__name__}: {getattr(error, 'msg', error)}"
    )
    return GameError(f"{file}, line {line}: {cause}" if line else f"{file}: {cause}")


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
        if time.monotonic() > deadline:
            raise TooSlow(f"a turn took over {MOST_SECONDS} seconds: does this loop end?")
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    except GameError:  # it has its line already
        raise
    except FAILURES as error:
        raise blame(error, file, last) from error
    finally:
        sys.settrace(before)


def guarded(play: Callable[..., Episode], file: str, timed: bool) -> Callable[..., Episode]:
    """The same `play`, which ends, and gives only what the rest of nanomage can use."""
    first_line = play.__code__.co_firstlineno if hasattr(play, "__code__") else None

    def checked_play(opponent: Any, *task: Any) -> Episode:
        frame, action, turns, seen = None, None, 0, None
        try:
            episode = play(opponent, *task)
            require(isinstance(episode, Generator), "play must be a generator: it yields an Ask for each turn")
            frame = getattr(episode, "gi_frame", None)
            while turns <= MOST_TURNS:
                with deadline() if timed else nullcontext():
                    seen = advance(episode, action)
                if episode.gi_frame is None:  # type: ignore[attr-defined]
                    return checked_end(seen)
                waits = seen is WAIT and opponent is LIVE
                action = yield WAIT if waits else checked_ask(seen)
                turns += 1
            raise UserError(f"an episode had not ended after {MOST_TURNS} turns: give it a limit")
        except FAILURES as error:
            failure = blame(error, file, frame.f_lineno if frame else first_line)
            if seen and action is None:
                failure.add_note("play is sent None for an invalid reply")
            raise failure from error

    return checked_play


def guarded_call(function: Callable[..., Any], file: str) -> Callable[..., Any]:
    """For the other functions of a game's file."""

    def call(*values: Any) -> Any:
        try:
            return function(*values)
        except FAILURES as error:
            raise blame(error, file) from error

    return call


@contextmanager
def deadline() -> Iterator[None]:
    """Interrupt a turn that hangs. That takes a signal, which only the main thread of a POSIX system has."""
    if not hasattr(signal, "SIGALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def give_up(*_: object) -> None:
        raise TooSlow(f"a turn took over {PATIENCE} seconds")

    handler = signal.signal(signal.SIGALRM, give_up)
    timer = signal.setitimer(signal.ITIMER_REAL, PATIENCE)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def check_texts(*texts: Any) -> None:
    for text in texts:
        if not isinstance(text, str):
            raise UserError(f"a text, view or picture must be a string, not {text!r}")
        text.encode()  # half of a surrogate pair is not text


def strings(values: Any, name: str) -> tuple[str, ...]:
    listed = values.tolist() if hasattr(values, "tolist") else values  # numpy's
    if not (isinstance(listed, list | tuple) and all(isinstance(x, str) and x.strip() for x in listed)):
        raise UserError(f"{name} must be a tuple or list of strings, not {values!r}")
    return tuple(listed)


def checked_ask(seen: Any) -> Ask:
    if not isinstance(seen, Ask):
        raise UserError(f"play must yield Ask(text, actions), not {seen!r}")
    actions, idle = strings(seen.actions, "actions"), strings(seen.idle, "idle")
    if not 0 < len(set(actions)) == len(actions):
        raise UserError(f"actions must be one or more different strings, not {seen.actions!r}")
    check_texts(seen.text, seen.view, seen.picture, seen.hint, seen.rules, "".join(actions))
    hash(seen.anchor)
    return seen._replace(actions=actions, idle=idle)


def checked_end(seen: Any) -> End:
    if not isinstance(seen, End):
        raise UserError(f"play must return End(text, reward, success), not {seen!r}")
    if not (hasattr(seen.reward, "__float__") and abs(float(seen.reward)) < 1e30):
        raise UserError(f"a reward must be a finite number, not {seen.reward!r}")
    check_texts(seen.text, seen.outcome, seen.picture)
    return seen._replace(reward=float(seen.reward), success=bool(seen.success))
