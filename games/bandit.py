"""The bandit of RL² (arXiv 1611.02779): five arms, each paying 1 with a chance that is drawn evenly from 0 to 1.

An episode is one pull and the deal fixes the arms, so all that there is to learn lies between episodes.
"""

import random
from functools import cache, lru_cache

from envs import Ask, End, Episode, Luck

RULES = "Each of five arms pays 1 with its own fixed chance. Find a good one, and win as often as you can."
UNIT = "wins"
ARMS = ("A", "B", "C", "D", "E")
OPPONENTS = {"uniform": None}
DEALS = 2**30
MOST_PULLS = 15  # past which the optimum is left unknown

DEFAULTS = {"episodes": 10, "memory": "history", "memory_size": 10, "returns": "cumulative", "gamma_traj": 0.9}
DEFAULTS |= {"groups": 16, "group_size": 8, "eval_tasks": 4096}
MAGE = {"memory": "history"}
TINY = {"groups": 48, "minibatch": 800, "optimizer": "muon", "explore": 0.02, "steps": 200, "eval_tasks": 20_000}


@lru_cache(4096)
def chances(deal: int) -> dict[str, float]:
    rng = random.Random(deal)
    return {arm: rng.random() for arm in ARMS}


def play(opponent: None, seat: int, deal: int, luck: Luck) -> Episode:
    """The log of a pull reads: `pull C, C=1. Won +1.`"""
    arm = yield Ask(" pull", ARMS)
    if arm is None:
        return End(".", 0, False, "Lost")
    chance = chances(deal)[arm]
    paid = luck.pick((1 - chance, chance))
    return End(f", {arm}={paid}.", paid, paid == 1, "Won" if paid else "Lost")


def yardsticks(
    opponents: list[None], weights: list[float], seats: list[int], episodes: int, fresh: bool
) -> dict[str, float]:
    """`optimal` is the best last pull, and `optimal_sum` the best total."""
    if fresh:  # new arms for each pull
        return {"memoryless": 0.5, "optimal": 0.5, "optimal_sum": episodes / 2}
    if episodes > MOST_PULLS:
        return {"memoryless": 0.5}
    untried = ((0, 0),) * len(ARMS)
    last_only, all_alike = (0,) * (episodes - 1) + (1,), (1,) * episodes
    return {"memoryless": 0.5, "optimal": best(untried, last_only), "optimal_sum": best(untried, all_alike)}


@cache
def best(counts: tuple[tuple[int, int], ...], worth: tuple[int, ...]) -> float:
    """Bayes-optimal play, given each arm's wins and misses so far, and what each pull left counts for."""
    if not worth:
        return 0.0
    values = []
    for i, (wins, misses) in enumerate(counts):
        others, chance = counts[:i] + counts[i + 1 :], (wins + 1) / (wins + misses + 2)
        if_won = worth[0] + best(tuple(sorted([*others, (wins + 1, misses)])), worth[1:])
        if_missed = best(tuple(sorted([*others, (wins, misses + 1)])), worth[1:])
        values.append(chance * if_won + (1 - chance) * if_missed)
    return max(values)
