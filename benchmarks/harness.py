"""What every side shares. It needs only torch, since vLLM runs it in another environment."""

import json
import resource
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Job = dict[str, Any]


if "vllm" not in Path(sys.argv[0]).name:  # which has an environment of its own
    runpy.run_path(str(Path(__file__).resolve().parent.parent / "__main__.py"))  # makes this checkout the package


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def time_generation(generate: Callable[[list[list[int]], list[int]], list[int]], job: Job) -> list[float]:
    """Warm up on short inputs, then time whole runs. `generate` returns its replies' lengths."""
    generate([prompt[:32] for prompt in job["prompts"]], [4] * len(job["prompts"]))
    if torch.cuda.is_available():  # graphs and compiled code belong to a shape, and a whole run is quick
        generate(job["prompts"], job["lengths"])
    seconds: list[float] = []
    while len(seconds) < job["repeats"] and sum(seconds) < job["seconds_each"]:
        start = now()
        lengths = generate(job["prompts"], job["lengths"])
        seconds.append(now() - start)
        if not lengths:  # it gave up, having lost already
            break
        assert lengths == job["lengths"], "every side must write the same number of tokens"
    return seconds


def count_tokens(embedding: torch.nn.Module, counts: list[int]) -> None:
    """Note how many tokens, padding included, each forward pass takes."""
    embedding.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))


def serve(measure: Callable[[Job], Job]) -> None:
    """Replace the job in the file that the command line names with its result."""
    file = Path(sys.argv[1])
    result = measure(json.loads(file.read_text()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak
    file.write_text(json.dumps(result | {"peak_gb": peak / 1e9}))
