"""How well a saved model plays with plain greedy `generate`: `python benchmarks/unaided.py MODEL TRANSCRIPTS`.

TRANSCRIPTS is from `eval.py --transcripts`. Each turn counts by the chance of its meta-episode.
"""

import json
import sys
from collections import Counter
from functools import cache
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

folder, transcripts = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@cache
def written(prompt: str, tokens: int) -> str:
    inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=False)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])


right: Counter = Counter()
total: Counter = Counter()
for meta in map(json.loads, Path(transcripts).read_text().splitlines()):
    for turn in meta["turns"]:
        if turn["kind"] == "action":
            good = written(turn["prompt"], len(turn["reply_ids"])) == turn["reply"]
        else:
            line, ended, _ = written(turn["prompt"], 20).partition("\n")
            good = bool(ended and line.strip()) and line in meta["logs"][turn["episode"]]
        right[turn["kind"]] += good * meta["weight"]
        total[turn["kind"]] += meta["weight"]
print(f"same move {right['action'] / total['action']:.1%}; true quote {right['reflection'] / total['reflection']:.1%}")
