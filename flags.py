"""From the flags that were given to all of a run's settings, and refusing those that cannot work."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cli
import envs
import game_check
import population
import presets
import runs
from errors import UserError, require

if TYPE_CHECKING:
    from train import Args


def merged(kind: type[Args], given: dict[str, Any], run: Path | None) -> dict[str, Any]:
    """The given flags, over a saved run's settings or else over the defaults that suit them."""
    env = given.get("env", kind.env)
    if envs.is_file(env):
        given = given | {"env": (env := str(Path(env).resolve()))}
    base = runs.read_settings(run, kind) if run else cli.typed(kind, presets.defaults(kind, given, env), env)
    if run and "env" in given and not envs.same_game(env, base.get("env", kind.env)):
        base |= {"levels": None, "data": None, "seat": "both", "join": (), "form": False} | presets.whole_pool(env)
    if given.get("levels") and "resume" not in given and str(Path(given["levels"]).resolve()) != base.get("levels"):
        base |= presets.whole_pool(given.get("env") or base.get("env", env))
    if given.keys() & {"opponents", "pop_size"} and "resume" not in given:  # a new pool replaces the old one whole
        base |= {"opponents": (), "weights": (), "join": ()}
    values = base | given
    if values.get("opponents"):
        size = len(values["opponents"])
        require(given.get("pop_size", size) == size, "--pop-size and --opponents disagree: give only one")
        values["pop_size"] = size
    if values.get("preset") in presets.SINGLE_EPISODE and (not run or given.keys() & {"episodes", "group_size"}):
        asked = vars(kind) | presets.defaults(kind, given, values.get("env", env)) | given
        values |= taken_apart(asked["episodes"], asked["group_size"], asked["eval_episodes"])
    return values | with_full_paths(values)


def taken_apart(episodes: int, group_size: int, eval_episodes: int) -> dict[str, int]:
    """The same budget in single episodes. Evaluation still gives as many tries."""
    require(episodes >= 1, f"--episodes must be at least 1, not {episodes}")
    return {"episodes": 1, "group_size": group_size * episodes, "eval_episodes": eval_episodes or episodes}


def with_full_paths(values: dict[str, Any]) -> dict[str, Any]:
    """So that a run can be resumed or measured from any folder."""
    paths: dict[str, Any] = {name: Path(values[name]).resolve() for name in ("levels", "data") if values.get(name)}
    if values.get("model", "tiny") != "tiny" and Path(values["model"]).is_dir():
        paths["model"] = str(Path(values["model"]).resolve())
    for flag in ("opponents", "join"):
        names = values.get(flag, ())
        paths[flag] = tuple(f"run:{Path(x[4:]).expanduser().resolve()}" if x.startswith("run:") else x for x in names)
    return paths


def refuse(contradictions: list[tuple[object, str, str, str]]) -> None:
    for holds, one, other, why in contradictions:
        if holds:
            raise UserError(f"{one} contradicts {other}: {why}")


def check(args: Args, given: dict[str, Any]) -> None:
    """What must hold in order to play at all."""
    cli.check_range(args, "pop_size episodes memory_size groups group_size decay_steps cache_tokens", 1)
    cli.check_range(args, "reflection_tokens reply_tokens prompt_tokens eval_tasks dual_clip", 1)
    cli.check_range(args, "snapshot_every learners select_every", 1)
    cli.check_range(args, "steps reflection_draws top_k invalid_cost length_cost lr weight_decay warmup_steps", 0)
    cli.check_range(args, "explore entropy kl reflection_weight minibatch lora eval_temperature eval_top_k", 0)
    cli.check_range(args, "token_budget switch_at fade_steps form_explore form_kl eval_episodes", 0)
    cli.check_range(args, "seed save_minutes", 0, 2**63)
    cli.check_range(args, "gamma_step gamma_traj lr_floor explore_floor", 0, 1)
    cli.check_range(args, "temperature reward_scale grad_norm clip weights stakes", 0, above=True)
    cli.check_range(args, "top_p eval_top_p", 0, 1, above=True)
    cli.check_range(args, "select_share", 0, 0.5)
    cli.check_range(args, "betas", 0, 0.99999)
    require(args.switch_at != 1, "--switch-at 1 would switch before any play: give 2 or more, or 0 for never")
    preset = args.preset if "resume" in given else given.get("preset")  # eval.py may measure a run in any way
    for name, value in presets.BASELINES.get(preset or "", {}).items():
        asked, fixed = f"{cli.flag(name)} {given.get(name)}", f"which is {cli.flag(name)} {value}"
        refuse([(given.get(name, value) != value, asked, f"--preset {args.preset}", fixed)])

    game = checked_game(args.env, args.levels, args.data, args.style)
    population.seats(game, args.seat)
    pool = population.from_args(game, args) or population.from_args(game, args, "all")
    require(pool, f"--env {args.env} has no tasks for this pool")
    rivals, episodes = population.rivals(game, args), args.eval_episodes or args.episodes
    for folder in [Path(name[4:]) for name in rivals if name.startswith("run:")]:
        played = runs.read_config(folder).get("env", "")
        require(Path(played).name == Path(args.env).name, f"the opponent {folder} plays {played}, not --env {args.env}")
        runs.check_has_model(folder)

    env, memory, switch = f"--env {args.env}", f"--memory {args.memory}", f"--switch-at {args.switch_at}"
    silent, length = args.memory in ("history", "none"), "--eval-episodes" if args.eval_episodes else "--episodes"
    refuse(
        [
            (given.get("form") and args.style == "think", "--form", "--style think", "thinking has its own form"),
            (given.get("form") and silent, "--form", memory, "no reflection is written"),
            (args.form and not game.FORM, "--form", env, "the game defines no FORM"),
            (given.get("test_reflections") and silent, "--test-reflections", memory, "no reflection is written"),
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


def check_training(args: Args, given: dict[str, Any]) -> None:
    if args.group_size == 1 and args.estimator != "reinforce":
        raise UserError(f"--group-size 1 leaves --estimator {args.estimator} no baseline: raise it, or use reinforce")
    game = envs.load(args.env, args.levels, args.data)
    size, pool = len(population.names(game, args)), f"--pool {args.pool}"
    snapshots = any(name.startswith("self") for name in population.rivals(game, args))
    new = {} if "resume" in given else given  # a resumed run may repeat the flags that it began with
    mixed, memory = "--mixed-groups" * args.mixed_groups, f"--memory {args.memory}"
    refuse(
        [
            (mixed and args.norm == "agent", mixed, "--norm agent", "a group's baseline would mix opponents"),
            (mixed and args.pool == "fixed", mixed, pool, "there is nobody to mix"),
            (new.get("join") and args.pool == "fixed", "--join", pool, "training would never meet them"),
            (args.switch_at and args.pool == "fixed", "--switch-at", pool, "nobody can take over"),
            (new.get("weights") and args.pool != "balanced", "--weights", pool, "both set the weights"),
            (len(args.stakes) > size, "--stakes", f"the pool of {size} (--pop-size)", "there are too many values"),
            (new.get("rescale") and args.norm == "none", "--rescale", "--norm none", "no deviation is kept"),
            (new.get("gamma_traj") and args.returns == "single", "--gamma-traj", "--returns single", "that makes it 0"),
            (args.fade_steps and args.memory != "reflections", "--fade-steps", memory, "use --memory reflections"),
            ("snapshot_every" in new and not snapshots, "--snapshot-every", "a pool with no `self`", "add --join self"),
            (snapshots and args.shard, "the opponent `self`", "--shard", "snapshots are not sharded"),
            (args.learners > 1 and args.shard, "--learners", "--shard", "learners are not sharded"),
            ("select_every" in new and args.learners == 1, "--select-every", "--learners 1", "it takes two"),
            ("select_share" in new and args.learners == 1, "--select-share", "--learners 1", "it takes two"),
        ]
    )
    require(not args.tensorboard or find_spec("tensorboard"), '--tensorboard needs it: pip install ".[tensorboard]"')
    if args.learners > 1:
        enough = len(population.validation(game, args)) > bool(args.switch_at)
        require(enough, f"--learners needs more to validate on than --env {args.env} has: give the game a VALIDATION")


@cache
def checked_game(env: str, levels: Path | None, data: Path | None, style: str) -> envs.Game:
    game = envs.load(env, levels, data)
    if envs.is_file(env):
        game_check.check(game, Path(env), invalid_moves=style == "think")
    return game
