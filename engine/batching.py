"""Running many generators side by side, so that their requests reach the model in batches."""

import math
from collections.abc import Generator
from typing import Any, TypeVar

from . import distributed
from .generate import Policy, Reply, Request, Sampler
from .prefix import subtrees

T = TypeVar("T")


def advance(play: Generator[Request, Reply, T], reply: Any) -> Request | T:
    try:
        return play.send(reply)
    except StopIteration as stop:
        return stop.value


def drive(plays: list[Generator[Request, Reply, T]], policy: Policy) -> list[T]:
    """What each generator returns, once all its requests are answered."""
    room = policy.cache.limit / 2 if isinstance(policy, Sampler) else math.inf
    states: list[Any] = [advance(play, None) for play in plays]
    while live := [i for i, state in enumerate(states) if isinstance(state, Request)]:
        # If all played at once they could push each other out of the cache at every turn, so the later ones wait.
        prompts = [states[i].prompt for i in live]
        if sum(map(len, prompts)) > room:
            live = live[subtrees(prompts, int(room))[0]]
        # Choices are quick. Serving them first lets those who write free text do it in one batch.
        live = [i for i in live if states[i].choices] or live
        replies: dict[int, Reply] = {}
        for player in dict.fromkeys(states[i].player for i in live):
            own = [i for i in live if states[i].player is player]
            replies.update(zip(own, (player or policy)([states[i] for i in own]), strict=True))
        for i in live:
            states[i] = advance(plays[i], replies[i])
    return states


def drive_everywhere(plays: list[Generator[Request, Reply, T]], policy: Policy) -> tuple[list[T], int]:
    """Under torchrun each process drives a share, and all get every result. Also returns the tokens computed."""
    results = distributed.gather_played(lambda: drive(distributed.share(plays), policy))
    return results, sum(distributed.gather([policy.cache.computed if isinstance(policy, Sampler) else 0]))
