"""A warm-up for the think style (`--rehearse N`), for a model too small to find the tags by itself.

In each of the first N steps the starting model plays in the choose style. Its own moves and quotes are
retold as tagged replies, and the learner is fitted to those. No reward and no other player is involved.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .. import loss, population
from ..engine.backward import Tokens
from ..engine.batching import drive
from ..engine.chat import Chat
from ..engine.generate import Reply, Request, Sampler, Sampling
from ..engine.prefix import Ids
from ..envs import Game
from ..population import Task
from ..prompts import Prompter
from ..rollout import Asks, MetaEpisode, Seeds, drive_groups, meta_episode
from ..runner import agent as agents
from ..runner.agent import Learner, Step

TrainStep = Callable[[Learner, Game, int], Step]
LR_FACTOR = 10  # a fit bears much larger steps than a policy gradient does


def before(train_step: TrainStep) -> TrainStep:
    def rehearse_or_train(learner: Learner, game: Game, step: int) -> Step:
        is_warming_up = step < learner.settings.update.rehearse
        return (rehearse if is_warming_up else train_step)(learner, game, step)

    return rehearse_or_train


def rehearse(learner: Learner, game: Game, step: int) -> Step:
    settings = learner.settings
    rng = random.Random(f"rehearse {settings.run.seed} {step}")
    tasks = population.draw_groups(game, settings.tasks, settings.play, rng)

    teacher = agents.load(settings.run.model, game, settings).model
    sampler = Sampler(teacher, Sampling(**vars(settings.sampling)), settings.hardware.cache_tokens)
    thinking = learner.prompter(game)
    choosing = thinking.but(style="choose")
    plays = [[retold(game, task, choosing, thinking, rng.getrandbits(62)) for task in group] for group in tasks]
    groups, played = drive_groups(plays, sampler)

    turns = [turn for group in groups for meta in group for turn in meta.turns if turn.valid]
    faster = settings.but(lr=LR_FACTOR * settings.update.lr)
    return groups, played | loss.update(turns, learner.trainer(), learner.optimizer, faster, step, surprise)


def retold(game: Game, task: Task, choosing: Prompter, thinking: Prompter, seed: int) -> Asks[MetaEpisode]:
    """Play by choosing. Then play again with the same luck, and answer in tags what was chosen."""
    chosen = yield from meta_episode(game, MetaEpisode(task), choosing, Seeds.drawn(random.Random(seed)))
    answers, chat = in_tags(chosen, thinking.chat), thinking.chat

    def recite(_: list[Request]) -> list[Reply]:
        ids = (*next(answers, ()), chat.tokenizer.eos_token_id or min(chat.eos))
        return [Reply(ids, (0.0,) * len(ids))]

    return drive([meta_episode(game, MetaEpisode(task), thinking, Seeds.drawn(random.Random(seed)))], recite)[0]


def in_tags(meta: MetaEpisode, chat: Chat) -> Iterator[Ids]:
    for n in range(len(meta.rewards)):
        for turn in meta.turns:
            if turn.kind == "action" and turn.episode == n:
                yield chat.encode(f"<action>{turn.action}</action>")
        if n < len(meta.lessons):
            yield chat.encode("<reflection>") + meta.lessons[n] + chat.encode("</reflection>")


def surprise(t: Tokens, **_: Any) -> tuple[Tensor, dict[str, Tensor]]:
    """The negative log-probability. A recited token had probability 1, so its log-ratio is its log-probability."""
    return -t.log_ratio, {}
