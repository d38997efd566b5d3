"""Models with random weights in the shapes of real ones, made with no network."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from nanomage import prompts
from nanomage.engine import chat
from nanomage.runner import loading
from nanomage.runner.game_check import sample_texts

FIELDS = ("model_type", "vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size")
FIELDS += ("num_attention_heads", "num_key_value_heads", "head_dim")  # type: ignore[assignment]
SHAPES = {
    "toy": ("qwen3", 1024, 2, 96, 128, 4, 2, 16),
    "SmolLM2-135M": ("llama", 49152, 30, 576, 1536, 9, 3, 64),
    "Qwen3-0.6B": ("qwen3", 151936, 28, 1024, 3072, 16, 8, 128),
    "Qwen3-4B": ("qwen3", 151936, 36, 2560, 9728, 32, 8, 128),
}


def poker_tokenizer(size: int) -> Any:
    """The tiny model's, in which each of poker's words is a token, filled up with made-up words."""
    words = chat.tiny([*sample_texts(loading.by_name("poker")), *prompts.WORDS], thinking=False).tokenizer
    spec = json.loads(words.backend_tokenizer.to_str())
    spec["model"]["vocab"] |= {f"Ġword{i}": i for i in range(len(words), size)}
    filled = Tokenizer.from_str(json.dumps(spec))
    return PreTrainedTokenizerFast(tokenizer_object=filled, eos_token="<|end|>", chat_template=chat.TINY_TEMPLATE)


def save_random(config: Any, tokenizer: Any, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    torch.cuda.empty_cache()


def save_shape(name: str, folder: Path) -> None:
    shape: dict[str, Any] = dict(zip(FIELDS, SHAPES[name], strict=True))
    tokenizer = poker_tokenizer(shape["vocab_size"])
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(**shape, **ends, tie_word_embeddings=True, max_position_embeddings=32768)
    save_random(config, tokenizer, folder)
