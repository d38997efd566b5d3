"""The objective, and its gradient on the prefix tree.

Where it departs from the textbook:
- The layers run once per node, and a target is a (node, token) pair: a fork has several.
- Logits exist only at targets, a chunk at a time, and only for the legal tokens of a choice.
- The ratio's denominator is the probability with which the sampler really drew the token. In bf16
  that differs a little from the trainer's, and dividing by it is what keeps the gradient unbiased.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from generate import Sampling, legal_next, padded
from model import Transformer
from prefix import Ids, Span, Tree, run_tree
from rollout import Turn

if TYPE_CHECKING:
    from config import Args

LOGITS_AT_ONCE = {"cpu": 2**23, "mps": 2**24, "cuda": 2**27}
Reference = Callable[[], AbstractContextManager[Transformer]]  # lends the starting model, for the KL


class Targets(NamedTuple):
    """Trained tokens at a few nodes. All but the first two have one entry per token."""

    nodes: Tensor
    legal: Tensor | None  # [nodes, choices], or None for free text
    row: Tensor  # into `nodes`
    column: Tensor  # into the row's legal tokens, or the vocabulary
    sampled: Tensor  # log-probability
    advantage: Tensor
    in_reflection: Tensor


def clipped_loss(log_ratio: Tensor, advantage: Tensor, clip: float, dual_clip: float) -> Tensor:
    """PPO's loss per token. The dual clip bounds what a bad token that became likelier can cost."""
    ratio = log_ratio.clamp(-20, 20).exp()
    return -advantage * torch.where(advantage >= 0, ratio.clamp(max=1 + clip), ratio.clamp(max(1 - clip, 0), dual_clip))


def k3(log_ratio: Tensor) -> Tensor:
    """From log(reference / policy) at a sampled token, an estimate of KL(policy, reference) that is never negative.

    Its gradient is that of the other KL, (reference, policy). Far out it goes on as a straight line,
    so that a large drift is pulled back hard, but not without bound.
    """
    near = log_ratio.clamp(max=3)
    return near.exp() * (1 + log_ratio - near) - log_ratio - 1


def token_losses(
    logits: Tensor, reference: Tensor | None, t: Targets, args: Args, explore: float, clip: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """The summed loss of some targets, and sums for the metrics."""
    logp, cut = Sampling(args.temperature, args.top_k, args.top_p).log_probs(logits)
    log_ratio = logp[t.row, t.column] - t.sampled
    loss = clipped_loss(log_ratio, t.advantage, clip, args.dual_clip)
    sums = {"logprob_gap": log_ratio.abs().sum(), "clipped": (log_ratio.expm1().abs() > clip).sum()}

    if cut is not None:  # the regularisers see the whole distribution, or they could not bring a token back
        logp = Sampling(args.temperature).log_probs(logits)[0]
    start = None if reference is None else Sampling(args.temperature).log_probs(reference)[0]
    if t.legal is not None:
        legal = t.legal >= 0
        logp = logp.masked_fill(~legal, 0)
        # KL(uniform, policy), up to a constant. Unlike entropy's, its gradient lasts when the policy is sure.
        share = torch.where(t.in_reflection, args.form_explore, 1.0)
        loss = loss - explore * share * (logp.sum(1) / legal.sum(1))[t.row]
        if start is not None and args.form_kl:  # KL(start, policy), likewise
            loss = loss - args.form_kl * t.in_reflection * (start.exp() * logp).sum(1)[t.row]
    elif args.style == "think":  # free text has no legal set, so its two likeliest tokens stand in
        loss = loss - explore * logp.topk(2).values.mean(1)[t.row]
    if args.entropy:
        loss = loss + args.entropy * (logp.exp() * logp).sum(1)[t.row]
    if start is not None:
        kl = k3(start[t.row, t.column] - logp[t.row, t.column])
        loss, sums["kl"] = loss + args.kl * kl, kl.sum()
    return (loss * torch.where(t.in_reflection, args.reflection_weight, 1.0)).sum(), sums


def decisions(turn: Turn) -> list[tuple[int, Ids]]:
    """The trained tokens of a reply: index and legal tokens (none if free). Forced ones are left out."""
    ids = turn.reply.ids
    if not turn.choices:
        return [(i, ()) for i in range(len(ids))]
    return [(i, legal) for i in range(len(ids)) if len(legal := legal_next(turn.choices, ids[:i])) > 1]


def context(turn: Turn) -> Ids:
    """The tokens that the layers must see in order to score a turn."""
    return turn.prompt + turn.reply.ids[:-1]


def lay_out(turns: list[Turn], model: Transformer, args: Args) -> tuple[Tree, list[Span], list[Targets]]:
    """Put turns in a tree, and their targets in chunks whose logits are small enough to hold."""
    tree, device = Tree(), model.device
    spans = []
    at: dict[tuple[int, Ids], list[tuple[float, ...]]] = {}
    for turn in turns:
        span = tree.add(context(turn))
        if span.start < len(span.path):
            spans.append(span)
        nodes, (ids, logprobs) = span.path[len(turn.prompt) - 1 :].tolist(), turn.reply
        for i, legal in decisions(turn):
            column = legal.index(ids[i]) if legal else ids[i]
            at.setdefault((nodes[i], legal), []).append(
                (column, logprobs[i], turn.advantage, turn.kind == "reflection")
            )

    def chunks(keys: list[tuple[int, Ids]], width: int) -> Iterator[Targets]:
        size = max(1, LOGITS_AT_ONCE[device.type] // width)
        for first in range(0, len(keys), size):
            nodes, legal = zip(*keys[first : first + size], strict=True)
            rows = [(row, *target) for row, key in enumerate(keys[first : first + size]) for target in at[key]]
            columns = [torch.tensor(column, device=device) for column in zip(*rows, strict=True)]
            yield Targets(
                torch.tensor(nodes, device=device), padded(list(legal), device) if legal[0] else None, *columns
            )

    widest = max((len(legal) for _, legal in at), default=0)
    limited = chunks([key for key in at if key[1]], max(widest, 1) * model.config.hidden_size)
    return tree, spans, [*limited, *chunks([key for key in at if not key[1]], model.vocab)]


def backward(
    model: Transformer,
    reference: Reference | None,
    turns: list[Turn],
    args: Args,
    explore: float,
    clip: float,
    count: int,
) -> Counter[str]:
    """Add the gradient of these turns' summed loss, divided by `count`. Returns sums for the metrics."""
    tree, spans, chunks = lay_out(turns, model, args)
    spans = spans or [tree.add((0,))]  # a process with no work must still keep step with the others
    for weight in (model.embed_tokens.weight, model.lm_head.weight):
        if weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight)  # see `Transformer.rows`

    if reference:
        with torch.no_grad(), reference() as start:
            start_hidden = run_tree(start, tree, spans)

    # Cut the graph above the layers and the head's cast, so that each chunk's logits can be freed
    # before the next are made. The gradients that collect at the cut then flow on in one pass.
    output, table = run_tree(model, tree, spans), model.lm_head.weight
    hidden = output.detach().requires_grad_()
    hidden.grad = torch.zeros_like(hidden)
    width = model.vocab if any(t.legal is None for t in chunks) else 0  # choices read only their own rows
    head = table.detach()[:width].to(model.dtype).requires_grad_(table.requires_grad)
    sums: dict[str, Tensor] = {}
    for t in chunks:
        rows = hidden.index_select(0, t.nodes)
        logits = F.linear(rows, head).float() if t.legal is None else model.logits(rows, t.legal)
        start_logits = start.logits(start_hidden[t.nodes], t.legal) if reference else None
        loss, extra = token_losses(logits, start_logits, t, args, explore, clip)
        (loss / count).backward()
        for name, value in (extra | {"loss": loss}).items():
            sums[name] = sums.get(name, 0) + value.detach()
    output.backward(hidden.grad)
    if table.grad is not None and head.grad is not None:
        table.grad[: model.vocab] += head.grad
    totals: Counter = Counter({name: value.item() for name, value in sums.items()})
    totals.update(update_tokens=len(tree), targets=sum(len(t.row) for t in chunks))
    return totals
