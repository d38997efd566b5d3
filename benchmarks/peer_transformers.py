"""transformers' two ways to generate, each set up to share a prompt as its documentation shows."""

import math
from typing import Any

import torch
from harness import Job, count_tokens, now, serve, time_generation
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, DynamicCache, GenerationConfig, StaticCache

import hardware


def load(job: Job, dtype: str | None = None, **options: Any) -> Any:
    hardware.pick(job["device"], "auto")  # the same allocator settings as ours
    torch.set_num_threads(job["threads"])
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype or job["dtype"], **options)
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=0, pad_token_id=0
    )  # no end token: lengths are given
    return model.to(job["device"])


def prefilled(model: Any, prefixes: list[list[int]], copies: int) -> Any:
    """A cache in which each prefix was computed once, and is then repeated for its rows."""
    cache = DynamicCache(config=model.config)
    model.model(torch.tensor(prefixes, device=model.device), cache=cache)
    cache.batch_repeat_interleave(copies)
    return cache


def measure(job: Job) -> Job:
    model, group = load(job), job["group_size"]
    counts: list[int] = []
    count_tokens(model.get_input_embeddings(), counts)

    @torch.inference_mode()
    def generate(prompts: list[list[int]], lengths: list[int]) -> list[int]:
        """It cannot retire a row, so all run as long as the longest."""
        counts.clear()
        ids = torch.tensor(prompts, device=model.device)
        # A static cache decodes over twice as fast as the default one, and faster than eager attention.
        cache = StaticCache(config=model.config, max_cache_len=ids.shape[1] + max(lengths))
        if group > 1:
            for i, layer in enumerate(prefilled(model, [prompt[:-1] for prompt in prompts[::group]], group).layers):
                cache.update(layer.keys, layer.values, i)
        out = model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=max(lengths))
        return [min(n, out.shape[1] - ids.shape[1]) for n in lengths]

    def generate_batch(prompts: list[list[int]], lengths: list[int]) -> list[int]:
        """Through its manager, which takes a limit per request."""
        counts.clear()
        # Its attention has one mask over a whole batch unless there is FlashAttention, so small batches are faster.
        small = (
            {"max_batch_tokens": 256, "max_requests_per_batch": 16, "num_blocks": 256} if job["device"] == "cpu" else {}
        )
        config = ContinuousBatchingConfig(**small)
        with model.continuous_batching_context_manager(
            model.generation_config, continuous_batching_config=config
        ) as manager:
            ids = [
                manager.add_request(p, max_new_tokens=n, eos_token_id=-1) for p, n in zip(prompts, lengths, strict=True)
            ]
            written: dict[str, int] = {}
            deadline = now() + job["patience"]
            while len(written) < len(ids):
                if now() > deadline:
                    for request in ids:
                        manager.cancel_request(request)
                    return []
                result = manager.get_result(timeout=1)
                assert result or manager.is_running()
                if result and result.is_finished():
                    written[result.request_id] = len(result.generated_tokens)
        return [written[request] for request in ids]

    seconds = time_generation(generate if job["method"] == "generate" else generate_batch, job)
    return {
        "method": job["method"],
        "seconds": seconds,
        "tokens": sum(counts),
        "finished": max(seconds) < job.get("patience", math.inf),
    }


if __name__ == "__main__":
    serve(measure)
