"""The parts of gpu.py. Each takes a job and returns its figures, or raises."""

import io
import json
import random
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import run
import torch
from harness import Job, now, serve
from ours import POKER, matmul_rate

from nanomage import train
from nanomage.engine import generate
from nanomage.engine.generate import Request, Sampler, Sampling
from nanomage.eval import evaluate
from nanomage.model import head_size
from nanomage.runner import agent as agents
from nanomage.runner import flags, metrics

THINK = {"style": "think", "reply_tokens": 16, "eval_tasks": 8, "episodes": 2}
RUNS: dict[str, dict[str, Any]] = {
    "tiny": {"model": "tiny", "steps": 70},
    "default": {"steps": 8},
    "lora": THINK | {"lora": 16, "kl": 0.1, "steps": 2},
    "learners": {"learners": 2, "select_every": 1, "join": ["self"], "snapshot_every": 1, "steps": 2},
    "rehearse": THINK | {"rehearse": 1, "steps": 2},
}
TOY = {"groups": 2, "group_size": 2, "episodes": 2, "pop_size": 2, "eval_tasks": 4}


def whole_run(job: Job) -> Job:
    """Train for all steps but one, resume for the last, and evaluate what was saved."""
    given = {"model": job["model"]} | RUNS[job["row"]] | (TOY | {"steps": 2} if job["toy"] else {})
    folder = Path(job["folder"])
    with redirect_stdout(io.StringIO()):
        train.train(**given | {"steps": given["steps"] - 1, "out": folder})
        train.train(resume=folder, steps=given["steps"])
        report = evaluate(run=folder)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert report["step"] == len(rows) == given["steps"]
    assert not any(row.get("skipped_updates") for row in rows), "a gradient was not finite"
    return {"last_episode": report["reward_by_episode"][-1], "step_seconds": median(row["seconds"] for row in rows)}


def paper(job: Job) -> Job:
    """A random model never ends a reply or gives a valid one, so it plays every turn to its limit. That is lowered."""
    given = {"model": job["model"], "preset": "paper", "lora": 16, "reply_tokens": 128}
    settings = flags.for_new_run(given | (TOY | {"reply_tokens": 4} if job["toy"] else {})).settings
    learner = agents.make_learner(agents.load(job["model"], POKER, settings, training=True), settings)
    row = metrics.measured(train.train_step)(learner, POKER, 0)[0]
    return {name: row[name] for name in ("seconds", "rollout_seconds", "rollout_tokens", "update_tokens")} | {
        "matmul_gflops": matmul_rate(learner.agent.model) / 1e9
    }


def bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second, in a large copy."""
    source, seconds = torch.rand(2**28 if device.type == "cuda" else 2**24, device=device), []
    target = torch.empty_like(source)
    for _ in range(10):
        start = now()
        target.copy_(source)
        seconds.append(now() - start)
    return 2 * source.nbytes / min(seconds)


def decode(job: Job) -> Job:
    """One burst after 512-token prompts. A step must read the weights once, and each distinct key and value once."""
    settings = flags.for_new_run({"model": job["model"]}).settings
    net, rng = agents.load(job["model"], POKER, settings).model, random.Random(0)
    steps, rate, c = generate.BURST[net.device.type], bandwidth(net.device), net.config
    per_token = 2 * c.num_hidden_layers * c.num_key_value_heads * head_size(c)
    recording: list[float] = []
    decoding: list[float] = []

    def timed(function: Callable, seconds: list[float]) -> Callable:
        def call(*inputs: Any) -> Any:
            start, result = now(), function(*inputs)
            seconds.append(now() - start)
            return result

        return call

    figures: Job = {"bandwidth_gb": rate / 1e9}
    for prompts, group in [(1, 1), (8, 8), (64, 1)]:
        distinct = [tuple(rng.choices(range(net.vocab), k=512)) for _ in range(prompts)]
        requests = [Request(prompt, seed, steps) for prompt in distinct for seed in range(group)]
        with (
            patch.object(generate, "recorded", timed(generate.recorded, recording)),
            patch.object(Sampler, "decode", timed(Sampler.decode, decoding)),
        ):
            for _ in range(2):  # the first warms up
                Sampler(net, Sampling(), settings.hardware.cache_tokens)(requests)
        step = (decoding[-1] - recording[-1]) / (steps - 1)
        numbers = sum(p.numel() for p in net.parameters()) + per_token * (prompts * 512 + len(requests) * steps / 2)
        figures[f"{prompts} prompts, {group} replies each"] = {
            "step_ms": 1e3 * step,
            "share_of_bandwidth": numbers * net.dtype.itemsize / step / rate,
            "capture_ms": 1e3 * (recording[-1] - step),
        }
    return figures


def beside_transformers(job: Job) -> Job:
    [row] = run.compare(job["row"], run.Options(model=job["model"], repeats=1 if job["toy"] else 3, toy=job["toy"]))
    return row


PARTS = dict.fromkeys(RUNS, whole_run) | {"paper": paper, "decode": decode}
PARTS |= dict.fromkeys(["generate", "generate-unshared"], beside_transformers)

if __name__ == "__main__":
    serve(lambda job: PARTS[job["row"]](job))
