"""One small, real training step, printed stage by stage for docs/lesson.md: `python -m examples.lesson`."""

import random
import runpy
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

if "nanomage" not in sys.modules:
    runpy.run_path(str(Path(__file__).parent.parent / "__main__.py"))  # which makes this checkout the package

from nanomage import advantage, loss, population, rollout
from nanomage.engine import backward
from nanomage.runner import agent, flags, loading

FLAGS: dict[str, object] = {"model": "tiny", "device": "cpu", "memory": "both", "form": True, "returns": "paper"}
FLAGS |= {"groups": 1, "group_size": 2, "seat": "first", "opponents": ("intermediate",)}
FLAGS |= {"explore": 0.0, "reflection_weight": 0.02}
SEED = 14  # one on which the two meta-episodes differ


def stages() -> Iterator[str]:
    settings, rng = flags.for_new_run(FLAGS).settings, random.Random(SEED)
    game = loading.load(settings)
    learner = agent.make_learner(agent.load("tiny", game, settings, training=True), settings)
    prompter, decode = learner.prompter(game), learner.agent.chat.decode

    tasks = population.draw_groups(game, settings.tasks, settings.play, rng)
    [group], _ = rollout.play_groups(game, tasks, prompter, learner.sampler(), rng)
    yield decode(group[0].turns[0].prompt)
    for name, meta in zip("AB", group, strict=True):
        lessons = [decode(prompter.label + lesson) for lesson in meta.lessons] + [""]
        yield "\n".join(f"{name}  {n + 1}.{decode(log)}{lessons[n]}" for n, log in enumerate(meta.logs))

    [group], _ = advantage.score([group], {}, settings.credit)
    rows = advantage.rows_of(group, settings.credit)
    by_group, by_step = advantage.group_term(rows), advantage.step_term(rows, settings.credit)
    lines = [f"{'':3}{'episode':9}{'turn':12}{'return':>7}{'group':>8}{'step':>8}{'advantage':>11}"]
    for i, (meta_index, turn, score, _) in enumerate(rows):
        what = decode(turn.reply.ids).strip() if turn.kind == "action" else "reflection"
        figures = f"{score:7.3f}{by_group[i]:8.3f}{by_step[i]:8.3f}{turn.advantage:11.3f}"
        lines.append(f"{'AB'[meta_index]:3}{turn.episode + 1:<9}{what:12}{figures}")
    yield "\n".join(lines)

    turns = [row.turn for row in rows]
    objective = partial(loss.token_losses, turns=turns, settings=settings.update, terms=settings.terms)
    sums = learner.trainer().backward(turns, objective)
    in_rows = sum(len(backward.context(turn)) for turn in turns)
    yield f"{len(turns)} turns: {in_rows} tokens in one row each, {sums['computed']} nodes in the tree"

    actions = sum(len(backward.decisions(turn)) for turn in turns if turn.kind == "action")
    reflections, mean = sums["trained"] - actions, sums["loss"] / sums["trained"]
    yield f"trained tokens: {actions} of actions, {reflections} of reflections; loss {mean:.4f}"


if __name__ == "__main__":
    print("\n\n".join(stages()))
