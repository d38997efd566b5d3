"""Kuhn poker: three cards, an ante of one chip, and one bet of one chip.

An opponent is written `bet/call`: for Jack, Queen and King, its chance of betting when it faces no
bet, then of calling when it faces one. `0,0,1/0,0,1` puts a chip in only with the King.
"""

import random
from collections.abc import Iterator
from functools import partial
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from envs import LIVE, WAIT, Ask, End, Episode, Luck, UserError, require

RULES = (
    "Play Kuhn poker against one opponent. King beats Queen beats Jack. Each antes 1 and may bet 1. "
    "Learn how he plays, and win the last hand."
)
UNIT = "chips"
SEATS = 2
TURNS = 6  # for each player, which only one who is asked again can use up
CARDS = ("Jack", "Queen", "King")
HANDS = tuple(permutations(range(3), 2))  # the agent's card, the opponent's
DEALS = len(HANDS)
# All pay in the same chips. Rescaled, a chip against one who always folds would outweigh two against a bluffer.
DEFAULTS = {"rescale": False}
TINY = {"optimizer": "muon", "steps": 70}
# With fresh deals the signal is faint, so the tiny model takes larger batches and smaller steps.
TINY_FRESH: dict[str, object] = {"groups": 576, "minibatch": 1200, "gamma_step": 1.0, "explore": 0.15}
TINY_FRESH |= {"explore_floor": 0.15, "lr": 5e-4, "lr_floor": 0.05, "betas": (0.9, 0.99), "steps": 400}
PAPER = {"opponents": ("conservative", "aggressive", "intermediate"), "weights": (0.3, 0.3, 0.4), "reward_scale": 5.0}

# Every way that a hand can go from the opponent's first move on. The model must pick the one that it saw.
SHOWDOWNS: tuple[str, ...] = ("he calls with", "he checks with", "he bets, you call, he shows")
SHOWDOWNS += ("he checks, you check, he shows", "he checks, you bet, he calls with")
FORM: tuple[str, ...] = ("he folds.", "he bets, you fold.", "he checks, you bet, he folds.")
FORM += tuple(f"{moves} {card}." for moves in SHOWDOWNS for card in CARDS)

NAMED = {
    "conservative": "0,0,1/0,0,1",
    "aggressive": "1,1,1/0,1,1",
    "intermediate": "0,1,1/0,0,1",
    "station": "0,0,0/1,1,1",
    "maniac": "1,1,1/1,1,1",
    "folder": "0,0,0/0,0,0",
    "bluffer": "1,0,1/0,1,1",
    "trapper": "1,0,0/0,0,1",
}
# Pools draw their mixed strategies in tenths, so they can never hold these.
HELD_OUT: tuple[str, ...] = (
    "nash",
    "0.15,0.35,0.85/0.05,0.45,0.95",
    "0.75,0.65,0.25/0.25,0.85,0.75",
    "0.45,0.05,0.55/0.55,0.15,0.85",
)
VALIDATION = ("0,1,1/0,1,1", "0,0,1/0,1,1", "1,1,1/0,0,1", "0,0,0/0,0,1", "1,0,1/0,0,1", "0,1,1/1,1,1", "0,0,0/0,1,1")

Odds = tuple[float, ...]  # three chances of betting, then three of calling
Opponent = tuple[Odds, Odds]  # when it moves first, when it moves second
NASH: Opponent = ((1 / 6, 0, 1 / 2, 0, 1 / 2, 1), (1 / 3, 0, 1, 0, 1 / 3, 1))  # Kuhn's, at alpha = 1/6


def pool(size: int) -> list[str]:
    require(size <= 10_000, f"--pop-size {size} is too large: use at most 10000")
    names, rng = {spec: name for name, spec in NAMED.items()}, random.Random(0)
    while len(names) < size:
        spec = "{:g},{:g},{:g}/{:g},{:g},{:g}".format(*(rng.randrange(11) / 10 for _ in range(6)))
        names.setdefault(spec, spec)
    return list(names.values())[:size]


def opponent(name: str) -> Opponent:
    name = name.strip().lower()
    if name == "nash":
        return NASH
    try:
        bet, call = (tuple(float(x) for x in half.split(",")) for half in NAMED.get(name, name).split("/"))
        if len(bet) == len(call) == 3 and all(0 <= x <= 1 for x in bet + call):
            return bet + call, bet + call
    except ValueError:
        pass
    raise UserError(
        f"unknown opponent {name!r}: use {', '.join(NAMED)}, nash, or six chances from 0 to 1 like 0,0.5,1/0,0,1"
    )


def other_side(deal: int) -> int:
    return HANDS.index(HANDS[deal][::-1])


def is_over(moves: str) -> bool:
    """In `moves`, p is a check or a fold and b is a bet or a call."""
    return moves in ("pp", "bp", "bb", "pbp", "pbb")


def chips(moves: str, seat: int, mine: int, his: int) -> int:
    if moves.endswith("bp"):
        return -1 if (len(moves) - 1) % 2 == seat else 1
    return (2 if "b" in moves else 1) * (1 if mine > his else -1)


def chance_of_chip(rival: Opponent, moves: str, card: int) -> float:
    """How likely the opponent, whose move it is, is to bet or call."""
    return rival[len(moves) % 2][card + 3 * ("b" in moves)]


def play(opponent: Opponent, seat: int, deal: int, luck: Luck, ask_again: bool = False) -> Episode:
    """The log of a hand reads: `Queen: you check, he bets, you call, he shows King.`

    An invalid action checks or folds, unless the player is to be asked again.
    """
    (mine, his), moves, turns = HANDS[deal], "", [0, 0]
    news = f" {CARDS[mine]}:"
    while not is_over(moves):
        actions, comma = ("fold", "call") if "b" in moves else ("check", "bet"), "," if moves else ""
        mover = len(moves) % 2
        if turns[mover] == TURNS:
            return End(f"{news}, and the hand is void.", 0, False)
        turns[mover] += 1
        if mover == seat:
            action = yield Ask(f"{news}{comma} you", actions, (mine, moves))
            news = ""
        elif opponent is LIVE:
            action = yield WAIT
        else:
            odds = chance_of_chip(opponent, moves, his)
            action = actions[luck.pick((1 - odds, odds))]
        if action is None and ask_again:
            continue
        chip = action == actions[1]
        if mover != seat:
            news += f"{comma} he {actions[chip]}s"
        moves += "pb"[chip]
    if not moves.endswith("bp"):
        news += f" with {CARDS[his]}" if news else f", he shows {CARDS[his]}"
    reward = chips(moves, seat, mine, his)
    return End(news + ".", reward, reward > 0)


PAPER_RULES = (
    "Play Kuhn poker against one opponent. The deck is a Jack, a Queen and a King, from lowest to highest. Each player "
    "antes 1 chip and is dealt one hidden card. A player who faces no bet may check, or bet 1 chip. One who faces a "
    "bet may fold, and lose the ante, or call with 1 chip. After a call or two checks, the higher card wins the pot. "
    "You have several tries, and play stops at your first win, so any earlier try below has failed."
)
VARIANTS = {"paper": {"RULES": PAPER_RULES, "play": partial(play, ask_again=True)}}


# Yardsticks, for evaluation only ------------------------------------------------------------------

Floats = NDArray[np.float64]
PLANS = (  # by seat, the ways to play one card, each as the endings it can lead to
    (("bp", "bb"), ("pp", "pbp"), ("pp", "pbb")),
    tuple((*free, facing) for free in (("pp",), ("pbp", "pbb")) for facing in ("bp", "bb")),
)
MOST_NUMBERS = 30_000_000  # in one hand's beliefs, past which the optimum is left unknown


def yardsticks(
    opponents: list[Opponent], weights: list[float], seats: list[int], episodes: int, fresh: bool
) -> dict[str, float]:
    prior = np.array(weights) / sum(weights)
    values = {
        name: float(np.mean([best_last_hand(opponents, prior, seat, hands, fresh) for seat in seats]))
        for name, hands in (("memoryless", 1), ("optimal", episodes))
    }
    return {name: value for name, value in values.items() if not np.isnan(value)}


def sightings(opponents: list[Opponent], seat: int) -> Iterator[tuple[int, str, Floats, int]]:
    """All that the agent can see of a hand: its card, the moves, their likelihood, the chips won.

    The likelihood is per [opponent, deal], given that the agent makes its own moves as listed.
    """
    for mine in range(3):
        for moves in ("pp", "bp", "bb", "pbp", "pbb"):
            others = [card for card in range(3) if card != mine]
            for possible in [others] if moves.endswith("bp") else [[card] for card in others]:
                likelihood = np.zeros((len(opponents), DEALS))
                for his in possible:
                    odds = np.ones(len(opponents))
                    for i in range(1 - seat, len(moves), 2):
                        chip = np.array([chance_of_chip(rival, moves[:i], his) for rival in opponents])
                        odds *= chip if moves[i] == "b" else 1 - chip
                    likelihood[:, HANDS.index((mine, his))] = odds
                yield mine, moves, likelihood, chips(moves, seat, mine, possible[0])


def best_last_hand(opponents: list[Opponent], prior: Floats, seat: int, hands: int, fresh: bool) -> float:
    """Bayes-optimal play: list every belief that each hand can start from, then work backwards."""
    cards, endings, likelihoods, won = zip(*sightings(opponents, seat), strict=True)
    # A belief is over opponents if deals are fresh, and over (opponent, deal) pairs if one is replayed.
    likelihood = np.array([x.mean(1) if fresh else x.ravel() for x in likelihoods])  # [sightings, worlds]
    beliefs = (prior if fresh else np.repeat(prior, DEALS) / DEALS)[None]
    layers = []
    for _ in range(hands - 1):
        chance = beliefs @ likelihood.T  # [beliefs, sightings]
        before, seen = chance.nonzero()
        if len(before) * beliefs.shape[1] > MOST_NUMBERS:
            return np.nan
        after = beliefs[before] * likelihood[seen] / chance[before, seen, None]
        rounded = after.astype(np.float32).view(f"V{4 * after.shape[1]}").ravel()
        _, distinct, which = np.unique(rounded, return_index=True, return_inverse=True)
        successor = np.zeros(chance.shape, np.int64)
        successor[before, seen] = which
        layers.append((chance, successor))
        beliefs = after[distinct]

    follows = np.array(
        [
            [[c == card and e in plan for c, e in zip(cards, endings, strict=True)] for plan in PLANS[seat]]
            for card in range(3)
        ]
    )

    def best(worth: Floats) -> Floats:
        """From what each sighting adds [beliefs, sightings] to the best plan's sum, for every card."""
        return np.einsum("bs,cps->bcp", worth, follows).max(2).sum(1)

    value = best(beliefs @ likelihood.T * np.array(won))
    for chance, successor in reversed(layers):
        value = best(chance * value[successor])
    return float(value[0])
