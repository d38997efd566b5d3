"""From scored turns to new weights: minibatches, subtrees under a token budget, optimiser steps."""

from __future__ import annotations

import math
import random
from collections import Counter
from itertools import pairwise
from typing import TYPE_CHECKING

import torch

import distributed
import hardware
from errors import if_out_of_memory
from loss import Reference, backward, context, decisions
from model import Transformer
from prefix import shared_length, subtrees
from rollout import Turn

if TYPE_CHECKING:
    from config import Args


def make_optimizer(model: Transformer, args: Args) -> torch.optim.Optimizer:
    trained = [p for p in model.parameters() if p.requires_grad]
    # A fused kernel takes sharded tensors or whole ones, not both.
    kinds = [[p for p in trained if distributed.is_sharded(p) == sharded] for sharded in (False, True)]
    groups = [{"params": params} for params in kinds if params]
    return torch.optim.AdamW(groups, args.lr, args.betas, weight_decay=args.weight_decay, fused=True)


def schedule(step: int, args: Args) -> tuple[float, float]:
    """The learning rate and the exploration budget of a step. Neither depends on `--steps`."""
    left = max(0.0, 1 - step / args.decay_steps)
    warm = min(1.0, (step + 1) / (args.warmup_steps + 1))
    return args.lr * warm * max(args.lr_floor, min(1.0, 2 * left)), args.explore * max(args.explore_floor, left)


def minibatches(turns: list[Turn], size: int, rng: random.Random) -> list[list[Turn]]:
    """Batches of about `size` turns, each a few whole branches from all over the tree.

    Turns drawn one by one would bring the same prefixes into every batch. One large branch per
    batch would be all of a kind, such as all Kings, and the steps would undo each other.
    """
    if len(turns) <= size:
        return [turns]
    turns = sorted(turns, key=context)
    batches: list[list[Turn]] = [[] for _ in range(math.ceil(len(turns) / size))]
    shared = [shared_length(a, b) for a, b in pairwise(map(context, turns))]
    cuts = sorted(range(1, len(turns)), key=lambda i: (shared[i - 1], rng.random()))[: 12 * len(batches)]
    for start, stop in pairwise([0, *sorted(cuts), len(turns)]):
        min(batches, key=len).extend(turns[start:stop])
    rng.shuffle(batches)
    return [batch for batch in batches if batch]


def activation_bytes(model: Transformer, args: Args) -> int:
    """What a token holds from the forward pass until the backward."""
    c, size = model.config, model.dtype.itemsize
    per_layer = (8 * c.hidden_size + 4 * c.intermediate_size) * size
    return per_layer + c.num_hidden_layers * (c.hidden_size * size if args.recompute else per_layer)


def token_budget(model: Transformer, args: Args) -> int:
    """Unless it is given: a CPU gains nothing from large passes, and a GPU may fill an eighth of its memory."""
    room = (hardware.memory(model.device) or 0) // 8 if model.device.type == "cuda" else 0
    return args.token_budget or min(max(room // activation_bytes(model, args), 1024), 16384)


def accumulate(
    model: Transformer, reference: Reference | None, turns: list[Turn], args: Args, explore: float, clip: float
) -> Counter[str]:
    """Leave the gradient of the turns' mean token loss in the model, however the work is split."""
    count = max(1, sum(len(decisions(turn)) for turn in turns))
    turns = sorted(turns, key=context)  # all count, even with no advantage, since the loss has other terms
    parts = [turns[part] for part in subtrees([context(turn) for turn in turns], token_budget(model, args))]
    sums: Counter[str] = Counter()
    for part in distributed.share_evenly(parts):
        sums.update(backward(model, reference, part, args, explore, clip, count))
    distributed.sum_gradients(model)
    return sums


def update(
    model: Transformer,
    reference: Reference | None,
    optimizer: torch.optim.Optimizer,
    turns: list[Turn],
    args: Args,
    step: int,
) -> dict[str, float]:
    lr, explore = schedule(step, args)
    for group in optimizer.param_groups:
        group["lr"] = lr
    batches = minibatches(turns, args.minibatch or len(turns), random.Random(f"{args.seed} {step}"))

    sums: Counter[str] = Counter()
    norms = []
    with if_out_of_memory("lower --token-budget, or add --recompute or --lora 16"):
        for i, minibatch in enumerate(batches):
            # Until the weights move, a ratio other than 1 is only rounding, and clipping it would be a bias.
            sums.update(accumulate(model, reference, minibatch, args, explore, args.clip if i else math.inf))
            norm = distributed.gradient_norm(model)
            if math.isfinite(norm):
                norms.append(norm)
                if norm > args.grad_norm:
                    for gradient in (p.grad for p in model.parameters() if p.grad is not None):
                        gradient.mul_(args.grad_norm / norm)
                optimizer.step()
            model.zero_grad()
    sums = distributed.add_up(sums)
    means = {name: sums[name] / max(1, sums["targets"]) for name in ("loss", "kl", "logprob_gap", "clipped")}
    totals = {"update_tokens": sums["update_tokens"], "skipped_updates": len(batches) - len(norms)}
    return means | totals | {"grad_norm": max(norms, default=0.0), "lr": lr, "explore": explore}
