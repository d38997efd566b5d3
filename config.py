"""The settings, and where each value comes from. `python train.py --show-settings` prints both.

There are four layers, and a later one wins: the dataclass, a recipe for the game and the size of
model, a preset, the command line. A condition reads resolved values and never which flags were
typed, so typing a value that a run has anyway changes nothing.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_type_hints

from .envs import Split
from .errors import UserError, require

Values = dict[str, Any]
Preset = Literal["paper", "mage", "react", "reflexion", "grpo", "gigpo", "lamer"]
Memory = Literal["both", "reflections", "history", "none"]
Style = Literal["choose", "think"]
Seat = Literal["both", "first", "second"]
Deal = Literal["replay", "fresh", "either"]
Device = Literal["auto", "cuda", "mps", "cpu"]
Dtype = Literal["auto", "bf16", "fp32"]


@dataclass(frozen=True)
class Run:
    """The run."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face id or folder (Llama, Qwen2, Qwen3). `tiny`, or `tiny-LAYERSxWIDTH`, starts from scratch."""
    preset: Preset | None = None
    """The paper's whole recipe; its method alone (mage); or a baseline, at the same budget of episodes."""
    steps: int = 44
    """Train until this step."""
    seed: int = 0
    """Fixes tasks, sampling and new weights."""
    out: Path | None = None
    """The run folder, which must be new or empty. By default, the next free runs/ENV-N."""
    resume: Path | None = None
    """Continue the run in this folder."""
    save_minutes: float = 5.0
    """Time between checkpoints; 0 saves at every step."""
    tensorboard: bool = False
    """Also write the metrics to RUN/tensorboard, live."""


@dataclass(frozen=True)
class Source:
    """The game, and its files."""

    env: str = "poker"
    """poker, tictactoe, probe, bandit, sokoban, minesweeper, webshop, alfworld, openspiel:NAME, textarena:NAME or a .py
    file, each with its own defaults. Or several, as in poker+bandit+held-out:probe."""
    levels: Path | None = None
    """A file of Sokoban levels, in place of generated rooms."""
    split_by_place: bool = False
    """Runs of format 1 hold out a file's levels by their place in it, and not by their content."""
    data: Path | None = None
    """The folder of WebShop's or ALFWorld's files."""


@dataclass(frozen=True)
class Tasks:
    """The pool of opponents, and the tasks drawn from it (population.py)."""

    pop_size: int = 8
    """How many of the game's opponents or task classes are in the pool, at most."""
    opponents: tuple[str, ...] = ()
    """The pool, as names or specs, in place of --pop-size."""
    join: tuple[str, ...] = ()
    """More opponents. `run:FOLDER` is a saved run; `self`, `self-2` and so on are the learner's latest snapshots."""
    snapshot_every: int = 10
    """Steps between those snapshots."""
    weights: tuple[float, ...] = ()
    """How often each opponent is drawn. By default, as the game has it."""
    pool: Literal["balanced", "skewed", "fixed"] = "balanced"
    """Train on the pool as it is weighted, mostly on its last members, or on its first alone."""
    stakes: tuple[float, ...] = ()
    """Multiply the first members' rewards by these, in the returns."""
    switch_at: int = 0
    """From this episode on, another member of the pool takes over unannounced; 0 is never."""
    seat: Seat = "both"
    """Where the agent sits."""
    groups: int = 96
    """Tasks in a step."""
    group_size: int = 4
    """Meta-episodes on each task."""
    mixed_groups: bool = False
    """Give each meta-episode of a group its own opponent. Brings --norm global."""

    @property
    def named(self) -> list[str]:
        return [*self.opponents, *self.join]


@dataclass(frozen=True)
class Play:
    """Meta-episodes, memory and replies (rollout.py, prompts.py)."""

    episodes: int = 3
    """Episodes in a meta-episode."""
    deal: Deal = "replay"
    """Replay the deal in each episode, or deal anew; or train on either, untold, and evaluate on replays."""
    stop_at_success: bool = False
    """End a meta-episode at its first success."""
    memory: Memory = "reflections"
    """What crosses episodes: the model's reflections, the record of what it saw, both or nothing."""
    memory_size: int = 5
    """How many of the newest episodes are remembered."""
    quote: bool = True
    """In the choose style, a reflection is quoted from the episode. With --no-quote it is free text."""
    form: bool = False
    """In the choose style, a reflection is one of the lines of the game's FORM, in place of either."""
    label: str = " I repeat:"
    """What a reflection follows in the choose style. After these words, a pretrained model quotes what it saw."""
    style: Style = "choose"
    """Sample among the legal actions, or reason freely and then give a tagged answer."""
    thinking: bool = False
    """In the think style, reason at length, in the model's thinking mode if it has one. Brings longer replies."""
    effort: str = "briefly"
    """How the think style asks the model to think."""
    reflection_tokens: int = 12
    """The longest quote, or free reflection in the choose style."""
    reply_tokens: int = 256
    """The longest reply in the think style."""
    prompt_tokens: int = 4096
    """The longest prompt. Past it, or past the model's context, the oldest memory is dropped and counted."""
    invalid_cost: float = 0.5
    """The penalty on a reply with no valid answer."""
    length_cost: float = 0.0
    """The penalty on a think-style reply at its limit. It falls to 0 at half the limit."""


@dataclass(frozen=True)
class Dice:
    """How replies are drawn in training."""

    temperature: float = 1.0
    """For sampling in training."""
    top_k: int = 0
    """Sample among this many likeliest tokens; 0 is all."""
    top_p: float = 1.0
    """Sample among the likeliest tokens that have this much probability."""


@dataclass(frozen=True)
class Credit:
    """From rewards to advantages (advantage.py)."""

    returns: Literal["differential", "paper", "final", "cumulative", "single"] = "differential"
    """Pay for improving on the episode before; that by the paper's formula; for the last; for all; for each alone."""
    gamma_step: float = 0.95
    """The discount per turn."""
    gamma_traj: float = 0.6
    """The discount per episode."""
    estimator: Literal["gigpo", "grpo", "reinforce"] = "gigpo"
    """The baseline: by group and by anchor, by group alone, or a running mean."""
    anchor: Literal["across", "episode"] = "episode"
    """Whether GiGPO pools an observation across episodes."""
    norm: Literal["agent", "global", "none"] = "agent"
    """Keep the mean and deviation of returns per opponent, over the whole batch, or not at all."""
    rescale: bool = True
    """Divide advantages by that deviation."""
    reward_scale: float = 1.0
    """Multiplies rewards in the returns, which sets their size against the penalties."""
    success_only: bool = False
    """In the returns, pay 1 for a success and -1 for anything else, in place of the game's reward."""


@dataclass(frozen=True)
class Update:
    """The policy gradient and the optimiser (loss.py)."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """For the layers' matrices. The other weights always take AdamW."""
    lr: float = 8e-5
    """The peak learning rate."""
    betas: tuple[float, float] = (0.8, 0.99)
    """AdamW's. The first is Muon's momentum too."""
    weight_decay: float = 0.0
    """Decoupled, as in AdamW."""
    grad_norm: float = 1.0
    """The gradient is clipped to this length."""
    warmup_steps: int = 0
    """The learning rate rises over this many steps."""
    decay_steps: int = 44
    """Exploration falls over this many steps, and the learning rate over their second half. Follows --steps."""
    lr_floor: float = 0.2
    """The last learning rate, as a share of --lr."""
    explore_floor: float = 0.1
    """The last exploration budget, as a share of --explore."""
    reflection_weight: float = 0.3
    """The weight of a reflection's token in the loss, where an action's is 1."""
    minibatch: int = 300
    """Turns per optimiser step; 0 is the whole batch."""
    clip: float = 0.3
    """How far the probability ratio may move within a step."""
    dual_clip: float = 3.0
    """The ratio's cap where the advantage is negative."""
    frozen: float = 0.0
    """The share of the layers, from the bottom up, that is left untrained, with the embedding. 0 trains them all."""
    rehearse: int = 0
    """In the think style, spend this many first steps on saying in tags what the starting model would choose."""
    lora: int = 0
    """Train adapters of this rank, in place of the weights themselves."""


@dataclass(frozen=True)
class Terms:
    """The weights of the loss's other terms (loss.py)."""

    explore: float = 0.1
    """The first exploration budget: the weight of KL(uniform, policy) over legal actions, or the top two tokens."""
    unaided: float = 0.01
    """Moves probability onto the legal tokens, late in the run, so that the saved model plays with no constraint."""
    entropy: float = 0.0
    """The weight of an entropy bonus on every trained token."""
    kl: float = 0.0
    """The weight of the pull toward the starting model, whose gradient is that of KL(starting model, policy)."""


@dataclass(frozen=True)
class Team:
    """A population of learners."""

    learners: int = 1
    """Train this many policies side by side, each with its own exploration. Brings --lora 16, unless they are tiny."""
    select_every: int = 10
    """Steps between scoring the learners on validation opponents."""
    select_share: float = 0.25
    """The worst of this share, rounded up, are then replaced by perturbed copies of the best; 0 replaces none."""


@dataclass(frozen=True)
class Test:
    """The evaluations before and after training (eval.py)."""

    eval_episodes: int = 0
    """Episodes in an evaluated meta-episode; 0 is as in training."""
    test_reflections: bool = True
    """Evaluate again with the reflections blanked, and with them swapped between tasks."""
    eval_tasks: int = 256
    """Meta-episodes per evaluation, where it cannot be exact."""
    eval_split: Split = "test"
    """Which deals to evaluate on, in a game that holds some out."""
    eval_temperature: float = 0.0
    """For evaluation; 0 is greedy."""
    eval_top_k: int = 0
    """For evaluation."""
    eval_top_p: float = 1.0
    """For evaluation."""


@dataclass(frozen=True)
class Hardware:
    """Speed and memory. These leave what is learned alone."""

    device: Device = "auto"
    """The first of these that there is."""
    dtype: Dtype = "auto"
    """For computing: bf16 where the hardware is fast at it. Trained weights are always fp32."""
    token_budget: int = 0
    """Tokens per forward and backward pass, which bounds memory and leaves the gradient alone. 0 suits the device."""
    cache_tokens: int = 65536
    """Tokens whose keys and values generation may hold."""
    recompute: bool = False
    """Activation checkpointing: far less memory, for a second forward pass."""
    shard: bool = False
    """Under torchrun, split the layers and their optimiser state across processes (FSDP2)."""


@dataclass(frozen=True)
class Settings:
    """Train a language model to play several episodes against one unknown opponent, and to be best in the last.

    Defaults depend on the game, the model and the preset. Add --show-settings to any command to see them.
    """

    run: Run
    game: Source
    tasks: Tasks
    play: Play
    sampling: Dice
    credit: Credit
    update: Update
    terms: Terms
    team: Team
    test: Test
    hardware: Hardware

    @staticmethod
    def of(values: Values) -> Settings:
        """From flags' names and values. Those that are left out are the dataclasses'."""
        return Settings(
            *(kind(**{x.name: values[x.name] for x in fields(kind) if x.name in values}) for kind in SECTIONS)
        )

    def flat(self) -> Values:
        return {name: value for section in vars(self).values() for name, value in vars(section).items()}

    def but(self, **changes: Any) -> Settings:
        return Settings.of(self.flat() | changes)

    @property
    def needs_reference(self) -> bool:
        """Whether the loss looks at the starting model, as a term does whose name ends in kl."""
        return any(weight for name, weight in vars(self.terms).items() if name.endswith("kl"))

    @property
    def variants(self) -> tuple[str, ...]:
        """Which of the game's VARIANTS to play."""
        paper = self.run.preset == "paper" and self.play.style == "think"
        return tuple(name for name, on in [("paper", paper), ("split by place", self.game.split_by_place)] if on)


SECTIONS = list(get_type_hints(Settings).values())
NO_FLAG = {"split_by_place", "label", "effort"}
# The flags that --help opens with.
COMMON = "env model preset pop_size episodes memory style deal steps seed out resume"
# These leave what is learned alone, so a resumed run may change them.
INCIDENTAL = {*(each.name for each in fields(Hardware)), "save_minutes", "tensorboard"}

# Recipes: defaults that suit a size of model or a way of playing. A game's own, in its file, go over these.
TINY_WIDTH, SMALL_WIDTH = 64, 576
# A model as small as the default is meant for a CPU. Its top layers alone learn as well, and far sooner.
SMALL = {"frozen": 0.8, "steps": 64, "decay_steps": 60, "group_size": 6, "explore": 0.08, "explore_floor": 0.3}
FROZEN = {"lr": 2.5e-4}  # fewer weights need larger steps
TINY = {"steps": 130, "lr": 1e-3, "unaided": 0.0, "token_budget": 16384, "dtype": "fp32"}
THINK = {"groups": 8, "group_size": 8, "minibatch": 64, "explore": 0.15, "reflection_weight": 1.0, "eval_tasks": 96}
THINK |= {"lr": 4e-5, "unaided": 0.0}
# Rehearsed replies are short. Exploring each of their tokens would undo the tags.
REHEARSED = {"groups": 96, "group_size": 2, "minibatch": 100, "explore": 0.0, "lr": 3e-5}
REHEARSED |= {"steps": 16, "decay_steps": 16, "reply_tokens": 32, "eval_tasks": 4096}
# A reasoning model thinks at length, and repeats itself without end if it is greedy.
THINKING = {
    "reply_tokens": 4096,
    "eval_temperature": 0.6,
    "eval_top_k": 20,
    "eval_top_p": 0.95,
    "effort": "step by step",
}

# Presets. This is the method as the dataclass has it, for a game whose recipe departs from it.
MAGE = {
    "memory": "reflections",
    "returns": "differential",
    "gamma_step": 0.95,
    "gamma_traj": 0.6,
    "success_only": False,
}
MAGE |= {"estimator": "gigpo", "anchor": "episode"}
BASELINES: dict[str, Values] = {  # each is a change to MAGE, which no flag may override
    "react": {"steps": 0, "memory": "none"},
    "reflexion": {"steps": 0, "memory": "reflections"},
    "grpo": {"memory": "none", "estimator": "grpo"},
    "gigpo": {"memory": "none", "estimator": "gigpo"},
    "lamer": {"returns": "cumulative"},
}
PAPER = {
    "model": "Qwen/Qwen3-4B",
    "steps": 150,
    "stop_at_success": True,
    "memory": "reflections",
    "style": "think",
    "effort": "step by step",
    "reply_tokens": 4096,
    "groups": 16,
    "group_size": 8,
    "returns": "paper",
    "success_only": False,
    "gamma_step": 0.95,
    "gamma_traj": 0.6,
    "estimator": "gigpo",
    "anchor": "across",
    "rescale": False,
    "length_cost": 2.0,
    "frozen": 0.0,
    "optimizer": "adamw",
    "lr": 1e-6,
    "lr_floor": 1.0,
    "betas": (0.9, 0.999),
    "weight_decay": 0.01,
    "explore": 0.0,
    "entropy": 0.001,
    "kl": 0.1,
    "reflection_weight": 1.0,
    "minibatch": 64,
    "clip": 0.2,
    "eval_tasks": 128,
    "eval_temperature": 0.7,
    "eval_top_k": 20,
    "eval_top_p": 0.8,
    # Not the paper's, but what its sizes need.
    "token_budget": 8192,
    "cache_tokens": 131072,
    "recompute": True,
    "save_minutes": 30.0,
}
SCHEDULES = ("decay_steps", "warmup_steps")  # in steps, so they stretch with the run


class Resolved(NamedTuple):
    settings: Settings
    sources: dict[str, str]  # the layer that gave each value
    changed: set[str]  # the typed flags that made a difference


def from_scratch(model: str) -> tuple[int, int] | None:
    """The layers and the width of `tiny` or `tiny-LAYERSxWIDTH`, and None for any other model."""
    found = re.fullmatch(r"tiny(?:-(\d+)x(\d+))?", model)
    return (int(found[1] or 2), int(found[2] or TINY_WIDTH)) if found else None


def described(model: str) -> Values:
    """What can be told of a model without the network. A run's model/ is as it began."""
    try:
        config = json.loads(Path(model, "config.json").read_bytes())
        return {"width": float(config["hidden_size"]), "from_scratch": config.get("from_scratch", False)}
    except (OSError, ValueError, KeyError, TypeError):  # a Hub id; or a bad folder, which loading will report
        return {"width": SMALL_WIDTH if model == Run.model else math.inf, "from_scratch": False}


def is_tiny(model: str) -> bool:
    return bool(from_scratch(model) or described(model)["from_scratch"]) or described(model)["width"] <= TINY_WIDTH


def whole_pool(game: Values) -> Values:
    """All of a game's opponents, if it lists them; or eight, if its `pool` makes as many as are asked for."""
    return {"pop_size": 8 if callable(game.get("pool")) else 1000, "opponents": (), "weights": (), "join": ()}


def recipe(now: Settings, game: Values) -> list[Values]:
    """What suits these settings. `game` is what the game's file defines."""
    tiny = is_tiny(now.run.model)
    small = not tiny and described(now.run.model)["width"] <= SMALL_WIDTH
    chooses = now.play.style == "choose" or now.update.rehearse > 0
    parts = [
        (True, whole_pool(game)),
        (small and chooses and not now.update.lora, SMALL),
        (now.update.frozen > 0, FROZEN),
        (now.play.style == "think", THINK),
        (now.update.rehearse > 0, REHEARSED),
        (tiny, TINY),
        (now.play.thinking, THINKING),
        (now.tasks.mixed_groups, {"norm": "global"}),
        (now.team.learners > 1 and not tiny, {"lora": 16}),
        (True, game.get("DEFAULTS", {})),
        (tiny, game.get("TINY", {})),
        (tiny and now.play.deal != "replay", game.get("TINY_FRESH", {})),
        (bool(now.tasks.stakes) or now.credit.norm == "global", {"rescale": True}),  # or they would do nothing
    ]
    return [values for applies, values in parts if applies]


def preset(now: Settings, game: Values) -> Values:
    if now.run.preset == "paper":
        values = PAPER | {"thinking": now.play.style == "think"} | game.get("PAPER", {})
        return values | whole_pool(game) if now.game.levels else values  # a level file has its own classes
    if now.run.preset is None:
        return {}
    free_text = {"quote": False} if now.run.preset == "reflexion" else {}
    return MAGE | game.get("MAGE", {}) | free_text | BASELINES.get(now.run.preset, {})


def with_effects(layer: Values, beneath: Values) -> Values:
    """A layer, and what follows from it: a new pool replaces the old one whole, and schedules span the steps."""
    differs = {name for name in layer if layer[name] != beneath[name]}
    effects: Values = {}
    if differs & {"opponents", "pop_size"}:
        effects |= {"opponents": (), "weights": (), "join": ()}
    if layer.get("opponents"):
        size = effects["pop_size"] = len(layer["opponents"])
        require(layer.get("pop_size", size) == size, "--pop-size and --opponents disagree: give only one")
    if "steps" in differs and layer["steps"] > 0 and beneath["steps"] > 0:
        stretch = layer["steps"] / beneath["steps"]
        effects |= {name: max(1, round(beneath[name] * stretch)) for name in SCHEDULES if beneath[name]}
    return effects | layer


def stack(layers: list[tuple[str, Values]], typed: Values) -> Resolved:
    """Lay named layers over the dataclass, and the command line over them."""
    values = Settings.of({}).flat()
    sources = dict.fromkeys(values, "dataclass")
    for source, layer in [*layers, ("command line", typed)]:
        beneath, values = values, values | with_effects(layer, values)
        sources |= {name: source for name in values if name in layer or values[name] != beneath[name]}
    return Resolved(Settings.of(values), sources, {name for name in typed if typed[name] != beneath[name]})


def resolve(typed: Values, game: Values) -> Resolved:
    """Which recipes apply depends on the result, so stack the layers until it stays the same."""
    now = Settings.of(typed)
    for _ in range(10):
        layers = [*(("recipe", values) for values in recipe(now, game)), ("preset", preset(now, game))]
        if now.team.learners > 1 and now.update.lora and not is_tiny(now.run.model):  # adapters need larger steps
            layers.append(("recipe", {"lr": 10 * stack(layers, {}).settings.update.lr}))
        resolved = stack(layers, typed)
        if resolved.settings == now:
            return resolved
        now = resolved.settings
    raise UserError(f"the defaults of --env {now.game.env} undo the conditions under which they apply")


def as_played(settings: Settings) -> Settings:
    """GRPO and GiGPO take each meta-episode apart: the same budget in single episodes, and as many tries in a test."""
    if settings.run.preset not in ("grpo", "gigpo"):
        return settings
    episodes, tries = settings.play.episodes, settings.test.eval_episodes or settings.play.episodes
    return settings.but(episodes=1, group_size=settings.tasks.group_size * episodes, eval_episodes=tries)
