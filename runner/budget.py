"""Whether a run fits in memory, before any weights are fetched. The table in docs/scale.md is this sum."""

from __future__ import annotations

import distributed
import hardware
from config import Args
from errors import require
from model import Transformer, head_size
from update import activation_bytes, token_budget

Parts = dict[str, tuple[int, str]]  # bytes, and what would lower them


def fewer_weights(args: Args) -> str:
    return f"{'' if args.lora else 'add --lora 16, '}use --shard under torchrun, or pick a smaller --model"


def phases(net: Transformer, args: Args, processes: int) -> dict[str, Parts]:
    """What one process holds in each half of a step. `net` need not have its weights."""
    c, size, smaller = net.config, net.dtype.itemsize, fewer_weights(args)
    total, layers = (sum(p.numel() for p in part.parameters()) for part in (net, net.layers))
    held = total - layers + layers // (processes if args.shard else 1)
    adapters = args.lora * sum(sum(p.shape) for p in net.layers.parameters() if p.ndim == 2)
    trained, frozen = (adapters, held) if args.lora else (held, 0)
    always = {
        "weights and optimiser": (12 * trained * args.learners + size * frozen, smaller),
        "the KL's reference": (size * total if args.needs_reference and not args.lora else 0, smaller),
    }
    # A step that is too small to fill the cache or a pass is counted by its replies alone.
    reply = args.reply_tokens if args.style == "think" else args.reflection_tokens
    tokens = args.groups * args.group_size * args.episodes * reply // processes
    per_token = 2 * c.num_hidden_layers * c.num_key_value_heads * head_size(c) * size
    activations = min(token_budget(net, args), tokens) * activation_bytes(net, args)
    update = {
        "gradients": (4 * trained, smaller),
        "activations": (activations, "lower --token-budget or add --recompute"),
    }
    generation = {
        "the sampler's copy": (size * total, smaller),
        "the cache, and its padded copy": (2 * min(args.cache_tokens, tokens) * per_token, "lower --cache-tokens"),
    }
    return {"the update": always | update, "generation": always | generation}


def check_fit(net: Transformer, args: Args) -> None:
    """On a CPU, running out of memory kills the process without a word, so say it first."""
    have = hardware.memory(net.device)
    halves = phases(net, args, distributed.WORLD).values()
    need, (_, advice) = max((sum(size for size, _ in parts.values()), max(parts.values())) for parts in halves)
    if have:
        require(need < have, f"training needs {need / 1e9:.0f} GB and {net.device} has {have / 1e9:.0f}: {advice}")
