"""ALFWorld's household tasks, on TextWorld's PDDL engine, in ten turns. A class of tasks is a task type.

A win pays 10. A failure pays 2 for each part of the task that was done, since a small model would otherwise
hardly see a reward. `--success-only` trains without that.
"""

import json
import os
import re
import sys
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from envs import Ask, End, Episode, Luck, Split, UserError, require

RULES = (
    "Do a household task in ten turns. Find the object, take it, and bring it where it is needed. Learn from each try."
)
TURNS = 10
TYPES = {
    "pick": "pick_and_place_simple",
    "look": "look_at_obj_in_light",
    "clean": "pick_clean_then_place_in_recep",
    "heat": "pick_heat_then_place_in_recep",
    "cool": "pick_cool_then_place_in_recep",
    "two": "pick_two_obj_and_place",
}
IDLE = ("examine", "help", "inventory", "look")  # verbs that change nothing

DEFAULTS: dict[str, Any] = {"groups": 4, "group_size": 4, "minibatch": 96, "lr": 1.5e-4, "steps": 32}
DEFAULTS |= {"explore": 0.02, "reflection_weight": 0.1, "stop_at_success": True, "eval_tasks": 48, "token_budget": 2048}
DEFAULTS |= {"returns": "cumulative", "gamma_traj": 0.2, "anchor": "across", "eval_temperature": 0.7}
PAPER = {"groups": 8, "reply_tokens": 1024, "success_only": True, "reward_scale": 10.0, "length_cost": 0.0, "kl": 0.0}
PAPER_RULES = (
    "Do a household task in ten turns. Go to a place to see what is there, and open it if it is closed. You can carry "
    "one thing. Clean it at a sinkbasin, heat it with a microwave, cool it with a fridge, or look at it by using a "
    "lamp. You have several tries, and play stops at your first success, so any earlier try below has failed."
)

GET_DATA = "run alfworld-download, then give its folder as --data or ALFWORLD_DATA"


class Tasks(NamedTuple):
    root: Path
    kind: str
    unseen: bool  # in rooms that no training game has


@cache
def games(root: Path) -> list[Path]:
    """A deal is an index into this list, whose paths end in split/task/trial/game.tw-pddl."""
    return sorted(root.glob("*/*/*/game.tw-pddl"))


def contents(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error}): {GET_DATA}") from error


@cache
def deals(tasks: Tasks, split: Split) -> tuple[int, ...]:
    """Training takes `train`, or `valid_train` if that is all there is. Evaluation takes `valid_seen`."""
    if split == "all":
        return deals(tasks, "train") + deals(tasks, "test")
    if split == "train" and tasks.unseen:
        return ()
    training = "train" if (tasks.root / "train").is_dir() else "valid_train"
    folder = "valid_unseen" if tasks.unseen else training if split == "train" else "valid_seen"
    return tuple(
        i
        for i, file in enumerate(games(tasks.root))
        if file.parts[-4] == folder and file.parts[-3].startswith(TYPES[tasks.kind]) and contents(file).get("solvable")
    )


def from_data(folder: Path | None) -> dict[str, Any]:
    installed = find_spec("alfworld") and find_spec("fast_downward")
    require(installed, "--env alfworld needs its extra, which takes minutes to build: pip install '.[alfworld]'")
    require(folder or os.environ.get("ALFWORLD_DATA"), f"--env alfworld needs its games: {GET_DATA}")
    root = folder or Path(os.environ["ALFWORLD_DATA"]).expanduser().resolve()
    root = root / "json_2.1.1" if (root / "json_2.1.1").is_dir() else root
    require(games(root), f"{root} has no ALFWorld games: {GET_DATA}")
    seen = {kind: Tasks(root, kind, False) for kind in TYPES}
    unseen = {f"unseen-{kind}": Tasks(root, kind, True) for kind in TYPES}
    counts = {kind: max(1, len(deals(tasks, "train"))) for kind, tasks in seen.items()}
    paper = {"RULES": PAPER_RULES, "WEIGHTS": counts}  # each game is as likely as the next, whatever its type
    return {"OPPONENTS": seen | unseen, "HELD_OUT": tuple(unseen), "FILES": games(root), "VARIANTS": {"paper": paper}}


def play(tasks: Tasks, seat: int, deal: int, luck: Luck) -> Episode:
    file = games(tasks.root)[deal]
    history: tuple[str, ...] = ()
    text, commands, won = observe(file, history)
    for _ in range(TURNS):
        useful = tuple(command for command in commands if command.split()[0] not in IDLE)
        action = yield Ask(f" {brief(text)}\n>", useful, (text, useful), idle=commands)
        if action is None:
            text = "Nothing happens."
            continue
        text, commands, won = observe(file, history := (*history, action))
        if won:
            return End(f" {brief(text)}", 10, True)
    return End(f" {brief(text)}", 2 * parts_done(tasks.kind, file, history), False, "Failed, and scored")


def brief(text: str) -> str:
    """The same facts in fewer tokens: `a shelf 3, a shelf 2, a shelf 1` is `shelf 1-3`, and arriving is implied."""
    text = re.sub(r"^You arrive at [^.]*\. (?=.)|^You are in the middle of a room\. ", "", text)
    text = re.sub(r"\b(?:and )?an? (?=\w+ \d)", "", text)
    if text.startswith("Looking quickly"):  # the room's furniture, which is numbered without gaps
        return re.sub(r"\b(\w+) (\d+)(?:, \1 \d+)*, \1 1\b", r"\1 1-\2", text)
    return text


def parts_done(kind: str, file: Path, history: tuple[str, ...]) -> int:
    """Of taking the object, treating it as asked, then bringing it to its place; placing one of two; and the lamp."""
    _, thing, _, place, _ = file.parts[-3].lower().split("-")
    done, holding = set(), False
    for verb, *words in map(str.split, history):
        about, at = words[:1] == [thing], words[-2:-1] == [place]
        if about and verb in ("take", "put", "move"):
            holding = verb == "take"
        if (about and verb in ("take", kind)) or (at and verb == "use"):
            done.add(verb)
        elif at and verb == "go" and holding and (kind in done or kind not in ("clean", "heat", "cool")):
            done.add("bring")
        elif at and about and kind == "two" and not holding:
            done.add("place")
    return len(done)


@lru_cache(65536)
def observe(file: Path, history: tuple[str, ...]) -> tuple[str, tuple[str, ...], bool]:
    """The last feedback, the admissible commands, and whether the game is won. Equal histories share one answer."""
    return house(file).observe(history)


@cache
def engine() -> Any:
    from textworld.envs import PddlEnv

    return PddlEnv()


class House:
    """One game, compiled once.

    `PddlEnv.reset` compiles the game again, and `step` words every admissible command again. This drives the
    same state and grammar, but rewinds in a few milliseconds and words each command once.
    """

    def __init__(self, file: Path) -> None:
        from alfworld.agents.utils.misc import Demangler

        env, argv = engine(), sys.argv
        try:
            env.load(str(file))
        finally:
            sys.argv = argv  # the planner overwrites it
        self.state, self.grammar, self.infos = env._pddl_state, env._logic.grammar, env._entity_infos
        demangler = Demangler(game_infos=self.infos)
        for info in self.infos.values():
            info.name = demangler.demangle_alfred_name(info.id)
        self.start = frozenset(self.state.facts)
        self.commands: dict[Any, str] = {}
        self.feedback: dict[Any, str] = {}

    def observe(self, history: tuple[str, ...]) -> tuple[str, tuple[str, ...], bool]:
        state, now = self.state, frozenset(self.state.facts)
        state.downward_lib.load_sas(state.sas.encode())  # all houses share one planner
        state.add_facts(self.start - now)
        state.remove_facts(now - self.start)
        for command in history:
            state.apply(action := self.admissible()[command])
        # Many histories end in the same command and the same facts, and wording the feedback is the slow part.
        key = history[-1:], frozenset(fact for fact in self.start ^ set(state.facts) if not fact.is_negation)
        if key not in self.feedback:
            if len(self.feedback) >= 1024:
                self.feedback.clear()
            text = self.say(action.feedback_rule, action.mapping) if history else self.say("#intro#", {})
            self.feedback[key] = " ".join(text.split("=-")[-1].split())  # without the banner
        return self.feedback[key], tuple(sorted(self.admissible())), bool(state.check_goal())

    def admissible(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for action in self.state.all_applicable_actions():
            if (key := (action.command_template, *self.subjects(action))) not in self.commands:
                action.command_template = self.say(action.command_template, action.mapping)
                self.commands[key] = action.format_command({name: info.name for name, info in self.infos.items()})
            found.setdefault(self.commands[key], action)
        return found

    @staticmethod
    def subjects(action: Any) -> list[str]:
        """The arguments that a command's wording depends on: all but where the agent comes from."""
        return [value.name for name, value in action.mapping.items() if name.name != "lstart"]

    def say(self, rule: str, mapping: dict[Any, Any]) -> str:
        variables = {name.name: self.infos[value.name] for name, value in mapping.items()}
        context = {"state": self.state, "facts": [], "variables": variables, "mapping": mapping}
        return self.grammar.derive(rule, context | {"entity_infos": self.infos})


house = lru_cache(128)(House)
