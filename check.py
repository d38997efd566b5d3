"""Check a model before training it: `python check.py --model ID|FOLDER`.

Compares our logits and chat template with transformers', and our sampler with our trainer.
"""

import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

if __name__ == "__main__":  # go on as part of the package, where the imports below work
    runpy.run_path(str(Path(__file__).resolve().with_name("__main__.py")), {"SCRIPT": sys.argv[0]}, "__main__")

import torch
from transformers import AutoModelForCausalLM

from .config import Settings
from .engine import chat, hardware, lora
from .engine.backward import Trainer
from .engine.generate import Request, Sampler, Sampling
from .engine.prefix import Tree, run_tree
from .rollout import Turn
from .runner import agent as agents
from .runner import loading


def checks(settings: Settings) -> Iterator[tuple[str, float, float]]:
    """Each check's name, its error, and the largest error that passes."""
    game = loading.load(settings)
    agent = agents.load(settings.run.model, game, settings.but(dtype="fp32"))
    net, prompter = agent.model, agent.prompter(game, settings.play)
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
        oracle = AutoModelForCausalLM.from_pretrained(settings.run.model, dtype=torch.float32).to(net.device)
        expected = oracle(torch.tensor([ids], device=net.device)).logits[0, :, : net.vocab]
    del oracle
    yield "largest logit difference from transformers", (logits - expected).abs().max().item(), 5e-3

    choices = prompter.choices(("check", "bet", "bet it all"))
    requests = [Request(ids[: len(ids) - i], i, 20, choices=choices * (i % 2)) for i in range(8)]
    for net.dtype in dict.fromkeys([torch.float32, hardware.pick(settings.hardware.device, "auto")[1]]):
        replies = Sampler(net, Sampling(), settings.hardware.cache_tokens)(requests)
        turns = [Turn("action", 0, r.prompt, reply, r.choices) for r, reply in zip(requests, replies, strict=True)]
        net.norm.requires_grad_(True)  # enough for the trainer to run, with no room needed for gradients
        sums = Trainer(net, Sampling(), 1024).backward(turns, lambda t: (t.log_ratio.abs(), {}))
        limit = 1e-4 if net.dtype == torch.float32 else 0.1
        yield (
            f"mean log-probability gap of sampler and trainer, {net.dtype}",
            sums["loss"] / sums["trained"],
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


def main(settings: Settings) -> None:
    failed = False
    for name, error, limit in checks(settings):
        failed |= not error <= limit
        print(f"{'ok  ' if error <= limit else 'FAIL'}  {name}: {error:.2g} (at most {limit:g})", flush=True)
    if failed:
        sys.exit(1)
