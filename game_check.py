"""Playing a user's game at random before any training, to find its faults while they are cheap."""

import math
import pickle
import time
from collections.abc import Generator
from numbers import Real
from pathlib import Path
from typing import Any

from envs import BLANK, LIVE, WAIT, Ask, End, Game, Luck, advance
from errors import UserError, require
from own_game import blaming

MOST_TURNS = 1000


def check(game: Game, file: Path, invalid_moves: bool, seeds: int = 200) -> None:
    """Play at random against every opponent, twice from each seed and side by side, as training does."""
    require(game.SEATS in (1, 2), f"{file}: SEATS must be 1 or 2")
    require(game.SEATS == 2 or not game.other_side, f"{file}: a game with other_side must have SEATS = 2")
    require(isinstance(game.DEALS, int) and 0 < game.DEALS < 2**63, f"{file}: DEALS must be a positive whole number")
    for name in ("HELD_OUT", "VALIDATION", "FORM"):
        value = getattr(game, name)
        strings = not isinstance(value, str) and all(isinstance(x, str) for x in value)
        require(strings and len(set(value)) == len(value), f"{file}: {name} must be a tuple of different strings")
    positive = all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in game.WEIGHTS.values())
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


def check_opponent(game: Game, file: Path, name: str, opponent: Any) -> None:
    try:
        pickle.dumps(opponent)  # processes exchange their tasks
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(f"{file}: opponent {name!r} must be plain data or a function made with def") from error
    with blaming(file):
        train, test, _ = every = [game.deals(opponent, split) for split in ("train", "test", "all")]
        require(all(isinstance(deals, range | tuple) for deals in every), "deals must return a range or a tuple")
        if game.holds_out_deals:
            require(not any(deal in train for deal in test[:1000]), "deals gives the same deal to train and to test")


def check_episode(twins: list[Any], chooser: Luck, invalid_moves: bool) -> None:
    require(isinstance(twins[0], Generator), "play must be a generator: it yields an Ask for each turn")
    action, stubborn = None, chooser.below(4) == 0  # an untrained model may never make a valid move
    for turn in range(MOST_TURNS):
        try:
            seen, again = (well_formed(twin, action) for twin in twins)
        except Exception as error:
            if turn and action is None:
                error.add_note("in the think style, play is sent None for an invalid reply")
            raise
        same = "the same seed gave two different episodes: take all chance from `luck`, and keep no state outside play"
        require(seen == again, same)
        if isinstance(seen, End):
            require(turn, "the episode ended before the agent had a turn")
            return
        invalid = invalid_moves and (stubborn or chooser.below(4) == 0)
        action = None if invalid else chooser.random.choice(seen.actions).replace(BLANK, "words")
    raise UserError(f"an episode had not ended after {MOST_TURNS} turns: give it a limit")


def check_duel(game: Game, deal: int, mirrored: int, seed: int, chooser: Luck, invalid_moves: bool) -> None:
    """Two seats' copies of an episode must take turns, and end together."""
    copies, action = [game.play(LIVE, 0, deal, Luck(seed)), game.play(LIVE, 1, mirrored, Luck(seed))], None
    for _ in range(2 * MOST_TURNS):
        seen = [advance(episode, action) for episode in copies]
        if all(isinstance(x, End) for x in seen):
            return
        asks = [x for x in seen if isinstance(x, Ask)]
        in_step = len(asks) == 1 and WAIT in seen
        advice = "if they move at once, let seat 1 yield WAIT first and keep that move out of its text"
        require(in_step, f"against a LIVE opponent, one seat must yield WAIT whenever the other is asked; {advice}")
        invalid = invalid_moves and chooser.below(4) == 0
        action = None if invalid else chooser.random.choice(asks[0].actions).replace(BLANK, "words")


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
        require(isinstance(seen.view, str), f"a view must be a string, not {seen.view!r}")
        hash(seen.anchor)
    require(isinstance(seen.picture, str), f"a picture must be a string, not {seen.picture!r}")
    require(isinstance(seen.text, str), f"the text must be a string, not {seen.text!r}")
    return seen
