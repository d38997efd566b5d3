"""Playing a game at random before any training: to find its faults while they are cheap, and to learn its words."""

import pickle
import random
import time
from collections.abc import Collection, Iterator
from numbers import Integral, Real
from typing import Any

from ..envs import BLANK, LIVE, WAIT, Ask, End, Episode, Game, Luck, advance
from ..errors import UserError, require
from .guard import blaming
from .opponents import Rival


def check(game: Game, file: str, invalid_moves: bool, seeds: int = 200) -> None:
    """Play at random against every opponent, twice from each seed and side by side, as training does."""
    require(game.SEATS in (1, 2), f"{file}: SEATS must be 1 or 2")
    require(game.SEATS == 2 or not game.other_side, f"{file}: a game with other_side must have SEATS = 2")
    require(
        isinstance(game.DEALS, Integral) and 0 < game.DEALS < 2**63, f"{file}: DEALS must be a positive whole number"
    )
    for name in ("HELD_OUT", "VALIDATION", "FORM"):
        value = getattr(game, name)
        strings = (
            isinstance(value, Collection) and not isinstance(value, str) and all(isinstance(x, str) for x in value)
        )
        require(strings and len(set(value)) == len(value), f"{file}: {name} must be a tuple of different strings")
    require(isinstance(game.UNIT, str), f"{file}: UNIT must be a string")
    positive = all(isinstance(weight, Real) and 0 < float(weight) < float("inf") for weight in game.WEIGHTS.values())
    require(positive, f"{file}: WEIGHTS must be above 0")
    with blaming(file):
        require(game.pool(8), "OPPONENTS must be a dict with at least one name that is not in HELD_OUT")
        names, start = (
            [*dict.fromkeys([*game.pool(8), *game.OPPONENTS]), *game.HELD_OUT, *game.VALIDATION],
            time.monotonic(),
        )
        require(all(isinstance(name, str) for name in names), "the opponents' names must be strings")
        opponents = [game.opponent(name) for name in names]
    for name in game.WEIGHTS.keys() - names:
        raise UserError(f"{file}: WEIGHTS has {name!r}, which is not an opponent")
    for name, opponent in zip(names, opponents, strict=True):
        check_opponent(game, file, name, opponent)
    with blaming(file):
        for seed in range(seeds):
            chooser, opponent = Luck(-seed - 1), opponents[seed % len(opponents)]
            if deals := game.deals(opponent, "test" if seed // len(opponents) % 2 else "train"):
                task = opponent, chooser.below(game.SEATS), deals[chooser.below(len(deals))]
                check_episode([game.play(*task, Luck(seed)) for _ in range(2)], chooser, invalid_moves)
                if game.other_side:
                    check_duel(game, task[2], game.other_side(task[2]), seed, chooser, invalid_moves)
            if time.monotonic() > start + 2:
                break


def check_opponent(game: Game, file: str, name: str, opponent: Any) -> None:
    try:
        pickle.dumps(opponent)  # processes exchange their tasks
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(f"{file}: opponent {name!r} must be plain data or a function made with def") from error
    with blaming(file):
        train, test, _ = every = [game.deals(opponent, split) for split in ("train", "test", "all")]
        require(all(isinstance(deals, range | tuple) for deals in every), "deals must return a range or a tuple")
        if game.holds_out_deals:
            require(not any(deal in train for deal in test[:1000]), "deals gives the same deal to train and to test")


def check_episode(twins: list[Episode], chooser: Luck, invalid_moves: bool) -> None:
    stubborn = chooser.below(4) == 0  # an untrained model may never make a valid move
    seen, again = (advance(twin, None) for twin in twins)
    require(isinstance(seen, Ask), "the episode ended before the agent had a turn")
    while seen == again and isinstance(seen, Ask):
        invalid = invalid_moves and (stubborn or chooser.below(4) == 0)
        action = None if invalid else chooser.random.choice(seen.actions).replace(BLANK, "words")
        seen, again = (advance(twin, action) for twin in twins)
    same = "the same seed gave two different episodes: take all chance from `luck`, and keep no state outside play"
    require(seen == again, same)


def check_duel(game: Game, deal: int, mirrored: int, seed: int, chooser: Luck, invalid_moves: bool) -> None:
    """Two seats' copies of an episode must take turns, and end together."""
    copies, action = [game.play(LIVE, 0, deal, Luck(seed)), game.play(LIVE, 1, mirrored, Luck(seed))], None
    while True:
        seen = [advance(episode, action) for episode in copies]
        if all(isinstance(x, End) for x in seen):
            return
        asks = [x for x in seen if isinstance(x, Ask)]
        in_step = len(asks) == 1 and WAIT in seen
        advice = "if they move at once, let seat 1 yield WAIT first and keep that move out of its text"
        require(in_step, f"against a LIVE opponent, one seat must yield WAIT whenever the other is asked; {advice}")
        invalid = invalid_moves and chooser.below(4) == 0
        action = None if invalid else chooser.random.choice(asks[0].actions).replace(BLANK, "words")


def random_play(episode: Episode, rng: random.Random) -> Iterator[Ask | End]:
    """A LIVE opponent makes no valid move."""
    action = None
    while not isinstance(seen := advance(episode, action), End):
        action = None
        if seen is not WAIT:
            yield seen
            action = rng.choice(seen.actions).replace(BLANK, seen.text)
    yield seen


def sample_texts(game: Game, episodes: int = 200, with_rewards: bool = False) -> Iterator[str]:
    """What a random player reads and writes: the tiny model's vocabulary."""
    luck, opponents = Luck(0), [game.opponent(name) for name in game.pool(8)]
    opponents = [LIVE if isinstance(opponent, Rival) else opponent for opponent in opponents]
    tasks = [(opponent, deals) for opponent in opponents if (deals := game.deals(opponent, "train"))]
    yield game.RULES
    for i in range(episodes):
        opponent, deals = tasks[i % len(tasks)]
        episode = game.play(opponent, luck.below(game.SEATS), deals[luck.below(len(deals))], luck)
        for seen in random_play(episode, luck.random):
            yield seen.text
            if isinstance(seen, Ask):
                yield from (seen.view, *(f" {action}" for action in seen.actions))
                yield from [seen.rules] if seen.rules else []
            elif with_rewards:
                yield f"{seen.reward} {seen.success}"
