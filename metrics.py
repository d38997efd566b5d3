"""What a step's meta-episodes say about training. docs/runs.md defines each metric."""

from statistics import fmean
from typing import Any

from rollout import MetaEpisode


def mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def reward_by_episode(metas: list[MetaEpisode], episodes: int) -> list[float | None]:
    """An episode that was not played is absent, not zero."""
    return [mean([meta.rewards[n] for meta in metas if n < len(meta.rewards)]) for n in range(episodes)]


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
        "flat_groups": mean([all(meta.rewards == group[0].rewards for meta in group) for group in groups]),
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
