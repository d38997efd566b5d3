"""What a game is, and the built-in ones by name. A game is a module with the names in `Game`."""

import importlib
import pkgutil
import random
from collections.abc import Generator, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from errors import require


class Ask(NamedTuple):
    """The agent is to move. An episode's texts and actions are joined into one running log."""

    text: str  # what it has seen since its last action, worded so that an action can follow
    actions: tuple[str, ...]  # the legal ones
    anchor: Hashable  # the current observation, without any memory


class End(NamedTuple):
    text: str
    reward: float  # of the whole episode
    success: bool


Episode = Generator[Ask, str | None, End]  # is sent each action, or None for an invalid one


class Luck:
    """A game's only source of chance. It is given odds, so that eval.py can follow every branch."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def pick(self, weights: Sequence[float]) -> int:
        return self.random.choices(range(len(weights)), weights)[0]

    def below(self, n: int) -> int:
        return self.random.randrange(n)


class Game(Protocol):
    RULES: str
    UNIT: str  # of rewards
    SEATS: int
    DEALS: int  # a deal is a number below this, and fixes the cards or the level
    HELD_OUT: tuple[str, ...]  # opponents that `pool` never gives

    def pool(self, size: int) -> list[str]:
        """The names of `size` distinct opponents."""

    def opponent(self, name: str) -> Hashable:
        """The opponent that a name or a spec stands for. Equal opponents compare equal."""

    def play(self, opponent: Any, seat: int, deal: int, luck: Luck) -> Episode: ...

    def yardsticks(
        self, opponents: list[Any], weights: list[float], seats: list[int], episodes: int, fresh: bool
    ) -> dict[str, float]:
        """The last episode's reward under the `memoryless` and `optimal` policies, where known."""


def load(name: str) -> Game:
    known = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "games")])]
    require(name in known, f"--env {name} is not a game: choose from {', '.join(known)}")
    return cast(Game, importlib.import_module(f"games.{name}"))


def sample_texts(game: Game, episodes: int = 200) -> list[str]:
    """What a random player reads and writes: the tiny model's vocabulary."""
    luck, texts, opponents = Luck(0), [game.RULES], [game.opponent(name) for name in game.pool(8)]
    for i in range(episodes):
        episode = game.play(opponents[i % len(opponents)], luck.below(game.SEATS), luck.below(game.DEALS), luck)
        try:
            ask = next(episode)
            while True:
                texts += [ask.text, *(f" {action}" for action in ask.actions)]
                ask = episode.send(luck.random.choice(ask.actions))
        except StopIteration as end:
            texts.append(end.value.text)
    return texts
