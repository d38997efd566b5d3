"""The keys and values of a prefix tree's nodes, kept from one request to the next."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..model import Transformer, head_size
from .prefix import Blocks, Ids, Span, Tree, inputs, places

PREFILL = {"cpu": 1024, "mps": 2048, "cuda": 8192}  # nodes per pass; on a CPU they should stay in its cache


class Cache:
    """Row n of each tensor belongs to node n. It grows to `limit` rows, then forgets."""

    def __init__(self, model: Transformer, limit: int) -> None:
        self.model, self.limit, self.tree = model, limit, Tree()
        shape = (1, 2 * model.config.num_key_value_heads, head_size(model.config))  # [node, keys then values, D]
        self.layers = [torch.zeros(shape, dtype=model.dtype, device=model.device) for _ in model.layers]
        self.lower = self.layers[0].new_zeros(1, model.config.hidden_size)  # what `model.lower` made of the node
        self.computed = 0  # tokens that went through the layers

    def add(self, sequences: list[Ids], room: int = 0) -> list[Span]:
        """Give sorted sequences their nodes, with `room` for more. The spans must then be `run`."""
        before = len(self.tree)
        spans = [self.tree.add(ids) for ids in sequences]
        if before and len(self.tree) + room > self.limit:  # full: keep only what these sequences need
            self.tree, kept = Tree(), []
            for ids, (path, _) in zip(sequences, spans, strict=True):
                old = path[path < before]
                kept += old[self.tree.add(ids[: len(old)]).start :].tolist()
            for rows in (*self.layers, self.lower):
                rows[: len(kept)] = rows[kept]
            spans = [self.tree.add(ids) for ids in sequences]
        if len(self.tree) + room > len(self.layers[0]):
            size = max(len(self.tree) + room, min(2 * len(self.layers[0]), self.limit))
            for i, layer in enumerate(self.layers):
                self.layers[i] = grown(layer, size)
            self.lower = grown(self.lower, size)
        return spans

    def run(self, spans: list[Span]) -> list[Tensor]:
        """Compute the spans, a bounded pass at a time. Returns the last hidden state of each that is not empty."""
        passes: list[list[Span]] = []
        ends: list[list[int]] = []
        used = most = PREFILL[self.model.device.type]
        for path, start in spans:
            while start < len(path):
                if used == most:
                    passes, ends, used = [*passes, []], [*ends, []], 0
                stop = min(len(path), start + most - used)
                passes[-1].append(Span(path[:stop], start))
                used, start = used + stop - start, stop
                if stop == len(path):
                    ends[-1].append(used - 1)
        return [hidden for part, rows in zip(passes, ends, strict=True) for hidden in self.prefill(part)[rows]]

    def prefill(self, spans: list[Span]) -> Tensor:
        nodes, tokens, positions = inputs(self.tree, spans, self.model.device)
        blocks = Blocks(spans, self.model)

        def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            return blocks.attend(q, blocks.gather(self.layers[layer].index_copy_(0, nodes, kv)))

        self.computed += len(nodes)
        x = self.model.lower(tokens, positions, attend)
        self.lower.index_copy_(0, nodes, x)
        return self.model.upper(x, positions, attend)

    def lower_outputs(self, sequences: list[Ids], starts: list[int]) -> Tensor:
        """What `model.lower` makes of each sorted sequence, from its start on. A rollout leaves most of it here."""
        with torch.inference_mode():
            spans = self.add(sequences)
            self.run(spans)
        nodes = np.concatenate([span.path[start:] for span, start in zip(spans, starts, strict=True)])
        return self.lower.index_select(0, torch.from_numpy(nodes).to(self.model.device))

    def last_hidden(self, sequences: list[Ids]) -> Tensor:
        """Hidden states are not kept, so each sequence's last node runs even if it is cached."""
        distinct = list(dict.fromkeys(sequences))
        spans = [Span(path, min(start, len(path) - 1)) for path, start in self.add(distinct)]
        hidden = dict(zip(distinct, self.run(spans), strict=True))
        return torch.stack([hidden[ids] for ids in sequences])


def grown(rows: Tensor, size: int) -> Tensor:
    more = rows.new_empty(size, *rows.shape[1:])
    more[: len(rows)] = rows
    return more


class Scratch:
    """The keys and values of a burst of decoding: a regrouped copy of each row's past, and a slot for each step.

    The tokens to come have no nodes yet. So the plan for attention is made with negative numbers in
    their place, and wherever it puts one of those is a slot.
    """

    def __init__(self, cache: Cache, pasts: list[Span], steps: int) -> None:
        self.cache, self.pasts, rows = cache, pasts, len(pasts)
        to_come = np.arange(-rows * steps, 0).reshape(rows, steps)
        spans = [
            Span(np.concatenate([past.path, own]), len(past.path)) for past, own in zip(pasts, to_come, strict=True)
        ]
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
            path, start = self.cache.tree.add(ids)
            nodes += path[start:].tolist()
            sources += [row * self.slots.shape[1] + depth - len(past.path) for depth in range(start, len(path))]
        target = torch.tensor(nodes, dtype=torch.long, device=self.slots.device)
        source = self.slots.flatten(0, 1)[sources]
        for layer, own in zip(self.cache.layers, self.layers, strict=True):
            layer.index_copy_(0, target, F.embedding(source, own))
        self.cache.lower.index_copy_(0, target, self.lower.flatten(0, 1)[sources])
