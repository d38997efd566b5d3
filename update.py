"""From scored turns to new weights: minibatches, subtrees under a token budget, optimiser steps."""

from __future__ import annotations

import math
import random
from collections import Counter
from typing import TYPE_CHECKING

import torch

import distributed
from errors import if_out_of_memory
from loss import Reference, backward, context, decisions
from model import Transformer
from prefix import subtrees
from rollout import Turn

if TYPE_CHECKING:
    from train import Args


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


def accumulate(
    model: Transformer, reference: Reference | None, turns: list[Turn], args: Args, explore: float, clip: float
) -> Counter[str]:
    """Leave the gradient of the turns' mean token loss in the model, however the work is split."""
    count = max(1, sum(len(decisions(turn)) for turn in turns))
    useful = [turn for turn in turns if turn.advantage or args.kl or args.entropy or (explore and turn.choices)]
    useful.sort(key=context)
    parts = [useful[part] for part in subtrees([context(turn) for turn in useful], args.token_budget)]
    sums: Counter[str] = Counter()
    for part in distributed.share_evenly(parts):
        sums.update(backward(model, reference, part, args, explore, clip, count))
    distributed.sum_gradients(model)
    return sums


def update(
    model: Transformer, reference: Reference | None, optimizer: torch.optim.Optimizer, turns: list[Turn], args: Args, step: int
) -> dict[str, float]:
    lr, explore = schedule(step, args)
    for group in optimizer.param_groups:
        group["lr"] = lr
    n = math.ceil(len(turns) / args.minibatch) if args.minibatch else 1
    turns = sorted(turns, key=context) if n > 1 else turns  # so that a minibatch shares its prefixes
    minibatches = [turns[len(turns) * i // n : len(turns) * (i + 1) // n] for i in range(n)]
    random.Random(f"{args.seed} {step}").shuffle(minibatches)

    sums: Counter[str] = Counter()
    norms = []
    with if_out_of_memory("lower --token-budget, or add --recompute or --lora 16"):
        for i, minibatch in enumerate(minibatches):
            # Until the weights move, a ratio other than 1 is only rounding, and clipping it would be a bias.
            sums.update(accumulate(model, reference, minibatch, args, explore, args.clip if i else math.inf))
            norm = distributed.gradient_norm(model)
            if math.isfinite(norm):
                norms.append(norm)
                # The fused step divides by this as it reads each gradient, which saves a pass over them.
                optimizer.grad_scale = torch.tensor(max(1.0, norm / args.grad_norm), device=model.device)  # type: ignore[attr-defined]
                optimizer.step()
            optimizer.zero_grad()
    sums = distributed.add_up(sums)
    means = {name: sums[name] / max(1, sums["targets"]) for name in ("loss", "kl", "logprob_gap", "clipped")}
    totals = {"update_tokens": sums["update_tokens"], "skipped_updates": n - len(norms)}
    return means | totals | {"grad_norm": max(norms, default=0.0), "lr": lr, "explore": explore}
