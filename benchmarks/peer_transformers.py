"""transformers' two ways to generate, each set up to share a prompt as its documentation shows."""

import itertools
import math
import time
from typing import Any

import torch
from harness import Job, count_tokens, serve, time_generation
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, DynamicCache, GenerationConfig, StaticCache

from nanomage.engine import hardware


def load(job: Job, dtype: str | None = None, **options: Any) -> Any:
    hardware.pick(job["device"], "auto")  # the same allocator settings as ours
    torch.set_num_threads(job["threads"])
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype or job["dtype"], **options)
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=0, pad_token_id=0
    )  # no end token: lengths are given
    return model.to(job["device"])


def prefill(model: Any, cache: Any, prefixes: list[list[int]], copies: int) -> None:
    """Compute each prefix once, and repeat it in a static cache for its rows."""
    once = DynamicCache(config=model.config)
    model.model(torch.tensor(prefixes, device=model.device), cache=once)
    once.batch_repeat_interleave(copies)
    for i, layer in enumerate(once.layers):
        cache.update(layer.keys, layer.values, i)


def measure(job: Job) -> Job:
    model, group = load(job), job["group_size"]
    counts: list[int] = []
    if job["device"] != "cuda":  # there the hook would make transformers compile its step again and again
        count_tokens(model.get_input_embeddings(), counts)

    # A static cache decodes over twice as fast as the default one. On a GPU transformers then compiles the step.
    cache = StaticCache(config=model.config, max_cache_len=len(job["prompts"][0]) + max(job["lengths"]))

    @torch.inference_mode()
    def generate(prompts: list[list[int]], lengths: list[int]) -> list[int]:
        """It cannot retire a row, so all run as long as the longest."""
        counts.clear()
        ids = torch.tensor(prompts, device=model.device)
        cache.reset()
        if group > 1:
            prefill(model, cache, [prompt[:-1] for prompt in prompts[::group]], group)
        out = model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=max(lengths))
        return [min(n, out.shape[1] - ids.shape[1]) for n in lengths]

    def generate_batch(prompts: list[list[int]], lengths: list[int]) -> list[int]:
        """Through one manager, which takes a limit per request. It remembers prompts, so each run shifts them."""
        counts.clear()
        shift = next(runs)
        ids = [
            manager.add_request([token - shift for token in prompt], max_new_tokens=n, eos_token_id=-1)
            for prompt, n in zip(prompts, lengths, strict=True)
        ]
        written: dict[str, int] = {}
        deadline = time.perf_counter() + job["patience"] if shift else math.inf  # the warm-up may take its time
        while len(written) < len(ids):
            if time.perf_counter() > deadline:
                for request in ids:
                    manager.cancel_request(request)
                return []
            result = manager.get_result(timeout=0.1)
            assert result or manager.is_running()
            if result and result.is_finished():
                written[result.request_id] = len(result.generated_tokens)
        return [written[request] for request in ids]

    if job["method"] == "generate":
        seconds = time_generation(generate, job)
    else:
        # Its attention has one mask over a whole batch unless there is FlashAttention, so small batches are faster.
        small = {"max_batch_tokens": 256, "max_requests_per_batch": 16, "num_blocks": 256}
        config, runs = ContinuousBatchingConfig(**small if job["device"] == "cpu" else {}), itertools.count()
        with model.continuous_batching_context_manager(
            model.generation_config, continuous_batching_config=config
        ) as manager:
            seconds = time_generation(generate_batch, job)
    return {
        "method": job["method"],
        "seconds": seconds,
        "tokens": sum(counts) or None,
        "finished": min(seconds) < job.get("patience", math.inf),
    }


if __name__ == "__main__":
    serve(measure)
