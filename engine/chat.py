"""Text to tokens and back: the chat template, stop tokens, and the tiny model's tokenizer."""

import json
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ..errors import UserError, require
from .prefix import Ids

# Put before a template, this hides today's date from it, so that prompts are the same on any day.
FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"
END_THINKING = "</think>\n\n"
TINY_TEMPLATE = "{% for message in messages %}{{ message['content'] }}\n{% endfor %}"
# The tiny model's words. A cell or a fact, such as `2,5` or `box=-1,2`, is one.
TINY_WORD = r" ?\w+(?:[,=]-?\w+)*| ?[^\s\w]+|\s+(?!\S)|\s+"


class Chat:
    """A prompt is a message's `opening`, the rest of it, and `after`. Only the template may hold special tokens."""

    def __init__(self, tokenizer: Any, eos: Iterable[int] = (), thinking: bool = False) -> None:
        self.tokenizer, self.vocab = tokenizer, len(tokenizer)
        self.eos = frozenset({*eos, tokenizer.eos_token_id} - {None})
        require(self.eos, "the model has no end-of-sequence token: set eos_token_id in its config.json")
        self.special = self.eos | {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        spec = tokenizer.backend_tokenizer.to_str()
        self.plain = Tokenizer.from_str(json.dumps(json.loads(spec, object_hook=without_added_space)))
        self.plain.encode_special_tokens = True  # that is, encode their spelling as ordinary text
        self.plain.no_padding()
        self.plain.no_truncation()
        self.encode, self.stops = lru_cache(8192)(self.encode_text), cache(self.find_stops)
        self.thinking, mark = thinking, "@MESSAGE@"
        before, after = self.render(mark).split(mark)
        self.closes_thinking = after.rstrip().endswith("<think>") and not thinking  # some templates always open it
        self.opens_thinking = after.rstrip().endswith("<think>") and thinking
        self.gap = " " if before.endswith(" ") else ""  # which belongs to the message's first word
        self.before: Ids = tuple(tokenizer.encode(before.removesuffix(self.gap), add_special_tokens=False))
        after += END_THINKING if self.closes_thinking else ""
        word, both = (tokenizer.encode(text, add_special_tokens=False) for text in ("a", "a" + after))
        self.after: Ids = tuple(both[len(word) :])  # tokenised as it is after a word, and not at the start of a text

    def opening(self, text: str) -> Ids:
        """A prompt up to the end of a user's first words."""
        return self.before + self.encode(self.gap + text)

    def render(self, message: str) -> str:
        """One user's message in the model's template, or bare for a base model that has none."""
        if not self.tokenizer.chat_template:
            return f"{self.tokenizer.bos_token or ''}{message}\n"
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": message}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=self.thinking,
            chat_template=FIXED_DATE + self.tokenizer.get_chat_template(),
        )

    def encode_text(self, text: str) -> Ids:
        return tuple(self.plain.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Ids) -> str:
        return self.plain.decode(ids, skip_special_tokens=False)

    def up_to(self, reply: Ids, mark: str) -> Ids:
        """A one-line reply without what ended it. The last token may hold words before the mark, as `++]` does."""
        if reply[-1] not in self.stops(mark):
            return reply
        words, found, _ = self.decode(reply[-1:]).partition(mark or "\0")
        return reply[:-1] + (self.encode(words.partition("\n")[0]) if found and reply[-1] not in self.special else ())

    def find_stops(self, mark: str) -> frozenset[int]:
        """The tokens that end a one-line reply: a newline, a special token, or one that holds `mark`."""
        texts = self.plain.decode_batch([[i] for i in range(self.vocab)])
        return self.special | {i for i, text in enumerate(texts) if "\n" in text or (mark and mark in text)}


def without_added_space(part: dict[str, Any]) -> dict[str, Any]:
    """For each part of a tokenizer. Some put a space before a text and strip it again, but ours are pieces of one."""
    kind = part.get("type")
    if kind == "Prepend":
        return part | {"prepend": ""}
    if kind == "Metaspace":
        return part | {"prepend_scheme": "never"}
    if kind == "ByteLevel":
        return part | {"add_prefix_space": False}
    if kind == "Strip":
        return part | {"start": 0, "stop": 0, "strip_left": False, "strip_right": False}
    return part


def load(folder: Path, thinking: bool) -> Chat:
    """A model folder's tokenizer. Of its generation settings, only the end tokens are read."""
    try:
        eos: list[Any] = []
        for file in (folder / "config.json", folder / "generation_config.json"):
            ids = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
            eos += ids if isinstance(ids, list) else [ids]
        require(any(folder.glob("tokenizer*")), "its files are missing")
        return Chat(AutoTokenizer.from_pretrained(folder), eos, thinking)
    except Exception as error:  # tokenizers raises plain Exceptions
        raise UserError(f"cannot use the tokenizer in {folder}: {error}") from error


def tiny(texts: list[str], thinking: bool) -> Chat:
    """A byte-level tokenizer in which each word of `texts` is one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(TINY_WORD), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=2048, initial_alphabet=alphabet, special_tokens=["<|end|>"], show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TINY_TEMPLATE)
    return Chat(wrapped, thinking=thinking)
