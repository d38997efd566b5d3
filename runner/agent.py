"""Putting an agent together from the settings: its tokenizer and weights, then what training adds."""

import json
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from .. import model, prompts
from ..advantage import Stats
from ..config import Play, Settings, from_scratch
from ..engine import chat, distributed, files, hardware, lora
from ..engine.backward import Reference, Trainer
from ..engine.cache import Cache
from ..engine.generate import Sampler, Sampling
from ..engine.muon import Muon
from ..envs import Game
from ..errors import if_out_of_memory, require
from ..rollout import Group
from .budget import check_fit, fewer_weights, token_budget
from .game_check import sample_texts

MOST_TEXTS = 100_000  # that the tiny model's tokenizer is made from
Record = dict[str, Any]
Step = tuple[list[Group], Record]


class Agent(NamedTuple):
    model: model.Transformer
    chat: chat.Chat
    folder: Path | None = None  # that it was read from

    def prompter(self, game: Game, play: Play) -> prompts.Prompter:
        return prompts.Prompter(self.chat, game.RULES, play, self.model.config.max_position_embeddings)


@dataclass
class Learner:
    """An agent in training: all that a step reads and changes."""

    agent: Agent
    reference: Reference | None
    optimizer: torch.optim.Optimizer
    settings: Settings
    stats: Stats = field(default_factory=dict)
    snapshots: list[dict[str, torch.Tensor]] = field(default_factory=list)  # for the opponent `self`, newest first
    cache: Cache | None = None  # the last sampler's, if there are frozen layers

    def prompter(self, game: Game) -> prompts.Prompter:
        return self.agent.prompter(game, self.settings.play)

    def sampler(self) -> Sampler:
        net, sampling = self.agent.model, Sampling(**vars(self.settings.sampling))
        if self.cache and not self.cache.can_last:
            self.cache = None
        sampler = Sampler(net, sampling, self.settings.hardware.cache_tokens, self.cache)
        self.cache = sampler.cache if net.frozen else None
        return sampler

    def trainer(self) -> Trainer:
        budget = token_budget(self.agent.model, self.settings.hardware)
        sampling = Sampling(**vars(self.settings.sampling))
        return Trainer(self.agent.model, sampling, budget, self.reference, cache=self.cache)

    # A checkpoint needs these four, which a team of learners has too.

    def best(self, step: int) -> tuple[Agent, Record]:
        """The agent to export, and how it was chosen."""
        return self.agent, {}

    def state(self, keep: bool = True) -> Record:
        """What `load` needs. Every process must call this to gather shards, but only one need `keep` them."""

        def kept(tensor: torch.Tensor) -> torch.Tensor | None:
            tensor = model.whole(tensor)
            return tensor.cpu() if keep else None

        weights, moments = trained(self.agent.model), self.optimizer.state
        batches = self.cache.batches if self.cache and self.cache.can_last else []
        return {
            "weights": {name: kept(p) for name, p in weights.items()},
            "moments": {name: {key: kept(x) for key, x in moments.get(p, {}).items()} for name, p in weights.items()},
            "stats": self.stats,
            "snapshots": self.snapshots,
            "cached": dict(distributed.gather([(distributed.RANK, json.dumps(batches))])),
        }

    def load(self, state: Record) -> None:
        for name, p in trained(self.agent.model).items():
            p.detach().copy_(distributed.like(state["weights"][name], p))
            self.optimizer.state[p] = {
                key: distributed.like(x, p) if x.ndim else x.to(p.device, copy=True)
                for key, x in state["moments"][name].items()
            }
        self.stats, self.snapshots = dict(state["stats"]), deepcopy(state["snapshots"])
        self.cache = None
        if batches := json.loads(state.get("cached", {}).get(distributed.RANK, "[]")):
            with torch.inference_mode():
                cache = self.sampler().cache
                for batch in batches:
                    cache.add([tuple(ids) for ids in batch])

    def forget_optimizer(self) -> None:
        self.optimizer.state.clear()
        self.cache = None


def load(source: str, game: Game, settings: Settings, training: bool = False, adapter: Path | None = None) -> Agent:
    """Everything that can be refused is checked before any weights are fetched."""
    transformers.logging.set_verbosity_error()
    device, dtype = hardware.pick(settings.hardware.device, settings.hardware.dtype)
    thinking = settings.play.thinking and settings.play.style == "think"
    if shape := from_scratch(source):
        label = [settings.play.label] if settings.play.label not in prompts.WORDS else []
        form = [f" {line}" for line in game.FORM] if settings.play.form else []
        text = chat.tiny([*islice(sample_texts(game), MOST_TEXTS), *prompts.WORDS, *label, *form], thinking)
        agent = Agent(model.tiny(text.vocab, min(text.eos), settings.run.seed, device, dtype, *shape), text)
    else:
        folder, config = files.read_config(source)
        text = chat.load(folder, thinking)
        # A tokenizer class may add special tokens that the weights lack. No prompt can hold them.
        beyond = set(range(config.vocab_size, text.vocab))
        fits = beyond <= text.special - {*text.before, *text.after}
        require(fits, f"the tokenizer of --model {source} has more tokens than its weights: use the one it came with")
        agent = Agent(model.Transformer(config, text.vocab - len(beyond), device, dtype), text, folder)
    agent.prompter(game, settings.play)  # which refuses rules that do not fit
    if agent.folder:
        if training:
            agent.model.freeze(settings.update.frozen)
            check_fit(agent.model, settings)
        agent = agent._replace(model=files.load(source, config, agent.model.vocab, device, dtype))
    if adapter and adapter.is_dir():
        lora.unmerge(agent.model, adapter)
    if not training:
        agent.model.to(device)
    return agent


def make_learner(agent: Agent, settings: Settings) -> Learner:
    """Add adapters and sharding, move to the device, and keep the starting model if the loss needs it."""
    net = agent.model
    reference: Reference | None = None
    with if_out_of_memory(fewer_weights(settings)):
        net.recompute = settings.hardware.recompute
        net.freeze(settings.update.frozen)
        if settings.update.lora:
            lora.attach(net, settings.update.lora, settings.run.seed)
        for weight in trained(net).values():
            weight.data = weight.data.float()
        if settings.hardware.shard:
            distributed.shard(net)
        net.to(net.device)
        if settings.needs_reference:
            start = None if settings.update.lora else net.snapshot()
            reference = partial(lora.base, net) if start is None else lambda: nullcontext(start)
    return Learner(agent, reference, make_optimizer(net, settings), settings)


def make_optimizer(net: model.Transformer, settings: Settings) -> torch.optim.Optimizer:
    # A fused kernel takes sharded tensors or whole ones, not both.
    kinds = [[p for p in trained(net).values() if distributed.is_sharded(p) == sharded] for sharded in (False, True)]
    groups, update = [{"params": params} for params in kinds if params], settings.update
    matrices = [p for p in net.layers.parameters() if p.requires_grad and p.ndim == 2]
    optimizer: Any = partial(Muon, matrices) if update.optimizer == "muon" else torch.optim.AdamW
    return optimizer(groups, update.lr, update.betas, weight_decay=update.weight_decay, fused=True)


def trained(net: model.Transformer) -> dict[str, torch.nn.Parameter]:
    return {name: p for name, p in net.named_parameters() if p.requires_grad}


def twin(net: model.Transformer) -> model.Transformer:
    """A copy with its own trained weights. The frozen base of adapters is shared."""
    return deepcopy(net, {id(p): p for p in net.parameters() if not p.requires_grad})
