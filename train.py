"""Train a language model to adapt to an unknown opponent: `python train.py --env poker --pop-size 8`.

The arguments come first, then `train_step`, which is the whole algorithm, then the loop around it.
torch is imported inside the functions, so that `--help` and a bad flag answer at once.
"""

from __future__ import annotations

import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import advantage
import cli
import envs
import game_check
import population
import presets
import runs
from errors import UserError, one_line, require

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from agent import Agent
    from loss import Reference


@dataclass(frozen=True)
class Args:
    """Train a language model to play several episodes against one unknown opponent, and to be best in the last."""

    env: str = "poker"
    """poker, tictactoe, sokoban, minesweeper, webshop, alfworld, or your own game.py. Each has its own defaults."""
    levels: Path | None = None
    """A file of Sokoban levels, in place of generated rooms."""
    data: Path | None = None
    """The folder of WebShop's or ALFWorld's files."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face id or folder (Llama, Qwen2, Qwen3), or `tiny`, which has its own defaults and needs no network."""
    steps: int = 28
    """Train until this step."""
    seed: int = 0
    """Fixes tasks, sampling and new weights."""
    out: Path | None = None
    """The run folder, which must be new or empty. By default, the next free runs/ENV-N."""
    resume: Path | None = None
    """Continue the run in this folder."""
    preset: Literal["paper"] | None = None
    """Start from the paper's settings. Other flags override them."""

    pop_size: int = 8
    """How many of the game's opponents or task classes are in the pool, at most."""
    opponents: tuple[str, ...] = ()
    """The pool, as names or specs, in place of --pop-size."""
    weights: tuple[float, ...] = ()
    """How often each opponent is drawn. By default, as the game has it."""
    seat: Literal["both", "first", "second"] = "both"
    """Where the agent sits."""
    deal: Literal["replay", "fresh"] = "replay"
    """Whether each episode replays the same deal."""
    episodes: int = 3
    """Episodes in a meta-episode."""
    stop_at_success: bool = False
    """End a meta-episode at its first success."""

    memory: Literal["both", "reflections", "history", "none"] = "both"
    """What crosses episodes: the model's reflections, the record of what it saw, both or nothing."""
    memory_size: int = 5
    """How many of the newest episodes are remembered."""
    style: Literal["choose", "think"] = "choose"
    """Sample among the legal actions, or reason freely and then give a tagged answer."""
    reflection_tokens: int = 8
    """The longest reflection in the choose style. The model may end it sooner."""
    reflection_draws: int = 1
    """Streams of dice that a step's reflections share, so that equal pasts share tokens. 0 gives each its own."""
    reply_tokens: int = 256
    """The longest reply in the think style."""
    prompt_tokens: int = 4096
    """The longest prompt. Past it, or past the model's context, the oldest memory is dropped and counted."""
    temperature: float = 1.0
    """For sampling in training."""
    top_k: int = 0
    """Sample among this many likeliest tokens; 0 is all."""
    top_p: float = 1.0
    """Sample among the likeliest tokens that have this much probability."""

    groups: int = 96
    """Tasks in a step."""
    group_size: int = 4
    """Meta-episodes on each task."""
    returns: Literal["differential", "final", "cumulative", "single"] = "differential"
    """What an episode is paid: its improvement, nothing but for the last, its reward, or that with no carry-back."""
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
    invalid_cost: float = 0.5
    """The penalty on a think-style reply with no valid answer."""
    length_cost: float = 0.0
    """The penalty on a think-style reply at its limit. It falls to 0 at half the limit."""

    lr: float = 4e-5
    """AdamW's peak learning rate."""
    betas: tuple[float, float] = (0.8, 0.99)
    """AdamW's."""
    weight_decay: float = 0.0
    """AdamW's."""
    grad_norm: float = 1.0
    """The gradient is clipped to this length."""
    warmup_steps: int = 0
    """The learning rate rises over this many steps."""
    decay_steps: int = 32
    """Exploration falls to its floor over this many steps, and the learning rate over their second half."""
    lr_floor: float = 0.2
    """The last learning rate, as a share of --lr."""
    explore: float = 0.25
    """The first exploration budget: the weight of KL(uniform, policy) over legal actions, or the top two tokens."""
    explore_floor: float = 0.1
    """The last exploration budget, as a share of --explore."""
    entropy: float = 0.0
    """The weight of an entropy bonus on every trained token."""
    kl: float = 0.0
    """The weight of the KL to the starting model."""
    reflection_weight: float = 0.02
    """The weight of a reflection's token in the loss, where an action's is 1."""
    minibatch: int = 400
    """Turns per optimiser step; 0 is the whole batch."""
    clip: float = 0.3
    """How far the probability ratio may move within a step."""
    dual_clip: float = 3.0
    """The ratio's cap where the advantage is negative."""
    lora: int = 0
    """Train adapters of this rank; 0 trains every weight."""

    eval_tasks: int = 256
    """Meta-episodes per evaluation, where it cannot be exact."""
    eval_split: Literal["test", "train", "all"] = "test"
    """Which deals to evaluate on, in a game that holds some out."""
    eval_temperature: float = 0.0
    """For evaluation; 0 is greedy."""
    eval_top_k: int = 0
    """For evaluation."""
    eval_top_p: float = 1.0
    """For evaluation."""

    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """The first of these that there is."""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """For computing: bf16 where the hardware is fast at it. Trained weights are always fp32."""
    token_budget: int = 0
    """Tokens per forward and backward pass, which bounds memory and leaves the gradient alone. 0 suits the device."""
    cache_tokens: int = 65536
    """Tokens whose keys and values generation may hold."""
    recompute: bool = False
    """Activation checkpointing: far less memory, for a second forward pass."""
    shard: bool = False
    """Under torchrun, split the layers and their optimiser state across processes (FSDP2)."""
    save_minutes: float = 5.0
    """Time between checkpoints; 0 saves at every step."""


def resolve(given: dict[str, Any], run: Path | None = None) -> Args:
    """Lay the flags that were given over a saved run's, or else over the defaults that suit them."""
    env = given.get("env", Args.env)
    if env.endswith(".py"):
        given = given | {"env": (env := str(Path(env).resolve()))}
    base = runs.read_config(run) if run else presets.defaults(given, env)
    base = {name: tuple(x) if isinstance(x, list) else x for name, x in base.items()}
    wrong = cli.mistyped(Args, base)
    require(not wrong, f"{run / 'config.json' if run else env} has unknown or mistyped settings: {', '.join(wrong)}")
    if run and "env" in given and not envs.same_game(env, base.get("env", Args.env)):
        base |= {"levels": None, "data": None, "seat": "both"} | presets.whole_pool(env)
    if given.get("levels") and "resume" not in given and str(Path(given["levels"]).resolve()) != base.get("levels"):
        base |= presets.whole_pool(given.get("env") or base.get("env", env))
    if given.keys() & {"opponents", "pop_size"}:  # a new pool replaces the old one whole
        base |= {"opponents": (), "weights": ()}
    values = base | given
    values |= {name: Path(values[name]).resolve() for name in ("levels", "data") if values.get(name)}
    if values.get("opponents"):
        size = len(values["opponents"])
        require(given.get("pop_size", size) == size, "--pop-size and --opponents disagree: give only one")
        values["pop_size"] = size
    if values.get("model", "tiny") != "tiny" and Path(values["model"]).is_dir():
        values["model"] = str(Path(values["model"]).resolve())
    return checked(Args(**values))


def checked(args: Args) -> Args:
    cli.check_range(args, "pop_size episodes memory_size groups group_size decay_steps cache_tokens", 1)
    cli.check_range(args, "reflection_tokens reply_tokens prompt_tokens eval_tasks dual_clip", 1)
    cli.check_range(args, "steps reflection_draws top_k invalid_cost length_cost lr weight_decay warmup_steps", 0)
    cli.check_range(args, "explore entropy kl reflection_weight minibatch lora eval_temperature eval_top_k", 0)
    cli.check_range(args, "token_budget", 0)
    cli.check_range(args, "seed save_minutes", 0, 2**63)
    cli.check_range(args, "gamma_step gamma_traj lr_floor explore_floor", 0, 1)
    cli.check_range(args, "temperature reward_scale grad_norm clip weights", 0, above=True)
    cli.check_range(args, "top_p eval_top_p", 0, 1, above=True)
    cli.check_range(args, "betas", 0, 0.99999)
    if args.group_size == 1 and args.estimator != "reinforce":
        raise UserError(f"--group-size 1 leaves --estimator {args.estimator} no baseline: raise it, or use reinforce")
    game = envs.load(args.env, args.levels, args.data)
    if args.env.endswith(".py"):
        game_check.check(game, Path(args.env), invalid_moves=args.style == "think")
    population.seats(game, args.seat)
    playable = population.from_args(game, args) or population.from_args(game, args, "all")
    require(playable, f"--env {args.env} has no tasks for this pool")
    return args


def train_step(
    agent: Agent, reference: Reference | None, optimizer: Optimizer, stats: advantage.Stats, args: Args, step: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Draw tasks, roll out, score, update. Returns the step's metrics and one of its transcripts."""
    import distributed
    import metrics
    import rollout
    from generate import Sampler, Sampling
    from update import update

    game = envs.load(args.env, args.levels, args.data)
    rng, start = random.Random(f"train {args.seed} {step}"), time.perf_counter()
    tasks = population.draw_tasks(game, population.from_args(game, args), args.seat, args.groups, rng)

    sampler = Sampler(agent.model, Sampling(args.temperature, args.top_k, args.top_p), args.cache_tokens)
    plays = rollout.start_groups(game, tasks, agent.prompter, args, rng)
    metas = distributed.gather(rollout.drive(distributed.share(plays), sampler, args.cache_tokens))
    tokens, seconds = sum(distributed.gather([sampler.cache.computed])), time.perf_counter() - start
    del sampler  # its weights and cache make room for the update

    groups = [metas[i : i + args.group_size] for i in range(0, len(metas), args.group_size)]
    advantage.assign(groups, stats, args)

    learned = update(agent.model, reference, optimizer, [turn for meta in metas for turn in meta.turns], args, step)

    row = {"step": step + 1} | metrics.of_groups(groups, args.episodes) | learned
    row |= {"rollout_tokens": tokens, "rollout_seconds": seconds, "seconds": time.perf_counter() - start}
    return row, rollout.transcript(rng.choice(metas), agent.prompter.chat)


def train(args: Args) -> None:
    from tqdm import tqdm

    import agent as agents
    import checkpoint
    import distributed
    import eval as evaluation
    from update import make_optimizer

    game, first = envs.load(args.env, args.levels, args.data), distributed.RANK == 0
    require(population.from_args(game, args), f"--env {args.env} has no training tasks for this pool")
    require(distributed.WORLD > 1 or not args.shard, "--shard needs several processes: use torchrun, or --no-shard")
    agent = agents.load(checkpoint.source(args), game, args, training=True)

    with distributed.joined(agent.model.device), checkpoint.opened(args) as run:
        reference = agents.make_trainable(agent.model, args)
        optimizer = make_optimizer(agent.model, args)
        step, stats = checkpoint.restore(run, agent.model, optimizer, args)
        if step == 0:
            checkpoint.save(run, agent, optimizer, step, stats, args)

        def evaluate() -> None:
            report = {"step": step} | evaluation.evaluate(agent, game, args, args.opponents)[0]
            if first:
                print(f"\nAt step {step}\n{evaluation.table(report)}\n", flush=True)
                runs.write_json(run / "eval.json", report)

        evaluate()
        saved = time.monotonic()
        with (
            checkpoint.ctrl_c() as pressed,
            tqdm(total=args.steps, initial=step, disable=not first, unit="step") as bar,
        ):
            while step < args.steps:
                row, transcript = train_step(agent, reference, optimizer, stats, args, step)
                step += 1
                if first:
                    runs.append(run / "metrics.jsonl", row)
                    runs.append(run / "transcripts.jsonl", {"step": step} | transcript)
                rewards = " ".join(f"{x:+.2f}" for x in row["reward_by_episode"] if x is not None)
                bar.set_postfix_str(f"{game.UNIT} by episode {rewards}", refresh=False)
                bar.update()
                stop = distributed.anyone(pressed.is_set())
                if stop or step == args.steps or distributed.anyone(time.monotonic() - saved >= 60 * args.save_minutes):
                    checkpoint.save(run, agent, optimizer, step, stats, args)
                    saved = time.monotonic()
                if stop:
                    raise KeyboardInterrupt
        optimizer.state.clear()
        evaluate()
        if first:
            print(f"The run is in {run}")


def resumed(given: dict[str, Any], run: Path) -> Args:
    """A run goes on as it began. Only its length and how it uses the hardware may change."""
    free = {"resume", "steps", "device", "dtype", "token_budget", "cache_tokens", "recompute", "shard", "save_minutes"}
    config = runs.read_config(run)  # and where its files lie, once they have moved
    free |= {
        name
        for name in ("env", "levels", "data")
        if Path(old := config.get(name) or "").is_absolute() and not Path(old).exists()
    }
    saved, asked = resolve({name: given[name] for name in given.keys() & free}, run), resolve(given, run)
    for name in sorted(given.keys() - free):
        same = given[name].resolve() == run.resolve() if name == "out" else getattr(asked, name) == getattr(saved, name)
        require(same, f"--resume cannot change {cli.flag(name)}: start a new run with --model {run / 'model'}")
    return saved


def main() -> None:
    with one_line():
        given = cli.given(Args)
        if "resume" not in given and "out" in given:
            runs.check_unused(given["out"])
        train(resumed(given, given["resume"]) if "resume" in given else resolve(given))


if __name__ == "__main__":
    main()
