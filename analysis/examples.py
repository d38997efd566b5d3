"""What an evaluation keeps of the play itself, for the report: a few tasks, and the commonest reflections."""

import random
from collections import Counter, defaultdict
from typing import Any

from ..engine.chat import Chat
from ..runner import metrics
from .summary import grouped
from .trial import Weighted

TASKS = 3
REFLECTIONS = 3  # for each member of the pool


def tasks(results: Weighted, chat: Chat) -> list[dict[str, Any]]:
    """Every checkpoint shows the same tasks, whatever happened in them. A play of each is drawn by its chance."""
    by_task, rng = grouped(results, lambda task: (task.member.name, task.seat, task.deal)), random.Random(0)
    drawn = rng.sample(sorted(by_task), min(TASKS, len(by_task)))
    return [metrics.outline(rng.choices(*zip(*by_task[task], strict=True))[0], chat) for task in drawn]


def reflections(results: Weighted, chat: Chat) -> dict[str, list[tuple[str, float]]]:
    """By whom the episode was against: each text, and its share of those written."""
    written: dict[str, Any] = defaultdict(Counter)
    for meta, weight in results:
        for n, lesson in enumerate(meta.lessons):
            written[meta.task.facing(n).name][lesson] += weight
    return {
        name: [(chat.decode(lesson), share / own.total()) for lesson, share in own.most_common(REFLECTIONS)]
        for name, own in written.items()
    }
