"""Saving and restoring training. A step's randomness comes from its number, so none is stored."""

from __future__ import annotations

import os
import pickle
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError

import distributed
import lora
import model
import runs
from errors import UserError, require

if TYPE_CHECKING:
    from learners import Team
    from train import Args


def source(args: Args) -> str:
    """The model to load. A resumed run needs its starting model only as the base of adapters or of the KL."""
    if args.resume and (args.resume / "state.pt").exists() and not (args.lora or args.needs_reference):
        return str(args.resume / "model")
    return args.model


@contextmanager
def opened(args: Args, quiet: bool = False) -> Iterator[Path]:
    """The run folder, new or resumed, with the first process as its only writer."""
    first = distributed.RANK == 0
    distributed.gather([None])  # all have seen that --out is unused, before it is used
    [run] = distributed.gather([args.resume or runs.create(args.out, Path(args.env).stem)] if first else [])
    with runs.locked(run) if first else nullcontext():
        try:
            yield run
        except KeyboardInterrupt:
            script = sys.argv[0] if " " in Path(sys.argv[0]).name else f"python {shlex.quote(sys.argv[0])}"
            launcher = script if distributed.WORLD == 1 else "the same torchrun command, with only"
            if first and not quiet:
                print(f"Stopped. To continue from the last checkpoint: {launcher} --resume {shlex.quote(str(run))}")
            raise


@contextmanager
def ctrl_c() -> Iterator[threading.Event]:
    """Hold back the first Ctrl-C or SIGTERM, so that the step can end and be saved. A second one stops at once."""
    pressed = threading.Event()

    def handle(*_: object) -> None:
        if pressed.is_set() and distributed.WORLD == 1:  # torchrun itself repeats a signal
            raise KeyboardInterrupt
        pressed.set()
        if distributed.WORLD == 1:
            os.write(2, b"\nSaving at the end of this step. Press Ctrl-C again to stop without saving.\n")
        elif distributed.RANK == 0:
            os.write(2, b"\nSaving if this step ends within torchrun's shutdown timeout. Continue with --resume.\n")

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield pressed
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def save(run: Path, team: Team, step: int) -> None:
    """Write all the learners' state, and the best as the model. Every process calls this, to gather the shards."""
    best = team.best(step)[0]
    agent, args, first = best.agent, best.args, distributed.RANK == 0
    states = [learner.state(keep=first) for learner in team.learners]
    exported = {name: tensor for name, tensor in model.tensors(agent.model) if first}
    adapter = dict(lora.tensors(agent.model))
    if not first:
        return

    def write_model(folder: Path) -> None:
        model.save(agent.model.config, exported, folder)
        agent.prompter.chat.save(folder)

    logs = {}
    for name in runs.LOGS:
        with (run / name).open("ab") as file:
            os.fsync(file.fileno())
            logs[name] = file.tell()
    state = {"step": step, "logs": logs, "leader": team.leader, "others": states[1:]} | states[0]
    state["named"] = [*args.opponents, *args.join]
    try:
        # The state goes last. If it says a step was saved, then so was that step's model.
        runs.replace(run / "model", write_model)
        if adapter:
            runs.replace(run / "adapter", lambda folder: lora.save(adapter, args.lora, args.model, folder))
        runs.replace(run / "state.pt", lambda file: torch.save(state, file))
    except (OSError, RuntimeError, SafetensorError) as error:  # each writer reports a full disk its own way
        raise UserError(f"could not save step {step} ({error}): free some disk space, then --resume {run}") from error


def read(run: Path) -> dict:
    path = run / "state.pt"
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged: restore it, or start anew with --model {run / 'model'}") from error


def saved_step(run: Path) -> int:
    """The step that model/ is from. A finished run may have had its state deleted."""
    with suppress(UserError):
        return read(run)["step"]
    return len(runs.whole_lines(run / runs.LOGS[0]))


def restore(run: Path, team: Team, args: Args) -> int:
    """Load the last checkpoint, if there is one, and drop log lines that were written after it. Returns its step."""
    path = run / "state.pt"
    state: dict = {"step": 0, "logs": dict.fromkeys(runs.LOGS, 0)}
    if path.exists():
        state = read(run)
    elif (run / runs.LOGS[0]).exists() and (run / runs.LOGS[0]).stat().st_size:
        raise UserError(f"{path} is missing: restore it, or start anew with --model {run / 'model'}")
    require(state["step"] <= args.steps, f"{run} is at step {state['step']} already: give a larger --steps")
    if path.exists():
        team.leader = state.get("leader", 0)
        moved = dict(zip(state.get("named", ()), (*args.opponents, *args.join), strict=False))  # as a saved run can be
        for learner, own in zip(team.learners, [state, *state.get("others", [])], strict=True):
            learner.load(own | {"stats": {moved.get(name, name): x for name, x in own["stats"].items()}})
    if distributed.RANK == 0:
        runs.write_config(run, asdict(args))
        for name, size in state["logs"].items():
            with (run / name).open("ab") as file:
                file.truncate(min(size, file.tell()))
    return state["step"]
