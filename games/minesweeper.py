"""Minesweeper as in LaMer: 6x6, seven turns, and the same board in each episode, so a mine once hit can be avoided.

A class of tasks is a number of mines.
"""

import random
from functools import lru_cache
from itertools import product

from envs import Ask, End, Episode, Luck, belongs, seeds

RULES = (
    "Play Minesweeper on a 6x6 board. 2,5=1 means that row 2, column 5 is open and touches 1 mine. "
    "Name a covered cell as row,column. Open all but the mines in seven turns. Learn from each try, and win the last."
)
SIZE, TURNS = 6, 7
OPPONENTS = {f"{mines}-mines": mines for mines in (3, 4, 5)}
HELD_OUT = ("4-mines", "5-mines")
deals = seeds

DEFAULTS = {"groups": 4, "group_size": 4, "minibatch": 64, "lr": 4e-5, "frozen": 0.0, "eval_tasks": 96}
TINY = {"memory": "history", "stop_at_success": True, "groups": 96, "group_size": 2, "minibatch": 600, "steps": 360}
# Boards seldom meet again, so an anchor has no baseline; and a steep discount blames a loss on the click that hit.
TINY |= {"estimator": "reinforce", "returns": "cumulative", "success_only": True, "gamma_step": 0.3}
TINY |= {"gamma_traj": 0.2, "optimizer": "muon", "lr": 2.5e-3, "lr_floor": 0.1, "explore": 0.01, "eval_tasks": 1024}
TINY |= {"reflection_tokens": 4, "reflection_weight": 1.0}  # to the tiny model, a cell and its number are one token
PAPER = {"length_cost": 0.0, "kl": 0.0}
PAPER_RULES = (
    "Play Minesweeper on a 6x6 board with hidden mines. A covered cell is shown as ?, and an open one as the number of "
    "mines among its eight neighbours; 2,5=1 means that row 2, column 5 opened with a 1. In each of seven turns, name "
    "a covered cell as row,column. A 0 opens its neighbours too, and a mine ends the try. Open all but the mines to "
    "win. You have several tries on one board, and play stops at your first win, so any earlier try below has failed."
)
VARIANTS = {"paper": {"RULES": PAPER_RULES}}

PLACES = list(product(range(1, SIZE + 1), repeat=2))
CELLS = {f"{row},{column}": cell for cell, (row, column) in enumerate(PLACES)}
NAMES = tuple(CELLS)
AROUND = [[i for i, (r, c) in enumerate(PLACES) if max(abs(r - row), abs(c - column)) == 1] for row, column in PLACES]
MINE = -1

Board = tuple[int, ...]  # each cell's number of neighbouring mines, or MINE


def opened_by(board: Board, cell: int) -> frozenset[int]:
    """An empty cell opens its neighbours, and so on."""
    found, todo = {cell}, [cell]
    for each in todo:
        if board[each] == 0:
            todo += [near for near in AROUND[each] if near not in found]
            found.update(AROUND[each])
    return frozenset(found)


@lru_cache(4096)
def generate(mines: int, deal: int) -> tuple[Board, frozenset[int]]:
    """A board, and what is open at its start. Held-out boards have layouts of mines that training never gets."""
    rng = random.Random(f"{mines} {deal}")
    while True:
        start, *laid = rng.sample(range(SIZE**2), mines + 1)
        if belongs(sorted(laid), deal):
            board = tuple(MINE if cell in laid else sum(m in near for m in laid) for cell, near in enumerate(AROUND))
            if len(opened := opened_by(board, start)) < SIZE**2 - mines:
                return board, opened


def report(board: Board, cells: frozenset[int]) -> str:
    return "".join(f" {NAMES[cell]}={board[cell]}" for cell in sorted(cells))


@lru_cache(4096)
def ask(board: Board, opened: frozenset[int], new: frozenset[int]) -> Ask:
    marks = [str(number) if cell in opened else "?" for cell, number in enumerate(board)]
    rows = [" ".join([str(row + 1), *marks[SIZE * row : SIZE * (row + 1)]]) for row in range(SIZE)]
    picture = "\n".join(["  " + " ".join(str(column + 1) for column in range(SIZE)), *rows])
    covered = tuple(name for name, cell in CELLS.items() if cell not in opened)
    return Ask(f"{report(board, new)} you", covered, picture, picture=picture, idle=NAMES)


def play(mines: int, seat: int, deal: int, luck: Luck) -> Episode:
    """The log names each cell as it opens: `3,4=1 you 6,6 5,5=1 5,6=1 6,5=1 6,6=0 you 3,3 3,3=mine.`"""
    board, opened = generate(mines, deal)
    new, reward = opened, 0.0
    for _ in range(TURNS):
        action = yield ask(board, opened, new)
        if action is None or CELLS[action] in opened:
            new, reward = frozenset(), reward - 1
            continue
        if board[CELLS[action]] == MINE:
            return End(f" {action}=mine.", reward - 0.1, False)
        new = opened_by(board, CELLS[action]) - opened
        opened |= new
        if len(opened) == SIZE**2 - mines:
            return End(report(board, new) + ".", reward + 10, True)
        reward += 0.5 if len(new) == 1 else 2
    return End(report(board, new) + ".", reward, False)
