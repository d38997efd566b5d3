"""CUDA graphs. Launching a decode step's kernels takes longer than running them, so they are recorded and replayed."""

from collections.abc import Callable
from functools import cache

import torch

Step = Callable[[], None]


class Recorder:
    """Each graph takes over the last one's memory. `torch.cuda.graph` would empty the allocator's cache instead."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.last: torch.cuda.CUDAGraph | None = None

    def record(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            step()  # a real step, and the warm-up that recording needs
            graph.capture_begin(self.last.pool() if self.last else None, capture_error_mode="thread_local")
            try:
                step()  # recorded, not run
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.last = graph
        return graph.replay


recorder = cache(Recorder)


def recorded(step: Step, times: int, device: torch.device) -> Step:
    """Take the first of `times` steps, and return what takes each of the others."""
    if device.type == "cuda" and times >= 4:
        return recorder(device).record(step)
    step()
    return step
