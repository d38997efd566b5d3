"""Train a language model to adapt to an unknown opponent: `python train.py --env poker --pop-size 8`.

`train_step` is the whole algorithm, and the loop around it follows. The settings are in config.py.
torch is imported inside the functions, so that `--help` and a bad flag answer at once.
"""

from __future__ import annotations

import random
import time
from functools import partial
from typing import TYPE_CHECKING, Any

import advantage
import cli
import config
import flags
import population
import runs
from config import Args, Resolved
from errors import GameError, one_line, printable, require
from runner import loading

if TYPE_CHECKING:
    from agent import Learner


SHOW = ("show_settings", "Print each setting and the layer that gave it, and train nothing.")


def train_step(learner: Learner, step: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Draw tasks, roll out, score, update. Returns the step's metrics and one of its transcripts."""
    import distributed
    import metrics
    import rivals
    import rollout
    from generate import Sampler, Sampling
    from update import update

    (model, prompter, _), args = learner.agent, learner.args
    game = loading.load(args.env, args.levels, args.data, args.variants)
    rng, start = random.Random(f"train {args.seed} {step}"), time.perf_counter()
    tasks = population.draw_groups(game, args, rng)

    sampler = Sampler(model, Sampling(args.temperature, args.top_k, args.top_p), args.cache_tokens)
    snapshots = rivals.snapshots_for(learner, game, step)
    game, policy = rivals.admit(game, sampler, learner.agent, args, snapshots)
    plays = rollout.start_groups(game, tasks, prompter, step, rng)
    metas = distributed.gather_played(partial(rollout.drive, distributed.share(plays), policy, args.cache_tokens))
    learner.snapshots = snapshots
    tokens, seconds = sum(distributed.gather([sampler.cache.computed])), time.perf_counter() - start
    del sampler, policy  # their weights and caches make room for the update

    groups = [metas[i : i + args.group_size] for i in range(0, len(metas), args.group_size)]
    advantage.assign(groups, learner.stats, args)

    turns = [turn for meta in metas for turn in meta.turns]
    learned = update(model, learner.reference, learner.optimizer, turns, args, step)

    row = {"step": step + 1} | metrics.of_groups(groups, args.episodes) | learned
    row |= {"rollout_tokens": tokens, "rollout_seconds": seconds, "seconds": time.perf_counter() - start}
    return row, rollout.transcript(rng.choice(metas), prompter.chat)


def train(resolved: Resolved, quiet: bool = False) -> None:
    """Train, or go on training. A `quiet` run prints nothing, and leaves evaluation and the report to the caller."""
    import agent as agents
    import checkpoint
    import distributed
    import hardware
    import learners
    import progress

    args = config.as_played(resolved.args)
    game = loading.load(args.env, args.levels, args.data, args.variants)
    require(distributed.WORLD > 1 or not args.shard, "--shard needs several processes: use torchrun, or --no-shard")
    agent, depends_on = checkpoint.start(args, game)
    if not quiet:
        progress.begin(resolved, agent, game)

    with distributed.joined(agent.model.device), checkpoint.opened(args, quiet) as run, hardware.settled_heap():
        team = learners.Team(agents.make_learner(agent, args))  # of one, unless there are --learners
        step = checkpoint.restore(run, team, resolved.args, depends_on)
        if step < args.steps and (step == 0 or not runs.has_model(run)):
            checkpoint.save(run, team, step)
        if step < args.steps and not quiet:
            progress.evaluate(run, team, game, step)

        saved = time.monotonic()
        with progress.logging(run, args, game.UNIT, step, quiet) as (log, stop):
            while step < args.steps and not distributed.anyone(stop.is_set()):
                if distributed.anyone(time.monotonic() - saved >= 60 * args.save_minutes):
                    checkpoint.save(run, team, step)
                    saved = time.monotonic()
                try:
                    log(*team.each(train_step, step))
                except GameError:
                    checkpoint.save(run, team, step)
                    raise
                step += 1
            checkpoint.save(run, team, step)
        if distributed.anyone(stop.is_set()):
            raise KeyboardInterrupt
        if not quiet:
            progress.finish(run, team, game, step)


def main() -> None:
    with one_line():
        given = cli.given(Args, extra=(SHOW,))
        only_show = given.pop("show_settings", False)
        if "out" in given and "resume" not in given and not only_show:
            runs.check_unused(given["out"])
        resolved = flags.for_resuming(given, given["resume"]) if "resume" in given else flags.for_new_run(given)
        if only_show:
            print(printable(flags.shown(resolved, cli.names(Args)), keep="\n"))
        else:
            train(resolved)


if __name__ == "__main__":
    main()
