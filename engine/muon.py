"""Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for the other weights.

A gradient is mostly a few strong directions, such as "bet more". Muon steps equally far along all of
them, so a fine distinction is learned about as fast as a coarse one. torch.optim.Muon takes matrices
alone and computes in bf16, which many CPUs must emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..model import whole
from .distributed import like

STEP = 0.8  # the root mean square of a matrix's step, in learning rates


def orthogonal(matrix: Tensor) -> Tensor:
    """The matrix with each singular value moved near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonal(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        square = x @ x.T
        x = 3.4445 * x + (2.0315 * square @ square - 4.775 * square) @ x
    return x


class Muon(torch.optim.AdamW):
    def __init__(self, matrices: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.matrices = list(matrices)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        lr, (beta, _), decay = (self.param_groups[0][name] for name in ("lr", "betas", "weight_decay"))
        for weight in self.matrices:
            assert weight.grad is not None
            if not self.state[weight]:
                self.state[weight]["exp_avg"] = torch.zeros_like(weight)
            momentum = self.state[weight]["exp_avg"].lerp_(weight.grad, 1 - beta)
            direction = orthogonal(whole(weight.grad.lerp(momentum, beta)))  # Nesterov's look ahead
            weight.mul_(1 - lr * decay)
            weight.sub_(like(direction, weight), alpha=lr * STEP * max(weight.shape) ** 0.5)
            weight.grad = None  # so AdamW passes over it
        super().step()
