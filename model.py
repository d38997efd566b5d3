"""A Llama-family transformer.

Where it departs from the textbook:
- There is no batch axis. The input is a flat list of tokens with their positions, and the caller
  supplies `attend`, which knows who may see whom (engine/prefix.py).
- Q, K and V are one matrix, and so are gate and up. They are split again on saving.
- Trained weights are fp32 and are cast to the compute dtype at use, so small steps are not lost.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig

# (layer, queries [N, heads, D], keys then values [N, 2 * kv_heads, D]) -> [N, heads * D]
Attend = Callable[[int, Tensor, Tensor], Tensor]
Config = Any  # a transformers config, whose fields vary with the family
LORA_SCALE = 2  # alpha / rank


def whole(weight: Tensor) -> Tensor:
    """A weight's value, gathered from all processes if it is sharded."""
    return (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).detach()


class Linear(nn.Linear):
    packed: Tensor | None = None  # the weight in oneDNN's layout; see `Transformer.snapshot`
    adapted = False  # whether it has the low-rank matrices `down` and `up`, and they are in use; see engine/lora.py
    down: Tensor
    up: Tensor

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if self.packed is not None:
            y = torch.ops.mkldnn._linear_pointwise(x, self.packed, bias, "none", [], "")
        else:
            y = F.linear(x, self.weight.to(x.dtype), bias)
        if self.adapted:  # never merged into the weight, where bf16 would round most of it away
            y = torch.addmm(y, F.linear(x, self.down.to(x.dtype)), self.up.to(x.dtype).T, alpha=LORA_SCALE)
        return y

    def adapt(self, down: Tensor, up: Tensor) -> None:
        self.down, self.up, self.adapted = nn.Parameter(down), nn.Parameter(up), True


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Layer(nn.Module):
    """Attention, then a gated MLP. Attributes carry Hugging Face's names where there is one."""

    def __init__(self, c: Config, index: int) -> None:
        super().__init__()
        self.index, self.heads, self.kv_heads = index, c.num_attention_heads, c.num_key_value_heads
        width, size, eps = c.hidden_size, head_size(c), c.rms_norm_eps
        bias, mlp_bias = getattr(c, "attention_bias", False), getattr(c, "mlp_bias", False)
        self.input_layernorm = Norm(width, eps)
        self.qkv_proj = Linear(width, (self.heads + 2 * self.kv_heads) * size, bias or c.model_type == "qwen2")
        self.q_norm = Norm(size, eps) if c.model_type == "qwen3" else nn.Identity()
        self.k_norm = Norm(size, eps) if c.model_type == "qwen3" else nn.Identity()
        self.o_proj = Linear(self.heads * size, width, bias)
        self.post_attention_layernorm = Norm(width, eps)
        self.gate_up_proj = Linear(width, 2 * c.intermediate_size, mlp_bias)
        self.down_proj = Linear(c.intermediate_size, width, mlp_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend, wanted: Tensor | None) -> Tensor:
        qkv = self.qkv_proj(self.input_layernorm(x)).unflatten(1, (self.heads + 2 * self.kv_heads, -1))
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)  # [N, heads, D]
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        seen = attend(self.index, q, torch.cat([k, v], 1))
        if wanted is not None:  # the other tokens were needed only for their keys and values
            x, seen = x.index_select(0, wanted), seen.index_select(0, wanted)
        x = x + self.o_proj(seen)
        gate, up = self.gate_up_proj(self.post_attention_layernorm(x)).chunk(2, 1)
        return x + self.down_proj(F.silu(gate) * up)


def head_size(c: Config) -> int:
    return getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE. The first half of `sin` is negated already."""
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([second, first], -1), sin)


def rope_frequencies(c: Config) -> Tensor:
    rope, size = c.rope_parameters, head_size(c)
    frequency = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2, device="cpu").float() / size)
    if rope["rope_type"] == "llama3":  # slow the long waves, keep the short ones, blend between
        waves = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
        keep = ((waves - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequency = frequency * (keep + (1 - keep) / rope["factor"])
    return frequency


class Transformer(nn.Module):
    def __init__(self, config: Config, vocab: int, device: torch.device, dtype: torch.dtype) -> None:
        """An empty shell, for `fill`. `vocab` is the tokenizer's size, which the head may exceed."""
        super().__init__()
        self.config, self.vocab, self.device, self.dtype = config, vocab, device, dtype
        self.step: int | None = None  # of training, if the weights were read from a run
        self.recompute = False  # activation checkpointing
        self.frozen = 0  # how many of the lowest layers are not trained
        self.frequencies = rope_frequencies(config).to(device)
        with torch.device("meta"):
            self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.hidden_size), False)
            self.layers = nn.ModuleList(Layer(config, i) for i in range(config.num_hidden_layers))
            self.norm = Norm(config.hidden_size, config.rms_norm_eps)
            self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def lower(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[N] tokens at [N] positions -> [N, width], by the embedding and any frozen layers."""
        x = self.rows(self.embed_tokens.weight, tokens)
        return self.through(list(self.layers)[: self.frozen], x, positions, attend, None) if self.frozen else x

    def upper(self, x: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None) -> Tensor:
        """From there to the final hidden states, of all the rows or of the `wanted` ones."""
        return self.norm(self.through(list(self.layers)[self.frozen :], x, positions, attend, wanted))

    def through(
        self, layers: list[nn.Module], x: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None
    ) -> Tensor:
        angles = positions[:, None, None] * self.frequencies  # [N, 1, D / 2]
        cos = torch.cat([angles.cos(), angles.cos()], -1).to(self.dtype)
        sin = torch.cat([-angles.sin(), angles.sin()], -1).to(self.dtype)
        for layer in layers:
            inputs = (x, cos, sin, attend, wanted if layer is layers[-1] else None)
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(layer, *inputs, use_reentrant=False)
            else:
                x = layer(*inputs)
        return x

    def freeze(self, share: float) -> None:
        """Leave this share of the layers untrained, from the bottom up, and with them the embedding and the head."""
        self.frozen = int(share * len(self.layers))
        if self.frozen:
            for part in (self.embed_tokens, *self.layers[: self.frozen], self.lm_head):
                part.requires_grad_(False)

    def logits(self, hidden: Tensor, legal: Tensor | None = None) -> Tensor:
        """fp32 logits over the tokenizer's ids, or over `legal` [N, choices] alone, padded with -1."""
        if legal is None:
            return self.lm_head(hidden)[:, : self.vocab].float()
        rows = self.rows(self.lm_head.weight, legal.clamp(min=0))
        return (rows.float() * hidden.float()[:, None]).sum(-1).masked_fill(legal < 0, -math.inf)

    def rows(self, table: Tensor, ids: Tensor) -> Tensor:
        """Once the table has a gradient, add to just these rows of it, and not a whole table of zeros."""
        sparse = table.grad is not None and self.device.type == "cpu"
        return F.embedding(ids, table, sparse=sparse).to(self.dtype)

    def fill(self, value: Callable[[str], Tensor]) -> "Transformer":
        """Give every parameter the value of its name."""
        self.load_state_dict({name: value(name) for name, _ in self.named_parameters()}, strict=False, assign=True)
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        return self

    def snapshot(self, last: "Transformer | None" = None) -> "Transformer":
        """A copy for inference, in the compute dtype, that later updates do not touch.

        It shares the frozen layers of the `last` such copy, if one is given.
        """

        def fixed(name: str) -> Tensor:
            weight = self.get_parameter(name)
            return whole(weight).to(self.dtype, copy=weight.requires_grad)

        copy = Transformer(self.config, self.vocab, self.device, self.dtype).fill(fixed)
        for name, module in self.named_modules():
            if isinstance(module, Linear) and module.adapted:
                copy.get_submodule(name).adapt(fixed(f"{name}.down"), fixed(f"{name}.up"))  # type: ignore[operator]
        copy.requires_grad_(False)
        copy.frozen = self.frozen
        if last and self.frozen:
            copy.layers, copy.lm_head = last.layers[: self.frozen] + copy.layers[self.frozen :], last.lm_head
        # oneDNN lays a weight out anew on each call, which for a few rows costs more than the product.
        if self.device.type == "cpu" and packable(self.dtype):
            for module in copy.modules():
                if isinstance(module, Linear) and module.in_features >= 256 and module.packed is None:
                    module.packed = torch.ops.mkldnn._reorder_linear_weight(module.weight, 64)
                    if module is not copy.lm_head:
                        del module.weight
        return copy


def packable(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def tiny(
    vocab: int, eos: int, seed: int, device: torch.device, dtype: torch.dtype, layers: int = 2, width: int = 64
) -> Transformer:
    """A model from scratch."""
    config: Config = LlamaConfig.from_dict(
        {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers, "num_attention_heads": 4}
        | {"vocab_size": vocab, "max_position_embeddings": 8192, "bos_token_id": None, "eos_token_id": eos}
        | {"architectures": ["LlamaForCausalLM"], "dtype": "float32", "from_scratch": True}
    )
    model, generator = Transformer(config, vocab, device, dtype), torch.Generator().manual_seed(seed)

    def initial(name: str) -> Tensor:
        shape = model.get_parameter(name).shape
        return torch.ones(shape) if len(shape) == 1 else torch.randn(shape, generator=generator) * (0.4 / width**0.5)

    return model.fill(initial)
