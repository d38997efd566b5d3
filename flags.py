"""From the flags that were given to all of a run's settings, and refusing those that cannot work."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import cli
import config
import envs
import population
import runs
from config import Args, Resolved, Values
from errors import UserError, require
from runner import game_check, inputs, loading

RECIPES = ("DEFAULTS", "TINY", "TINY_FRESH", "MAGE", "PAPER")  # the settings that a game's file may give
MOST_EPISODES = 1_000_000  # in a step, or in an evaluation


def for_new_run(given: Values, training: bool = True) -> Resolved:
    given = with_full_paths(given)
    env = given.get("env", Args.env)
    game = loading.definitions(env)
    recipes = {name: with_full_paths(cli.typed(Args, game.get(name, {}), f"{name} of {env}")) for name in RECIPES}
    return checked(config.resolve(given, game | recipes), training)


def for_measuring(given: Values, run: Path, saved: Values) -> Resolved:
    """Flags over a run's settings. Another game, or other levels, leave the run's pool behind."""
    given, layers = with_full_paths(given), [("run", saved)]
    env = (saved | given)["env"]
    if "levels" in given and not inputs.same_levels(run, saved["levels"], given["levels"]):
        layers.append(("recipe", config.whole_pool(loading.definitions(env)) | {"eval_split": "all"}))
    if not envs.same_game(env, saved["env"]):
        fresh = {"levels": None, "data": None, "seat": "both", "form": False, "switch_at": 0}
        layers.append(("recipe", fresh | config.whole_pool(loading.definitions(env))))
    return checked(config.stack(layers, given), training=False)


def for_resuming(given: Values, run: Path) -> Resolved:
    """A run goes on as it began. Only its length, how it uses the hardware and where its files lie may change."""
    saved, unknown = runs.read_settings(run)
    require(not unknown, f"{run} has settings that this nanomage lacks ({runs.named(unknown)}): resume it in its fork")
    given = with_full_paths(given)
    for name in given.keys() - {"resume", "steps", *config.INCIDENTAL}:
        same = given[name].resolve() == run.resolve() if name == "out" else given[name] == saved[name]
        if not (same or inputs.may_have_moved(run, name, saved[name], given[name])):
            raise UserError(f"--resume cannot change {cli.flag(name)}: start a new run with --model {run / 'model'}")
    sources = dict.fromkeys(saved, "run") | dict.fromkeys(given, "command line")
    return checked(Resolved(Args(**saved | given), sources, set()), training=True)


def with_full_paths(values: Values) -> Values:
    """So that a run can be resumed or measured from any folder."""

    def full(path: str) -> str:
        return str(Path(os.path.expanduser(path)).resolve())

    paths: Values = {name: values[name].resolve() for name in ("levels", "data") if values.get(name)}
    if envs.is_file(values.get("env", "")):
        paths["env"] = full(values["env"])
    if values.get("model", "tiny") != "tiny" and Path(full(values["model"])).is_dir():
        paths["model"] = full(values["model"])
    for name in values.keys() & {"opponents", "join"}:
        paths[name] = tuple(f"run:{full(x[4:])}" if x.startswith("run:") else x for x in values[name])
    return values | paths


def shown(resolved: Resolved, names: Iterable[str]) -> str:
    """A line for each of these settings: its flag, its value and the layer that gave it."""
    rows = []
    for name in names:
        value = getattr(resolved.args, name)
        text = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        rows.append(f"{cli.flag(name):20} {text or '()':16} {resolved.sources[name]}")
    return "\n".join(rows)


def unusual(resolved: Resolved) -> list[str]:
    """The settings that differ from the dataclass's."""
    return [name for name, value in asdict(Args()).items() if getattr(resolved.args, name) != value]


def checked(resolved: Resolved, training: bool) -> Resolved:
    check_ranges(resolved.args)
    check_preset(resolved.args, training)
    check_play(config.as_played(resolved.args), resolved.changed)
    if training:
        check_training(config.as_played(resolved.args), resolved.changed)
    return resolved


def refuse(contradictions: list[tuple[object, str, str, str]]) -> None:
    for holds, one, other, why in contradictions:
        if holds:
            raise UserError(f"{one} contradicts {other}: {why}")


def check_ranges(args: Args) -> None:
    cli.check_range(args, "pop_size memory_size decay_steps cache_tokens snapshot_every select_every", 1)
    cli.check_range(args, "reflection_tokens reply_tokens prompt_tokens dual_clip", 1)
    cli.check_range(args, "top_k invalid_cost length_cost lr weight_decay warmup_steps", 0)
    cli.check_range(args, "explore entropy kl reflection_weight minibatch eval_temperature eval_top_k", 0)
    cli.check_range(args, "token_budget switch_at fade_steps form_explore form_kl save_minutes", 0)
    cli.check_range(args, "seed", 0, 2**63)
    cli.check_range(args, "gamma_step gamma_traj lr_floor explore_floor", 0, 1)
    cli.check_range(args, "temperature reward_scale grad_norm clip weights stakes", 0, above=True)
    cli.check_range(args, "top_p eval_top_p", 0, 1, above=True)
    cli.check_range(args, "select_share", 0, 0.5)
    cli.check_range(args, "betas", 0, 0.99999)
    require(args.switch_at != 1, "--switch-at 1 would switch before any play: give 2 or more, or 0 for never")
    # Far above real use. Past these, a slip of the finger would fill the memory in silence.
    cli.check_range(args, "steps", 0, 10**9)
    cli.check_range(args, "episodes", 1, 1000)
    cli.check_range(args, "eval_episodes", 0, 1000)
    cli.check_range(args, "lora", 0, 4096)
    cli.check_range(args, "learners", 1, 256)
    cli.check_range(args, "groups group_size eval_tasks", 1, 100_000)
    for count, flags in [
        (args.groups * args.group_size * args.episodes, "--groups, --group-size and --episodes"),
        (args.eval_tasks * (args.eval_episodes or args.episodes), "--eval-tasks (--tasks) and --episodes"),
    ]:
        require(count <= MOST_EPISODES, f"{flags} make {count:,} episodes at once: use at most {MOST_EPISODES:,}")


def check_preset(args: Args, training: bool) -> None:
    """eval.py may measure a baseline in any way."""
    for name, value in config.BASELINES.get(args.preset or "", {}).items() if training else ():
        asked, fixed = f"{cli.flag(name)} {getattr(args, name)}", f"which is {cli.flag(name)} {value}"
        refuse([(getattr(args, name) != value, asked, f"--preset {args.preset}", fixed)])


def check_play(args: Args, changed: set[str]) -> None:
    """What must hold in order to play at all. A switch that is idle is refused only if a flag `changed` it."""
    game = checked_game(args.env, args.levels, args.data, args.variants, args.style)
    population.seats(game, args.seat)
    pool = population.from_args(game, args) or population.from_args(game, args, "all")
    require(pool, f"--env {args.env} has no tasks for this pool")
    rivals, episodes = population.rivals(game, args), args.eval_episodes or args.episodes
    for folder in [Path(name[4:]) for name in rivals if name.startswith("run:")]:
        played = runs.read_settings(folder)[0]["env"]
        require(Path(played).name == Path(args.env).name, f"the opponent {folder} plays {played}, not --env {args.env}")
        runs.check_has_model(folder)

    env, memory, switch = f"--env {args.env}", f"--memory {args.memory}", f"--switch-at {args.switch_at}"
    silent, length = args.memory in ("history", "none"), "--eval-episodes" if args.eval_episodes else "--episodes"
    on = {name for name in changed if getattr(args, name)}
    refuse(
        [
            ("thinking" in on and args.style != "think", "--thinking", "--style choose", "add --style think"),
            ("form" in on and args.style == "think", "--form", "--style think", "thinking has its own form"),
            ("form" in on and silent, "--form", memory, "no reflection is written"),
            (args.form and not game.FORM, "--form", env, "the game defines no FORM"),
            ("test_reflections" in on and silent, "--test-reflections", memory, "no reflection is written"),
            (args.switch_at > episodes, switch, f"{length} {episodes}", "the switch would never come"),
            (
                args.switch_at and len(pool) < 2,
                switch,
                "a pool of one (--pop-size, --opponents)",
                "nobody can take over",
            ),
            (args.switch_at and game.holds_out_deals, switch, env, "it has no opponents to switch"),
            (args.switch_at and rivals, switch, "a model in --opponents or --join", "only scripted players switch"),
        ]
    )


def check_training(args: Args, changed: set[str]) -> None:
    if args.group_size == 1 and args.estimator != "reinforce":
        raise UserError(f"--group-size 1 leaves --estimator {args.estimator} no baseline: raise it, or use reinforce")
    game = loading.load(args.env, args.levels, args.data, args.variants)
    require(population.from_args(game, args), f"--env {args.env} has no training tasks for this pool")
    size, pool = len(population.names(game, args)), f"--pool {args.pool}"
    snapshots = any(name.startswith("self") for name in population.rivals(game, args))
    on = {name for name in changed if getattr(args, name)}
    mixed, memory = "--mixed-groups" * args.mixed_groups, f"--memory {args.memory}"
    refuse(
        [
            (mixed and args.norm == "agent", mixed, "--norm agent", "a group's baseline would mix opponents"),
            (mixed and args.pool == "fixed", mixed, pool, "there is nobody to mix"),
            ("join" in on and args.pool == "fixed", "--join", pool, "training would never meet them"),
            (args.switch_at and args.pool == "fixed", "--switch-at", pool, "nobody can take over"),
            ("weights" in on and args.pool != "balanced", "--weights", pool, "both set the weights"),
            (len(args.stakes) > size, "--stakes", f"the pool of {size} (--pop-size)", "there are too many values"),
            ("gamma_traj" in on and args.returns == "single", "--gamma-traj", "--returns single", "that makes it 0"),
            (args.fade_steps and args.memory != "reflections", "--fade-steps", memory, "use --memory reflections"),
            (
                "snapshot_every" in changed and not snapshots,
                "--snapshot-every",
                "a pool with no `self`",
                "add --join self",
            ),
            (snapshots and args.shard, "the opponent `self`", "--shard", "snapshots are not sharded"),
            (args.learners > 1 and args.shard, "--learners", "--shard", "learners are not sharded"),
            ("select_every" in changed and args.learners == 1, "--select-every", "--learners 1", "it takes two"),
            ("select_share" in changed and args.learners == 1, "--select-share", "--learners 1", "it takes two"),
        ]
    )
    require(not args.tensorboard or find_spec("tensorboard"), '--tensorboard needs it: pip install ".[tensorboard]"')
    if args.learners > 1:
        enough = len(population.validation(game, args)) > bool(args.switch_at)
        require(enough, f"--learners needs more to validate on than --env {args.env} has: give the game a VALIDATION")


@cache
def checked_game(env: str, levels: Path | None, data: Path | None, variants: tuple[str, ...], style: str) -> envs.Game:
    game = loading.load(env, levels, data, variants)
    if envs.is_file(env):
        game_check.check(game, env, invalid_moves=style == "think")
    return game
