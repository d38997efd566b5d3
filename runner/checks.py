"""Refusing settings that cannot work, before any weights load."""

import math
from importlib.util import find_spec
from pathlib import Path

from .. import config, population
from ..config import Resolved, Settings, Values
from ..errors import UserError, require
from ..prompts import writes_reflections
from . import cli, loading, opponents, runs

MOST_EPISODES = 1_000_000  # in a step, or in an evaluation


def checked(resolved: Resolved, training: bool) -> Resolved:
    """A switch that would be idle is refused only if a flag turned it `on`."""
    values = resolved.settings.flat()
    check_ranges(values)
    on = {name for name in resolved.changed if values[name]}
    if training:  # eval.py may measure a baseline in any way
        for name, fixed in config.BASELINES.get(values["preset"], {}).items():
            why = f"which is {cli.flag(name)} {fixed}"
            refuse(values[name] != fixed, f"{cli.flag(name)} {values[name]}", f"--preset {values['preset']}", why)
    check_play(config.as_played(resolved.settings), on)
    if training:
        check_training(config.as_played(resolved.settings), resolved.changed, on)
    return resolved


def refuse(holds: object, one: str, other: str, why: str) -> None:
    require(not holds, f"{one} contradicts {other}: {why}")


def check_ranges(values: Values) -> None:
    cli.check_range(values, "pop_size memory_size decay_steps cache_tokens snapshot_every select_every", 1)
    cli.check_range(values, "reflection_tokens reply_tokens prompt_tokens dual_clip", 1)
    cli.check_range(values, "top_k invalid_cost length_cost lr weight_decay warmup_steps", 0)
    cli.check_range(values, "explore unaided entropy kl reflection_weight minibatch eval_temperature eval_top_k", 0)
    cli.check_range(values, "token_budget switch_at save_minutes rehearse", 0)
    cli.check_range(values, " ".join(cli.names(config.Terms)), -math.inf, above=True)
    cli.check_range(values, "seed", 0, 2**63)
    cli.check_range(values, "gamma_step gamma_traj lr_floor explore_floor", 0, 1)
    cli.check_range(values, "temperature reward_scale grad_norm clip weights stakes", 0, above=True)
    cli.check_range(values, "top_p eval_top_p", 0, 1, above=True)
    cli.check_range(values, "select_share", 0, 0.5)
    cli.check_range(values, "betas frozen", 0, 0.99999)
    if shape := config.from_scratch(values["model"]):
        fits = 0 < shape[0] <= 64 and 0 < shape[1] <= 2048 and shape[1] % 8 == 0
        require(fits, f"--model {values['model']} must have 1 to 64 layers, and a width up to 2048 that 8 divides")
    require(values["switch_at"] != 1, "--switch-at 1 would switch before any play: give 2 or more, or 0 for never")
    # Far above real use. Past these, a slip of the finger would fill the memory in silence.
    cli.check_range(values, "steps", 0, 10**9)
    cli.check_range(values, "episodes", 1, 1000)
    cli.check_range(values, "eval_episodes", 0, 1000)
    cli.check_range(values, "lora", 0, 4096)
    cli.check_range(values, "learners", 1, 256)
    cli.check_range(values, "groups group_size eval_tasks", 1, 100_000)
    for count, flags in [
        (values["groups"] * values["group_size"] * values["episodes"], "--groups, --group-size and --episodes"),
        (
            values["eval_tasks"] * (values["eval_episodes"] or values["episodes"]),
            "--eval-tasks (--tasks) and --episodes",
        ),
    ]:
        require(count <= MOST_EPISODES, f"{flags} make {count:,} episodes at once: use at most {MOST_EPISODES:,}")


def check_play(settings: Settings, on: set[str]) -> None:
    """What must hold in order to play at all."""
    game, tasks, play = loading.checked(settings), settings.tasks, settings.play
    env, memory = f"--env {settings.game.env}", f"--memory {play.memory}"
    population.seats(game, tasks.seat)
    pool = population.named_pool(game, tasks) or population.named_pool(game, tasks, "all")
    require(pool, f"{env} has no tasks for this pool")
    rivals = opponents.rivals(game, tasks)
    for folder in [rival.folder for rival in rivals if rival.folder]:
        played = runs.read_settings(folder)[0]["env"]
        require(Path(played).name == Path(settings.game.env).name, f"the opponent {folder} plays {played}, not {env}")
        runs.check_has_model(folder)

    silent = not writes_reflections(play.memory)
    refuse("thinking" in on and play.style != "think", "--thinking", "--style choose", "add --style think")
    refuse("form" in on and play.style == "think", "--form", "--style think", "thinking has its own form")
    refuse("form" in on and silent, "--form", memory, "no reflection is written")
    refuse(play.form and not game.FORM, "--form", env, "the game defines no FORM")
    if tasks.switch_at:
        switch, episodes = f"--switch-at {tasks.switch_at}", settings.test.eval_episodes or play.episodes
        length = f"--eval-episodes {episodes}" if settings.test.eval_episodes else f"--episodes {episodes}"
        refuse(tasks.switch_at > episodes, switch, length, "the switch would never come")
        refuse(len(pool) < 2, switch, "a pool of one (--pop-size, --opponents)", "nobody can take over")
        refuse(game.holds_out_deals, switch, env, "it has no opponents to switch")
        refuse(len({member.deals for member in pool}) > 1, switch, env, "its games do not share their deals")
        refuse(rivals, switch, "a model in --opponents or --join", "only scripted players switch")


def check_training(settings: Settings, changed: set[str], on: set[str]) -> None:
    game, tasks, credit = loading.load(settings), settings.tasks, settings.credit
    env, pool, shard = f"--env {settings.game.env}", f"--pool {tasks.pool}", settings.hardware.shard
    if tasks.group_size == 1 and credit.estimator in ("grpo", "gigpo"):
        raise UserError(f"--group-size 1 leaves --estimator {credit.estimator} no baseline: raise it, or use reinforce")
    require(population.named_pool(game, tasks), f"{env} has no training tasks for this pool")
    size, fixed = len(population.names(game, tasks)), tasks.pool == "fixed"
    snapshots = any(rival.age for rival in opponents.rivals(game, tasks))
    refuse(tasks.mixed_groups and credit.norm == "agent", "--mixed-groups", "--norm agent", "a group mixes opponents")
    refuse(tasks.mixed_groups and fixed, "--mixed-groups", pool, "there is nobody to mix")
    refuse("join" in on and fixed, "--join", pool, "training would never meet them")
    refuse(tasks.switch_at and fixed, "--switch-at", pool, "nobody can take over")
    refuse("weights" in on and tasks.pool != "balanced", "--weights", pool, "both set the weights")
    refuse(len(tasks.stakes) > size, "--stakes", f"the pool of {size} (--pop-size)", "there are too many values")
    refuse("gamma_traj" in on and credit.returns == "single", "--gamma-traj", "--returns single", "that makes it 0")
    refuse(
        "snapshot_every" in changed and not snapshots, "--snapshot-every", "a pool with no `self`", "add --join self"
    )
    refuse(snapshots and shard, "the opponent `self`", "--shard", "snapshots are not sharded")
    if settings.update.rehearse:
        refuse(settings.play.style != "think", "--rehearse", "--style choose", "add --style think")
        refuse(opponents.rivals(game, tasks), "--rehearse", "a model in --opponents or --join", "it cannot be replayed")
    if settings.team.learners > 1:
        refuse(shard, "--learners", "--shard", "learners are not sharded")
        enough = len(opponents.validation(game, tasks)) > bool(tasks.switch_at)
        require(enough, f"--learners needs more to validate on than {env} has: give the game a VALIDATION")
    else:
        for name in changed & {"select_every", "select_share"}:
            refuse(True, cli.flag(name), "--learners 1", "it takes two")
    if settings.run.tensorboard:
        require(find_spec("tensorboard"), '--tensorboard needs it: pip install ".[tensorboard]"')
