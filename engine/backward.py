"""The gradient of a loss over many replies, on the prefix tree.

Where it departs from the textbook:
- The layers run once per node, and a trained token is a (node, token) pair: a fork has several.
- Logits exist only at those nodes, a chunk at a time, and only for the legal tokens of a choice.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import if_out_of_memory
from ..model import Transformer
from . import distributed
from .cache import Cache
from .generate import Sampling, legal_next, padded
from .prefix import Ids, Span, Tree, run_tree, shared_length, subtrees

LOGITS_AT_ONCE = {"cpu": 2**23, "mps": 2**24, "cuda": 2**27}
Reference = Callable[[], AbstractContextManager[Transformer]]  # lends the starting model
Example = Any  # has a `prompt`, the sampler's `reply`, and the `choices` that it was limited to, if any
E = TypeVar("E")


class Tokens(NamedTuple):
    """Some trained tokens, as a loss sees them. Those that follow the same text share a row."""

    example: Tensor  # [tokens] which example each is from
    log_ratio: Tensor  # [tokens] of its probability now to the one that it was drawn with
    row: Tensor  # [tokens] into the rest
    column: Tensor  # [tokens]
    logp: Tensor  # [rows, width] the policy before any top-k or top-p, over the legal tokens or the vocabulary
    start_logp: Tensor | None  # the same of the starting model
    legal: Tensor | None  # [rows, width] false where `logp` is only padding, and 0; None for free text
    on_legal: Tensor | None  # [rows] if asked for: the log-probability of any legal token, in the whole vocabulary


Loss = Callable[[Tokens], tuple[Tensor, dict[str, Tensor]]]  # each token's loss, and each token's metrics


class Chunk(NamedTuple):
    """Nodes whose logits are small enough to hold, and the tokens that were sampled at them."""

    nodes: Tensor
    legal: Tensor | None  # [nodes, choices] padded with -1, or None for free text
    row: Tensor
    column: Tensor
    sampled: Tensor  # log-probability
    example: Tensor


def decisions(example: Example, forced_too: bool = False) -> list[tuple[int, Ids]]:
    """The trained tokens of a reply: index and legal tokens (none if free)."""
    ids = example.reply.ids
    if not example.choices:
        return [(i, ()) for i in range(len(ids))]
    return forks(example.choices, ids, 1 if forced_too else 2)


@lru_cache(4096)
def forks(choices: tuple[Ids, ...], ids: Ids, least: int) -> list[tuple[int, Ids]]:
    steps = [(i, legal_next(choices, ids[:i])) for i in range(len(ids))]
    return [(i, legal) for i, legal in steps if len(legal) >= least]


def context(example: Example, forced_too: bool = False) -> Ids:
    """What the layers must see in order to score a reply: all that comes before its last trained token."""
    trained = decisions(example, forced_too)
    return example.prompt + example.reply.ids[: trained[-1][0] if trained else 0]


def minibatches(examples: list[E], size: int, rng: random.Random) -> list[list[E]]:
    """Batches of about `size` examples, each a few whole branches from all over the tree.

    Examples drawn one by one would bring the same prefixes into every batch. One large branch per
    batch would be all of a kind, and the steps would undo each other.
    """
    if len(examples) <= size:
        return [examples]
    examples = sorted(examples, key=context)
    batches: list[list[E]] = [[] for _ in range(math.ceil(len(examples) / size))]
    shared = [shared_length(a, b) for a, b in pairwise(map(context, examples))]
    cuts = sorted(range(1, len(examples)), key=lambda i: (shared[i - 1], rng.random()))[: 12 * len(batches)]
    for start, stop in pairwise([0, *sorted(cuts), len(examples)]):
        min(batches, key=len).extend(examples[start:stop])
    rng.shuffle(batches)
    return [batch for batch in batches if batch]


def lay_out(examples: dict[int, Example], model: Transformer, unaided: bool) -> tuple[Tree, list[Span], list[Chunk]]:
    """Put numbered examples in a tree, and their trained tokens in chunks."""
    tree, spans = Tree(), []
    at: dict[tuple[int, Ids], list[tuple[int, float, int]]] = {}  # by node and legal tokens: column, sampled, example
    for number, example in examples.items():
        span = tree.add(context(example, unaided))
        if span.start < len(span.path):
            spans.append(span)
        nodes = span.path[len(example.prompt) - 1 :].tolist()
        ids, logprobs = example.reply
        for i, legal in decisions(example, unaided):
            column = legal.index(ids[i]) if legal else ids[i]
            at.setdefault((nodes[i], legal), []).append((column, logprobs[i], number))

    def tensor(values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=model.device)

    def chunks(keys: list[tuple[int, Ids]], width: int) -> Iterator[Chunk]:
        size = max(1, LOGITS_AT_ONCE[model.device.type] // width)
        for first in range(0, len(keys), size):
            own = keys[first : first + size]
            columns, sampled, numbers = zip(*(target for key in own for target in at[key]), strict=True)
            yield Chunk(
                nodes=tensor([node for node, _ in own]),
                legal=padded([legal for _, legal in own], model.device) if own[0][1] else None,
                row=tensor([row for row, key in enumerate(own) for _ in at[key]]),
                column=tensor(columns),
                sampled=tensor(sampled),
                example=tensor(numbers),
            )

    widest = max((len(legal) for _, legal in at), default=0)
    limited = chunks(
        [key for key in at if key[1]], max(widest * model.config.hidden_size, model.vocab if unaided else 1)
    )
    return tree, spans, [*limited, *chunks([key for key in at if not key[1]], model.vocab)]


@dataclass
class Trainer:
    """The sampler's counterpart: it scores replies under the same `sampling`, with gradients."""

    model: Transformer
    sampling: Sampling
    token_budget: int  # per forward and backward pass
    reference: Reference | None = None
    unaided: bool = False  # whether the loss needs `on_legal`, which takes the whole head, and at forced tokens too
    cache: Cache | None = None  # if there are frozen layers: the sampler's, which saves running them again

    def backward(self, examples: Sequence[Example], loss: Loss) -> Counter[str]:
        """Leave the gradient of the mean loss per token in the model, however the work is split. Returns sums."""
        count = max(1, sum(len(decisions(example)) for example in examples))
        contexts = [context(example, self.unaided) for example in examples]
        order = sorted(range(len(examples)), key=contexts.__getitem__)
        parts = [order[part] for part in subtrees([contexts[i] for i in order], self.token_budget)]
        sums: Counter[str] = Counter()
        with if_out_of_memory("lower --token-budget, or add --recompute or --lora 16"):
            for part in distributed.share_evenly(parts):
                sums.update(self.one_pass({i: examples[i] for i in part}, loss, count))
        distributed.sum_gradients(self.model)
        return distributed.add_up(sums)

    def clip(self, most: float) -> float:
        """Shorten the gradient to this length. Returns the length that it had."""
        norm = distributed.gradient_norm(self.model)
        for weight in self.model.parameters():
            if weight.grad is not None and norm > most:
                weight.grad.mul_(most / norm)
        return norm

    def one_pass(self, examples: dict[int, Example], loss: Loss, count: int) -> Counter[str]:
        model = self.model
        tree, spans, chunks = lay_out(examples, model, self.unaided)
        spans = spans or [tree.add((0,))]  # a process with no work must still keep step with the others
        for weight in (model.embed_tokens.weight, model.lm_head.weight):
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)  # see `Transformer.rows`

        lower = self.cache.lower_outputs(tree.sequences, [span.start for span in spans]) if self.cache else None
        wanted = torch.cat([chunk.nodes for chunk in chunks] or [torch.zeros(1, dtype=torch.long, device=model.device)])
        if self.reference:
            with torch.no_grad(), self.reference() as start:
                start_hidden = run_tree(start, tree, spans, lower, wanted)

        # Cut the graph above the layers and the head's cast, so that each chunk's logits can be freed
        # before the next are made. The gradients that collect at the cut then flow on in one pass.
        output, table = run_tree(model, tree, spans, lower, wanted), model.lm_head.weight
        hidden = output.detach().requires_grad_()
        hidden.grad = torch.zeros_like(hidden)
        width = model.vocab if self.unaided or any(chunk.legal is None for chunk in chunks) else 0  # else a few rows do
        head = table.detach()[:width].to(model.dtype).requires_grad_(table.requires_grad)
        sums: dict[str, Tensor] = {}
        own = slice(0)
        for chunk in chunks:
            own = slice(own.stop, own.stop + len(chunk.nodes))
            rows = hidden[own]
            logits = F.linear(rows, head).float() if chunk.legal is None else model.logits(rows, chunk.legal)
            on_legal = None
            if self.unaided and chunk.legal is not None:
                every = F.linear(rows, head).float().log_softmax(1)
                of_legal = every.gather(1, chunk.legal.clamp(min=0))
                on_legal = of_legal.masked_fill(chunk.legal < 0, -math.inf).logsumexp(1)
            start_logits = start.logits(start_hidden[own], chunk.legal) if self.reference else None
            losses, metrics = loss(self.tokens(chunk, logits, start_logits, on_legal))
            (losses.sum() / count).backward()
            for name, values in (metrics | {"loss": losses}).items():
                sums[name] = sums.get(name, 0) + values.detach().sum()
        output.backward(hidden.grad)
        if table.grad is not None and head.grad is not None:
            table.grad[: model.vocab] += head.grad
        totals: Counter = Counter({name: value.item() for name, value in sums.items()})
        totals.update(computed=len(tree), trained=sum(len(chunk.row) for chunk in chunks))
        return totals

    def tokens(self, chunk: Chunk, logits: Tensor, start_logits: Tensor | None, on_legal: Tensor | None) -> Tokens:
        logp, cut = self.sampling.log_probs(logits)
        log_ratio = logp[chunk.row, chunk.column] - chunk.sampled
        uncut = Sampling(self.sampling.temperature)  # or a regulariser could not bring a token back
        logp = logp if cut is None else uncut.log_probs(logits)[0]
        start_logp = None if start_logits is None else uncut.log_probs(start_logits)[0]
        legal = None if chunk.legal is None else chunk.legal >= 0
        logp = logp if legal is None else logp.masked_fill(~legal, 0)
        return Tokens(chunk.example, log_ratio, chunk.row, chunk.column, logp, start_logp, legal, on_legal)
