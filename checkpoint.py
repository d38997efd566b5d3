"""Saving and restoring training. A step's randomness comes from its number, so none is stored."""

from __future__ import annotations

import os
import pickle
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError

import agent as agents
import distributed
import lora
import model
import runs
from agent import Agent
from config import Args
from envs import Game
from errors import GameError, UserError, note, printable, require
from runner import inputs, loading
from runner.inputs import Inputs

if TYPE_CHECKING:
    from learners import Team


def needs_start(args: Args) -> bool:
    """A resumed run needs its starting model only as the base of adapters or of the KL, or to rebuild model/."""
    run = args.resume
    return not (run and (run / "state.pt").exists() and runs.has_model(run)) or bool(args.lora or args.needs_reference)


def start(args: Args, game: Game) -> tuple[Agent, Inputs]:
    """The agent that training begins with, before any state is restored; and all that the run depends on."""
    now, then = inputs.of_game(args, game), recorded_as_moved(args)
    if args.resume:
        inputs.check_unchanged(args.resume, then, now)
    agent = agents.load(args.model if needs_start(args) else f"{args.resume}/model", game, args, training=True)
    moved = then.get("--model", {}).get("source", args.model) != args.model
    if agent.folder and (args.lora or args.needs_reference or not args.resume or moved):
        now["--model"] = inputs.of_model(args.model, Path(args.model) if moved else agent.folder)
    if args.resume:
        inputs.check_unchanged(args.resume, then, now)
    return agent, then | now


def recorded_as_moved(args: Args) -> Inputs:
    """A resumed run's inputs, with its saved opponents under the names that they have now."""
    if not args.resume or not (args.resume / "config.json").exists():
        return {}
    saved = runs.read_settings(args.resume)[0]
    names = dict(zip((*saved["opponents"], *saved["join"]), (*args.opponents, *args.join), strict=True))
    return {names.get(name, name): each for name, each in inputs.recorded(args.resume).items()}


@contextmanager
def opened(args: Args, quiet: bool = False) -> Iterator[Path]:
    """The run folder, new or resumed, with the first process as its only writer."""
    first = distributed.RANK == 0
    distributed.gather([None])  # all have seen that --out is unused, before it is used
    [run] = distributed.gather([args.resume or runs.create(args.out, Path(args.env).stem)] if first else [])
    script = sys.argv[0] if Path(sys.argv[0]).name == "nanomage train" else f"python {shlex.quote(sys.argv[0])}"
    launcher = script if distributed.WORLD == 1 else "the same torchrun command, with only"
    how = f"continue from the last checkpoint: {launcher} --resume {shlex.quote(str(run))}"
    with runs.locked(run) if first else nullcontext():
        try:
            yield run
        except GameError as error:
            if not quiet:
                error.add_note(f"to {how}")
            raise
        except KeyboardInterrupt:
            if first and not quiet:
                with suppress(OSError):  # the terminal may be gone
                    print(printable(f"Stopped. To {how}"), flush=True)
            raise


def export(run: Path, agent: Agent, args: Args, step: int) -> None:
    """Write model/ and any adapter/. Every process calls this, to gather the shards."""
    first = distributed.RANK == 0
    weights = {name: tensor for name, tensor in model.tensors(agent.model) if first}
    adapter = dict(lora.tensors(agent.model))

    def write_model(folder: Path) -> None:
        folder.mkdir()
        model.save_weights(weights, step, folder / model.WEIGHTS)
        if runs.has_model(run):
            return
        if agent.folder:
            model.copy_all_but_weights(agent.folder, folder)
        else:
            agent.model.config.save_pretrained(folder)
            agent.prompter.chat.tokenizer.save_pretrained(folder)

    if first:
        runs.replace(run / "model", write_model)
    if first and adapter:
        runs.replace(run / "adapter", lambda folder: lora.save(adapter, args.lora, args.model, step, folder))


def save(run: Path, team: Team, step: int) -> None:
    """Write the best learner as the model, then the state of all. If the state is of a step, then so is the model."""
    try:
        best = team.best(step)[1].get("learner", 0)
    except GameError:  # scoring them plays the game, and its failure must not cost the step
        best = team.leader
    states = [learner.state(keep=distributed.RANK == 0) for learner in team.learners]
    state = {"step": step, "leader": team.leader, "exported": best, "others": states[1:]} | states[0]
    state["named"] = [*team.args.opponents, *team.args.join]
    try:
        export(run, team.learners[best].agent, team.args, step)
        if distributed.RANK == 0:
            state["logs"] = {name: synced_size(run / name) for name in runs.LOGS}
            runs.replace(run / "state.pt", lambda file: torch.save(state, file))
    except (OSError, RuntimeError, SafetensorError) as error:  # each writer reports a full disk its own way
        raise UserError(f"could not save step {step} ({error}): free some disk space, then --resume {run}") from error


def synced_size(log: Path) -> int:
    with log.open("ab") as file:
        os.fsync(file.fileno())
        return file.tell()


def read(run: Path) -> dict:
    path = run / "state.pt"
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged: restore it, or start anew with --model {run / 'model'}") from error


def restore(run: Path, team: Team, settings: Args, depends_on: Inputs) -> int:
    """Load the last checkpoint, if there is one, and drop log lines that were written after it. Returns its step."""
    path = run / "state.pt"
    state: dict = {"step": 0, "logs": dict.fromkeys(runs.LOGS, 0)}
    if path.exists():
        state = read(run)
    elif (run / runs.LOGS[0]).exists() and (run / runs.LOGS[0]).stat().st_size:
        raise UserError(f"{path} is missing: restore it, or start anew with --model {run / 'model'}")
    require(state["step"] <= settings.steps, f"{run} is at step {state['step']} already: give a larger --steps")
    if path.exists():
        team.leader = state["leader"]
        moved = dict(zip(state["named"], (*settings.opponents, *settings.join), strict=True))  # as a saved run can be
        for learner, own in zip(team.learners, [state, *state["others"]], strict=True):
            learner.load(own | {"stats": {moved.get(name, name): x for name, x in own["stats"].items()}})
    if distributed.RANK == 0:
        runs.write_config(run, settings)
        inputs.record(run, depends_on)
        for name, size in state["logs"].items():
            with (run / name).open("ab") as file:
                file.truncate(min(size, file.tell()))
    return state["step"]


def load_agent(run: Path, game: Game, args: Args) -> Agent:
    """A run's agent as it was trained, to play with. Its model knows its `step`."""
    if (run / "state.pt").exists() and not (runs.has_model(run) and (not args.lora or (run / "adapter").is_dir())):
        rebuild(run)
    agent = agents.load(str(run / "model"), game, args, adapter=run / "adapter")
    if agent.model.step is None:
        agent.model.step = step_of_format_1(run, agent.model)
    return agent


def rebuild(run: Path) -> None:
    """model/ and adapter/, from the state and the starting model."""
    args, state = replace(Args(**runs.read_settings(run)[0]), resume=run, device="cpu", shard=False), read(run)
    game = loading.load(args.env, args.levels, args.data, args.variants)
    agent = start(replace(args, kl=0.0, form_kl=0.0), game)[0]
    agents.make_trainable(agent.model, args)
    own = [state, *state["others"]][state.get("exported", state["leader"])]
    agent.model.load_state_dict(own["weights"], strict=False)
    with runs.locked(run):
        export(run, agent, args, state["step"])
    note(f"rebuilt {run / 'model'} from state.pt")


def step_of_format_1(run: Path, net: model.Transformer) -> int:
    """Its weights name no step. They are the state's, unless a later save failed halfway or the state was deleted."""
    with suppress(UserError):
        state, ours = read(run), net.state_dict()
        for own in (state, *state["others"]):
            if all(torch.equal(ours[name].cpu(), weight) for name, weight in own["weights"].items()):
                return state["step"]
    return len(runs.whole_lines(run / runs.LOGS[0]))
