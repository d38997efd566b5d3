"""One small, real training step, printed stage by stage for docs/lesson.md: `python -m examples.lesson`."""

import random
from collections.abc import Iterator

import advantage
import agent
import flags
import loss
import population
import rollout
from generate import Sampler, Sampling
from runner import loading

FLAGS = {"model": "tiny", "form": True, "groups": 1, "group_size": 2, "seat": "first", "opponents": ("intermediate",)}
FLAGS |= {"returns": "paper", "explore": 0.0, "rescale": False, "device": "cpu"}
SEED = 14  # one on which the two meta-episodes differ


def stages() -> Iterator[str]:
    args, game, rng = flags.for_new_run(FLAGS).args, loading.load("poker"), random.Random(SEED)
    model, prompter, _ = agent.load("tiny", game, args, training=True)
    plays = rollout.start_groups(game, population.draw_groups(game, args, rng), prompter, 0, rng)
    group, decode = rollout.drive(plays, Sampler(model, Sampling(), args.cache_tokens)), prompter.chat.decode
    named = dict(zip("AB", group, strict=True))
    yield decode(group[0].turns[0].prompt)
    for name, meta in named.items():
        lessons = [decode(prompter.label + lesson) for lesson in meta.lessons] + [""]
        yield "\n".join(f"{name}  {n + 1}.{decode(log)}{lessons[n]}" for n, log in enumerate(meta.logs))

    advantage.assign([group], {}, args)
    returns = [advantage.turn_returns(meta, args, args.gamma_step) for meta in group]
    terms = zip(returns, advantage.group_term(group, args), advantage.step_term(group, returns, args), strict=True)
    lines = [f"{'':3}{'episode':9}{'turn':12}{'return':>7}{'group':>8}{'step':>8}{'advantage':>11}"]
    for (name, meta), columns in zip(named.items(), terms, strict=True):
        for turn, g, by_group, by_step in zip(meta.turns, *columns, strict=True):
            what = decode(turn.reply.ids).strip() if turn.kind == "action" else "reflection"
            lines += [
                f"{name:3}{turn.episode + 1:<9}{what:12}{g:7.3f}{by_group:8.3f}{by_step:8.3f}{turn.advantage:11.3f}"
            ]
    yield "\n".join(lines)

    turns = [turn for meta in group for turn in meta.turns]
    rows, nodes = sum(len(loss.context(turn)) for turn in turns), len(loss.lay_out(turns, model, args)[0])
    yield f"{len(turns)} turns: {rows} tokens in one row each, {nodes} nodes in the tree"

    trained = {kind: sum(len(loss.decisions(t)) for t in turns if t.kind == kind) for kind in ("action", "reflection")}
    count = sum(trained.values())
    mean = loss.backward(model, None, turns, args, args.explore, args.clip, count)["loss"] / count
    yield f"trained tokens: {trained['action']} of actions, {trained['reflection']} of reflections; loss {mean:.4f}"


if __name__ == "__main__":
    print("\n\n".join(stages()))
