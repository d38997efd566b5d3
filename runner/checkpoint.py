"""Saving and restoring training. A step's randomness comes from its number, so none is stored."""

import os
import pickle
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError

from .. import model
from ..config import Settings
from ..engine import distributed, files, hardware, lora
from ..envs import Game
from ..errors import GameError, UserError, note, require
from . import agent as agents
from . import inputs, loading, runs
from .agent import Agent, Learner
from .inputs import Inputs


def start(settings: Settings, game: Game) -> tuple[Agent, Inputs]:
    """The agent that training begins with, before any state is restored; and all that the run depends on."""
    run, source, alone = settings.run.resume, settings.run.model, distributed.WORLD == 1
    require(not (alone and settings.hardware.shard), "--shard needs several processes: use torchrun, or --no-shard")
    now, then = inputs.of_game(settings, game), recorded_as_moved(settings)
    inputs.check_unchanged(run, then, now)

    # A resumed run needs its starting model only for adapters, the KL or a rehearsal, or to rebuild model/.
    uses_base = settings.update.lora or settings.needs_reference or settings.update.rehearse
    from_own = run and (run / "state.pt").exists() and runs.has_model(run) and not uses_base
    agent = agents.load(f"{run}/model" if from_own else source, game, settings, training=True)
    if then.get("--model", {}).get("source", source) != source:  # it has moved
        now["--model"] = inputs.of_model(source, Path(source))
    elif agent.folder and not from_own:
        now["--model"] = inputs.of_model(source, agent.folder)
    inputs.check_unchanged(run, then, now)
    return agent, then | now


def recorded_as_moved(settings: Settings) -> Inputs:
    """A resumed run's inputs, with its saved opponents under the names that they have now."""
    run = settings.run.resume
    if not run or not (run / "config.json").exists():
        return {}
    names = dict(zip(Settings.of(runs.read_settings(run)[0]).tasks.named, settings.tasks.named, strict=True))
    return {names.get(name, name): each for name, each in inputs.recorded(run).items()}


@contextmanager
def opened(settings: Settings, agent: Agent, quiet: bool) -> Iterator[Path]:
    """The run folder, new or resumed, with the first process as its only writer."""
    first, stem = distributed.RANK == 0, loading.label(settings.game.env)
    with distributed.joined(agent.model.device), hardware.settled_heap():
        distributed.gather([None])  # all have seen that --out is unused, before it is used
        [run] = distributed.gather([settings.run.resume or runs.create(settings.run.out, stem)] if first else [])
        with runs.locked(run) if first else nullcontext():
            try:
                yield run
            except (GameError, KeyboardInterrupt) as stop:
                if first and not quiet:
                    stop.add_note(f"to continue from the last checkpoint: {how_to_resume(run)}")
                raise


def how_to_resume(run: Path) -> str:
    script, flag = sys.argv[0], f"--resume {shlex.quote(str(run))}"
    if distributed.WORLD > 1:
        return f"the same torchrun command, with only {flag}"
    if script == "nanomage train":
        return f"{script} {flag}"
    is_ours = Path(script).resolve() == loading.OURS / "train.py"
    return f"python {shlex.quote(script)} {flag}" if is_ours else f"train(resume={str(run)!r})"


def export(run: Path, agent: Agent, settings: Settings, step: int) -> None:
    """Write model/ and any adapter/. Every process calls this, to gather the shards."""
    first, is_whole = distributed.RANK == 0, runs.has_model(run)
    weights = {name: tensor for name, tensor in files.tensors(agent.model) if first}
    adapter = dict(lora.tensors(agent.model))

    def write_model(folder: Path) -> None:
        folder.mkdir()
        files.save_weights(weights, step, folder / files.WEIGHTS)
        if is_whole:
            return
        if agent.folder:
            files.copy_all_but_weights(agent.folder, folder)
        else:
            agent.model.config.save_pretrained(folder)
            agent.chat.tokenizer.save_pretrained(folder)

    if first:
        runs.replace(run / "model", write_model)
    if first and not is_whole:
        (run / runs.MODEL_LIST).write_text("\n".join(file.name for file in (run / "model").iterdir()), "utf-8")
    if first and adapter:
        runs.replace(run / "adapter", partial(lora.save, adapter, settings.update.lora, settings.run.model, step))


def save(run: Path, learner: Learner, step: int) -> None:
    """Write the model, and then the state. So if the state is of a step, the model is of that or a later one."""
    agent, how_chosen = learner.best(step)
    state = learner.state(keep=distributed.RANK == 0)
    state |= {"step": step, "exported": how_chosen.get("learner", 0), "named": learner.settings.tasks.named}
    try:
        export(run, agent, learner.settings, step)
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


def restore(run: Path, learner: Learner, settings: Settings, depends_on: Inputs) -> int:
    """Load the last checkpoint, if there is one, and drop log lines that were written after it. Returns its step."""
    path = run / "state.pt"
    state: dict = {"step": 0, "logs": dict.fromkeys(runs.LOGS, 0)}
    if path.exists():
        state = read(run)
    elif (run / runs.LOGS[0]).exists() and (run / runs.LOGS[0]).stat().st_size:
        raise UserError(f"{path} is missing: restore it, or start anew with --model {run / 'model'}")
    require(state["step"] <= settings.run.steps, f"{run} is at step {state['step']} already: give a larger --steps")
    if path.exists():
        try:
            moved = dict(zip(state["named"], settings.tasks.named, strict=True))  # as a saved opponent can be
            for own in learners_in(state):
                own["stats"] = {moved.get(name, name): x for name, x in own["stats"].items()}
            learner.load(state)
        except (KeyError, ValueError) as error:
            raise UserError(f"{path} does not fit {run / 'config.json'}: undo any edit to that") from error
    if distributed.RANK == 0:
        runs.write_config(run, settings)
        inputs.record(run, depends_on)
        for name, size in state["logs"].items():
            with (run / name).open("ab") as file:
                file.truncate(min(size, file.tell()))
    is_whole = path.exists() and runs.has_model(run)
    if distributed.anyone(not is_whole):
        save(run, learner, state["step"])
    return state["step"]


def learners_in(state: dict) -> list[dict]:
    return [state, *state.get("others", [])]


def load_agent(run: Path, game: Game, settings: Settings) -> Agent:
    """A run's agent as it was trained, to play with. Its model knows its `step`."""
    is_whole = runs.has_model(run) and (not settings.update.lora or (run / "adapter").is_dir())
    if not is_whole and (run / "state.pt").exists():
        rebuild(run)
    agent = agents.load(str(run / "model"), game, settings, adapter=run / "adapter")
    if agent.model.step is None:
        agent.model.step = step_of_format_1(run, agent.model)
    return agent


def rebuild(run: Path) -> None:
    """model/ and adapter/, from the state and the starting model."""
    settings, state = Settings.of(runs.read_settings(run)[0]).but(resume=run, device="cpu", shard=False), read(run)
    game = loading.load(settings)
    settings = settings.but(**dict.fromkeys(vars(settings.terms), 0.0))  # which would need the starting model's weights
    agent = agents.make_learner(start(settings, game)[0], settings).agent
    own = learners_in(state)[state["exported" if "exported" in state else "leader"]]
    agent.model.load_state_dict(own["weights"], strict=False)
    with runs.locked(run):
        export(run, agent, settings, state["step"])
    note(f"rebuilt {run / 'model'} from state.pt")


def step_of_format_1(run: Path, net: model.Transformer) -> int:
    """Its weights name no step. They are the state's, unless a later save failed halfway or the state was deleted."""
    with suppress(UserError):
        state, ours = read(run), net.state_dict()
        for own in learners_in(state):
            if all(torch.equal(ours[name].cpu(), weight) for name, weight in own["weights"].items()):
                return state["step"]
    return len(runs.whole_lines(run / runs.LOGS[0]))
