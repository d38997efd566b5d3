"""Batched generation on the prefix tree.

Where it departs from the textbook:
- Keys and values belong to tree nodes, not to rows, and outlive a call: the next turn of a game
  pays only for its new tokens. A `Sampler` owns a snapshot of the weights, so they never go stale.
- Free text is decoded in bursts of static shape, with no host sync inside one. Between bursts,
  finished rows retire and the rest are regrouped, so that a shared prefix is read once per block.
- Each request brings its own seed, so its reply does not depend on the rest of the batch.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import if_out_of_memory, require
from ..model import Transformer
from .cache import Cache, Scratch
from .graphs import recorded
from .prefix import Ids, subtrees

# Longer bursts regroup less often, but a finished row idles until its burst ends.
BURST = {"cpu": 16, "mps": 32, "cuda": 128}
PAGE = 256


class Request(NamedTuple):
    """Asks for one of `choices` if there are any, else for up to `limit` tokens ending in a `stop`."""

    prompt: Ids
    seed: int
    limit: int = 0
    stop: frozenset[int] = frozenset()
    choices: tuple[Ids, ...] = ()  # none may be a prefix of another
    player: "Policy | None" = None  # who is to answer, if it is another model than the one that is driven


class Reply(NamedTuple):
    ids: Ids = ()
    logprobs: tuple[float, ...] = ()  # of the distribution that each token was drawn from


Policy = Callable[[list[Request]], list[Reply]]


class Sampling(NamedTuple):
    temperature: float = 1.0  # 0 is greedy, and reports log-probabilities at temperature 1
    top_k: int = 0
    top_p: float = 1.0

    def log_probs(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The policy, for sampler and trainer alike: log-probabilities, and which tokens are cut off.

        A token that is cut off keeps a finite value, because one that was sampled may drop out of
        the top k once the weights move.
        """
        if self.temperature not in (0, 1):
            logits = logits / self.temperature
        if self.temperature == 0 or (self.top_k == 0 and self.top_p == 1):
            return logits.log_softmax(-1), None
        top = logits.detach().topk(min(self.top_k or logits.shape[1], logits.shape[1])).values
        if self.top_p < 1:
            mass = top.softmax(-1)
            top = top.masked_fill(mass.cumsum(-1) - mass >= self.top_p, math.inf)
        cut = logits < top.amin(-1, keepdim=True)
        return logits - logits.masked_fill(cut, -math.inf).logsumexp(-1, keepdim=True), cut

    def weights(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities, and the weights by which to draw."""
        logp, cut = self.log_probs(logits)
        if self.temperature == 0:
            return logp, torch.zeros_like(logp).scatter_(1, logp.argmax(1, keepdim=True), 1.0)
        return logp, logp.exp() if cut is None else logp.exp().masked_fill(cut, 0)


def uniform(seed: int, index: int) -> float:
    """The index-th number in [0, 1) of a seed's stream (SplitMix64), exact in fp32."""
    x = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x >> 40) / 2**24


def draw(weights: Tensor, dice: Tensor) -> Tensor:
    """For each row, the column on which its die in [0, 1) falls when the weights are laid end to end.

    A running sum over the whole vocabulary is slow, so it finds a page of columns first, and then looks in that.
    """
    pages = F.pad(weights, (0, -weights.shape[1] % PAGE)).unflatten(1, (-1, PAGE))
    ends = F.pad(pages.sum(2).cumsum(1), (1, 0))
    point = dice * ends[:, -1:]
    page = torch.searchsorted(ends, point, right=True).clamp(1, pages.shape[1]) - 1
    start, end = ends.gather(1, page), ends.gather(1, page + 1)
    sums = pages.take_along_dim(page[:, :, None], 1)[:, 0].cumsum(1)
    within = ((point - start) / (end - start)).clamp(max=1 - 2**-23)
    return page * PAGE + torch.searchsorted(sums, within * sums[:, -1:], right=True)


@lru_cache(4096)
def legal_next(choices: tuple[Ids, ...], so_far: Ids) -> Ids:
    """The tokens that continue `so_far` toward some choice; none once it is one."""
    n = len(so_far)
    return tuple(sorted({choice[n] for choice in choices if len(choice) > n and choice[:n] == so_far}))


def padded(rows: list[Ids], device: torch.device) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + (-1,) * (width - len(row)) for row in rows], device=device)


def check_numbers(logprobs: Tensor) -> None:
    require(not logprobs.isnan().any(), "the model's output is NaN: check its weights, or lower --lr")


class Sampler:
    """Answers requests with the weights that `model` has now. Make a new one after an update."""

    def __init__(self, model: Transformer, sampling: Sampling, cache_tokens: int, last: Cache | None = None) -> None:
        """`last` is the cache of an earlier sampler with the same frozen layers, which this one takes over."""
        self.model, self.sampling = model.snapshot(last.model if last else None), sampling
        self.cache = last.renew(self.model) if last else Cache(self.model, cache_tokens)
        self.written: dict[Request, Reply] = {}
        self.forks: dict[tuple[Ids, Ids], tuple[list[float], list[float]]] = {}  # log-probabilities, running sum

    @torch.inference_mode()
    def __call__(self, requests: list[Request]) -> list[Reply]:
        context = self.model.config.max_position_embeddings
        longest = max((len(r.prompt) + max([r.limit, *map(len, r.choices)]) for r in requests), default=0)
        require(longest <= context, f"{longest} tokens exceed the model's context of {context}: lower --prompt-tokens")
        if self.sampling.temperature == 0:
            requests = [request._replace(seed=0) for request in requests]
        with if_out_of_memory("lower --cache-tokens or --reply-tokens"):
            chosen = iter(self.choose([request for request in requests if request.choices]))
            self.write([request for request in requests if not request.choices and request not in self.written])
        return [next(chosen) if request.choices else self.written[request] for request in requests]

    def choose(self, requests: list[Request]) -> list[Reply]:
        """Walk down each request's choices. The model is asked only where they fork."""
        replies, live = [Reply()] * len(requests), list(range(len(requests)))
        while live:
            waiting: dict[int, tuple[Ids, Ids]] = {}
            for i in live:
                request, (ids, logprobs) = requests[i], replies[i]
                while legal := legal_next(request.choices, ids):
                    fork = self.forks.get((request.prompt + ids, legal)) if len(legal) > 1 else ([0.0], [1.0])
                    if fork is None:
                        waiting[i] = request.prompt + ids, legal
                        break
                    logp, sums = fork
                    pick = bisect_right(sums, uniform(request.seed, len(ids)) * sums[-1])
                    ids, logprobs = (*ids, legal[pick]), (*logprobs, logp[pick])
                replies[i] = Reply(ids, logprobs)
            live, asked = list(waiting), sorted(set(waiting.values()))
            for wave in subtrees([ids for ids, _ in asked], self.cache.limit):
                hidden = self.cache.last_hidden([ids for ids, _ in asked[wave]])
                logits = self.model.logits(hidden, padded([legal for _, legal in asked[wave]], self.model.device))
                logps, weights = self.sampling.weights(logits)
                check_numbers(logps)
                for key, logp, weight in zip(asked[wave], logps.tolist(), weights.tolist(), strict=True):
                    self.forks[key] = logp, list(accumulate(weight))
        return replies

    def write(self, requests: list[Request]) -> None:
        """Free text. Rows that do not fit in the cache wait until others retire."""
        live = dict.fromkeys(requests, Reply())
        while live:
            steps = min(BURST[self.model.device.type], max(r.limit - len(reply.ids) for r, reply in live.items()))
            texts = {request: request.prompt + reply.ids for request, reply in live.items()}
            rows = sorted(texts, key=texts.__getitem__)
            rows = rows[subtrees([texts[row] for row in rows], self.cache.limit, steps)[0]]
            for request, reply in self.burst({row: live[row] for row in rows}, [texts[row] for row in rows], steps):
                live[request] = reply
                if reply.ids[-1] in request.stop or len(reply.ids) == request.limit:
                    self.written[request] = live.pop(request)

    def burst(self, live: dict[Request, Reply], texts: list[Ids], steps: int) -> list[tuple[Request, Reply]]:
        """Decode `steps` tokens after each row's text, and add those that are kept to the cache."""
        # The first step feeds each row's last token, so the cache needs all but that.
        cached = self.cache.add([ids[:-1] for ids in texts], room=len(texts) * steps)
        self.cache.run(cached)
        scratch = Scratch(self.cache, cached, steps)
        dice = [[uniform(r.seed, len(reply.ids) + i) for i in range(steps)] for r, reply in live.items()]
        tokens, logprobs = self.decode(scratch, texts, torch.tensor(dice, device=self.model.device))

        results, fed = [], []
        for (request, reply), text, new, logp in zip(live.items(), texts, tokens, logprobs, strict=True):
            until_stop = next((i + 1 for i, token in enumerate(new) if token in request.stop), steps)
            n = min(until_stop, request.limit - len(reply.ids))
            results.append((request, Reply(reply.ids + tuple(new[:n]), reply.logprobs + tuple(logp[:n]))))
            fed.append(text + tuple(new[: n - 1]))
        scratch.keep(fed)
        return results

    def decode(self, scratch: Scratch, texts: list[Ids], dice: Tensor) -> tuple[list[list[int]], list[list[float]]]:
        """A token for each of the [rows, steps] dice, and its log-probability."""
        model, device = self.model, self.model.device
        # All that a step reads or writes is a tensor at a fixed address, as a CUDA graph requires.
        t = torch.zeros(1, dtype=torch.long, device=device)
        token = torch.tensor([ids[-1] for ids in texts], device=device)
        position = torch.tensor([len(ids) - 1 for ids in texts], device=device)
        tokens, logprobs = torch.zeros_like(dice, dtype=torch.long), torch.zeros_like(dice)

        def step() -> None:
            hidden = scratch.forward(token, position + t, t)
            logp, weights = self.sampling.weights(model.logits(hidden))
            pick = draw(weights, dice.index_select(1, t)).clamp(max=model.vocab - 1)
            tokens.index_copy_(1, t, pick)
            logprobs.index_copy_(1, t, logp.gather(1, pick))
            token.copy_(pick[:, 0])
            t.add_(1)

        again = recorded(step, dice.shape[1], device)
        for _ in range(dice.shape[1] - 1):
            again()
        check_numbers(logprobs)
        return tokens.tolist(), logprobs.tolist()
