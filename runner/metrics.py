"""What a step's meta-episodes say about training. docs/runs.md defines each metric."""

import random
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

from ..engine.chat import Chat
from ..envs import Game
from ..errors import printable
from ..rollout import MetaEpisode
from .agent import Learner, Record, Step

TakeStep = Callable[[Learner, Game, int], tuple[Record, Record]]  # returns a line for each log
SHOWN = 4  # of a group's meta-episodes, in the log


def measured(train_step: Callable[[Learner, Game, int], Step]) -> TakeStep:
    """The same step, returning its metrics and one of its transcripts."""

    def take_step(learner: Learner, game: Game, step: int) -> tuple[Record, Record]:
        start = time.perf_counter()
        groups, figures = train_step(learner, game, step)
        row = {"step": step + 1} | of_groups(groups, learner.settings.play.episodes) | figures
        rng = random.Random(f"transcript {learner.settings.run.seed} {step}")
        shown = transcript(rng.choice(rng.choice(groups)), learner.agent.chat)
        group = rng.choice([group for group in groups if not is_flat(group)] or groups)
        unlike = list({tuple(meta.logs + meta.lessons): meta for meta in group}.values())[:SHOWN]
        shown["group"] = [outline(meta, learner.agent.chat) | {"turns": judged(meta)} for meta in unlike]
        return row | {"seconds": time.perf_counter() - start}, shown

    return take_step


def mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def reward_by_episode(metas: list[MetaEpisode], episodes: int) -> list[float | None]:
    """An episode that was not played is absent, not zero."""
    return [mean([meta.rewards[n] for meta in metas if n < len(meta.rewards)]) for n in range(episodes)]


def is_flat(group: list[MetaEpisode]) -> bool:
    return all(meta.rewards == group[0].rewards for meta in group)


def of_groups(groups: list[list[MetaEpisode]], episodes: int) -> dict[str, Any]:
    metas = [meta for group in groups for meta in group]
    turns = [turn for meta in metas for turn in meta.turns]
    by_member: dict[str, list[MetaEpisode]] = {}
    for meta in metas:
        by_member.setdefault(meta.task.member.name, []).append(meta)
    row: dict[str, Any] = {
        "reward_by_episode": reward_by_episode(metas, episodes),
        "pass_at": [mean([any(meta.successes[: n + 1]) for meta in metas]) for n in range(episodes)],
        "reward_by_opponent": {name: reward_by_episode(by_member[name], episodes) for name in sorted(by_member)},
        "flat_groups": mean([is_flat(group) for group in groups]),
        "turns_with_signal": mean([abs(turn.advantage) > 1e-9 for turn in turns]),
        "true_reflections": mean([turn.quotes for turn in turns if turn.quotes is not None]),
        "trimmed_prompts": sum(turn.dropped > 0 for turn in turns),
        "row_tokens": sum(len(turn.prompt) + len(turn.reply.ids) for turn in turns),
    }
    for kind in ("action", "reflection"):
        own = [turn for turn in turns if turn.kind == kind]
        row[f"valid_{kind}s"] = mean([turn.valid for turn in own])
        row[f"{kind}_tokens"] = mean([len(turn.reply.ids) for turn in own])
        row[f"{kind}_entropy"] = mean([-logp for turn in own for logp in turn.reply.logprobs])
    return row


def outline(meta: MetaEpisode, chat: Chat) -> dict[str, Any]:
    """The task, and what the agent saw and wrote."""
    task = meta.task
    who = {"opponent": task.member.name} | ({"successor": task.successor.name} if task.successor else {})
    texts = {"logs": list(map(chat.decode, meta.logs)), "lessons": list(map(chat.decode, meta.lessons))}
    return who | {"seat": task.seat, "deal": task.deal, "rewards": meta.rewards} | texts


def judged(meta: MetaEpisode) -> list[dict[str, Any]]:
    """Each turn in brief, with its advantage."""
    return [
        {"kind": t.kind, "episode": t.episode, "reply": t.action or "", "valid": t.valid, "advantage": t.advantage}
        for t in meta.turns
    ]


def transcript(meta: MetaEpisode, chat: Chat) -> dict[str, Any]:
    turns = [
        {
            "kind": turn.kind,
            "episode": turn.episode,
            "prompt": chat.decode(turn.prompt),
            "reply": chat.decode(turn.reply.ids),
            "prompt_ids": turn.prompt,
            "reply_ids": turn.reply.ids,
            "logprobs": turn.reply.logprobs,
            "valid": turn.valid,
            "penalty": turn.penalty,
            "advantage": turn.advantage,
        }
        | ({"choices": [chat.decode(ids) for ids in turn.choices], "choice_ids": turn.choices} if turn.choices else {})
        for turn in meta.turns
    ]
    return outline(meta, chat) | {"turns": turns}


def story(meta: MetaEpisode, chat: Chat) -> str:
    """A meta-episode as a person would read it."""
    lines = [f"against {meta.task.member.name}"]
    for n, log in enumerate(meta.logs):
        lines.append(f"{n + 1}.{chat.decode(log)}")
        if n < len(meta.lessons):
            lines.append(f"   reflection:{chat.decode(meta.lessons[n])}")
    return printable("\n".join(lines), keep="\n")
