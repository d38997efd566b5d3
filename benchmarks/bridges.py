"""Try every game of a library for one small step: `python benchmarks/bridges.py openspiel` or `textarena`."""

import io
import runpy
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parent.parent / "__main__.py"))  # which makes this checkout the package

from nanomage import train
from nanomage.errors import GameError, UserError, shortened
from nanomage.runner import agent, flags, guard

STEP = {"model": "tiny", "steps": 1, "groups": 1, "group_size": 2, "episodes": 2, "reply_tokens": 8}


def games(library: str) -> list[str]:
    if library == "openspiel":
        import pyspiel

        return sorted(pyspiel.registered_names())
    from textarena.envs.registration import ENV_REGISTRY

    by_length = sorted(ENV_REGISTRY, key=len, reverse=True)  # each game's variants have longer names than it has
    return sorted({ENV_REGISTRY[name].entry_point: name for name in by_length}.values())


def attempt(env: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        try:
            train.run(flags.for_new_run(STEP | {"env": env, "out": Path(folder)}), quiet=True)
        except GameError as error:
            return "failed", str(error)
        except UserError as error:
            return "refused", str(error)
    return "trains", ""


if __name__ == "__main__":
    guard.PATIENCE = 10  # seconds for a turn that hangs
    vars(agent)["sample_texts"] = partial(agent.sample_texts, episodes=5)  # some games take seconds to deal
    library, *only = sys.argv[1:]
    outcomes: Counter[str] = Counter()
    for name in only or games(library):
        start = time.perf_counter()
        outcome, reason = attempt(f"{library}:{name}")
        outcomes[outcome] += 1
        print(f"{name:36} {outcome:8} {time.perf_counter() - start:5.1f} s  {shortened(reason, 160)}", flush=True)
    print(dict(outcomes))
