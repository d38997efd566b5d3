"""Low-rank adapters: train a few small matrices, and leave the base frozen in the compute dtype.

Q, K and V are one matrix here, so they share one down-projection, as do gate and up. peft sees
that as separate adapters whose down-projections happen to be equal.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from model import Linear, Transformer, stored_as, whole

SCALE = 2  # alpha / rank


class Adapted(Linear):
    enabled = True

    def __init__(self, base: Linear, rank: int, generator: torch.Generator) -> None:
        super().__init__(base.in_features, base.out_features, device="meta")
        self.weight, self.bias = base.weight, base.bias
        self.down = nn.Parameter(torch.randn(rank, base.in_features, generator=generator) / base.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return (
            torch.addmm(y, F.linear(x, self.down.to(x.dtype)), self.up.to(x.dtype).T, alpha=SCALE)
            if self.enabled
            else y
        )

    def merged(self) -> Tensor:
        return torch.addmm(whole(self.weight).float(), whole(self.up), whole(self.down), alpha=SCALE)


def attach(model: Transformer, rank: int, seed: int) -> None:
    model.requires_grad_(False).to(model.dtype)
    generator = torch.Generator().manual_seed(seed)
    for layer in model.layers:
        for name, module in list(layer.named_children()):
            if isinstance(module, Linear):
                setattr(layer, name, Adapted(module, rank, generator))


def adapters(model: Transformer) -> dict[str, Adapted]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Adapted)}


@contextmanager
def base(model: Transformer) -> Iterator[Transformer]:
    """The starting model, with no second copy: this one with its adapters off."""
    for adapter in adapters(model).values():
        adapter.enabled = False
    try:
        yield model
    finally:
        for adapter in adapters(model).values():
            adapter.enabled = True


def tensors(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    """The adapters under peft's names."""
    for name, adapter in adapters(model).items():
        down, up = whole(adapter.down).cpu(), whole(adapter.up).cpu()
        for part, rows in stored_as(f"{name}.weight", model.config).items():
            stem = "base_model.model." + part.removesuffix(".weight")
            yield f"{stem}.lora_A.weight", down.clone()
            yield f"{stem}.lora_B.weight", up[rows].clone()


def save(weights: dict[str, Tensor], rank: int, source: str, folder: Path) -> None:
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source,
        "r": rank,
        "lora_alpha": SCALE * rank,
        "target_modules": sorted({name.split(".")[-3] for name in weights}),
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
