"""Rock-paper-scissors against players who each favour one throw.

python train.py --env examples/rps.py --model tiny
"""

from envs import Ask, End, Episode, Luck

RULES = "Play three rounds of rock-paper-scissors against one opponent. Learn what he likes, and win the last match."
UNIT = "points"
THROWS = ("rock", "paper", "scissors")  # each beats the one before it

OPPONENTS = {  # the odds of each throw
    "rocky": (8, 1, 1),
    "papery": (1, 8, 1),
    "snippy": (1, 1, 8),
    "mostly-rock": (7, 0, 3),
    "mostly-paper": (3, 7, 0),
    "mostly-scissors": (0, 3, 7),
}
HELD_OUT = ("mostly-rock", "mostly-paper", "mostly-scissors")  # for evaluation only

TINY = {"steps": 45, "groups": 6, "group_size": 16, "optimizer": "muon"}  # defaults under --model tiny


def play(opponent: tuple[int, ...], seat: int, deal: int, luck: Luck) -> Episode:
    """One episode. Its log reads `you throw rock, he has PAPER; you throw paper, he has ROCK; ...`"""
    points, news = 0, ""
    for turn in range(3):
        mine = yield Ask(f"{news} you throw", THROWS, anchor=turn)
        his = luck.pick(opponent)  # all chance comes from `luck`
        if mine is None:  # in the think style, a reply with no valid action
            points -= 1
        else:
            points += (0, 1, -1)[(THROWS.index(mine) - his) % 3]
        news = f", he has {THROWS[his].upper()};"
    return End(news, reward=points, success=points > 0)
