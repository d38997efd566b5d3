"""Live metrics for TensorBoard (`--tensorboard`): every number in metrics.jsonl, under its path there."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import runs


def scalars(value: Any, path: str = "") -> Iterator[tuple[str, float]]:
    """Episodes are counted from 1, and learners from 0, as elsewhere."""
    if isinstance(value, dict | list):
        first = 0 if path in ("/learners", "/validation", "/parents") else 1
        for key, part in value.items() if isinstance(value, dict) else enumerate(value, first):
            yield from scalars(part, f"{path}/{key}")
    elif value is not None and path != "/step":
        yield path[1:], value


@contextmanager
def opened(run: Path, wanted: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that logs a step. The folder is rebuilt from metrics.jsonl, so that a resumed run doubles nothing."""
    if not wanted:
        yield lambda _row: None
        return
    from torch.utils.tensorboard import SummaryWriter

    shutil.rmtree(run / "tensorboard", ignore_errors=True)
    with SummaryWriter(run / "tensorboard", max_queue=1000, flush_secs=5) as writer:

        def log(row: dict[str, Any]) -> None:
            for name, value in scalars(row):
                writer.add_scalar(name, value, row["step"])

        for row in runs.read_log(run / "metrics.jsonl"):
            log(row)
        yield log
