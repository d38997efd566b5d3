"""Sokoban: seven turns of up to three moves, in generated 6x6 rooms or in the levels of a file.

Rewards follow gym-sokoban: -0.1 a move, +1 or -1 for a box onto or off a target, and +10 for the solve.
A class of tasks is a number of boxes.
"""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import groupby, islice, product
from pathlib import Path
from typing import Any, NamedTuple

from envs import Ask, End, Episode, Luck, Split, belongs, require, seeds

RULES = (
    "Play Sokoban: push every box onto a target. You cannot pull. In each of seven turns, make up to three moves: "
    "up, down, left or right. box=-1,2 is one row above you and two columns to your right; done is a box on a target. "
    "Learn from each try, and solve the room in the last."
)
KEY = "# wall, _ floor, @ you, + you on a target, $ box, . target, * box on a target"
TURNS, SHORTEST, LONGEST = 7, 5, 21

DEFAULTS: dict[str, Any] = {"groups": 2, "group_size": 4, "minibatch": 64, "lr": 4e-5, "frozen": 0.0}
DEFAULTS |= {"stop_at_success": True, "eval_tasks": 32, "eval_temperature": 0.7}
TINY = {"memory": "history", "groups": 32, "minibatch": 600, "steps": 1000, "eval_tasks": 1024}
TINY |= {"returns": "cumulative", "gamma_traj": 0.2, "gamma_step": 0.7, "anchor": "across"}
TINY |= {"optimizer": "muon", "lr": 2e-3, "lr_floor": 0.1, "explore": 0.03}
PAPER = {"opponents": ("2-box",), "steps": 300, "length_cost": 1.0, "kl": 0.0}

Cell = complex  # row + column * 1j, so that a move is an addition
Cells = frozenset[Cell]
MOVES = {"up": -1, "down": 1, "left": -1j, "right": 1j}
ACTIONS = tuple(" ".join(moves) for n in (1, 2, 3) for moves in product(MOVES, repeat=n))


class Room(NamedTuple):
    floor: Cells  # all that is not wall
    targets: Cells
    boxes: Cells
    player: Cell


class Rooms(NamedTuple):
    boxes: int
    file: Path | None = None
    easy: bool = False  # at most five moves from solved, and for training only


OPPONENTS = {"2-box": Rooms(2), "2-box-easy": Rooms(2, easy=True), "1-box": Rooms(1), "3-box": Rooms(3)}
HELD_OUT = ("1-box", "3-box")


def step(floor: Cells, boxes: Cells, player: Cell, move: Cell) -> tuple[Cells, Cell]:
    """The boxes and the player after a move. If it is blocked, they are as before."""
    ahead = player + move
    if ahead not in boxes:
        return boxes, ahead if ahead in floor else player
    if ahead + move in floor and ahead + move not in boxes:
        return boxes ^ {ahead, ahead + move}, ahead
    return boxes, player


def play(rooms: Rooms, seat: int, deal: int, luck: Luck, hint: str = "") -> Episode:
    floor, targets, boxes, player = read(rooms.file)[deal] if rooms.file else generate(rooms.boxes, deal, rooms.easy)
    moves, placed = 0, len(boxes & targets)

    def end(bonus: int) -> End:
        reward = bonus + len(boxes & targets) - placed - moves / 10
        return End(".", reward, bonus > 0, picture=draw(Room(floor, targets, boxes, player)))

    for _ in range(TURNS):
        action = yield ask(Room(floor, targets, boxes, player))._replace(hint=hint)
        for move in (action or "none").split():  # an invalid action costs one move
            boxes, player = step(floor, boxes, player, MOVES.get(move, 0))
            moves += 1
            if boxes == targets:
                return end(10)
    return end(0)


@lru_cache(4096)
def ask(room: Room) -> Ask:
    """The room as the player sees it from where he stands, and the turns in which no move is blocked."""
    floor, targets, boxes, player = room
    kinds = {"floor": floor - targets - boxes - {player}, "target": targets - boxes, "box": boxes - targets}
    kinds["done"] = boxes & targets
    view = "".join(f" {kind}={r},{c}" for kind, cells in kinds.items() for r, c in places(cells, player))
    walks: list[tuple[tuple[str, ...], Cells, Cell]] = [((), boxes, player)]
    for words, now, here in walks:
        for word, move in MOVES.items() if len(words) < 3 else ():
            if (after := step(floor, now, here, move))[1] != here:
                walks.append(((*words, word), *after))
    actions = tuple(" ".join(words) for words, _, _ in walks[1:]) or ACTIONS[:4]
    return Ask(" you", actions, (boxes, player), view, f"{draw(room)}\n{KEY}", ACTIONS)


def places(cells: Cells, origin: Cell = 0) -> list[tuple[int, int]]:
    return sorted((int((cell - origin).real), int((cell - origin).imag)) for cell in cells)


def draw(room: Room) -> str:
    marks = dict.fromkeys(room.floor, "_") | dict.fromkeys(room.targets, ".")
    marks |= {box: "$*"[box in room.targets] for box in room.boxes} | {room.player: "@+"[room.player in room.targets]}
    rows, columns = (range(min(axis) - 1, max(axis) + 2) for axis in zip(*places(room.floor), strict=True))
    return "\n".join(" ".join(marks.get(complex(r, c), "#") for c in columns) for r in rows)


# Generated rooms ----------------------------------------------------------------------------------

INSIDE = frozenset(complex(row, column) for row, column in product(range(1, 5), repeat=2))


def backwards(floor: Cells, targets: Cells) -> Iterator[list[tuple[Cells, Cell]]]:
    """The states that are exactly 0, 1, 2... moves from solved, by a breadth-first search that pulls."""
    layer = [(targets, complex(*place)) for place in places(floor - targets)]
    seen = set(layer)
    while layer:
        yield layer
        before, layer = layer, []
        for boxes, player in before:
            for move in MOVES.values():
                if (back := player - move) in floor and back not in boxes:
                    for earlier in (boxes, boxes ^ {player, player + move}) if player + move in boxes else (boxes,):
                        if (earlier, back) not in seen:
                            seen.add((earlier, back))
                            layer.append((earlier, back))


@lru_cache(4096)
def generate(boxes: int, deal: int, easy: bool = False) -> Room:
    """Carve a floor by a random walk, place targets, and take any start that has no box on one and is in range."""
    rng = random.Random(f"{boxes} {deal}")
    while True:
        here, move, carved = complex(rng.randint(1, 4), rng.randint(1, 4)), 1 + 0j, set()
        for _ in range(20):
            move = rng.choice((1, -1, 1j, -1j)) if rng.random() < 0.35 or here + move not in INSIDE else move
            here = here + move if here + move in INSIDE else here
            carved |= {here, here + rng.choice((1, -1, 1j, -1j))}
        floor = INSIDE & carved
        if len(floor) < 2 * boxes + 2:
            continue
        targets = frozenset(complex(*place) for place in rng.sample(places(floor), boxes))
        corner = complex(*places(floor)[0])  # the same room, shifted, must be on the same side of the split
        if belongs((places(floor, corner), places(targets, corner)), deal):
            layers = islice(backwards(floor, targets), *((1, SHORTEST + 1) if easy else (SHORTEST, LONGEST + 1)))
            if starts := [state for layer in layers for state in layer if easy or not state[0] & targets]:
                return Room(floor, targets, *rng.choice(starts))


# Level files --------------------------------------------------------------------------------------


def from_levels(file: Path | None) -> dict[str, Any]:
    if file is None:
        return {}
    for cached in (read, deals):  # the file may have been edited since this process last read it
        cached.cache_clear()
    counts = sorted(Counter(len(room.boxes) for room in read(file)).items())
    return {
        "OPPONENTS": {f"{boxes}-box": Rooms(boxes, file) for boxes, _ in counts},
        "WEIGHTS": {f"{boxes}-box": count for boxes, count in counts},
        "HELD_OUT": (),
        "LEVELS": [draw(room) for room in read(file)],
    }


@cache
def deals(rooms: Rooms, split: Split, by_place: bool = False) -> Sequence[int]:
    """About one in eight of a file's levels is held out, by its content, unless that leaves none to train on."""
    if rooms.file is None:
        return seeds(rooms, split) if split == "train" or not rooms.easy else ()
    levels = read(rooms.file)
    own = [i for i, room in enumerate(levels) if len(room.boxes) == rooms.boxes]
    held_out = {i for i, room in enumerate(levels) if belongs(draw(room), 1)}
    if by_place:  # as in runs of format 1
        held_out = set(own[1::8])
    elif len(held_out) == len(levels):
        held_out = set()
    return tuple(i for i in own if split == "all" or (i in held_out) == (split == "test"))


PAPER_RULES = (
    "Play Sokoban: push every box onto a target. You move up, down, left or right, and walking into a box pushes it "
    "one cell, unless a wall or another box is behind it. You cannot pull, so a box in a corner is stuck. You have "
    "seven turns of up to three moves each. "
    "You have several tries in one room, and play stops when you solve it, so any earlier try below has failed."
)
VARIANTS = {
    "paper": {"RULES": PAPER_RULES, "play": partial(play, hint="one to three moves, such as up up left,")},
    "split by place": {"deals": partial(deals, by_place=True)},
}


@cache
def read(file: Path) -> list[Room]:
    """A collection's distinct levels."""
    require(file.is_file(), f"--levels {file} is not a file")
    text = file.read_text("utf-8-sig", "replace").rstrip("\x1a")
    require("<SokobanLevels" not in text, f"--levels {file} is XML (.slc), which is not read: save it as plain text")
    lines = [(number, line.partition(";")[0].rstrip().expandtabs()) for number, line in enumerate(text.split("\n"), 1)]
    for number, line in lines:
        counted = re.fullmatch(r"[\d#@+$*.\s_|-]*", line) and re.search(r"\d#", line) and set(line) & set("@+")
        require(not counted, f"{file}, line {number}: run-length rows such as 4# are not read; write each mark out")
    rooms = []
    for is_level, group in groupby(lines, lambda line: is_row(line[1]) or has_slip(line[1])):
        rows = dict(group)
        clean = [number for number, row in rows.items() if is_row(row)]
        if is_level and clean:
            level = [rows[number] for number in range(clean[0], clean[-1] + 1)]  # without a title like `# 1 #`
            if any(set(row) & set("@+$*." if is_row(row) else "@$") for row in level):  # or it is a banner
                rooms.append(parse(level, file, clean[0]))
    require(rooms, f"--levels {file} has no levels: it must be UTF-8 text, with rows made of # @ + $ * . and floor")
    return list(dict.fromkeys(rooms))


def is_row(line: str) -> bool:
    return bool(re.fullmatch(r"[#@+$*.\s_-]*", line)) and "#" in line


def has_slip(line: str) -> bool:
    """It has a wall at each end and no word, and so is a row with a wrong mark in it."""
    return bool(re.fullmatch(r"[\s_-]*#.*#", line)) and not re.search(r"[^\W_]{3}", line)


def parse(rows: Sequence[str], file: Path, line: int) -> Room:
    marks = {complex(r, c): mark for r, row in enumerate(rows) for c, mark in enumerate(row)}
    players, boxes, targets = (frozenset(cell for cell in marks if marks[cell] in kind) for kind in ("@+", "$*", ".*+"))

    def need(condition: object, fault: str, cell: Cell = 0) -> None:
        require(condition, f"{file}, line {line + int(cell.real)}: the level that starts on line {line} {fault}")

    for cell, mark in marks.items():
        need(mark in "#@+$*._-" or mark.isspace(), f"has the unknown mark {mark!r}", cell)
    need(len(players) == 1, f"has {len(players)} players, and needs one")
    need(len(boxes) == len(targets), f"has {len(boxes)} boxes for {len(targets)} targets")
    need(boxes != targets, "has no box to push onto a target")
    inside, floor = list(players), set(players)
    for cell in inside:
        for near in (cell + move for move in MOVES.values()):
            need(near in marks, "has a gap in its outer wall", cell)
            if marks[near] != "#" and near not in floor:
                floor.add(near)
                inside.append(near)
    for cell in boxes ^ targets:
        need(cell in floor, "has a box or a target that is walled off", cell)
    corner = complex(*places(frozenset(floor))[0]) - 1 - 1j

    def shifted(cells: Iterable[Cell]) -> Cells:
        return frozenset(cell - corner for cell in cells)

    room = Room(shifted(floor), shifted(targets & floor), shifted(boxes & floor), inside[0] - corner)
    live = live_cells(room)
    for cell in room.boxes:
        need(cell in live, "has a box that can never reach a target", cell + corner)
    need(not is_hopeless(room, live), "cannot be solved")
    return room


def live_cells(room: Room) -> Cells:
    """Where a box could be pushed to a target from, if it were alone."""
    live = list(room.targets)
    for cell in live:
        live += [cell - m for m in MOVES.values() if {cell - m, cell - 2 * m} <= room.floor and cell - m not in live]
    return frozenset(live)


def is_hopeless(room: Room, live: Cells, patience: int = 500) -> bool:
    """Whether every way to play runs out unsolved. Solving is hard in general, so a wide search gives up."""
    states = [(room.boxes, room.player)]
    seen = set(states)
    for boxes, player in states:
        if boxes == room.targets or len(states) > patience:
            return False
        for move in MOVES.values():
            if (after := step(room.floor, boxes, player, move)) not in seen and after[0] <= live:
                seen.add(after)
                states.append(after)
    return True
