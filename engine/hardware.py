"""Choosing a device and a dtype for the machine, and seeing early that a run will not fit in it."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import torch

from ..errors import require


def pick(device: str, dtype: str) -> tuple[torch.device, torch.dtype]:
    """Resolve `auto`. bf16 is used only where there are instructions for it."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        device = next(name for name, present in available.items() if present)
    require(available[device], f"--device {device} is not available to this PyTorch: use --device auto")
    if device == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0))
        require(index < torch.cuda.device_count(), "there are more processes than GPUs: lower --nproc-per-node")
        torch.cuda.set_device(index)
        chosen, fast = torch.device("cuda", index), torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        chosen, fast = torch.device(device), device == "cpu" and torch.cpu._is_avx512_bf16_supported()
    if device == "cpu":
        keep_freed_memory()
    return chosen, torch.bfloat16 if dtype == "bf16" or (dtype == "auto" and fast) else torch.float32


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, which must then zero it again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never
        mallopt(-3, 2**30)  # M_MMAP_THRESHOLD


@contextmanager
def settled_heap() -> Iterator[None]:
    """Keep Python's collector from walking all of torch and transformers again, which is a tenth of a tiny step."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def memory(device: torch.device) -> int | None:
    """The bytes that the device has in all, where the system tells."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    physical = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")] if hasattr(os, "sysconf") else []
    return min([*physical, *memory_limits()], default=None)


def memory_limits() -> Iterator[int]:
    """Those of a container or a scheduler's job: on this process's control group, and on each above it."""
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, group = line.split(":", 2)
        root, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")  # version 1, or 2
        if controllers and "memory" not in controllers.split(","):
            continue
        for level in (PurePosixPath(group), *PurePosixPath(group).parents):
            file = Path(f"/sys/fs/cgroup/{root}/{level}/{name}")
            if file.exists() and file.read_text().strip().isdigit():
                yield int(file.read_text())


def described(device: torch.device, dtype: torch.dtype) -> str:
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    idle = ", though this PyTorch is built for CUDA" if torch.version.cuda and not torch.cuda.is_available() else ""
    return f"device {name}{idle}; dtype {'bf16' if dtype == torch.bfloat16 else 'fp32'}"
