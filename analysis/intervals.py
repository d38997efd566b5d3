"""Means and their 95% intervals, and how a table shows them."""

import math
from statistics import NormalDist

Z = NormalDist().inv_cdf(0.975)


def student(n: int) -> float:
    """The 97.5th percentile of Student's t for n samples, by its series in 1 / (n - 1)."""
    series = Z + (Z**3 + Z) / (4 * (n - 1)) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * (n - 1) ** 2)
    return {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}.get(n, series)


def merged(values: list[tuple[float, float]]) -> tuple[float, float]:
    """(value, weight) pairs as one: their mean, and their total weight."""
    total = math.fsum(weight for _, weight in values)
    return math.fsum(value * weight for value, weight in values) / total, total


def estimate(
    values: list[tuple[float, float]], exact: bool, share: bool = False
) -> tuple[float | None, list[float] | None]:
    """The mean of (value, weight) pairs and its 95% interval: Wilson's for a `share`, else Student's."""
    if not values:
        return None, None
    mean, total = merged(values)
    n = round(total**2 / math.fsum(weight**2 for _, weight in values))  # Kish's: uneven weights count as fewer samples
    if exact:
        return mean, [mean, mean]
    if share:
        centre, half = mean + Z**2 / (2 * n), Z * math.sqrt(mean * (1 - mean) / n + (Z / (2 * n)) ** 2)
        return mean, [
            (centre - half) / (1 + Z**2 / n) if mean else 0.0,
            (centre + half) / (1 + Z**2 / n) if mean < 1 else 1.0,
        ]
    if n == 1:
        return mean, None
    half = student(n) * math.sqrt(sum(weight * (value - mean) ** 2 for value, weight in values) / total / (n - 1))
    return mean, [mean - half, mean + half]


def cell(mean: float | None, interval: list[float] | None, form: str) -> str:
    """For a table: `+0.510 [+0.480, +0.540]`, or the mean alone if it is exact."""
    if mean is None:
        return "-"
    wide = interval and interval[1] - interval[0] > 1e-9
    return f"{mean:{form}}" + (f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval and wide else "")


def shown_episodes(count: int) -> list[int]:
    """Those that get a column, from 0: all of up to three, or else the first, the middle one and the last."""
    return sorted({0, (count - 1) // 2, count - 1})
