"""Several games as one: `--env poker+bandit+held-out:probe`.

Each member of the pool is an opponent in one of them, so it has its own running baseline like any other.
"""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from ..envs import Ask, Episode, Game, Luck, Split, advance
from ..errors import UserError, require
from .opponents import Rival


class Entrant(NamedTuple):
    game: str
    opponent: Any


class Mixture:
    def __init__(self, games: dict[str, Game]) -> None:
        self.games = games

    def opponent(self, name: str) -> Entrant:
        """`GAME/OPPONENT`."""
        label, _, own = name.partition("/")
        if label not in self.games:
            raise UserError(f"unknown opponent {name!r}: write GAME/OPPONENT, where GAME is {' or '.join(self.games)}")
        opponent = self.games[label].opponent(own)
        require(not isinstance(opponent, Rival), f"{name} is a model, and a mix of games takes only scripted players")
        return Entrant(label, opponent)

    def deals(self, entrant: Entrant, split: Split) -> Sequence[int]:
        return self.games[entrant.game].deals(entrant.opponent, split)

    def play(self, entrant: Entrant, seat: int, deal: int, luck: Luck) -> Episode:
        game = self.games[entrant.game]
        episode, action = game.play(entrant.opponent, seat % game.SEATS, deal, luck), None
        while isinstance(seen := advance(episode, action), Ask):
            action = yield seen._replace(rules=seen.rules or game.RULES)
        return seen

    def yardsticks(
        self, entrants: list[Entrant], weights: list[float], seats: list[int], episodes: int, fresh: bool
    ) -> dict[str, float]:
        """Those that every game has, weighed as the games are. The rules tell the agent which one it is in."""
        parts = []
        for label in dict.fromkeys(entrant.game for entrant in entrants):
            game, own = self.games[label], [i for i, entrant in enumerate(entrants) if entrant.game == label]
            opponents, shares = [entrants[i].opponent for i in own], [weights[i] for i in own]
            found = game.yardsticks(opponents, shares, sorted({seat % game.SEATS for seat in seats}), episodes, fresh)
            parts.append({name: value * sum(shares) / sum(weights) for name, value in (found or {}).items()})
        return {name: sum(part[name] for part in parts) for name in parts[0] if all(name in part for part in parts)}


def names(trained: dict[str, Game], held_out: dict[str, Game]) -> dict[str, Any]:
    """What a game's file would define. The games weigh the same, and their members take turns in the pool."""
    mixture = Mixture(trained | held_out)
    pools: list[list[str]] = []
    weights: dict[str, float] = {}
    for label, game in mixture.games.items():
        own = {f"{label}/{name}": game.WEIGHTS.get(name, 1.0) for name in game.pool(8)}
        weights |= {name: weight / sum(own.values()) for name, weight in own.items()}
        pools.append(list(own))
    pool = [name for name in chain(*zip_longest(*pools[: len(trained)])) if name]
    whole_games = tuple(chain(*pools[len(trained) :]))
    unseen = tuple(f"{label}/{name}" for label, game in trained.items() for name in game.HELD_OUT)
    return {
        "__file__": __file__,
        "RULES": f"Play {' or '.join(trained)}.",
        "SEATS": max(game.SEATS for game in mixture.games.values()),
        "OPPONENTS": {name: mixture.opponent(name) for name in pool},
        "WEIGHTS": weights,
        "HELD_OUT": whole_games or unseen,
        "holds_out_deals": any(game.holds_out_deals for game in mixture.games.values()),
        "DEFAULTS": {"groups": 16 * len(trained), "group_size": 4, "eval_tasks": 512},
    } | {name: getattr(mixture, name) for name in ("opponent", "deals", "play", "yardsticks")}
