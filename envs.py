"""What a game is. docs/own-game.md is the guide."""

from __future__ import annotations

import random
import zlib
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .errors import UserError as UserError  # a game takes these two from here
from .errors import require as require

BLANK = "..."  # in a turn's only action, as in `search[...]`, it stands for words of the model's own
# The opponent may be LIVE: a model or a person. At its turn, a game then says `action = yield WAIT`.
LIVE: Any = object()
WAIT: Any = object()
Split = Literal["train", "test", "all"]


class Ask(NamedTuple):
    """The agent is to move. An episode's texts and actions are joined into one running log."""

    text: str  # what it has seen since its last action, worded so that an action can follow
    actions: tuple[str, ...]  # the legal ones
    anchor: Hashable = None  # the current observation, without any memory; by default, the text and the view
    view: str = ""  # the board or the page, which is shown for this turn only and stays out of the log
    picture: str = ""  # shown in place of the view in the think style, where a drawing is worth its tokens
    idle: tuple[str, ...] = ()  # actions that are accepted but not offered, such as walking into a wall
    hint: str = ""  # in the think style, says what an action is, in place of a list of them
    invalid: bool = False  # the last action was, such as a blank that was filled with nonsense
    rules: str = ""  # this task's own, in place of the game's RULES


class End(NamedTuple):
    text: str
    reward: float  # of the whole episode
    success: bool
    outcome: str = ""  # its word in the log; by default Won, Lost, Drew or Scored, by success and the reward's sign
    picture: str = ""  # the final board, which only a person sees, in play.py
    invalid: bool = False  # as in Ask


Episode = Generator[Ask, str | None, End]  # is sent each action, or None for an invalid one


class Luck:
    """A game's only source of chance. Given odds, through `pick` and `below`, eval.py can follow every branch."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def pick(self, weights: Sequence[float]) -> int:
        return self.random.choices(range(len(weights)), weights)[0]

    def below(self, n: int) -> int:
        return self.random.randrange(n)


@dataclass
class Game:
    """The names that a game's file may define. One that defines a method's name replaces the method."""

    RULES: str
    play: Callable[[Any, int, int, Luck], Episode]  # of an opponent, a seat, a deal and luck
    OPPONENTS: dict[str, Any] = field(default_factory=dict)  # by name; in a one-player game, classes of tasks
    HELD_OUT: tuple[str, ...] = ()  # the names that `pool` never gives
    VALIDATION: tuple[str, ...] = ()  # others, which choose among learners
    WEIGHTS: dict[str, float] = field(default_factory=dict)  # in the pool, where they are not 1
    UNIT: str = "reward"
    SEATS: int = 1
    DEALS: int = 1  # a deal is a number that fixes the cards or the level
    FORM: tuple[str, ...] = ()  # under --form, the lines that a reflection is chosen among
    FILES: Sequence[Path] = ()  # those that it reads, if not all under --data
    LEVELS: Sequence[str] = ()  # those of --levels, as text, by which a run knows them in another file
    source: str = "the game"  # its file, for errors
    # A game's own `deals` stand for others like them, so no figure on them is exact.
    holds_out_deals: bool = field(default=False, init=False)
    other_side: Callable[[int], int] | None = None  # a deal as the opponent sees it

    def pool(self, size: int) -> list[str]:
        """The names of at most `size` distinct opponents."""
        return [name for name in self.OPPONENTS if name not in (*self.HELD_OUT, *self.VALIDATION)][:size]

    def opponent(self, name: str) -> Any:
        """The plain data that a name stands for, which `play` is given."""
        require(name in self.OPPONENTS, f"unknown opponent {name!r}: use {', '.join(self.OPPONENTS)}")
        return self.OPPONENTS[name]

    def deals(self, opponent: Any, split: Split) -> Sequence[int]:
        """Those for training or for evaluation, as a range or a tuple."""
        return range(self.DEALS)

    def yardsticks(
        self, opponents: list[Any], weights: list[float], seats: list[int], episodes: int, fresh: bool
    ) -> dict[str, float]:
        """The last episode's reward under the `memoryless` and `optimal` policies, where known."""
        return {}


def seeds(_opponent: Any, split: Split) -> range:
    """`deals` for a game that generates its levels: odd seeds are for testing. See `belongs`."""
    return range(split == "test", 2**30, 1 if split == "all" else 2)


def belongs(level: object, deal: int, one_in: int = 8) -> bool:
    """Whether a deal may be this level. Two seeds can give the same level, so its content picks its side."""
    return (zlib.crc32(repr(level).encode()) % one_in == 0) == (deal % 2 == 1)


def advance(generator: Generator[Any, Any, Any], value: Any) -> Any:
    """What a generator yields next, or what it returns."""
    try:
        return generator.send(value)
    except StopIteration as stop:
        return stop.value
