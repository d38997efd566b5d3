"""What the model reads and how its replies are read, in the two styles.

*Choose* continues a running log: an action is sampled among the legal ones, and a reflection among
the spans of the episode. The next episode sees only that quote:

    1. Queen: you bet, he calls with King. Lost -2. I repeat: he calls with King.

    1. I repeat: he calls with King.
    2. Queen: you

A board goes in just before the last words, for that turn only.

*Think* puts the same log in a user's message, and the model reasons freely before a tagged answer.
Prompts are joined from token ids, so that what the model wrote is not tokenised again.
"""

from __future__ import annotations

import inspect
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

from .config import Play
from .envs import BLANK, Ask, End
from .errors import GameError, function_for, require

if TYPE_CHECKING:
    from .engine.chat import Chat
    from .engine.prefix import Ids

LESSON = " Lesson:"  # heads a reflection in the think style
WORDS_PER_QUOTE, MOST_QUOTES = 16, 4  # a longer log earns more quotes
BLANK_TOKENS = 24  # the most that the choose style writes into a blank
ACT = " ...\n\nThink briefly, then answer with {}."
TAGS = "<action> and </action>"
REFLECTION_FORM = "<reflection>Strategy: ... What went wrong: ... Kind of mistake: ... Lesson: ...</reflection>"
REFLECT = f"\n\nThink briefly, then fill in this form:\n{REFLECTION_FORM}"
WORDS = [LESSON, " Won Lost Drew +1 -1", ACT, REFLECT, " <action></action> or"]  # for the tiny model's tokenizer


# `--memory NAME` is NAME_memory: what later episodes see of an earlier one. Its parameters say what it
# needs: the episode's `log`, the model's `lesson`, or both. Only one that takes a lesson has the model write one.


def both_memory(log: Ids, lesson: Ids) -> Ids:
    return log + lesson


def reflections_memory(lesson: Ids) -> Ids:
    return lesson


def history_memory(log: Ids) -> Ids:
    return log


def none_memory() -> Ids:
    return ()


def memory_mode(name: str) -> tuple[Callable[..., Ids], tuple[str, ...]]:
    """Its function, and what that needs."""
    function = function_for(globals(), f"{name}_memory")
    return function, tuple(inspect.signature(function).parameters)


def writes_reflections(memory: str) -> bool:
    return "lesson" in memory_mode(memory)[1]


def result(end: End) -> str:
    """The last words of an episode's log."""
    outcome = "Won" if end.success else "Lost" if end.reward < 0 else "Drew" if end.reward == 0 else "Scored"
    return f"{end.text} {end.outcome or outcome} {round(end.reward, 2) + 0.0:+g}."


class Prompter:
    def __init__(self, chat: Chat, rules: str, play: Play, context: int) -> None:
        self.chat, self.rules, self.play, self.context = chat, rules, play, context
        self.think, self.reflects = play.style == "think", writes_reflections(play.memory)
        self.repeats = not self.think and not play.form and play.label != LESSON  # a part of its episode, that is
        self.quoting = self.repeats and play.quote
        self.keep, self.needs = memory_mode(play.memory)
        self.label = chat.encode(LESSON if self.think else play.label)
        self.head = self.opening(rules)
        room = play.reply_tokens if self.think else max(MOST_QUOTES * (play.reflection_tokens + 2), 64)
        self.limit = min(play.prompt_tokens, context - room)
        require(self.limit > 0, f"replies of {room} tokens fill the model's context of {context}: lower --reply-tokens")
        fits = len(self.head) < self.limit
        require(fits, f"the rules take {len(self.head)} tokens, over the limit of {self.limit}: raise --prompt-tokens")
        self.choices, self.quotes = lru_cache(4096)(self.encode_choices), lru_cache(4096)(self.find_quotes)

    def but(self, **changes: Any) -> Prompter:
        """The same, with other settings for a meta-episode, such as its `episodes` or its `memory`."""
        return Prompter(self.chat, self.rules, replace(self.play, **changes), self.context)

    def opening(self, rules: str) -> Ids:
        return self.chat.opening(rules + "\n") if self.think else self.chat.opening(rules) + self.chat.after

    def heading(self, episode: int) -> Ids:
        """An agent that remembers nothing is not told which episode it is in either."""
        return self.chat.encode(f"\n{episode + 1 if self.needs else 1}.")

    def remembered(self, episode: int, log: Ids, lesson: Ids) -> Ids:
        """What the memory keeps of a finished episode, if anything."""
        offered = {"log": log, "lesson": self.label + lesson}
        kept = self.keep(*(offered[name] for name in self.needs))
        return self.heading(episode) + kept if kept else ()

    def prompt(
        self, memory: list[Ids], episode: int, log: list[Ids], ask: Ask | None, rules: str = ""
    ) -> tuple[Ids, int]:
        """The prompt for an action, or with no `ask` for a reflection; and how many parts were dropped.

        Over the limit, the oldest episodes go first, then the turns between this one's first and last.
        """
        encode, parts = self.chat.encode, [*memory, self.heading(episode), *log]
        if self.think:
            parts.append(encode(question(ask, self.play.effort)) + self.chat.after)
        elif ask is None:
            parts.append(self.label)
        else:
            blank = around_blank(ask)
            parts[-1] = encode(ask.view) + parts[-1] + (encode(f" {blank[0]}") if blank else ())

        head = self.opening(rules) if rules else self.head
        dropped, size = 0, len(head) + sum(map(len, parts))
        while size > self.limit:
            if dropped >= len(memory) + max(0, len(log) - 2):
                raise GameError(f"the rules and a turn take {size} tokens, over {self.limit}: raise --prompt-tokens")
            size -= len(parts.pop(0 if dropped < len(memory) else 2))
            dropped += 1
        return tuple(chain(head, *parts)), dropped

    def board(self, ask: Ask) -> Ids:
        """What a turn showed beside its text, as a reflection sees it again."""
        shown = (ask.picture or ask.view).strip("\n")
        return self.chat.encode((f"\n{shown}\n" if shown else "") if self.think else ask.view)

    def encode_choices(self, actions: tuple[str, ...]) -> tuple[Ids, ...]:
        """Each action's tokens. One that begins another, as `shelf 1` does `shelf 10`, ends in a newline."""
        ids = [self.chat.encode(f" {action}") for action in actions]
        if len(set(ids)) < len(ids):
            raise GameError(f"the tokenizer cannot tell the actions apart: {actions}")
        starts = {choice[:n] for choice in ids for n in range(1, len(choice))}
        return tuple(c + self.chat.encode("\n") if c in starts else c for c in ids)

    def find_quotes(self, log: Ids) -> tuple[tuple[Ids, ...], int]:
        """The spans of a log that may be quoted, each ending in a newline; and how many a reflection may hold.

        A quote runs from the start of a clause to the end of a sentence, so it cannot stop short of
        the point. In a sentence too long for that, such as a list, any words will do.
        """
        budget, newline = self.play.reflection_tokens, self.chat.encode("\n")
        texts = [self.chat.decode((token,)) for token in log]
        gaps = [i for i in range(1, len(log)) if texts[i][:1].isspace() or "\n" in texts[i - 1]]
        stops = [i for i in gaps if texts[i - 1].endswith((".", "!", "?", ";")) or "\n" in texts[i - 1] + texts[i]]
        starts, ends = {0, *stops}, {*stops, len(log), *(i for i, text in enumerate(texts) if "\n" in text)}
        starts |= {i for i in gaps if texts[i - 1].endswith((",", ":"))}
        for first, last in pairwise([0, *stops, len(log)]):
            last_clause = next(i for i in reversed(range(first, last)) if i in starts)
            if last - first > 2 * budget or last - last_clause > budget:
                words = set(gaps[bisect_right(gaps, first) : bisect_left(gaps, last)])
                starts |= words
                ends |= words
        spans = []
        for start in sorted(starts):
            for end in range(start + 1, min(start + budget, len(log)) + 1):
                if "\n" in texts[end - 1]:
                    break
                if end in ends:
                    spans.append(log[start:end] + newline)
        return tuple(dict.fromkeys(spans)) or (newline,), min(MOST_QUOTES, 1 + len(gaps) // WORDS_PER_QUOTE)

    def tagged(self, reply: Ids, tag: str, form: str) -> str | None:
        """The answer in a think-style reply. One that was cut off at its limit has none."""
        if reply[-1] not in self.chat.eos:
            return None
        return parse_tag("<think>" * self.chat.opens_thinking + self.chat.decode(reply[:-1]), tag, form)


def answer_form(ask: Ask) -> str:
    """The tags as the question spells them: around each action, unless there are too many."""
    listed = len(ask.actions) <= 4 and not ask.hint
    return " or ".join(f"<action>{action}</action>" for action in ask.actions) if listed else TAGS


def question(ask: Ask | None, effort: str) -> str:
    """What follows the log in the think style. With no `ask`, it asks for a reflection."""
    act, reflect = (text.replace("briefly", effort) for text in (ACT, REFLECT))
    if ask is None:
        return reflect
    form = answer_form(ask)
    if form == TAGS:
        form = f"{ask.hint} between {TAGS}" if ask.hint else f"one of these between {TAGS}: {'; '.join(ask.actions)}"
    shown = (ask.picture or ask.view).strip("\n")
    return act.format(form).replace("\n\n", f"\n\n{shown}\n\n", 1) if shown else act.format(form)


def around_blank(ask: Ask) -> tuple[str, str] | None:
    """If the only action is one to fill in, its text before and after the blank."""
    before, blank, after = ask.actions[0].partition(BLANK)
    return (before, after) if blank and len(ask.actions) == 1 else None


def parse_tag(text: str, tag: str, form: str = TAGS) -> str | None:
    """The content of the one such tag after the thinking, or None if there are none or several.

    A reply may repeat the question's `form` before it answers.
    """
    answer = text.rpartition("</think>")[2].partition("<think>")[0]
    pattern = re.compile(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", re.DOTALL | re.IGNORECASE)
    echoes = rf"<{tag}>(?:`? and `?|\.\.\.|)</{tag}>"
    is_an_answer = form.count(f"<{tag}>") == 1 and BLANK not in form and form != TAGS  # the only legal action
    found = pattern.findall(re.sub(echoes, "", answer if is_an_answer else answer.replace(form, "")))
    return found[0].strip() if len(found) == 1 else None


def read_action(text: str | None, ask: Ask) -> str | None:
    """The action that a think-style answer or a person means, or None if it is not legal."""
    if text is None:
        return None
    if blank := around_blank(ask):
        before, after = (re.escape(part.strip()).replace(r"\[", r"\s*\[") for part in blank)
        full_stop = r"\.?" if after else ""
        found = re.fullmatch(rf"{before}(.+?){after}{full_stop}", text.strip(), re.DOTALL | re.IGNORECASE)
        words = found[1].split() if found else []
        return " ".join(words).join(blank) if words and words != [BLANK] else None
    return match_action(text, tuple(dict.fromkeys((*ask.actions, *ask.idle))))


def match_action(text: str, actions: tuple[str, ...]) -> str | None:
    """The legal action that `text` spells. The closest reading wins, and one that fits two actions is no answer."""
    for level, spelling in enumerate(spellings(text)):
        matches = [action for action in actions if spellings(action)[level] == spelling]
        if len(matches) > 1:
            return None
        if matches:
            loosest = level == len(spellings(text)) - 1
            return None if loosest and marks_matter(text, actions) else matches[0]
    return None


def marks_matter(text: str, actions: tuple[str, ...]) -> bool:
    """Whether a comma or a bracket may be more than spelling: `1,5` may be 1.5, and `(0,1)` is not `[0,1)`."""
    as_numbers = {re.sub(r"(?<=\d),(?=\d)", mark, text.strip()) for mark in ("", ".")}
    brackets = {action[0] + action[-1] for action in actions if action[0] in "([{"}
    return bool(as_numbers & set(actions)) or len(brackets) > 1


@lru_cache(4096)
def spellings(text: str) -> tuple[object, ...]:
    """Ever looser forms of a text. None drops a mark that may carry meaning, as in `3-4`, `.5`, `n!` or `R'`."""
    text = bare = " ".join(text.split())
    while found := re.fullmatch(r"""([*_`"'])(.+)\1|(.*[^.])\.|(.*[^\W\d]{2})!""", bare):  # emphasis, a sentence's end
        bare = (found[2] or found[3] or found[4]).strip()
    inner = bare[1:-1].strip() if bare[:1] + bare[-1:] in ("()", "[]", "{}") else bare
    listed = re.sub(r"(?<=\w) ?, ?(?=-?\w)", " ", inner)  # a comma between two items is as good as a space
    return text, bare, bare.lower(), pieces(bare), pieces(listed)


def pieces(text: str) -> tuple[str, ...]:
    """Numbers with their signs, words, and every other mark, whatever the spaces between them."""
    return tuple(re.findall(r"(?:(?<![\w)])-)?\d*\.?\d+|[^\W\d]+|\S", text.lower()))
