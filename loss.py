"""The objective, and the optimiser's loop. The engine computes the log-probabilities and the gradient.

Where it departs from the textbook:
- The ratio's denominator is the probability with which the sampler really drew the token. In bf16
  that differs a little from the trainer's, and dividing by it is what keeps the gradient unbiased.
- A choice is scored over its legal tokens alone, and a token that was forced is not trained.
"""

import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .config import Settings, Terms, Update
from .engine.backward import Tokens, Trainer, minibatches
from .errors import function_for
from .rollout import Turn

QUOTE_EXPLORE = 0.1  # a reflection's share of the exploration budget, since each new quote is a new branch to compute
SETTLED_UNAIDED = 20  # how much more that term weighs once the schedules end, and it has no learning to disturb


class Facts(NamedTuple):
    """What the loss knows of the turn that each token is from. All are [tokens]."""

    advantage: Tensor
    in_reflection: Tensor
    thought: Tensor


def clipped_loss(log_ratio: Tensor, advantage: Tensor, clip: float, dual_clip: float) -> Tensor:
    """PPO's loss per token. The dual clip bounds what a bad token that became likelier can cost."""
    ratio = log_ratio.clamp(-20, 20).exp()
    if_good = ratio.clamp(max=1 + clip)
    if_bad = ratio.clamp(max(1 - clip, 0), dual_clip)
    return -advantage * torch.where(advantage >= 0, if_good, if_bad)


# Each weight NAME in config.Terms multiplies NAME_term, which gives a loss for each token.


def explore_term(t: Tokens, facts: Facts, settings: Update) -> Tensor:
    """KL(uniform, policy), up to a constant. Unlike entropy's, its gradient lasts when the policy is sure."""
    if t.legal is None:  # thinking has no legal set, so its two likeliest tokens stand in
        return -t.logp.topk(2).values.mean(1)[t.row] * facts.thought
    share = torch.where(facts.in_reflection, QUOTE_EXPLORE, 1.0)
    return -share * (t.logp.sum(1) / t.legal.sum(1))[t.row]


def unaided_term(t: Tokens, facts: Facts, settings: Update) -> Tensor:
    """Only legal tokens are ever compared, so nothing else would teach the model to write them with no constraint."""
    return torch.zeros_like(t.log_ratio) if t.on_legal is None else -t.on_legal[t.row]


def entropy_term(t: Tokens, facts: Facts, settings: Update) -> Tensor:
    return (t.logp.exp() * t.logp).sum(1)[t.row]


def kl_term(t: Tokens, facts: Facts, settings: Update) -> Tensor:
    assert t.start_logp is not None
    return k3(t.start_logp[t.row, t.column] - t.logp[t.row, t.column])


def k3(log_ratio: Tensor) -> Tensor:
    """From log(reference / policy) at a sampled token, an estimate of KL(policy, reference) that is never negative.

    Its gradient is that of the other KL, (reference, policy). Far out it goes on as a straight line,
    so that a large drift is pulled back hard, but not without bound.
    """
    near = log_ratio.clamp(max=3)
    return near.exp() * (1 + log_ratio - near) - log_ratio - 1


def token_losses(t: Tokens, turns: list[Turn], settings: Update, terms: Terms) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token's loss, and its metrics. Every turn counts, with or without an advantage."""
    own = [turns[i] for i in t.example.tolist()]
    tensor = partial(torch.tensor, device=t.row.device)
    facts = Facts(
        advantage=tensor([turn.advantage for turn in own]),
        in_reflection=tensor([turn.kind == "reflection" for turn in own]),
        thought=tensor([turn.thought for turn in own]),
    )
    loss = clipped_loss(t.log_ratio, facts.advantage, settings.clip, settings.dual_clip)
    for name, weight in vars(terms).items():
        if weight:
            loss = loss + weight * function_for(globals(), f"{name}_term")(t, facts, settings)

    metrics = {"logprob_gap": t.log_ratio.abs(), "clipped": t.log_ratio.expm1().abs() > settings.clip}
    if t.start_logp is not None:
        metrics["kl"] = kl_term(t, facts, settings)
    return loss * torch.where(facts.in_reflection, settings.reflection_weight, 1.0), metrics


def schedule(step: int, settings: Update, terms: Terms) -> tuple[float, Terms]:
    """The learning rate and the terms' weights at a step."""
    left = max(0.0, 1 - step / settings.decay_steps)
    warm = min(1.0, (step + 1) / (settings.warmup_steps + 1))
    lr = settings.lr * warm * max(settings.lr_floor, min(1.0, 2 * left))
    explore = terms.explore * max(settings.explore_floor, left)
    if left > 0.5:
        unaided = 0.0  # it takes the whole head, and only the saved model needs it
    elif left > 0:
        unaided = terms.unaided
    else:
        unaided = terms.unaided * SETTLED_UNAIDED
    return lr, replace(terms, explore=explore, unaided=unaided)


def update(
    turns: list[Turn],
    trainer: Trainer,
    optimizer: Optimizer,
    settings: Settings,
    step: int,
    objective: Callable = token_losses,
) -> dict[str, float]:
    """An optimiser step on each minibatch of the turns. Returns metrics."""
    lr, terms = schedule(step, settings.update, settings.terms)
    trainer = replace(trainer, unaided=bool(terms.unaided))
    for group in optimizer.param_groups:
        group["lr"] = lr

    batches = minibatches(turns, settings.update.minibatch or len(turns), random.Random(f"{settings.run.seed} {step}"))
    sums: Counter[str] = Counter()
    norms = []
    for i, batch in enumerate(batches):
        # Until the weights move, a ratio other than 1 is only rounding, and clipping it would be a bias.
        now = settings.update if i else replace(settings.update, clip=math.inf)
        sums.update(trainer.backward(batch, partial(objective, turns=batch, settings=now, terms=terms)))
        norm = trainer.clip(settings.update.grad_norm)
        if math.isfinite(norm):
            norms.append(norm)
            optimizer.step()
        optimizer.zero_grad()

    means = {name: sums[name] / max(1, sums["trained"]) for name in ("loss", "kl", "logprob_gap", "clipped")}
    totals = {"update_tokens": sums["computed"], "skipped_updates": len(batches) - len(norms)}
    return means | totals | {"grad_norm": max(norms, default=0.0), "lr": lr, "explore": terms.explore}
