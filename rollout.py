"""Meta-episodes: episodes, reflections and memory.

`meta_episode` is a plain generator that yields a request and is sent the model's reply. The engine's
`drive` steps all the live ones together, so that the model sees batches.
"""

import random
import time
from collections.abc import Generator, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from .engine.batching import drive_everywhere
from .engine.generate import Reply, Request, Sampler
from .engine.prefix import Ids
from .envs import Ask, End, Episode, Game, Luck, advance
from .population import Task
from .prompts import BLANK_TOKENS, LESSON, REFLECTION_FORM, Prompter, answer_form, around_blank, read_action, result

T = TypeVar("T")
Asks = Generator[Request, Reply, T]  # asks the model for replies, and in the end returns a T


class Turn(NamedTuple):
    kind: str  # "action" or "reflection"
    episode: int  # from 0; a reflection has the number of the episode that it looks back on
    prompt: Ids = ()
    reply: Reply = Reply()
    choices: tuple[Ids, ...] = ()  # the replies that were allowed, if they were limited
    action: str | None = None  # what the game was sent
    anchor: Hashable = None
    thought: bool = False  # whether it is in the think style
    valid: bool = True
    penalty: float = 0.0
    dropped: int = 0  # parts of the memory that did not fit in the prompt
    quotes: bool | None = None  # of a reflection that was asked to repeat: whether it is in the episode's log
    advantage: float = 0.0

    @property
    def serves(self) -> int:
        """The first episode that this turn can affect."""
        return self.episode + (self.kind == "reflection")

    def rejected(self, cost: float) -> "Turn":
        return self._replace(valid=False, penalty=self.penalty + cost) if self.valid else self


@dataclass(slots=True)
class MetaEpisode:
    task: Task
    rewards: list[float] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    deals: list[int] = field(default_factory=list)
    logs: list[Ids] = field(default_factory=list)  # of each episode, as the agent saw it
    lessons: list[Ids] = field(default_factory=list)  # what is remembered of each reflection
    unplayed: int = 0  # the episodes that a stop at a success left out


Group = list[MetaEpisode]  # on one task


class Seeds(NamedTuple):
    """The dice of a meta-episode: the game's, the actions' and the reflections'."""

    luck: Luck
    actions: int = 0
    reflections: int = 0

    @staticmethod
    def drawn(rng: random.Random) -> "Seeds":
        return Seeds(Luck(rng.getrandbits(62)), rng.getrandbits(62), rng.getrandbits(62))


def play_groups(
    game: Game, tasks: list[list[Task]], prompter: Prompter, sampler: Sampler, rng: random.Random
) -> tuple[list[Group], dict[str, Any]]:
    """Play a meta-episode on each task of each group. Also returns what that cost."""
    plays = [[meta_episode(game, MetaEpisode(task), prompter, Seeds.drawn(rng)) for task in group] for group in tasks]
    return drive_groups(plays, sampler)


def drive_groups(plays: list[list[Asks[MetaEpisode]]], sampler: Sampler) -> tuple[list[Group], dict[str, Any]]:
    start, size = time.perf_counter(), len(plays[0])
    metas, tokens = drive_everywhere([play for group in plays for play in group], sampler)
    groups = [metas[i : i + size] for i in range(0, len(metas), size)]
    return groups, {"rollout_tokens": tokens, "rollout_seconds": time.perf_counter() - start}


def meta_episode(game: Game, meta: MetaEpisode, prompter: Prompter, seeds: Seeds) -> Asks[MetaEpisode]:
    """Play `meta.task`, and fill in the rest of `meta`. Lessons that it holds already replace the model's own."""
    play, lessons_given = prompter.play, bool(meta.lessons)
    memory: list[Ids] = []
    for n in range(play.episodes):
        member, deal = meta.task.episode(n, play.deal == "fresh", seeds.luck)
        meta.deals.append(deal)
        episode = game.play(member.opponent, meta.task.seat, deal, seeds.luck)
        with_boards, rules = yield from play_episode(episode, meta, memory, prompter, seeds.actions)

        meta.unplayed = play.episodes - 1 - n
        if not meta.unplayed or (play.stop_at_success and meta.successes[n]):
            break

        if prompter.reflects and not lessons_given:
            # What is to be repeated comes from its episode alone, so all who played alike share that part of the tree.
            prompt, dropped = prompter.prompt([] if prompter.repeats else memory, n, with_boards, None, rules)
            turn = Turn("reflection", n, prompt, dropped=dropped)
            turns, lesson = yield from reflect(turn, game, meta.logs[n], prompter, seeds.reflections + n)
            meta.turns += turns
            meta.lessons.append(lesson)
        memory.append(prompter.remembered(n, meta.logs[n], meta.lessons[n] if prompter.reflects else ()))
        memory = [record for record in memory if record][-play.memory_size :]
    return meta


def play_episode(
    episode: Episode, meta: MetaEpisode, memory: list[Ids], prompter: Prompter, seed: int
) -> Asks[tuple[list[Ids], str]]:
    """Add an episode to `meta`. Returns what its reflection needs: each turn with its board, and any own rules."""
    n, encode, rules = len(meta.rewards), prompter.chat.encode, ""
    log: list[Ids] = []
    with_boards: list[Ids] = []
    seen = yield from own_turn(episode, None)
    while isinstance(seen, Ask):
        log.append(encode(seen.text))
        rules = seen.rules or rules
        prompt, dropped = prompter.prompt(memory, n, log, seen, rules)
        anchor = (seen.text, seen.view) if seen.anchor is None else seen.anchor
        turn = Turn("action", n, prompt, anchor=anchor, dropped=dropped)
        turn, words = yield from act(turn, seen, prompter, seed + len(meta.turns))
        log[-1] += words
        with_boards.append(prompter.board(seen) + log[-1])
        meta.turns.append(turn)
        seen = yield from own_turn(episode, turn.action)
        if turn.action is None or seen.invalid:
            meta.turns[-1] = turn.rejected(prompter.play.invalid_cost)
    ending = encode(result(seen))
    meta.logs.append(sum(log, ()) + ending)
    meta.rewards.append(seen.reward)
    meta.successes.append(seen.success)
    return [*with_boards, ending], rules


def own_turn(episode: Episode, action: str | None) -> Asks[Ask | End]:
    """Move, and play on until the agent is asked again. An opponent that is a model too makes requests meanwhile."""
    seen = advance(episode, action)
    while not isinstance(seen, Ask | End):
        seen = advance(episode, (yield seen))
    return seen


def act(turn: Turn, ask: Ask, prompter: Prompter, seed: int) -> Asks[tuple[Turn, Ids]]:
    """The turn with its reply and its action, which is None if it is invalid; and its tokens for the log."""
    chat = prompter.chat
    if prompter.think:
        turn = yield from think(turn, prompter, seed)
        action = read_action(prompter.tagged(turn.reply.ids, "action", answer_form(ask)), ask)
        return turn._replace(action=action), chat.encode(f" {action or 'make no valid move'}")

    if blank := around_blank(ask):
        before, after = blank
        reply = yield Request(turn.prompt, seed, BLANK_TOKENS, chat.stops(after[:1]))
        words = chat.up_to(reply.ids, after[:1])
        action = before + chat.decode(words) + after
        return turn._replace(reply=reply, action=action), chat.encode(f" {before}") + words + chat.encode(after)

    choices = prompter.choices(tuple(ask.actions))
    reply = yield Request(turn.prompt, seed, choices=choices)
    action = ask.actions[choices.index(reply.ids)]
    return turn._replace(reply=reply, choices=choices, action=action), reply.ids


def reflect(turn: Turn, game: Game, log: Ids, prompter: Prompter, seed: int) -> Asks[tuple[list[Turn], Ids]]:
    """The turns that a reflection took, and the tokens to remember."""
    chat, play = prompter.chat, prompter.play
    if prompter.think:
        turn = yield from think(turn, prompter, seed)
        text = prompter.tagged(turn.reply.ids, "reflection", REFLECTION_FORM)
        if text is None:
            turn = turn.rejected(play.invalid_cost)
        return [turn], chat.encode(f" {text}") if text else ()

    choices: tuple[Ids, ...] = ()  # with none, it writes freely
    count = 1
    if play.form:
        choices = prompter.choices(tuple(game.FORM))
    elif prompter.quoting:
        choices, count = prompter.quotes(log)
    turns: list[Turn] = []
    lesson: Ids = ()
    for i in range(count):
        lesson += chat.encode(" ...") if i else ()
        prompt = turn.prompt + lesson
        reply = yield Request(prompt, seed + (i << 32), play.reflection_tokens, chat.stops(""), choices)
        words = chat.up_to(reply.ids, "")
        is_true = None if play.label == LESSON else bool(words) and chat.decode(words) in chat.decode(log)
        turns.append(turn._replace(prompt=prompt, reply=reply, choices=choices, quotes=is_true))
        lesson += words
        # The next quote begins otherwise, or a greedy model would say its best one again.
        choices = tuple(choice for choice in choices if choice[0] != reply.ids[0]) or choices
    return turns, lesson


def think(turn: Turn, prompter: Prompter, seed: int) -> Asks[Turn]:
    """Free text, which costs nothing up to half its limit and `length_cost` at the limit."""
    limit = prompter.play.reply_tokens
    reply = yield Request(turn.prompt, seed, limit, prompter.chat.eos)
    penalty = prompter.play.length_cost * max(0.0, 2 * len(reply.ids) / limit - 1)
    return turn._replace(reply=reply, thought=True, penalty=penalty)
