"""Our side of each row: real training steps, and the sampler that they use."""

import random
from dataclasses import replace
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from harness import Job, now, serve, time_generation

from nanomage import train
from nanomage.engine import backward
from nanomage.engine.generate import Request, Sampler, Sampling
from nanomage.model import Transformer
from nanomage.runner import agent as agents
from nanomage.runner import flags, loading, metrics

POKER = loading.by_name("poker")
STEPS: dict[str, dict[str, Any]] = {
    "step-short": {},
    "step-long": {"style": "think", "memory": "both", "episodes": 2, "groups": 2, "group_size": 8, "entropy": 0.001},
}
TOY = {"groups": 2, "group_size": 2, "reply_tokens": 8}


def describe(net: Transformer) -> Job:
    return {
        "device": net.device.type,
        "dtype": str(net.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
    }


def matmul_rate(net: Transformer) -> float:
    """The machine's best rate on a large square product, in operations per second."""
    n = 2048 if net.device.type == "cpu" else 8192
    a, seconds = torch.randn(n, n, device=net.device).to(net.dtype), []
    for _ in range(10):
        start = now()
        a @ a
        seconds.append(now() - start)
    return 2 * n**3 / min(seconds)


def steps(job: Job) -> Job:
    args = flags.for_new_run({"model": job["model"]} | STEPS[job["row"]] | (TOY if job["toy"] else {})).settings
    agent = agents.load(args.run.model, POKER, args, training=True)
    net, learner = agent.model, agents.make_learner(agent, args)
    played, lay_out = [], backward.lay_out
    work: list[int] = []  # per step, the weights that its update multiplied by, summed over its tokens
    layers = sum(p.numel() for p in net.layers[net.frozen :].parameters())
    late = sum(p.numel() for name, p in net.layers[-1].named_parameters() if "qkv" not in name)  # only at targets
    head = net.vocab * net.config.hidden_size

    def recording_step(*inputs: Any) -> agents.Step:
        groups, figures = train.train_step(*inputs)
        metas = [meta for group in groups for meta in group]
        played.append([[(t.prompt, t.reply.ids, bool(t.choices)) for t in meta.turns] for meta in metas])
        return groups, figures

    def recording_lay_out(*inputs: Any) -> Any:
        tree, spans, chunks = lay_out(*inputs)
        work[-1] += (layers - late) * len(tree)
        work[-1] += sum((late + head * (chunk.legal is None)) * len(chunk.nodes) for chunk in chunks)
        return tree, spans, chunks

    # An untrained model hardly explores, which makes its tree small. Leave those steps out of the timing.
    warm_up = [args] * 3 if args.play.style == "choose" else [args.but(reply_tokens=8)]
    rows = []
    with patch.object(backward, "lay_out", recording_lay_out):
        for step, learner.settings in enumerate(warm_up + [args] * job["repeats"]):
            work.append(0)
            rows.append(metrics.measured(recording_step)(learner, POKER, step)[0])
    del rows[: len(warm_up)], played[: len(warm_up)], work[: len(warm_up)]

    # Forward and backward take 6 operations per weight and token. Attention is not counted.
    rate = matmul_rate(net)
    shares = [6 * n / (row["seconds"] - row["rollout_seconds"]) / rate for row, n in zip(rows, work, strict=True)]
    return {
        "seconds": [row["seconds"] for row in rows],
        "rollout_seconds": [row["rollout_seconds"] for row in rows],
        "tokens": [row["rollout_tokens"] + row["update_tokens"] for row in rows],
        "update_share_of_matmul_rate": shares,
        "matmul_gflops": rate / 1e9,
        "work": describe(net) | {"steps": played, "group_size": args.tasks.group_size, "frozen": net.frozen},
    }


def generation(job: Job) -> Job:
    args = flags.for_new_run({"model": job["model"]}).settings
    net, rng = agents.load(args.run.model, POKER, args).model, random.Random(0)
    group = 8 if job["row"] == "generate" else 1
    rows, prompt, longest = (16, 48, 8) if job["toy"] else (64, 512, 256)
    distinct = [rng.choices(range(net.vocab // 10, net.vocab), k=prompt) for _ in range(rows // group)]
    work = {
        "prompts": [p for p in distinct for _ in range(group)],
        "lengths": [rng.randint(longest // 8, longest) for _ in range(rows)],
    }
    computed = []

    def generate(prompts: list[list[int]], lengths: list[int]) -> list[int]:
        sampler = Sampler(net, Sampling(), args.hardware.cache_tokens)
        replies = sampler([Request(tuple(p), i, n) for i, (p, n) in enumerate(zip(prompts, lengths, strict=True))])
        computed.append(sampler.cache.computed)
        return [len(reply.ids) for reply in replies]

    seconds = time_generation(generate, job | work)
    return {"seconds": seconds, "tokens": computed[-1], "work": describe(net) | work | {"group_size": group}}


def scaling(job: Job) -> Job:
    """A small step, then ten times its batch, its episodes and its rules. No tokens are shared by luck."""
    base = {"model": job["model"], "groups": 2, "group_size": 4, "episodes": 2, "memory_size": 20, "lr": 0.0}
    base |= {"memory": "both", "quote": False, "reflection_tokens": 8, "unaided": 0.0, "minibatch": 400}
    agent = agents.load(job["model"], POKER, flags.for_new_run(base).settings, training=True)
    learner = agents.make_learner(agent, flags.for_new_run(base).settings)
    rows: list[Job] = []
    for name, change, rules in [
        ("base", {}, 1),
        ("batch", {"groups": 20}, 1),
        ("episodes", {"episodes": 20}, 1),
        ("prompt", {}, 10),
    ]:
        learner.settings = flags.for_new_run(base | change).settings
        game = replace(POKER, RULES=" ".join([POKER.RULES] * rules))
        runs = [metrics.measured(train.train_step)(learner, game, 0)[0] for _ in range(job["repeats"] + (not rows))]
        seconds = median(run["seconds"] for run in runs[-job["repeats"] :])
        row = {"name": f"scaling-{name}", "peer": None, "peer_seconds": None, "ours_seconds": seconds}
        rows.append(
            row
            | {"ours_tokens": runs[0]["rollout_tokens"] + runs[0]["update_tokens"], "row_tokens": runs[0]["row_tokens"]}
        )
    return {"rows": rows}


if __name__ == "__main__":
    serve(lambda job: {"step": steps, "generate": generation, "scaling": scaling}[job["row"].split("-")[0]](job))
