"""A run's chips in its last hand of Leduc, without the luck of that hand: `python benchmarks/leduc.py RUN`.

One hand varies by five chips, and memory is worth a third of one. So only the earlier hands are
sampled. The last is played out over every deal and every move of the opponent's.
"""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, pvariance
from typing import Any

runpy.run_path(str(Path(__file__).resolve().parent.parent / "__main__.py"))  # which makes this checkout the package

from nanomage import eval as evaluation
from nanomage.advantage import grouped
from nanomage.analysis.intervals import Z
from nanomage.engine.batching import drive
from nanomage.engine.prefix import Ids
from nanomage.envs import Ask
from nanomage.prompts import Prompter
from nanomage.rollout import Asks, MetaEpisode, Turn, act
from nanomage.runner import commands, loading, opponents


def last_hand(bridge: Any, meta: MetaEpisode, prompter: Prompter, edit: Callable[[Ids], Ids]) -> Asks[float]:
    """Its expected chips after the earlier hands of `meta`, with each reflection edited."""
    seat, n = meta.task.seat, len(meta.logs) - 1
    lessons = meta.lessons or [()] * n
    records = [prompter.remembered(i, meta.logs[i], edit(lessons[i])) for i in range(n)]
    memory = [record for record in records if record][-prompter.play.memory_size :]
    chosen: dict[tuple[Ids, ...], tuple[Turn, Ids]] = {}

    def value(state: Any, log: tuple[Ids, ...], news: str) -> Asks[float]:
        if state.is_terminal():
            return state.returns()[seat]
        if state.current_player() == seat:
            names = bridge.names(state)
            ask = Ask(f"{news} you", tuple(names))
            log = (*log, prompter.chat.encode(ask.text))
            if log not in chosen:
                prompt, _ = prompter.prompt(memory, n, list(log), ask)
                chosen[log] = yield from act(Turn("action", n, prompt), ask, prompter, 0)
            turn, words = chosen[log]
            return (yield from value(state.child(names[turn.action]), (*log, words), ""))
        if state.is_chance_node():
            moves = state.chance_outcomes()
        else:
            moves = zip(state.legal_actions(), bridge.odds(meta.task.member.opponent, state), strict=True)
        total = 0.0
        for move, chance in moves:
            total += chance * (yield from value(state.child(move), log, news + bridge.told(state, move, seat)))
        return total

    return value(bridge.game.new_initial_state(), (), "")


def main(run: str, tasks: int = 512) -> None:
    asked = commands.for_measuring(commands.from_python(commands.EvalFlags, {"run": run, "tasks": tasks}))
    agent, game, _ = evaluation.load(asked)
    trial = evaluation.set_up(agent, game, opponents.tested(game, asked.settings)[0], asked.settings)
    bridge = loading.definitions(asked.settings.game.env)["play"].__self__
    metas = [meta for meta, _ in evaluation.sampled(trial, 1)]
    edits = {"last hand": lambda lesson: lesson} | ({"blanked": lambda _: ()} if trial.prompter.reflects else {})
    for name, edit in edits.items():
        values = drive([last_hand(bridge, meta, trial.prompter, edit) for meta in metas], trial.policy)
        # Each opponent and seat counts the same, so only the spread within one is an error.
        strata = grouped(((meta.task.member.name, meta.task.seat), x) for meta, x in zip(metas, values, strict=True))
        error = sum(pvariance(own) / len(own) for own in strata.values()) ** 0.5 / len(strata)
        print(f"{name}: {fmean(map(fmean, strata.values())):.3f} +- {Z * error:.3f}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
