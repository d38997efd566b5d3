"""Each game's share of its first training step, when none of its caches is warm."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from harness import Job, serve

from nanomage import envs, train
from nanomage.games import webshop
from nanomage.runner import agent as agents
from nanomage.runner import flags, loading, metrics


def timed(play: Callable[..., envs.Episode], seconds: list[float], *task: Any) -> envs.Episode:
    episode, action = play(*task), None
    while True:
        start = time.perf_counter()
        seen = envs.advance(episode, action)
        seconds.append(time.perf_counter() - start)
        if isinstance(seen, envs.End):
            return seen
        action = yield seen


def searches(folder: Path) -> Job:
    """Every instruction as a query."""
    shop, seconds = webshop.shop(folder), []
    for product in (each for products in shop.goals.values() for each in products):
        start = time.perf_counter()
        shop.search(product.instruction or "")
        seconds.append(time.perf_counter() - start)
    return {"search_mean_ms": 1000 * sum(seconds) / len(seconds), "search_worst_ms": 1000 * max(seconds)}


def measure(job: Job) -> Job:
    rows = []
    for env in ("poker", "tictactoe", "sokoban", "minesweeper", *job["folders"]):
        args = flags.for_new_run({"env": env, "model": job["model"], "data": job["folders"].get(env)}).settings
        game = loading.load(args)
        agent = agents.load(args.run.model, game, args, training=True)
        seconds: list[float] = []
        with patch.object(game, "play", partial(timed, game.play, seconds)):
            step = metrics.measured(train.train_step)(agents.make_learner(agent, args), game, 0)[0]["seconds"]
        row = {"name": f"games-{env}", "peer": None, "peer_seconds": None, "ours_seconds": step}
        row["game_percent"] = 100 * sum(seconds) / step
        rows.append(row | (searches(args.game.data) if args.game.data and env == "webshop" else {}))
    return {"rows": rows}


if __name__ == "__main__":
    serve(measure)
