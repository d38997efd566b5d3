"""TRL's GRPOTrainer on the meta-episodes that ours played, through `rollout_func`.

It generates every turn and then trains on the recorded tokens, so both sides do the same work, and
it pays nothing for the game. For as long as prompts only grow, it keeps one static cache across turns
and trains them as one packed row. It freezes the layers that we do.
"""

import random
import tempfile
from statistics import median
from typing import Any

import torch
from datasets import Dataset
from harness import Job, count_tokens, now, serve
from peer_transformers import load, prefill
from transformers import AutoTokenizer, StaticCache, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from nanomage.engine.prefix import shared_length

Turn = tuple[list[int], list[int], bool]  # prompt, reply, and whether the reply was a choice
TOKENS_PER_PASS = {"cpu": 1536, "mps": 4096, "cuda": 8192}


def left_padded(rows: list[list[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    width = max(map(len, rows))
    ids = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=device)
    return ids.clamp(min=0), (ids >= 0).long()


def common_start(prompts: list[list[int]]) -> list[int]:
    """What all the prompts begin with, less the one token that `generate` needs to be new."""
    return prompts[0][: shared_length(tuple(min(prompts)), tuple(max(prompts))) - 1]


def play(model: Any, runs: list[list[Turn]]) -> None:
    """A row for each run, on one cache. Choices go first and reflections together, as ours do."""
    shared = common_start([turns[0][0] for turns in runs])
    seen, todo, rounds = [len(shared)] * len(runs), [list(turns) for turns in runs], []
    while any(todo):
        choice = any(turns and turns[0][2] for turns in todo)
        batch = [turns.pop(0) if turns and turns[0][2] == choice else ([], [], choice) for turns in todo]
        new = [prompt[n:] for (prompt, _, _), n in zip(batch, seen, strict=True)]  # a row that waits is fed padding
        rounds.append((*left_padded(new, model.device), [len(reply) for _, reply, _ in batch]))
        seen = [len(prompt) + len(reply) - 1 if reply else n for (prompt, reply, _), n in zip(batch, seen, strict=True)]

    size = len(shared) + sum(new.shape[1] + max(lengths) for new, _, lengths in rounds)
    cache = StaticCache(config=model.config, max_cache_len=size)
    prefill(model, cache, [shared], len(runs))
    ids, mask = left_padded([shared] * len(runs), model.device)
    for new_ids, new_mask, lengths in rounds:
        ids, mask = torch.cat([ids, new_ids], 1), torch.cat([mask, new_mask], 1)
        ids = model.generate(ids, attention_mask=mask, cache=cache, max_new_tokens=max(lengths))[:, :-1]
        kept = torch.arange(1, max(lengths)) < torch.tensor(lengths)[:, None]
        mask = torch.cat([mask, kept.to(mask)], 1)


def growing(turns: list[Turn]) -> list[list[Turn]]:
    """A meta-episode's turns, in runs where each prompt goes on from the reply before."""
    runs: list[list[Turn]] = []
    so_far: list[int] = []
    for turn in turns:
        if not runs or turn[0][: len(so_far)] != so_far:
            runs.append([])
        runs[-1].append(turn)
        so_far = turn[0] + turn[1]
    return runs


def as_row(turns: list[Turn]) -> tuple[list[int], list[int], list[int]]:
    """A prompt, a completion that holds all the turns, and the mask of the model's own tokens."""
    whole, start = turns[-1][0] + turns[-1][1], len(turns[0][0])
    own = {len(prompt) + i for prompt, reply, _ in turns for i in range(len(reply))}
    return whole[:start], whole[start:], [int(i in own) for i in range(start, len(whole))]


def measure(job: Job) -> Job:
    model, sampler = load(job, "float32"), load(job)  # fp32 master weights, and a fast copy to generate with
    if job["frozen"]:
        for part in (model.model.embed_tokens, *model.model.layers[: job["frozen"]], model.lm_head):
            part.requires_grad_(False)
    counts: list[int] = []
    for each in (model, sampler):
        count_tokens(each.get_input_embeddings(), counts)
    warm_up = [[(prompt, reply[:4], choice) for prompt, reply, choice in turns[:1]] for turns in job["steps"][0][:4]]
    rollouts, seconds, tokens = [], [], []

    def one_step(metas: list[list[Turn]]) -> None:
        by_meta = [growing(turns) for turns in metas]
        rows = [as_row(run) for runs in by_meta for run in runs]
        size = max(2, TOKENS_PER_PASS[job["device"]] * len(rows) // sum(len(p) + len(c) for p, c, _ in rows) // 2 * 2)
        size = min(size, len(rows) // 2 * 2)
        rows = rows[: len(rows) // size * size]  # TRL needs whole batches, so it is spared the odd rows

        def rollout_func(_prompts: list[str], _trainer: Any) -> Job:
            start = now()
            sampler.load_state_dict(model.state_dict())
            with torch.inference_mode():
                for n in range(max(map(len, by_meta))):
                    play(sampler, [runs[n] for runs in by_meta if n < len(runs)])
            rollouts.append(now() - start)
            prompts, completions, masks = map(list, zip(*rows, strict=True))
            return {"prompt_ids": prompts, "completion_ids": completions, "env_mask": masks, "logprobs": None}

        class Clock(TrainerCallback):
            def on_step_begin(self, *_: Any, **__: Any) -> None:
                counts.clear()
                self.start = now()

            def on_step_end(self, *_: Any, **__: Any) -> None:
                seconds.append(now() - self.start)
                tokens.append(sum(counts))

        with tempfile.TemporaryDirectory() as folder:
            config = GRPOConfig(
                folder,
                max_steps=1,
                per_device_train_batch_size=size,
                gradient_accumulation_steps=len(rows) // size,
                num_generations=2,
                bf16=job["dtype"] == "bfloat16",
                use_cpu=job["device"] == "cpu",
                activation_checkpointing=model.num_parameters() > 1e9,
                beta=0.0,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            GRPOTrainer(
                model,
                reward_funcs=lambda completions, **_: [random.random() for _ in completions],
                args=config,
                train_dataset=Dataset.from_dict({"prompt": ["poker"] * len(rows)}),
                processing_class=AutoTokenizer.from_pretrained(job["model"]),
                rollout_func=rollout_func,
                callbacks=[Clock()],
                optimizers=(optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)),
            ).train()

    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    for metas in [warm_up, *job["steps"]]:
        if sum(seconds[1:]) < job["seconds_each"]:
            one_step(metas)
    return {"seconds": seconds[1:], "rollout_seconds": median(rollouts[1:]), "tokens": median(tokens[1:])}


if __name__ == "__main__":
    serve(measure)
