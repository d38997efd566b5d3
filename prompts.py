"""What the model reads and how its replies are read, in the two styles.

*Choose* continues a running log: an action is sampled among the legal ones, and a reflection is
the rest of a line. With the default memory a prompt only grows at its end, which suits the tree:

    1. Queen: you bet, he calls with King. Lost -2. Lesson: <the model's words>
    2. Queen: you

*Think* puts the same log in a user's message, and the model reasons freely before a tagged answer.
Prompts are joined from token ids, so that what the model wrote is not tokenised again.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from envs import End
from errors import require

if TYPE_CHECKING:
    from chat import Chat
    from prefix import Ids
    from train import Args

LESSON = " Lesson:"
ACT = " ...\n\nThink briefly, then answer with {}."
REFLECT = (
    "\n\nThink briefly, then fill in this form:\n"
    "<reflection>Strategy: ... What went wrong: ... Kind of mistake: ... Lesson: ...</reflection>"
)
WORDS = [LESSON, " Won Lost Drew +1 -1", ACT, REFLECT, " <action></action> or"]  # for the tiny model's tokenizer


class Record(NamedTuple):
    """A finished episode. The harness fills in the facts, and the model writes the lesson."""

    heading: Ids
    facts: Ids  # the moves, the outcome and the reward
    lesson: Ids


def result(end: End) -> str:
    outcome = "Won" if end.success else "Lost" if end.reward < 0 else "Drew"
    return f"{end.text} {outcome} {end.reward:+g}."


class Prompter:
    def __init__(self, chat: Chat, rules: str, args: Args, context: int) -> None:
        self.chat, self.args, self.think = chat, args, args.style == "think"
        self.head = (
            chat.before + chat.encode(rules + "\n" if self.think else rules) + (() if self.think else chat.after)
        )
        room = args.reply_tokens if self.think else max(args.reflection_tokens, 32)
        self.limit = min(args.prompt_tokens, context - room)
        require(self.limit > 0, f"replies of {room} tokens fill the model's context of {context}: lower --reply-tokens")
        fits = len(self.head) < self.limit
        require(fits, f"the rules take {len(self.head)} tokens, over the limit of {self.limit}: raise --prompt-tokens")
        self.choice_ids: dict[tuple[str, ...], tuple[Ids, ...]] = {}

    def heading(self, episode: int) -> Ids:
        return self.chat.encode(f"\n{1 if self.args.memory == 'none' else episode + 1}.")

    def remembered(self, record: Record) -> Ids:
        facts = record.facts if self.args.memory in ("both", "history") else ()
        lesson = self.chat.encode(LESSON) + record.lesson if self.args.memory in ("both", "reflections") else ()
        return record.heading + facts + lesson

    def prompt(self, memory: list[Ids], episode: int, log: list[Ids], actions: tuple[str, ...]) -> tuple[Ids, int]:
        """The prompt for one of `actions`, or for a reflection if there are none; and the parts dropped.

        Over the limit, the oldest episodes go first, then the turns between this one's first and last.
        """
        tail: Ids = () if actions else self.chat.encode(LESSON)
        if self.think:
            text = ACT.format(" or ".join(f"<action>{action}</action>" for action in actions)) if actions else REFLECT
            tail = self.chat.encode(text) + self.chat.after
        parts, dropped = [*memory, self.heading(episode), *log, tail], 0
        while (size := len(self.head) + sum(map(len, parts))) > self.limit:
            can_drop = dropped < len(memory) + max(0, len(log) - 2)
            require(can_drop, f"the rules and a turn take {size} tokens, over {self.limit}: raise --prompt-tokens")
            del parts[0 if dropped < len(memory) else 2]
            dropped += 1
        return sum(parts, self.head), dropped

    def choices(self, actions: tuple[str, ...]) -> tuple[Ids, ...]:
        """Each action's tokens. One that begins another, as `shelf 1` does `shelf 10`, ends in a newline."""
        if actions not in self.choice_ids:
            ids = [self.chat.encode(f" {action}") for action in actions]
            starts = {choice[:n] for choice in ids for n in range(len(choice))}
            self.choice_ids[actions] = tuple(c + self.chat.encode("\n") if c in starts else c for c in ids)
        return self.choice_ids[actions]

    def tagged(self, reply: Ids, tag: str) -> str | None:
        """The answer in a think-style reply. One that was cut off at its limit has none."""
        if reply[-1] not in self.chat.eos:
            return None
        return parse_tag("<think>" * self.chat.opens_thinking + self.chat.decode(reply[:-1]), tag)


def parse_tag(text: str, tag: str) -> str | None:
    """The content of the one such tag after the thinking, or None if there are none or several."""
    answer = text.rpartition("</think>")[2].partition("<think>")[0]
    found = re.findall(rf"<{tag}>(.*?)</{tag}>", answer, re.DOTALL | re.IGNORECASE)
    return found[0].strip() if len(found) == 1 else None


def match_action(text: str | None, actions: tuple[str, ...]) -> str | None:
    """The legal action that `text` spells, whatever its case, spacing and punctuation."""

    def words(spelling: str) -> list[str]:
        return re.findall(r"-?\d+|[^\W\d_]+", spelling.casefold())

    if text is None or text in actions:
        return text
    matches = [action for action in actions if words(action) == words(text)]
    return matches[0] if len(matches) == 1 and words(text) else None
