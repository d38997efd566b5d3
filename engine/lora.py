"""Low-rank adapters: train a few small matrices, and leave the base frozen in the compute dtype.

Q, K and V are one matrix here, so they share one down-projection, as do gate and up. peft sees
that as separate adapters whose down-projections happen to be equal.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..errors import UserError
from ..model import LORA_SCALE, Linear, Transformer, whole
from .files import save_weights, stored_as


def attach(model: Transformer, rank: int, seed: int) -> None:
    model.requires_grad_(False).to(model.dtype)
    generator = torch.Generator().manual_seed(seed)
    for module in projections(model).values():
        down = torch.randn(rank, module.in_features, generator=generator) / module.in_features**0.5
        module.adapt(down, torch.zeros(module.out_features, rank))


def projections(model: Transformer) -> dict[str, Linear]:
    """Those above the frozen layers."""
    return {
        name: module
        for layer in range(model.frozen, len(model.layers))
        for name, module in model.layers[layer].named_modules(prefix=f"layers.{layer}")
        if isinstance(module, Linear)
    }


def adapters(model: Transformer) -> dict[str, Linear]:
    return {name: module for name, module in projections(model).items() if hasattr(module, "down")}


def unmerge(model: Transformer, folder: Path) -> None:
    """Take a run's adapter out of its merged weights again, so that the model computes as it did in training."""
    try:
        saved = load_file(folder / "adapter_model.safetensors")
        model.frozen = min(layers_in(saved))
        for name, module in projections(model).items():
            stems = list(stems_of(name, model))
            down, up = saved[f"{stems[0]}.lora_A.weight"], torch.cat([saved[f"{x}.lora_B.weight"] for x in stems])
            module.weight.detach().addmm_(up, down, alpha=-LORA_SCALE)
            module.adapt(down, up)
    except (OSError, KeyError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"{folder} is damaged ({error}): delete it, and it is rebuilt from state.pt") from error


def layers_in(weights: dict[str, Tensor]) -> list[int]:
    return sorted({int(name.partition(".layers.")[2].partition(".")[0]) for name in weights})


def stems_of(name: str, model: Transformer) -> dict[str, slice]:
    """peft's names for the parts of one of our matrices, each with its rows."""
    parts = stored_as(f"{name}.weight", model.config)
    return {"base_model.model." + part.removesuffix(".weight"): rows for part, rows in parts.items()}


@contextmanager
def base(model: Transformer) -> Iterator[Transformer]:
    """The starting model, with no second copy: this one with its adapters off."""
    for adapter in adapters(model).values():
        adapter.adapted = False
    try:
        yield model
    finally:
        for adapter in adapters(model).values():
            adapter.adapted = True


def tensors(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    """The adapters under peft's names."""
    for name, adapter in adapters(model).items():
        down, up = whole(adapter.down).cpu(), whole(adapter.up).cpu()
        for stem, rows in stems_of(name, model).items():
            yield f"{stem}.lora_A.weight", down.clone()
            yield f"{stem}.lora_B.weight", up[rows].clone()


def save(weights: dict[str, Tensor], rank: int, source: str, step: int, folder: Path) -> None:
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source,
        "r": rank,
        "lora_alpha": LORA_SCALE * rank,
        "target_modules": sorted({name.split(".")[-3] for name in weights}),
        "layers_to_transform": layers_in(weights),
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    save_weights(weights, step, folder / "adapter_model.safetensors")
