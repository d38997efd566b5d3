"""Putting an agent together from the flags: tokenizer, prompts and weights, then what training adds."""

from __future__ import annotations

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import transformers

import chat
import distributed
import envs
import hardware
import lora
import model
import prompts
from errors import if_out_of_memory, require
from loss import Reference
from runner.budget import check_fit, fewer_weights
from update import make_optimizer

if TYPE_CHECKING:
    from advantage import Stats
    from config import Args


class Agent(NamedTuple):
    model: model.Transformer
    prompter: prompts.Prompter
    folder: Path | None = None  # that it was read from


@dataclass
class Learner:
    """An agent in training: all that a step reads and changes."""

    agent: Agent
    reference: Reference | None
    optimizer: torch.optim.Optimizer
    args: Args
    stats: Stats = field(default_factory=dict)
    snapshots: list[dict[str, torch.Tensor]] = field(default_factory=list)  # for the opponent `self`, newest first
    settings: dict[str, float] = field(default_factory=dict)  # in a population, its own in place of the run's

    def state(self, keep: bool = True) -> dict[str, Any]:
        """What `load` needs. Every process must call this to gather shards, but only one need `keep` them."""

        def kept(tensor: torch.Tensor) -> torch.Tensor | None:
            tensor = model.whole(tensor)
            return tensor.cpu() if keep else None

        weights, moments = trained(self.agent.model), self.optimizer.state
        return {
            "weights": {name: kept(p) for name, p in weights.items()},
            "moments": {name: {key: kept(x) for key, x in moments.get(p, {}).items()} for name, p in weights.items()},
        } | {"stats": self.stats, "snapshots": self.snapshots, "settings": self.settings}

    def load(self, state: dict[str, Any]) -> None:
        for name, p in trained(self.agent.model).items():
            p.detach().copy_(distributed.like(state["weights"][name], p))
            self.optimizer.state[p] = {
                key: distributed.like(x, p) if x.ndim else x.to(p.device, copy=True)
                for key, x in state["moments"][name].items()
            }
        self.stats, self.snapshots = dict(state["stats"]), deepcopy(state["snapshots"])
        self.adopt(state["settings"])

    def adopt(self, settings: dict[str, Any]) -> None:
        self.settings, self.args = settings, replace(self.args, **settings)


def load(source: str, game: envs.Game, args: Args, training: bool = False, adapter: Path | None = None) -> Agent:
    """Everything that can be refused is checked before any weights are fetched."""
    transformers.logging.set_verbosity_error()
    device, dtype = hardware.pick(args.device, args.dtype)
    folder = None
    if source == "tiny":
        form = [prompts.REPEAT, *(f" {line}" for line in game.FORM)] if args.form else []
        text = chat.tiny([*envs.sample_texts(game), *prompts.WORDS, *form], args.thinking and args.style == "think")
        net = model.tiny(text.vocab, min(text.eos), args.seed, device, dtype)
        prompter = prompts.Prompter(text, game.RULES, args, net.config.max_position_embeddings)
    else:
        folder, config = model.read_config(source)
        text = chat.load(folder, args.thinking and args.style == "think")
        # A tokenizer class may add special tokens that the weights lack. No prompt can hold them.
        beyond = set(range(config.vocab_size, text.vocab))
        fits = beyond <= text.special - {*text.before, *text.after}
        require(fits, f"the tokenizer of --model {source} has more tokens than its weights: use the one it came with")
        vocab = text.vocab - len(beyond)
        prompter = prompts.Prompter(text, game.RULES, args, config.max_position_embeddings)
        if training:
            check_fit(model.Transformer(config, vocab, device, dtype), args)
        net = model.load(source, config, vocab, device, dtype)
        if adapter and adapter.is_dir():
            lora.unmerge(net, adapter)
    return Agent(net if training else net.to(device), prompter, folder)


def make_trainable(net: model.Transformer, args: Args) -> Reference | None:
    """Add adapters and sharding, and move to the device. Returns the KL's reference if there is one."""
    with if_out_of_memory(fewer_weights(args)):
        net.recompute = args.recompute
        if args.lora:
            lora.attach(net, args.lora, args.seed)
        else:
            net.float()
        if args.shard:
            distributed.shard(net)
        net.to(net.device)
        if not args.needs_reference:
            return None
        if args.lora:
            return lambda: lora.base(net)
        start = net.snapshot()
        return lambda: nullcontext(start)


def make_learner(agent: Agent, args: Args) -> Learner:
    reference = make_trainable(agent.model, args)
    return Learner(agent, reference, make_optimizer(agent.model, args), args)


def trained(net: model.Transformer) -> dict[str, torch.nn.Parameter]:
    return {name: p for name, p in net.named_parameters() if p.requires_grad}


def twin(net: model.Transformer) -> model.Transformer:
    """A copy with its own trained weights. The frozen base of adapters is shared."""
    return deepcopy(net, {id(p): p for p in net.parameters() if not p.requires_grad})
