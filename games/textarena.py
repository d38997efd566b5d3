"""Any TextArena game for one or two players that needs no network: `--env textarena:TicTacToe-v0`.

TextArena has no scripted players, so the opponent is the learner's own snapshot or a saved run. A deal is
the game's seed. It lists no legal actions, and judges each reply itself.
"""

import io
import random
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import textarena
from textarena.envs.registration import ENV_REGISTRY

from envs import BLANK, WAIT, Ask, End, Episode, Luck, UserError, require

Kind = textarena.ObservationType
MOST_MOVES = 200  # a longer game ends there, and pays nothing
GROUP_STATES = (textarena.FFAMultiPlayerState, textarena.TeamMultiPlayerState, textarena.MinimalMultiPlayerState)
CORPORA = "words averaged_perceptron_tagger_eng"  # of nltk's, which the word games read


class Dice:
    """TextArena draws from the global generators. Each game gets its own state of them, so games can interleave."""

    def __init__(self, seed: int) -> None:
        self.python, self.numpy = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    def swap(self) -> None:
        outer = random.getstate(), np.random.get_state()
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        self.python, self.numpy = outer

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.swap()
        try:
            with redirect_stdout(io.StringIO()):  # some games print
                yield
        finally:
            self.swap()


@contextmanager
def offline(name: str) -> Iterator[None]:
    """Some games download word lists as they load, and some make a hosted model their judge."""

    def refuse(*_: object, **__: object) -> None:
        raise UserError(f"{name} calls a hosted model, which nanomage never does")

    with patch("nltk.download"), patch.dict(vars(textarena.agents), dict.fromkeys(textarena.agents.__all__, refuse)):
        yield


def begun(name: str, players: int, deal: int) -> Any:
    """The bare game, whose observations are lists of messages, with only its wrappers for actions."""
    spec = ENV_REGISTRY[name]
    with offline(name):
        env = unwrapped(textarena.make(name))
        for wrapper in spec.default_wrappers or ():
            if issubclass(wrapper, textarena.ActionWrapper):
                env = wrapper(env)
        env.reset(num_players=players, seed=deal)
    return env


def unwrapped(env: Any) -> Any:
    return unwrapped(env.env) if isinstance(env, textarena.Wrapper) else env


def said(messages: list[tuple[int, str, Any]], seat: int) -> str:
    """For the log, which has the agent's own moves already. The rules and the board are shown apart."""
    lines = []
    for sender, text, kind in messages:
        is_own_move = kind == Kind.PLAYER_ACTION and sender == seat
        if kind not in (Kind.PROMPT, Kind.GAME_BOARD) and not is_own_move:
            lines.append(f"\n{'He' if sender == 1 - seat else 'Game'}: {str(text).strip()}")
    return "".join(lines)


def play(opponent: Any, seat: int, deal: int, luck: Luck, name: str, players: int) -> Episode:
    dice, rules, board, invalid = Dice(deal), "", "", False
    with dice.in_use():
        env = begun(name, players, deal)
    for _ in range(MOST_MOVES):
        with dice.in_use():
            mover, messages = env.get_observation()
        if mover == seat:
            rules = "\n".join(text for _, text, kind in messages if kind == Kind.PROMPT) or rules
            board = [board, *(f"\n{text}\n" for _, text, kind in messages if kind == Kind.GAME_BOARD)][-1]
            text = said(messages, seat) + "\nYou:"
            action = yield Ask(text, (BLANK,), view=board, hint="your move", invalid=invalid, rules=rules)
        else:
            action = yield WAIT
        errors = getattr(env.state, "error_count", 0)
        with dice.in_use():
            done, _ = env.step(action or "")
        if mover == seat:
            invalid = getattr(env.state, "error_count", 0) > errors or env.state.game_info[seat]["invalid_move"]
        if done:
            break
    # The closing `reason` is left out. It is no observation, and may give away the secret of a deal that is replayed.
    reward = (env.state.rewards or {}).get(seat, 0)
    require(not isinstance(reward, str), f"{name} gave words for a reward, which is a fault of TextArena's: {reward}")
    won = reward >= 1 if players == 1 else reward > (env.state.rewards or {}).get(1 - seat, 0)
    return End(said(env.state.observations[seat], seat) or ".", reward, won, invalid=invalid)


def count_players(name: str) -> int:
    """A game says how many it takes only by refusing the others."""
    for players in (1, 2):
        try:
            with Dice(0).in_use():
                state = begun(name, players, 0).state
            needs_more = players == 1 and isinstance(state, GROUP_STATES)  # and does not check
            require(not needs_more, f"{name} is for a group of players, and nanomage plays one or two")
            return players
        except UserError:
            raise
        except LookupError as error:
            require("nltk" not in str(error).lower(), f"{name} needs word lists: python -m nltk.downloader {CORPORA}")
            failure: Exception = error
        except Exception as error:
            failure = error
    raise UserError(f"{name} does not start with one or two players: {type(failure).__name__}: {failure}")


def from_name(name: str) -> dict[str, Any]:
    name = name if name in ENV_REGISTRY else f"{name}-v0"
    require(name in ENV_REGISTRY, f"TextArena has no game {name!r}: see textarena.pprint_registry_detailed()")
    players = count_players(name)
    names: dict[str, Any] = {
        "RULES": f"Play {name.partition('-v')[0]}.",  # each seat's own come with its turns
        "play": partial(play, name=name, players=players),
        "SEATS": players,
        "DEALS": 2**30,
        "DEFAULTS": {"style": "think"},
    }
    if players == 1:
        return names | {"OPPONENTS": {"solo": None}}

    def opponent(other: str) -> None:
        raise UserError(f"unknown opponent {other!r}: TextArena has no scripted players, so use self or run:FOLDER")

    return names | {"pool": lambda _: ["self"], "opponent": opponent, "other_side": lambda deal: deal}
