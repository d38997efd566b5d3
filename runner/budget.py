"""Whether a run fits in memory, before any weights are fetched. The table in docs/scale.md is this sum."""

from ..config import Hardware, Settings
from ..engine import distributed, hardware
from ..errors import require
from ..model import Transformer, head_size

Parts = dict[str, tuple[int, str]]  # bytes, and what would lower them


def fewer_weights(settings: Settings) -> str:
    return f"{'' if settings.update.lora else 'add --lora 16, '}use --shard under torchrun, or pick a smaller --model"


def phases(net: Transformer, settings: Settings, processes: int) -> dict[str, Parts]:
    """What one process holds in each half of a step. `net` need not have its weights."""
    c, size, smaller = net.config, net.dtype.itemsize, fewer_weights(settings)
    total, layers = (sum(p.numel() for p in part.parameters()) for part in (net, net.layers))
    shards = processes if settings.hardware.shard else 1
    held = total - layers + layers // shards
    upper = list(net.layers[net.frozen :].parameters())
    if settings.update.lora:
        trained, frozen = settings.update.lora * sum(sum(p.shape) for p in upper if p.ndim == 2), held
    else:
        trained = sum(p.numel() for p in upper) // shards if net.frozen else held
        frozen = held - trained
    always = {
        "weights and optimiser": (12 * trained * settings.team.learners + size * frozen, smaller),
        "the KL's reference": (size * total if settings.needs_reference and not settings.update.lora else 0, smaller),
    }
    # A step that is too small to fill the cache or a pass is counted by its replies alone.
    reply = settings.play.reply_tokens if settings.play.style == "think" else settings.play.reflection_tokens
    tokens = settings.tasks.groups * settings.tasks.group_size * settings.play.episodes * reply // processes
    per_token = 2 * c.num_hidden_layers * c.num_key_value_heads * head_size(c) * size
    activations = min(token_budget(net, settings.hardware), tokens) * activation_bytes(net, settings.hardware)
    update = {
        "gradients": (4 * trained, smaller),
        "activations": (activations, "lower --token-budget or add --recompute"),
    }
    generation = {
        "the sampler's copy": (size * total, smaller),
        "the cache, and its padded copy": (
            2 * min(settings.hardware.cache_tokens, tokens) * per_token,
            "lower --cache-tokens",
        ),
    }
    update |= generation if net.frozen else {}  # the update reads those layers' outputs from the sampler's cache
    return {"the update": always | update, "generation": always | generation}


def check_fit(net: Transformer, settings: Settings) -> None:
    """On a CPU, running out of memory kills the process without a word, so say it first."""
    have = hardware.memory(net.device)
    halves = phases(net, settings, distributed.WORLD).values()
    need, (_, advice) = max((sum(size for size, _ in parts.values()), max(parts.values())) for parts in halves)
    if have:
        require(need < have, f"training needs {need / 1e9:.0f} GB and {net.device} has {have / 1e9:.0f}: {advice}")


def activation_bytes(model: Transformer, machine: Hardware) -> int:
    """What a token holds from the forward pass until the backward."""
    c, size = model.config, model.dtype.itemsize
    per_layer = (8 * c.hidden_size + 4 * c.intermediate_size) * size
    return per_layer + (c.num_hidden_layers - model.frozen) * (c.hidden_size * size if machine.recompute else per_layer)


def token_budget(model: Transformer, machine: Hardware) -> int:
    """Unless it is given: a CPU gains nothing from large passes, and a GPU may fill an eighth of its memory."""
    room = (hardware.memory(model.device) or 0) // 8 if model.device.type == "cuda" else 0
    return machine.token_budget or min(max(room // activation_bytes(model, machine), 1024), 16384)
