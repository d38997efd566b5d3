"""Defaults that differ from those in train.py, by the flag that brings them in. A game's own are in its file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import envs

if TYPE_CHECKING:
    from train import Args

Name = Literal["paper", "mage", "react", "reflexion", "grpo", "gigpo", "lamer"]
# The method as train.py has it, for a game whose own defaults depart from it. Each baseline is a change to this.
MAGE = {"memory": "both", "returns": "differential", "gamma_step": 0.95, "gamma_traj": 0.6, "success_only": False}
MAGE |= {"estimator": "gigpo", "anchor": "episode"}
BASELINES: dict[str, dict[str, Any]] = {  # no flag may override these
    "react": {"steps": 0, "memory": "none"},
    "reflexion": {"steps": 0, "memory": "reflections"},
    "grpo": {"memory": "none", "estimator": "grpo"},
    "gigpo": {"memory": "none", "estimator": "gigpo"},
    "lamer": {"returns": "cumulative"},
}

SINGLE_EPISODE = ("grpo", "gigpo")  # these train on each of the --episodes alone, in groups that many times as large

THINK = {  # few, long and all different, so there is little to gain from sharing dice
    "groups": 8,
    "group_size": 8,
    "minibatch": 64,
    "explore": 0.15,
    "reflection_draws": 0,
    "reflection_weight": 1.0,
    "eval_tasks": 96,
}
REFLECTIONS_ONLY = {"reflection_draws": 4, "reflection_weight": 1.0, "test_reflections": True}
WITH_FORM = {"form": True, "form_kl": 1.0, "reflection_weight": 0.3, "reflection_draws": 2}
WITH_FORM |= {"explore": 0.15, "steps": 50, "decay_steps": 50}
# It cannot quote, and has no reason to write what it cannot yet read. It learns to read from the fading history.
TINY_WITH_FORM = {"form": True, "fade_steps": 180, "form_explore": 0.2, "reflection_draws": 0}
TINY_WITH_FORM |= {"groups": 48, "steps": 300, "decay_steps": 300}
TINY = {"steps": 150, "decay_steps": 150, "lr": 1e-3, "reflection_draws": 2, "token_budget": 16384}
PAPER = {
    "model": "Qwen/Qwen3-4B",
    "steps": 150,
    "stop_at_success": True,
    "memory": "reflections",
    "style": "think",
    "reply_tokens": 4096,
    "reflection_draws": 0,
    "groups": 16,
    "group_size": 8,
    "returns": "differential",
    "success_only": False,
    "gamma_step": 0.95,
    "gamma_traj": 0.6,
    "estimator": "gigpo",
    "anchor": "across",
    "rescale": False,
    "length_cost": 2.0,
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


def whole_pool(env: str) -> dict[str, Any]:
    """All of a game's opponents, if it lists them; or eight, if its `pool` makes as many as are asked for."""
    return {"pop_size": 8 if callable(envs.definitions(env).get("pool")) else 1000, "opponents": (), "weights": ()}


def defaults(plain: type[Args], given: dict[str, Any], env: str) -> dict[str, Any]:
    """Later layers win."""
    game, tiny, preset = envs.definitions(env), given.get("model") == "tiny", given.get("preset")
    only_reflections = (BASELINES.get(preset or "", {}) | given).get("memory") == "reflections"
    free_text = given.get("style") == "think" or preset in ("paper", "reflexion") or "reflection_tokens" in given
    form = given.get("form", game.get("FORM") and not free_text)
    layers: list[tuple[object, dict[str, Any]]] = [
        (True, whole_pool(env) | game.get("DEFAULTS", {})),
        (tiny, TINY | game.get("TINY", {})),
        (tiny and given.get("deal") == "fresh", game.get("TINY_FRESH", {})),
        (only_reflections, REFLECTIONS_ONLY),
        (only_reflections and form, TINY_WITH_FORM if tiny else WITH_FORM),
        (given.get("style") == "think", THINK),
        (preset == "paper", PAPER | game.get("PAPER", {})),
        (preset in ("mage", *BASELINES), MAGE | game.get("MAGE", {})),
        (given.get("mixed_groups"), {"norm": "global"}),
    ]
    values = {name: x for applies, layer in layers if applies for name, x in layer.items()}
    if given.get("learners", 1) > 1 and not tiny and "lora" not in given:
        values |= {"lora": 16, "lr": 10 * values.get("lr", plain.lr)}
    return values | BASELINES.get(preset or "", {})
