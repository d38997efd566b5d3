"""The prefix tree, and attention over it. Generation and the update both use this file.

A step's prompts repeat each other, so they are stored as a tree and each node is computed once.
One mask over the whole tree would cost nodes squared. Instead, neighbouring nodes are put into
blocks, and a block's keys are only its members' ancestors. Blocks of like size share a kernel call.
"""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..model import Transformer

Ids = tuple[int, ...]
Ints = NDArray[np.int64]
NEVER = 2**15 - 1  # the lag of a key that is no ancestor
CALL = {"cpu": 200, "mps": 2000, "cuda": 10_000}  # what a kernel call costs, in keys fetched
# Not cuDNN's, which builds a kernel for each new shape, and a tree's shapes seldom come again.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
TILE = 16  # a CPU compiles a kernel for each new shape, which can take as long as running it, so sizes are rounded up


class Span(NamedTuple):
    """The nodes from the root down. Those from depth `start` on are to be computed."""

    path: Ints
    start: int


class Tree:
    """Nodes are numbered as they are added. Adding sorted sequences numbers them depth first."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.sequences: list[Ids] = []  # sorted, so the one that shares most with a new one is its neighbour
        self.paths: list[Ints] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, ids: Ids) -> Span:
        """Add a sequence; the span starts at its first new node."""
        at, head = bisect_left(self.sequences, ids), np.empty(0, np.int64)
        if self.sequences[at : at + 1] == [ids]:
            return Span(self.paths[at], len(ids))
        for near in range(max(at - 1, 0), min(at + 1, len(self.paths))):
            if (shared := shared_length(self.sequences[near], ids)) > len(head):
                head = self.paths[near][:shared]
        if len(head) == len(ids):
            return Span(head, len(ids))
        path = np.concatenate([head, np.arange(len(self), len(self) + len(ids) - len(head))])
        self.tokens += ids[len(head) :]
        self.sequences.insert(at, ids)
        self.paths.insert(at, path)
        return Span(path, len(head))


def shared_length(a: Ids, b: Ids) -> int:
    """The length of the common prefix, by bisection, since tuples compare at C speed."""
    low, high = 0, min(len(a), len(b))
    if a[:high] == b[:high]:  # as it mostly is
        return high
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def subtrees(sequences: list[Ids], budget: int, extra: int = 0) -> list[slice]:
    """Cut sorted sequences into runs of at most `budget` nodes, each sequence taking `extra` more.

    One that is over the budget on its own may have a quarter of the budget beside it. Or each turn
    of a long episode would be a run, and compute the whole log again.
    """
    cuts, size = [0], 0
    for i, ids in enumerate(sequences):
        alone = len(ids) + extra
        added = alone - (shared_length(sequences[i - 1], ids) if i else 0)
        room = budget if alone <= budget else alone + budget // 4
        if i and added and size + added > room:
            cuts.append(i)
            size, added = 0, alone
        size += added
    return [slice(a, b) for a, b in zip(cuts, [*cuts[1:], len(sequences)], strict=True) if a < b]


@dataclass
class Block:
    first: int  # index of its first query; the others follow it
    queries: int = 0
    keys: int = 0
    pieces: list[tuple[Ints, int, int, int]] = field(default_factory=list)  # path, shared, start, stop


class Blocks:
    """A plan for attention, in which each node of `spans` sees its ancestors and itself.

    When decoding, each path ends in `ahead` more places, which come into view one per step.
    The plan is three indexes over single heads' vectors, so that one gather gives each layout.
    """

    def __init__(self, spans: list[Span], model: Transformer, ahead: int | None = None) -> None:
        heads, self.kv_heads = model.config.num_attention_heads, model.config.num_key_value_heads
        self.group, device = heads // self.kv_heads, model.device
        # Costs are in query-key pairs. Fetching a key costs as much as `fetch` queries looking at it:
        # less when decoding, which gathers keys once for many steps, and more on a GPU.
        fetch = (12 if ahead is None else 3) * (1 if device.type == "cpu" else 8)
        blocks = cut(spans, ahead or 0, fetch)
        queries, keys = [], []
        self.lags: list[Tensor] = []  # per batch, [blocks, Q, K]: steps until the query sees the key
        for batch in batches(blocks, fetch, CALL[device.type]):
            q = rounded_up(max(block.queries for block in batch), TILE // 2 if ahead is None else 1)
            k = rounded_up(max(block.keys for block in batch), 2 * TILE)
            lag, nodes = np.full((len(batch), q, k), NEVER, np.int16), np.zeros((len(batch), k), np.int64)
            rows = np.full((len(batch), q), -1)
            for i, block in enumerate(batch):
                lay_out(block, lag[i], nodes[i])
                rows[i, : block.queries] = block.first + np.arange(block.queries)
            queries.append((rows[:, None] * heads + np.arange(heads)[:, None]).ravel())  # [blocks, heads, Q]
            kv = np.arange(2 * self.kv_heads).reshape(2, 1, self.kv_heads, 1)
            keys.append((nodes[:, None] * 2 * self.kv_heads + kv).ravel())  # [2, blocks, kv_heads, K]
            self.lags.append(torch.from_numpy(lag).to(device))
        sources = torch.from_numpy(np.concatenate(queries)).to(device)  # negative where it is padding
        self.queries, self.back = sources.clamp(min=0), places(sources, sources >= 0)
        if ahead is None:
            self.back = tiled(self.back, TILE * heads)  # as `inputs` does the tokens
        self.keys = torch.from_numpy(np.concatenate(keys)).to(device)
        self.step: Tensor | int = 0
        self.masks: list[Tensor] = []  # made by the first layer, for all

    def advance(self, step: Tensor) -> None:
        self.step, self.masks = step, []

    def gather(self, kv: Tensor) -> Tensor:
        """From every node's keys and values [nodes, 2 * kv_heads, D] to what `attend` takes."""
        return kv.flatten(0, 1).index_select(0, self.keys)

    def attend(self, q: Tensor, gathered: Tensor) -> Tensor:
        """[queries, heads, D] -> [queries, heads * D]."""
        if not self.masks:
            masks = [torch.where(lag <= self.step, 0.0, -torch.inf).to(q.dtype) for lag in self.lags]
            self.masks = [mask[:, None].repeat(1, 1, self.group, 1) for mask in masks]
        # Heads that share a key head pose as more queries, so keys are never expanded per head.
        shapes = [(len(mask), self.kv_heads, mask.shape[2], mask.shape[3]) for mask in self.masks]
        qs = q.flatten(0, 1).index_select(0, self.queries).split([n * h * rows for n, h, rows, _ in shapes])
        kvs = gathered.split([2 * n * h * keys for n, h, _, keys in shapes])
        outputs = []
        for (n, h, rows, keys), queries, kv, mask in zip(shapes, qs, kvs, self.masks, strict=True):
            k, v = kv.view(2, n, h, keys, -1).unbind()
            outputs.append(attention(queries.view(n, h, rows, -1), k, v, mask).flatten(0, 2))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self.back).view(len(q), -1)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Two plain products beat the fused kernel on a CPU, unless long rows must be kept for backward.

    On a GPU they win when decoding, since the fused kernel cannot spread a few queries over the chip.
    """
    if q.device.type == "cpu" and q.dtype == torch.bfloat16 and not (q.requires_grad and k.shape[2] > 1024):
        q = q * q.shape[3] ** -0.5
        scores = (k @ q.mT).mT if q.shape[2] <= 8 else q @ k.mT  # the right-hand factor is copied, so it is the smaller
        return scores.contiguous().add_(mask).softmax(3) @ v
    if q.device.type == "cuda" and q.shape[2] <= 128 and not q.requires_grad:
        return torch.add(mask, q @ k.mT, alpha=q.shape[3] ** -0.5).softmax(3) @ v
    with sdpa_kernel(KERNELS):
        return F.scaled_dot_product_attention(q, k, v, mask)


def rounded_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def tiled(index: Tensor, unit: int = TILE) -> Tensor:
    """With zeros added to fill the last tile. The rows that they bring are computed and never read."""
    return F.pad(index, (0, -len(index) % unit))


def places(index: Tensor, wanted: Tensor) -> Tensor:
    """Where the wanted entries of an index are, in the order of their values."""
    where = wanted.nonzero()[:, 0]
    return where[index[where].argsort()]


def cut(spans: list[Span], ahead: int, fetch: int) -> list[Block]:
    """Walk the spans in short pieces. A piece joins the block before it if that is cheaper."""
    blocks, previous, longest = [Block(0)], np.empty(0, np.int64), 4 * fetch
    for nodes, first in spans:
        for start in range(first, len(nodes) - ahead, longest):
            stop = min(start + longest, len(nodes) - ahead)
            path, block, queries = nodes[: stop + ahead], blocks[-1], stop - start
            overlap = min(len(path), len(previous))
            shared = int(np.count_nonzero(path[:overlap] == previous[:overlap]))
            together = (block.queries + queries + fetch) * (block.keys + len(path) - shared)
            if together > (block.queries + fetch) * block.keys + (queries + fetch) * len(path):
                block, shared = Block(block.first + block.queries), 0
                blocks.append(block)
            block.pieces.append((path, shared, start, stop))
            block.queries += queries
            block.keys += len(path) - shared
            previous = path
    return blocks


def batches(blocks: list[Block], fetch: int, call: int) -> list[list[Block]]:
    """Group blocks for one kernel call each, wherever padding costs less than another call."""
    groups: list[list[Block]] = []
    widths: list[int] = []
    for block in sorted(blocks, key=lambda block: -block.keys):
        padding = [
            (max(q, block.queries) + fetch) * group[0].keys * (len(group) + 1)
            - (q + fetch) * group[0].keys * len(group)
            - (block.queries + fetch) * block.keys
            for group, q in zip(groups, widths, strict=True)
        ]
        if padding and min(padding) < call * fetch + block.queries * block.keys // 8:
            best = padding.index(min(padding))
            groups[best].append(block)
            widths[best] = max(widths[best], block.queries)
        else:
            groups.append([block])
            widths.append(block.queries)
    return groups


def lay_out(block: Block, lag: NDArray[np.int16], nodes: Ints) -> None:
    """Fill in a block's key nodes [K] and lags [Q, K]."""
    row, used, columns = 0, 0, np.empty(0, np.int64)
    for path, shared, start, stop in block.pieces:
        new = len(path) - shared
        nodes[used : used + new] = path[shared:]
        columns = np.concatenate([columns[:shared], np.arange(used, used + new)])  # where the path's keys are
        lag[row : row + stop - start, columns] = np.maximum(np.arange(len(path)) - np.arange(start, stop)[:, None], 0)
        row, used = row + stop - start, used + new
    lag[row:, 0] = 0  # a padding query must see something, or its softmax is NaN


def inputs(tree: Tree, spans: list[Span], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The nodes that `spans` compute, in order; and their tokens and positions, in whole tiles."""
    nodes = np.concatenate([path[start:] for path, start in spans])
    positions = np.concatenate([np.arange(start, len(path)) for path, start in spans])
    tokens = [tree.tokens[node] for node in nodes.tolist()]
    return (
        torch.from_numpy(nodes).to(device),
        tiled(torch.tensor(tokens, device=device)),
        tiled(torch.from_numpy(positions).to(device)),
    )


def run_tree(
    model: Transformer, tree: Tree, spans: list[Span], lower: Tensor | None = None, wanted: Tensor | None = None
) -> Tensor:
    """The hidden state of every node, or of the `wanted` ones, with no cache.

    `spans` are what adding the sequences returned. `lower` is what the frozen layers make of the nodes, if known.
    """
    nodes, tokens, positions = inputs(tree, spans, model.device)
    blocks = Blocks(spans, model)

    def attend(_layer: int, q: Tensor, kv: Tensor) -> Tensor:
        return blocks.attend(q, blocks.gather(kv))

    x = model.lower(tokens, positions, attend) if lower is None else lower
    wanted = nodes if wanted is None else wanted
    return model.upper(x, positions, attend, tiled(wanted))[: len(wanted)]
