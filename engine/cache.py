"""The keys and values of a prefix tree's nodes, kept from one request to the next.

What the frozen layers make of a node does not change with training, so that part is kept from step to step too.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..model import Attend, Transformer, head_size
from .prefix import Blocks, Ids, Ints, Span, Tree, inputs, places, tiled

PREFILL = {"cpu": 1024, "mps": 2048, "cuda": 8192}  # nodes per pass; on a CPU they should stay in its cache
NONE, FROZEN, ALL = range(3)  # the layers that have run on a node


class Cache:
    """Row n of each tensor belongs to node n. It grows to `limit` rows, then forgets."""

    def __init__(self, model: Transformer, limit: int) -> None:
        self.model, self.limit, self.tree = model, limit, Tree()
        shape = (1, 2 * model.config.num_key_value_heads, head_size(model.config))  # [node, keys then values, D]
        self.layers = [torch.zeros(shape, dtype=model.dtype, device=model.device) for _ in model.layers]
        self.lower = self.layers[0].new_zeros(1, model.config.hidden_size)  # what `model.lower` made of the node
        self.done = np.full(1, NONE)
        self.computed = 0  # tokens that went through the trained layers
        # Rounding depends on the batch. Running these batches again gives the frozen layers' part bit for bit, so
        # they are all that a checkpoint needs. None once they would not, and then the cache is not kept.
        self.batches: list[list[Ids]] | None = []

    @property
    def can_last(self) -> bool:
        return self.batches is not None and len(self.tree) <= self.limit // 2

    def renew(self, model: Transformer) -> "Cache":
        """Go on with newer weights above the same frozen layers."""
        self.model, self.done, self.computed = model, np.minimum(self.done, FROZEN), 0
        return self

    def add(self, sequences: list[Ids], room: int = 0) -> list[Ints]:
        """Give sorted sequences their nodes, with `room` for more, and run the frozen layers. Returns their paths."""
        before = len(self.tree)
        paths = [self.tree.add(ids).path for ids in sequences]
        if before and len(self.tree) + room > self.limit:
            self.keep_only(sequences, [path[path < before] for path in paths])
            paths = [self.tree.add(ids).path for ids in sequences]
        if len(self.tree) + room > len(self.done):
            self.grow(max(len(self.tree) + room, min(2 * len(self.done), self.limit)))
        if self.model.frozen:
            self.run_frozen(sequences, paths)
        return paths

    def keep_only(self, sequences: list[Ids], paths: list[Ints]) -> None:
        """Forget all nodes but those on the paths, each of which spells the start of its sequence."""
        self.tree, self.batches, kept = Tree(), None, []
        for ids, path in zip(sequences, paths, strict=True):
            kept += path[self.tree.add(ids[: len(path)]).start :].tolist()
        for rows in (*self.layers, self.lower):
            rows[: len(kept)] = rows[kept]
        self.done = np.pad(self.done[kept], (0, len(self.done) - len(kept)), constant_values=NONE)

    def grow(self, size: int) -> None:
        for i, layer in enumerate(self.layers):
            self.layers[i] = grown(layer, size)
        self.lower = grown(self.lower, size)
        self.done = np.pad(self.done, (0, size - len(self.done)), constant_values=NONE)

    def claim(self, path: Ints, layers: int) -> Span:
        """The part of a path that these layers have yet to run on. It counts as done from now."""
        start = int(np.count_nonzero(self.done[path] >= layers))
        self.done[path[start:]] = layers
        return Span(path, start)

    def run_frozen(self, sequences: list[Ids], paths: list[Ints]) -> None:
        spans = [self.claim(path, FROZEN) for path in paths]
        new = [ids for ids, span in zip(sequences, spans, strict=True) if span.start < len(ids)]
        if new and self.batches is not None:
            self.batches.append(new)
        for part, _ in passes(spans, PREFILL[self.model.device.type]):
            nodes, tokens, positions = inputs(self.tree, part, self.model.device)
            x = self.model.lower(tokens, positions, self.attention(part, nodes))
            self.lower.index_copy_(0, nodes, x[: len(nodes)])

    def run(self, paths: list[Ints]) -> list[Tensor]:
        """Run the trained layers. Returns the last hidden state of each path that needed any."""
        spans = [self.claim(path, ALL) for path in paths]
        hidden: list[Tensor] = []
        for part, ends in passes(spans, PREFILL[self.model.device.type]):
            nodes, tokens, positions = inputs(self.tree, part, self.model.device)
            attend = self.attention(part, nodes)
            x = self.lower[tiled(nodes)] if self.model.frozen else self.model.lower(tokens, positions, attend)
            hidden += self.model.upper(x, positions, attend, tiled(nodes.new_tensor(ends)))[: len(ends)]
            self.computed += len(nodes)
        return hidden

    def attention(self, spans: list[Span], nodes: Tensor) -> Attend:
        blocks = Blocks(spans, self.model)

        def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            return blocks.attend(q, blocks.gather(self.layers[layer].index_copy_(0, nodes, kv[: len(nodes)])))

        return attend

    def lower_outputs(self, sequences: list[Ids], starts: list[int]) -> Tensor:
        """What `model.lower` makes of each sorted sequence, from its start on. A rollout leaves most of it here."""
        with torch.inference_mode():
            paths = self.add(sequences)
        nodes = np.concatenate([path[start:] for path, start in zip(paths, starts, strict=True)])
        return self.lower.index_select(0, tiled(torch.from_numpy(nodes).to(self.model.device)))

    def last_hidden(self, sequences: list[Ids]) -> Tensor:
        """Hidden states are not kept, so each sorted sequence's last node runs even if it has before."""
        distinct = list(dict.fromkeys(sequences))
        paths = self.add(distinct)
        self.done[[path[-1] for path in paths]] = FROZEN
        hidden = dict(zip(distinct, self.run(paths), strict=True))
        return torch.stack([hidden[ids] for ids in sequences])


def passes(spans: list[Span], most: int) -> Iterator[tuple[list[Span], list[int]]]:
    """The spans, cut into passes of at most `most` nodes. With each, the rows of it at which a span ends."""
    part: list[Span] = []
    ends: list[int] = []
    used = 0
    for path, start in spans:
        while start < len(path):
            stop = min(len(path), start + most - used)
            part.append(Span(path[:stop], start))
            used, start = used + stop - start, stop
            if stop == len(path):
                ends.append(used - 1)
            if used == most:
                yield part, ends
                part, ends, used = [], [], 0
    if part:
        yield part, ends


def grown(rows: Tensor, size: int) -> Tensor:
    more = rows.new_empty(size, *rows.shape[1:])
    more[: len(rows)] = rows
    return more


class Scratch:
    """The keys and values of a burst of decoding: a regrouped copy of each row's past, and a slot for each step.

    The tokens to come have no nodes yet. So the plan for attention is made with negative numbers in
    their place, and wherever it puts one of those is a slot.
    """

    def __init__(self, cache: Cache, pasts: list[Ints], steps: int) -> None:
        self.cache, self.pasts, rows = cache, pasts, len(pasts)
        to_come = np.arange(-rows * steps, 0).reshape(rows, steps)
        spans = [Span(np.concatenate([past, own]), len(past)) for past, own in zip(pasts, to_come, strict=True)]
        self.blocks = Blocks(spans, cache.model, ahead=steps - 1)
        self.slots = places(self.blocks.keys, self.blocks.keys < 0).view(rows, steps, -1)  # [rows, steps, 2 * kv_heads]
        self.blocks.keys.clamp_(min=0)  # a slot is masked until it is written, but must hold a finite number
        self.layers = [self.blocks.gather(layer) for layer in cache.layers]
        self.lower = cache.lower.new_zeros(rows, steps, cache.lower.shape[1])
        cache.computed += rows * steps

    def forward(self, tokens: Tensor, positions: Tensor, step: Tensor) -> Tensor:
        """The hidden states of one step's tokens. It also writes that step's slots."""
        self.blocks.advance(step)
        slots = self.slots.index_select(1, step).flatten()

        def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            return self.blocks.attend(q, self.layers[layer].index_copy_(0, slots, kv.flatten(0, 1)))

        x = self.cache.model.lower(tokens, positions, attend)
        self.lower.index_copy_(1, step, x[:, None])
        return self.cache.model.upper(x, positions, attend)

    def keep(self, sequences: list[Ids]) -> None:
        """Give nodes to what each row has become, and move their keys and values from the slots into the cache."""
        nodes: list[int] = []
        sources: list[int] = []  # among the rows * steps slots
        for row, (ids, past) in enumerate(zip(sequences, self.pasts, strict=True)):
            path, start = self.cache.claim(self.cache.tree.add(ids).path, ALL)
            nodes += path[start:].tolist()
            sources += [row * self.slots.shape[1] + depth - len(past) for depth in range(start, len(path))]
        target = torch.tensor(nodes, dtype=torch.long, device=self.slots.device)
        source = self.slots.flatten(0, 1)[sources]
        for layer, own in zip(self.cache.layers, self.layers, strict=True):
            layer.index_copy_(0, target, F.embedding(source, own))
        self.cache.lower.index_copy_(0, target, self.lower.flatten(0, 1)[sources])
        self.cache.batches = None
