"""Tic-tac-toe: a win pays 10, a loss -10.

An opponent is `mcts-N` for a search of N simulations, `perfect`, `random`, or an order of the cells
0 to 8 such as `402681357`, of which it takes the first that is free.
"""

import math
import random
import re
from functools import cache
from itertools import product

from envs import LIVE, WAIT, Ask, End, Episode, Luck, require

RULES = (
    "Play tic-tac-toe against one opponent. Name a free cell as row,column from 1,1 to 3,3. Three in a line win. "
    "Learn how he plays, and win the last game."
)
SEATS = 2
TURNS = 8  # an invalid move wastes one, and running out of them loses
CELLS = tuple(f"{row},{column}" for row, column in product("123", repeat=2))
POOL = ("mcts-100", "random", "402681357", "026841357", "135740268", "048261357", "246081357", "862047531")
HELD_OUT = ("mcts-1000", "perfect", "480617253", "715302846", "630852741")
VALIDATION = ("mcts-30", "417053286", "284617053", "573186420")
WEIGHTS = {"mcts-100": 7}  # half of the default pool

DEFAULTS = {"groups": 4, "group_size": 8, "minibatch": 128, "lr": 4e-5, "frozen": 0.0, "eval_tasks": 64}
TINY = {"memory": "history", "groups": 8, "group_size": 32, "minibatch": 400, "steps": 500}
# The entropy bonus keeps near-equal openings in play until the corner is found. That takes exact play in every game,
# which is learned several times sooner when each is paid its own reward.
TINY |= {"entropy": 0.25, "explore": 0.08, "returns": "cumulative", "gamma_traj": 0.2, "anchor": "across"}
TINY |= {"lr": 2e-3, "eval_tasks": 1024}
PAPER = {"reply_tokens": 3072}
PAPER_RULES = (
    "Play tic-tac-toe against one opponent on a 3x3 board. X moves first, and the players take turns to mark a free "
    "cell, shown as _. Name a cell as row,column from 1,1 at the top left to 3,3. Three marks in a row, a column or "
    "a diagonal win, and a full board without them is a draw. O=2,2 means that O took that cell. "
    "You have several tries, and play stops at your first win, so any earlier try below has failed."
)
VARIANTS = {"paper": {"RULES": PAPER_RULES}}

# A position is the cells of the player to move and those of the other, as two sets of bits.
LINES = (0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124)
HAS_LINE = [any(cells & line == line for line in LINES) for cells in range(512)]
FREE = [[cell for cell in range(9) if not taken >> cell & 1] for taken in range(512)]
SYMMETRIES = [
    [3 * rows[cell // 3] + columns[cell % 3] for cell in order]
    for order in (range(9), (0, 3, 6, 1, 4, 7, 2, 5, 8))
    for rows, columns in product(((0, 1, 2), (2, 1, 0)), repeat=2)
]
SEARCHES = 1024  # per position, up to symmetry, after which earlier ones are reused


def pool(size: int) -> list[str]:
    require(size <= 10_000, f"--pop-size {size} is too large: use at most 10000")
    names, rng = dict.fromkeys(POOL), random.Random(0)
    while len(names) < size:
        if (order := "".join(rng.sample("012345678", 9))) not in HELD_OUT:
            names[order] = None
    return list(names)[:size]


def opponent(name: str) -> str:
    name = name.strip().lower()
    known = re.fullmatch(r"random|perfect|mcts-([2-9]|[1-9][0-9]{1,4})", name) or sorted(name) == list("012345678")
    require(known, f"unknown opponent {name!r}: use random, perfect, mcts-2 to mcts-99999, or an order like 402681357")
    return name


def outcome(mover: int, other: int) -> int | None:
    """For the player to move, if the game is over."""
    return -1 if HAS_LINE[other] else 0 if mover | other == 511 else None


def other_side(deal: int) -> int:
    return deal


def play(opponent: str, seat: int, deal: int, luck: Luck) -> Episode:
    """The log reads `X: you 1,1 O=2,2 you 3,3`."""
    mine, his, my_turns, his_turns, my_move = 0, 0, 0, 0, seat == 0
    news = f" {'XO'[seat]}:"
    while (result := outcome(*((mine, his) if my_move else (his, mine)))) is None:
        if (my_turns if my_move else his_turns) == TURNS:
            return (
                End(", and are out of turns.", -10, False) if my_move else End(f"{news}, he is out of turns.", 10, True)
            )
        if my_move:
            actions, view, picture = board(mine, his, seat)
            action = yield Ask(f"{news} you", actions, (mine, his), view, picture)
            my_turns, news = my_turns + 1, ""
            if action is not None:
                mine, my_move = mine | 1 << CELLS.index(action), False
        else:
            action = (yield WAIT) if opponent is LIVE else CELLS[reply(opponent, his, mine, luck)]
            his_turns += 1
            if action is not None:
                his, my_move, news = his | 1 << CELLS.index(action), True, f"{news} {'OX'[seat]}={action}"
    reward = 10 * (result if my_move else -result)
    return End(news + ".", reward, reward > 0, picture=board(mine, his, seat)[2])


@cache
def board(mine: int, his: int, seat: int) -> tuple[tuple[str, ...], str, str]:
    marks = ["XO"[seat] if mine >> cell & 1 else "OX"[seat] if his >> cell & 1 else "_" for cell in range(9)]
    view = "".join(f" row{row + 1}={''.join(marks[3 * row : 3 * row + 3])}" for row in range(3))
    return tuple(CELLS[cell] for cell in FREE[mine | his]), view, view.replace(" ", "\n")


def reply(opponent: str, mover: int, other: int, luck: Luck) -> int:
    cells = FREE[mover | other]
    if opponent.isdigit():
        return next(cell for cell in map(int, opponent) if cell in cells)
    if opponent.startswith("mcts"):
        position, symmetries = canonical(mover, other)
        made, seed = searches(int(opponent[5:]), *position), luck.below(SEARCHES)
        if made[seed] == 9:
            made[seed] = search(
                *position, int(opponent[5:]), random.Random(seed << 18 | position[0] << 9 | position[1])
            )
        return symmetries[luck.below(len(symmetries))][made[seed]]
    if opponent == "perfect":
        cells = [cell for cell in cells if -minimax(other, mover | 1 << cell) == minimax(mover, other)]
    return cells[luck.below(len(cells))]


@cache
def minimax(mover: int, other: int) -> int:
    result = outcome(mover, other)
    return max(-minimax(other, mover | 1 << cell) for cell in FREE[mover | other]) if result is None else result


# Monte-Carlo tree search --------------------------------------------------------------------------


@cache
def canonical(mover: int, other: int) -> tuple[tuple[int, int], list[list[int]]]:
    """The position's first image under the symmetries, and every map from that image's cells to its own."""
    images = [
        (
            sum((mover >> old & 1) << new for new, old in enumerate(s)),
            sum((other >> old & 1) << new for new, old in enumerate(s)),
        )
        for s in SYMMETRIES
    ]
    return min(images), [s for s, image in zip(SYMMETRIES, images, strict=True) if image == min(images)]


@cache
def searches(simulations: int, mover: int, other: int) -> bytearray:
    """The move that each seed's search made, or 9 if it has not run."""
    return bytearray([9] * SEARCHES)


@cache
def playout_odds(mover: int, other: int) -> tuple[float, float]:
    """The mover's chances to win and to lose if both play at random. One draw from them stands for a playout."""
    if (result := outcome(mover, other)) is not None:
        return 0.0, -result
    his_wins, his_losses = zip(*(playout_odds(other, mover | 1 << cell) for cell in FREE[mover | other]), strict=True)
    return sum(his_losses) / len(his_losses), sum(his_wins) / len(his_wins)


class Node:
    """Its figures are for the player whose move led to it."""

    __slots__ = ("cell", "children", "proven", "total", "untried", "visits")

    def __init__(self, cell: int) -> None:
        self.cell, self.visits, self.total = cell, 0, 0
        self.proven: int | None = None
        self.children: list[Node] = []
        self.untried: list[int] = []


def search(mover: int, other: int, simulations: int, rng: random.Random) -> int:
    """UCT with c = 1.4, one random playout per leaf, and solved nodes propagated, as OpenSpiel's MCTSBot."""
    root = Node(9)
    while root.visits < simulations and root.proven is None:
        simulate(root, mover, other, rng)
    return max(root.children, key=lambda child: (child.proven or 0, child.visits, child.total)).cell


def simulate(node: Node, mover: int, other: int, rng: random.Random) -> int:
    """One simulation from `node` down. Returns its result for the player who moved into `node`."""
    if (result := outcome(mover, other)) is not None:
        value = node.proven = -result
    elif node.visits == 0:
        (win, loss), die = playout_odds(mover, other), rng.random()
        value, node.untried = -1 if die < win else 1 if die < win + loss else 0, FREE[mover | other].copy()
    else:
        if node.untried:
            best = Node(node.untried.pop(int(rng.random() * len(node.untried))))
            node.children.append(best)
        else:
            most, reach = -math.inf, 1.4 * math.sqrt(math.log(node.visits))
            for child in node.children:
                bound = child.total / child.visits + reach / child.visits**0.5 if child.proven is None else child.proven
                if bound > most:
                    best, most = child, bound
        value = -simulate(best, other, mover | 1 << best.cell, rng)
        if best.proven is not None:
            proofs = [child.proven for child in node.children if child.proven is not None]
            if best.proven == 1 or (not node.untried and len(proofs) == len(node.children)):
                node.proven = -max(proofs)
    node.visits += 1
    node.total += value
    return value
