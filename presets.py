"""Defaults that differ from those in train.py, by the flag that brings them in. A game's own are in its file."""

from typing import Any

import envs

THINK = {  # few, long and all different, so there is little to gain from sharing dice
    "groups": 8,
    "group_size": 8,
    "minibatch": 64,
    "explore": 0.15,
    "reflection_draws": 0,
    "reflection_weight": 1.0,
    "eval_tasks": 96,
}
REFLECTIONS_ONLY = {"reflection_draws": 4, "reflection_weight": 1.0}  # all else that is learned depends on them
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


def defaults(given: dict[str, Any], env: str) -> dict[str, Any]:
    """Later layers win."""
    game = envs.definitions(env)
    layers: list[tuple[str, str, dict[str, Any]]] = [
        ("model", "tiny", TINY | game.get("TINY", {})),
        ("memory", "reflections", REFLECTIONS_ONLY),
        ("style", "think", THINK),
        ("preset", "paper", PAPER | game.get("PAPER", {})),
    ]
    chosen = {name: x for flag, value, layer in layers if given.get(flag) == value for name, x in layer.items()}
    return whole_pool(env) | game.get("DEFAULTS", {}) | chosen
