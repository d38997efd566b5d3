"""Meta-episodes: episodes, reflections and memory.

`meta_episode` is a plain generator that yields a request and is sent the reply. `drive` steps all
the live ones together, so that the model sees batches.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from envs import Ask, End, Episode, Game, Luck, advance
from generate import Reply, Request
from population import Task
from prefix import Ids, subtrees
from prompts import BLANK_TOKENS, REFLECTION_FORM, Prompter, Record, answer_form, around_blank, read_action, result

if TYPE_CHECKING:
    from chat import Chat


@dataclass(slots=True)
class Turn:
    kind: str  # "action" or "reflection"
    episode: int  # from 0; a reflection has the number of the episode that it looks back on
    prompt: Ids = ()
    reply: Reply = field(default_factory=Reply)
    choices: tuple[Ids, ...] = ()  # the replies that were allowed, if they were limited
    anchor: Hashable = None
    valid: bool = True
    penalty: float = 0.0
    dropped: int = 0  # parts of the memory that did not fit in the prompt
    quotes: bool | None = None  # of a form: whether its line is in the episode's log, and so is true
    advantage: float = 0.0

    @property
    def serves(self) -> int:
        """The first episode that this turn can affect."""
        return self.episode + (self.kind == "reflection")

    def reject(self, cost: float) -> None:
        if self.valid:
            self.valid, self.penalty = False, self.penalty + cost


@dataclass(slots=True)
class MetaEpisode:
    task: Task
    rewards: list[float] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    deals: list[int] = field(default_factory=list)
    logs: list[Ids] = field(default_factory=list)  # of each episode, as the agent saw it
    lessons: list[Ids] = field(default_factory=list)  # what is remembered of each reflection


Play = Generator[Request, Reply, MetaEpisode]
Policy = Callable[[list[Request]], list[Reply]]


def meta_episode(
    game: Game, meta: MetaEpisode, prompter: Prompter, luck: Luck, seed: int, reflection_seed: int
) -> Play:
    """Play `meta.task`, and fill in the rest of `meta`. Lessons that it holds already replace the model's own."""
    args, task, lessons_given = prompter.args, meta.task, bool(meta.lessons)
    member, deal = task.member, task.deal
    memory: list[Ids] = []
    for n in range(args.episodes):
        if task.successor and n + 1 == args.switch_at:
            member = task.successor
        if n and args.deal == "fresh":
            deal = task.later_deals[n - 1] if task.later_deals else member.deals[luck.below(len(member.deals))]
        episode, log = game.play(member.opponent, task.seat, deal, luck), []
        reviewed: list[Ids] = []  # the log with each turn's board in it, for the reflection
        seen = yield from own_turn(episode, None)
        while not isinstance(seen, End):
            log.append(prompter.chat.encode(seen.text))
            turn = Turn("action", n, anchor=(seen.text, seen.view) if seen.anchor is None else seen.anchor)
            turn.prompt, turn.dropped = prompter.prompt(memory, n, log, seen)
            action, words = yield from act(turn, seen, prompter, seed + len(meta.turns))
            log[-1] += words
            reviewed.append(prompter.board(seen) + log[-1])
            meta.turns.append(turn)
            seen = yield from own_turn(episode, action)
            if seen.invalid:
                turn.reject(args.invalid_cost)
        log.append(prompter.chat.encode(result(seen)))
        meta.deals.append(deal)
        meta.logs.append(sum(log, ()))
        meta.rewards.append(float(seen.reward))
        meta.successes.append(bool(seen.success))
        if n == args.episodes - 1 or (args.stop_at_success and seen.success):
            break

        if prompter.reflects and not lessons_given:
            turn = Turn("reflection", n)
            turn.prompt, turn.dropped = prompter.prompt(memory, n, [*reviewed, log[-1]], None)
            meta.lessons.append((yield from reflect(turn, game, meta.logs[n], prompter, reflection_seed + n)))
            meta.turns.append(turn)
        if args.memory != "none":
            record = Record(prompter.heading(n), meta.logs[n], meta.lessons[n] if prompter.reflects else ())
            memory = [*memory, prompter.remembered(record)][-args.memory_size :]
    return meta


def own_turn(episode: Episode, action: str | None) -> Generator[Request, Reply, Ask | End]:
    """Move, and play on until the agent is asked again. An opponent that is a model too makes requests meanwhile."""
    seen = advance(episode, action)
    while not isinstance(seen, Ask | End):
        seen = advance(episode, (yield seen))
    return seen


def act(turn: Turn, ask: Ask, prompter: Prompter, seed: int) -> Generator[Request, Reply, tuple[str | None, Ids]]:
    """The action, or None for an invalid one, and its tokens for the log."""
    chat = prompter.chat
    if prompter.think:
        action = read_action((yield from think(turn, "action", answer_form(ask), prompter, seed)), ask)
        if action is None:
            turn.reject(prompter.args.invalid_cost)
        return action, chat.encode(f" {action or 'make no valid move'}")
    if blank := around_blank(ask):
        ids = yield from few_words(turn, seed, BLANK_TOKENS, chat.stops(blank[1][:1]))
        last = chat.decode(turn.reply.ids[len(ids) :])
        if blank[1] and blank[1][0] in last and turn.reply.ids[-1] not in chat.special:
            ids += chat.encode(last.partition(blank[1][0])[0].partition("\n")[0])  # as in `++]`, which is one token
        return chat.decode(ids).join(blank), chat.encode(f" {blank[0]}") + ids + chat.encode(blank[1])
    turn.choices = prompter.choices(tuple(ask.actions))
    turn.reply = yield Request(turn.prompt, seed, choices=turn.choices)
    return ask.actions[turn.choices.index(turn.reply.ids)], turn.reply.ids


def reflect(turn: Turn, game: Game, log: Ids, prompter: Prompter, seed: int) -> Generator[Request, Reply, Ids]:
    """The tokens to remember."""
    if prompter.think:
        text = yield from think(turn, "reflection", REFLECTION_FORM, prompter, seed)
        if text is None:
            turn.reject(prompter.args.invalid_cost)
        return prompter.chat.encode(f" {text}") if text else ()
    if prompter.args.form:
        turn.choices = prompter.choices(tuple(game.FORM))
        turn.reply = yield Request(turn.prompt, seed, choices=turn.choices)
        turn.quotes = game.FORM[turn.choices.index(turn.reply.ids)] in prompter.chat.decode(log)
        return turn.reply.ids
    return (yield from few_words(turn, seed, prompter.args.reflection_tokens, prompter.chat.stops("")))


def few_words(turn: Turn, seed: int, limit: int, stop: frozenset[int]) -> Generator[Request, Reply, Ids]:
    """A few free tokens, less the one that ended them."""
    turn.reply = yield Request(turn.prompt, seed, limit, stop)
    return turn.reply.ids[:-1] if turn.reply.ids[-1] in stop else turn.reply.ids


def think(turn: Turn, tag: str, form: str, prompter: Prompter, seed: int) -> Generator[Request, Reply, str | None]:
    """Free text, which costs nothing up to half its limit and `length_cost` at the limit."""
    limit = prompter.args.reply_tokens
    turn.reply = yield Request(turn.prompt, seed, limit, prompter.chat.eos)
    turn.penalty = prompter.args.length_cost * max(0.0, 2 * len(turn.reply.ids) / limit - 1)
    return prompter.tagged(turn.reply.ids, tag, form)


def drive(plays: list[Play], policy: Policy, cache_tokens: float = math.inf) -> list[MetaEpisode]:
    states = [advance(play, None) for play in plays]
    while live := [i for i, state in enumerate(states) if isinstance(state, Request)]:
        # If all played at once they could push each other out of the cache at every turn, so the later ones wait.
        if sum(map(len, prompts := [states[i].prompt for i in live])) > cache_tokens / 2:
            live = live[subtrees(prompts, int(cache_tokens / 2))[0]]
        # Choices are quick. Serving them first lets those who write free text do it in one batch.
        live = [i for i in live if states[i].choices] or live
        for i, reply in zip(live, policy([states[i] for i in live]), strict=True):
            states[i] = advance(plays[i], reply)
    return states


def start_groups(game: Game, groups: list[list[Task]], prompter: Prompter, step: int, rng: random.Random) -> list[Play]:
    """A meta-episode for each task of each group, not yet played. Each has its own dice."""
    args, plays = prompter.args, []
    with_history = round(len(groups) * (1 - step / args.fade_steps)) if args.fade_steps else 0
    for g, group in enumerate(groups):
        shown = prompter.but(memory="history") if g < with_history else prompter
        for task in group:
            luck, seed, reflection_seed = Luck(rng.getrandbits(62)), rng.getrandbits(62), rng.getrandbits(62)
            plays.append(meta_episode(game, MetaEpisode(task), shown, luck, seed, reflection_seed))
    return plays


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
    task, logs = meta.task, [chat.decode(log) for log in meta.logs]
    who = {"opponent": task.member.name} | ({"successor": task.successor.name} if task.successor else {})
    return who | {"seat": task.seat, "deal": task.deal, "rewards": meta.rewards, "logs": logs, "turns": turns}
