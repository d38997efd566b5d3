"""Choosing a device and a dtype for the machine, and seeing early that a run will not fit in it."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from errors import require


def pick(device: str, dtype: str, small: bool = False) -> tuple[torch.device, torch.dtype]:
    """Resolve `auto`. bf16 is used only where there are instructions for it, and not for a `small` model."""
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
        # oneDNN keeps a kernel for each shape it has met, and a tree's shapes seldom come again.
        for limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(limit, "128")
    return chosen, torch.bfloat16 if dtype == "bf16" or (dtype == "auto" and fast and not small) else torch.float32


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
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and container.read_text().strip().isdigit():
        return int(container.read_text())
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None
