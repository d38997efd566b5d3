"""Three doors, where finding out costs more than knowing pays. It tells MAGE's objective from LaMer's.

The prize is behind the same door in every episode. To pass pays 1, the prize pays 3, and an empty
door costs 4. So the best last episode (3) takes trying doors, and the best sum (3) is never to try.
"""

from functools import cache

from envs import Ask, End, Episode, Luck

RULES = "A prize of 3 is behind the same door each time. An empty door costs 4, and to pass pays 1."
UNIT = "coins"
DOORS = ("left", "middle", "right")
OPPONENTS = {door: door for door in DOORS}  # where the prize is
PASS, PRIZE, EMPTY = 1, 3, -4

# Without discounts, differential returns are exactly the last episode's reward, and cumulative ones the sum.
MAGE = {"gamma_traj": 1.0, "memory": "history"}
DEFAULTS = MAGE | {"groups": 6, "group_size": 16}
# Until it can read what it found, a door is a bad bet. Strong exploration keeps it opening them.
TINY = {"groups": 6, "group_size": 32, "explore": 1.0, "steps": 150}


def play(opponent: str, seat: int, deal: int, luck: Luck) -> Episode:
    action = yield Ask(" you take", ("pass", *DOORS))
    if action == "pass":
        return End(".", PASS, False)
    found = action == opponent
    return End(f", {action}={'prize' if found else 'empty'}.", PRIZE if found else EMPTY, found)


def yardsticks(
    opponents: list[str], weights: list[float], seats: list[int], episodes: int, fresh: bool
) -> dict[str, float]:
    """`optimal` is the best last episode, and `optimal_sum` the best total."""

    @cache
    def best(chances: tuple[float, ...], worth: tuple[float, ...]) -> float:
        """With the prize not yet found: each door's chance, and what each episode left counts for."""
        if not worth:
            return 0.0
        now, later, unfound = worth[0], worth[1:], sum(chances)
        tries = [
            chance * PRIZE * sum(worth) + (unfound - chance) * EMPTY * now + best(chances[:i] + chances[i + 1 :], later)
            for i, chance in enumerate(chances)
        ]
        return max([unfound * PASS * now + best(chances, later), *tries])

    prior = tuple(weight / sum(weights) for weight in weights)
    objectives = {"memoryless": (1,), "optimal": (0,) * (episodes - 1) + (1,), "optimal_sum": (1,) * episodes}
    return {name: best(prior, worth) for name, worth in objectives.items()}
