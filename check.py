"""Check a model before training it: `python check.py --model ID|FOLDER`.

Compares our logits and chat template with transformers', and our sampler with our trainer.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import cli
import flags
from config import Args
from errors import one_line, require
from runner import loading


@dataclass(frozen=True)
class CheckArgs:
    """Check that nanomage computes a model as transformers does. It needs room for two fp32 copies."""

    model: str = Args.model
    """A Hugging Face id or folder."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """The first of these that there is."""


def checks(args: Args) -> Iterator[tuple[str, float, float]]:
    """Each check's name, its error, and the largest error that passes."""
    import torch
    from transformers import AutoModelForCausalLM

    import agent as agents
    import chat
    import hardware
    import lora
    import loss
    from generate import Request, Sampler, Sampling
    from prefix import Tree, run_tree
    from rollout import Turn

    game = loading.load(args.env)
    net, prompter, _ = agents.load(args.model, game, replace(args, dtype="fp32"))
    net.requires_grad_(False)
    tokenizer, message = prompter.chat.tokenizer, [{"role": "user", "content": game.RULES}]
    for think in (False, True) if tokenizer.chat_template else ():
        text = chat.Chat(tokenizer, prompter.chat.eos, think)
        options = {"enable_thinking": think, "chat_template": chat.FIXED_DATE + tokenizer.get_chat_template()}
        theirs = tokenizer.apply_chat_template(message, add_generation_prompt=True, **options)["input_ids"]
        theirs += tokenizer.encode(chat.END_THINKING, add_special_tokens=False) if text.closes_thinking else []
        ours = text.opening(game.RULES) + text.after
        yield f"template against transformers, thinking {'on' if think else 'off'}", list(ours) != theirs, 0

    ids = (prompter.head * 4)[: net.config.max_position_embeddings // 2]
    tree = Tree()
    spans = [tree.add(ids)]
    logits = net.logits(run_tree(net, tree, spans))
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(net.device)
        expected = oracle(torch.tensor([ids], device=net.device)).logits[0, :, : net.vocab]
    del oracle
    yield "largest logit difference from transformers", (logits - expected).abs().max().item(), 5e-3

    choices = prompter.choices(("check", "bet", "bet it all"))
    requests = [Request(ids[: len(ids) - i], i, 20, choices=choices * (i % 2)) for i in range(8)]
    for net.dtype in dict.fromkeys([torch.float32, hardware.pick(args.device, "auto")[1]]):
        replies = Sampler(net, Sampling(args.temperature), args.cache_tokens)(requests)
        turns = [Turn("action", 0, r.prompt, reply, r.choices) for r, reply in zip(requests, replies, strict=True)]
        net.norm.requires_grad_(True)  # enough for the trainer to run, with no room needed for gradients
        sums = loss.backward(net, None, turns, args, 0.0, 0.2, 1)
        limit = 1e-4 if net.dtype == torch.float32 else 0.1
        yield (
            f"mean log-probability gap of sampler and trainer, {net.dtype}",
            sums["logprob_gap"] / sums["targets"],
            limit,
        )

    # Adapters as small as those of early training, which a merge into bf16 would round away.
    before = net.logits(run_tree(net, tree, spans))
    lora.attach(net, 16, 0)
    for adapter in lora.adapters(net.to(net.device)).values():
        adapter.up.detach().normal_(0, 4e-5, generator=torch.Generator(net.device).manual_seed(0))
    trainer, sampler = (each.logits(run_tree(each, tree, spans)) - before for each in (net, net.snapshot()))
    missed = 1 - (trainer * sampler).sum() / trainer.square().sum().clamp(min=1e-30) if trainer.any() else sampler.sum()
    yield f"share of an adapter's effect that the sampler misses, {net.dtype}", abs(missed.item()), 0.5


def main() -> None:
    with one_line():
        args, failed = flags.for_new_run(cli.given(CheckArgs)).args, False
        require(args.model != "tiny", "--model tiny has no files to check: give a run's model folder")
        for name, error, limit in checks(args):
            failed |= not error <= limit
            print(f"{'ok  ' if error <= limit else 'FAIL'}  {name}: {error:.2g} (at most {limit:g})", flush=True)
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
