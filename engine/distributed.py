"""Several processes under `torchrun`. With one process, all of this does nothing.

Each process plays a share of the meta-episodes, and then all hold all of them. So advantages and
per-agent statistics are global, and the update is dealt out evenly whoever played what.
Generation uses an unsharded snapshot, so it never waits for another process.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import GameError
from ..model import Transformer

T = TypeVar("T")
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if WORLD > 1:  # long replies can keep one process busy far beyond the default ten minutes
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=6))
    try:
        yield
    finally:
        if WORLD > 1:
            dist.destroy_process_group()


def share(items: list[T]) -> list[T]:
    """This process's run of the items. Neighbours stay together, since they share prefixes."""
    return items[len(items) * RANK // WORLD : len(items) * (RANK + 1) // WORLD]


def share_evenly(parts: list[list[T]]) -> list[list[T]]:
    """This process's parts, with empty ones added, since sharded layers must all run equally often."""
    return (parts + [[]] * (-len(parts) % WORLD))[RANK::WORLD]


def gather(items: list[T]) -> list[T]:
    """Every process's items, in order of rank."""
    if WORLD == 1:
        return items
    lists: list[list[T]] = [[] for _ in range(WORLD)]
    dist.all_gather_object(lists, items)
    return [item for part in lists for item in part]


def gather_played(play: Callable[[], list[T]]) -> list[T]:
    """Gather what each process plays. If play fails in one, it fails in all, so that they can save together."""
    try:
        items: list[Any] = play()
    except GameError as error:
        items = [error]
    for item in (items := gather(items)):
        if isinstance(item, GameError):
            raise item
    return items


def anyone(condition: bool) -> bool:
    return any(gather([condition]))


def add_up(sums: Counter[str]) -> Counter[str]:
    total: Counter[str] = Counter()
    for part in gather([sums]):
        total.update(part)
    return total


def shard(model: Transformer) -> None:
    """Split each layer's weights, gradients and optimiser state across the processes (FSDP2).

    The embedding and the head stay whole, because the loss reads the head outside of any forward.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, share_comm_ctx

    mesh = init_device_mesh(model.device.type, (WORLD,))
    policy = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32)
    layers = [fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=True) for layer in model.layers]
    share_comm_ctx(layers)  # or each layer would hold on to its whole gradient until the backward pass ends
    for layer in layers:
        layer.set_gradient_divide_factor(1.0)  # the loss is divided by the global count already
        layer.set_force_sum_reduction_for_comms(True)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def like(value: Tensor, parameter: Tensor) -> Tensor:
    """A whole tensor, placed and sharded as `parameter` is."""
    if not is_sharded(parameter):
        return value.to(parameter.device, copy=True)
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(parameter, DTensor)
    return distribute_tensor(value.clone(), parameter.device_mesh, parameter.placements, src_data_rank=None)


def sum_gradients(model: Transformer) -> None:
    """Give every trained weight its total gradient, zero if nothing reached it. FSDP sums its own."""
    pending = []
    for p in model.parameters():
        if p.requires_grad and p.grad is None:
            p.grad = torch.zeros_like(p)
        if p.requires_grad and WORLD > 1 and not is_sharded(p):
            pending.append(dist.all_reduce(p.grad, async_op=True))
    for work in pending:
        work.wait()


def gradient_norm(model: Transformer) -> float:
    squares = torch.zeros(2, device=model.device)  # of the whole tensors, and of this process's shards
    for p in model.parameters():
        if p.grad is not None:
            flat = getattr(p.grad, "to_local", p.grad.detach)().flatten()
            squares[int(is_sharded(p))] += flat @ flat
    if WORLD > 1:
        dist.all_reduce(squares[1:])
    return squares.sum().sqrt().item()
