"""What the model reads and how its replies are read, in the two styles.

*Choose* continues a running log: an action is sampled among the legal ones, and a reflection is
the rest of a line. With the default memory a prompt only grows at its end, which suits the tree:

    1. Queen: you bet, he calls with King. Lost -2. Lesson: <the model's words>
    2. Queen: you

A board goes in just before the last words, for that turn only.

*Think* puts the same log in a user's message, and the model reasons freely before a tagged answer.
Prompts are joined from token ids, so that what the model wrote is not tokenised again.
"""

from __future__ import annotations

import re
from copy import copy
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from envs import BLANK, Ask, End
from errors import require

if TYPE_CHECKING:
    from chat import Chat
    from prefix import Ids
    from train import Args

LESSON = " Lesson:"
REPEAT = " I repeat:"  # heads a form, because after these words a pretrained model quotes what it saw
ACT = " ...\n\nThink briefly, then answer with {}."
ACT_AMONG = "one of these between <action> and </action>: {}"  # when there are too many to tag each
BLANK_TOKENS = 24  # the most that the choose style writes into a blank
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
    outcome = "Won" if end.success else "Lost" if end.reward < 0 else "Drew" if end.reward == 0 else "Scored"
    return f"{end.text} {end.outcome or outcome} {round(end.reward, 2) + 0.0:+g}."


class Prompter:
    def __init__(self, chat: Chat, rules: str, args: Args, context: int) -> None:
        self.chat, self.args, self.think = chat, args, args.style == "think"
        self.label = chat.encode(REPEAT if args.form else LESSON)
        self.head = (
            chat.before + chat.encode(rules + "\n" if self.think else rules) + (() if self.think else chat.after)
        )
        room = args.reply_tokens if self.think else max(args.reflection_tokens, 64)
        self.limit = min(args.prompt_tokens, context - room)
        require(self.limit > 0, f"replies of {room} tokens fill the model's context of {context}: lower --reply-tokens")
        fits = len(self.head) < self.limit
        require(fits, f"the rules take {len(self.head)} tokens, over the limit of {self.limit}: raise --prompt-tokens")
        self.choices = lru_cache(4096)(self.encode_choices)

    @property
    def reflects(self) -> bool:
        return self.args.memory in ("both", "reflections")

    def but(self, **changes: Any) -> Prompter:
        """The same, with other settings for a meta-episode, such as its `episodes` or its `memory`."""
        other = copy(self)
        other.args = replace(self.args, **changes)
        return other

    def heading(self, episode: int) -> Ids:
        return self.chat.encode(f"\n{1 if self.args.memory == 'none' else episode + 1}.")

    def remembered(self, record: Record) -> Ids:
        facts = record.facts if self.args.memory in ("both", "history") else ()
        lesson = self.label + record.lesson if self.reflects else ()
        return record.heading + facts + lesson

    def prompt(self, memory: list[Ids], episode: int, log: list[Ids], ask: Ask | None) -> tuple[Ids, int]:
        """The prompt for an action, or with no `ask` for a reflection; and how many parts were dropped.

        Over the limit, the oldest episodes go first, then the turns between this one's first and last.
        """
        encode, parts, dropped = self.chat.encode, [*memory, self.heading(episode), *log], 0
        if self.think:
            parts.append(encode(question(ask) if ask else REFLECT) + self.chat.after)
        elif ask:
            parts[-1] = encode(ask.view) + parts[-1] + (encode(f" {blank[0]}") if (blank := around_blank(ask)) else ())
        else:
            parts.append(self.label)
        while (size := len(self.head) + sum(map(len, parts))) > self.limit:
            can_drop = dropped < len(memory) + max(0, len(log) - 2)
            require(can_drop, f"the rules and a turn take {size} tokens, over {self.limit}: raise --prompt-tokens")
            del parts[0 if dropped < len(memory) else 2]
            dropped += 1
        return sum(parts, self.head), dropped

    def encode_choices(self, actions: tuple[str, ...]) -> tuple[Ids, ...]:
        """Each action's tokens. One that begins another, as `shelf 1` does `shelf 10`, ends in a newline."""
        ids = [self.chat.encode(f" {action}") for action in actions]
        starts = {choice[:n] for choice in ids for n in range(1, len(choice))}
        return tuple(c + self.chat.encode("\n") if c in starts else c for c in ids)

    def tagged(self, reply: Ids, tag: str) -> str | None:
        """The answer in a think-style reply. One that was cut off at its limit has none."""
        if reply[-1] not in self.chat.eos:
            return None
        return parse_tag("<think>" * self.chat.opens_thinking + self.chat.decode(reply[:-1]), tag)


def question(ask: Ask) -> str:
    """What follows the log in the think style."""
    tagged = " or ".join(f"<action>{action}</action>" for action in ask.actions)
    text = ACT.format(tagged if len(ask.actions) <= 4 else ACT_AMONG.format("; ".join(ask.actions)))
    shown = (ask.picture or ask.view).strip("\n")
    return text.replace("\n\n", f"\n\n{shown}\n\n", 1) if shown else text


def around_blank(ask: Ask) -> tuple[str, str] | None:
    """If the only action is one to fill in, its text before and after the blank."""
    before, blank, after = ask.actions[0].partition(BLANK)
    return (before, after) if blank and len(ask.actions) == 1 else None


def parse_tag(text: str, tag: str) -> str | None:
    """The content of the one such tag after the thinking, or None if there are none or several."""
    answer = text.rpartition("</think>")[2].partition("<think>")[0]
    found = re.findall(rf"<{tag}>(.*?)</{tag}>", answer, re.DOTALL | re.IGNORECASE)
    return found[0].strip() if len(found) == 1 else None


def read_action(text: str | None, ask: Ask) -> str | None:
    """The action that a think-style answer or a person means, or None if it is not legal."""
    if blank := around_blank(ask):
        before, after = (re.escape(part.strip()).replace(r"\[", r"\s*\[") for part in blank)
        found = re.fullmatch(rf"\s*{before}(.+?){after}[\s.]*", text or "", re.DOTALL | re.IGNORECASE)
        return " ".join(found[1].split()).join(blank) if found else None
    return match_action(text, tuple(dict.fromkeys((*ask.actions, *ask.idle))))


def match_action(text: str | None, actions: tuple[str, ...]) -> str | None:
    """The legal action that `text` spells, whatever its case, spacing and punctuation."""

    def words(spelling: str) -> list[str]:
        return re.findall(r"-?\d+|[^\W\d_]+", spelling.casefold())

    if text is None or text in actions:
        return text
    matches = [action for action in actions if words(action) == words(text)]
    return matches[0] if len(matches) == 1 and words(text) else None
