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
import flags
import population
import presets
import runs
from errors import one_line, require

if TYPE_CHECKING:
    from agent import Learner


@dataclass(frozen=True)
class Args:
    """Train a language model to play several episodes against one unknown opponent, and to be best in the last."""

    env: str = "poker"
    """poker, tictactoe, probe, sokoban, minesweeper, webshop, alfworld, or a .py file. Each has its own defaults."""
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
    preset: presets.Name | None = None
    """The paper's whole recipe; its method alone (mage); or a baseline, at the same budget of episodes."""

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
    fade_steps: int = 0
    """With --memory reflections: show the history instead to a share of groups, which falls to 0 over these steps."""
    form: bool = False
    """In the choose style, a reflection is one of the lines of the game's form, in place of free text."""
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
    mixed_groups: bool = False
    """Give each meta-episode of a group its own opponent. Brings --norm global."""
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
    form_explore: float = 0.0
    """The share of the exploration budget that applies to a form's lines."""
    entropy: float = 0.0
    """The weight of an entropy bonus on every trained token."""
    kl: float = 0.0
    """The weight of the KL to the starting model."""
    form_kl: float = 0.0
    """The weight of KL(starting model, policy) over a form's lines, which keeps a pretrained model's lines true."""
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

    learners: int = 1
    """Train this many policies side by side, each with its own exploration. Brings --lora 16, unless they are tiny."""
    select_every: int = 10
    """Steps between scoring the learners on validation opponents."""
    select_share: float = 0.25
    """The worst of this share, rounded up, are then replaced by perturbed copies of the best; 0 replaces none."""

    eval_episodes: int = 0
    """Episodes in an evaluated meta-episode; 0 is as in training."""
    test_reflections: bool = False
    """Evaluate again with the reflections blanked, and with them swapped between tasks."""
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
    tensorboard: bool = False
    """Also write the metrics to RUN/tensorboard, live."""

    @property
    def needs_reference(self) -> bool:
        """Whether the loss looks at the starting model."""
        return bool(self.kl or self.form_kl)


# These leave what is learned alone, so a resumed run may change them.
INCIDENTAL = {"device", "dtype", "token_budget", "cache_tokens", "recompute", "shard", "save_minutes", "tensorboard"}


def resolve(given: dict[str, Any], run: Path | None = None, training: bool = True) -> Args:
    """Lay the flags that were given over a saved run's, or else over the defaults that suit them."""
    args = Args(**flags.merged(Args, given, run))
    flags.check(args, given)
    if training:
        flags.check_training(args, given)
    return args


def train_step(learner: Learner, step: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Draw tasks, roll out, score, update. Returns the step's metrics and one of its transcripts."""
    import distributed
    import metrics
    import rivals
    import rollout
    from generate import Sampler, Sampling
    from update import update

    (model, prompter), args = learner.agent, learner.args
    game = envs.load(args.env, args.levels, args.data)
    rng, start = random.Random(f"train {args.seed} {step}"), time.perf_counter()
    tasks = population.draw_groups(game, args, rng)

    sampler = Sampler(model, Sampling(args.temperature, args.top_k, args.top_p), args.cache_tokens)
    game, policy = rivals.admit_to_training(game, sampler, learner, step)  # unchanged, unless the pool holds models
    plays = rollout.start_groups(game, tasks, prompter, step, rng)
    metas = distributed.gather(rollout.drive(distributed.share(plays), policy, args.cache_tokens))
    tokens, seconds = sum(distributed.gather([sampler.cache.computed])), time.perf_counter() - start
    del sampler, policy  # their weights and caches make room for the update

    groups = [metas[i : i + args.group_size] for i in range(0, len(metas), args.group_size)]
    advantage.assign(groups, learner.stats, args)

    turns = [turn for meta in metas for turn in meta.turns]
    learned = update(model, learner.reference, learner.optimizer, turns, args, step)

    row = {"step": step + 1} | metrics.of_groups(groups, args.episodes) | learned
    row |= {"rollout_tokens": tokens, "rollout_seconds": seconds, "seconds": time.perf_counter() - start}
    return row, rollout.transcript(rng.choice(metas), prompter.chat)


def train(args: Args, quiet: bool = False) -> None:
    """Train, or go on training. A `quiet` run prints nothing, and leaves evaluation and the report to the caller."""
    import agent as agents
    import checkpoint
    import distributed
    import hardware
    import learners
    import progress

    game = envs.load(args.env, args.levels, args.data)
    require(population.from_args(game, args), f"--env {args.env} has no training tasks for this pool")
    require(distributed.WORLD > 1 or not args.shard, "--shard needs several processes: use torchrun, or --no-shard")
    agent = agents.load(checkpoint.source(args), game, args, training=True)

    with distributed.joined(agent.model.device), checkpoint.opened(args, quiet) as run, hardware.settled_heap():
        team = learners.Team(agents.make_learner(agent, args))  # of one, unless there are --learners
        step = checkpoint.restore(run, team, args)
        if step == 0:
            checkpoint.save(run, team, step)
        if step < args.steps and not quiet:
            progress.evaluate(run, team, game, step)

        saved = time.monotonic()
        with checkpoint.ctrl_c() as pressed, progress.logging(run, args, game.UNIT, step, quiet) as log:
            while step < args.steps:
                row, transcript = team.each(train_step, step)
                log(row, transcript)
                step += 1
                stop = distributed.anyone(pressed.is_set())
                if stop or step == args.steps or distributed.anyone(time.monotonic() - saved >= 60 * args.save_minutes):
                    checkpoint.save(run, team, step)
                    saved = time.monotonic()
                if stop:
                    raise KeyboardInterrupt
        if not quiet:
            progress.finish(run, team, game, step)


def resumed(given: dict[str, Any], run: Path) -> Args:
    """A run goes on as it began. Only its length and how it uses the hardware may change."""
    free = {"resume", "steps", *INCIDENTAL}
    for name, value in runs.read_config(run).items():  # and where its files lie, once they have moved
        paths = [Path(str(x).removeprefix("run:")) for x in (value if isinstance(value, list) else [value])]
        gone = any(path.is_absolute() and not path.exists() for path in paths)
        free |= {name} if gone and name in ("env", "levels", "data", "opponents", "join") else set()
    saved, asked = resolve({name: given[name] for name in given.keys() & free}, run), resolve(given, run)
    changed = [name for name in (*given, *vars(saved)) if getattr(asked, name) != getattr(saved, name)]
    for name in changed:
        same = name == "out" and given[name].resolve() == run.resolve()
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
