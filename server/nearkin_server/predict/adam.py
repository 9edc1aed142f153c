"""Gradient descent by Adam, which fits both the learned maps and the linear classifier."""

from collections.abc import Callable

import numpy as np

from nearkin_server.arrays import Singles

#: It is told the share of the work that is done, and may raise an exception to stop it.
Progress = Callable[[float], None]


def descend(
    start: Singles,
    gradient: Callable[[Singles, int], Singles],
    steps: int,
    rate: float,
    progress: Progress,
) -> Singles:
    """The value after so many steps, at a rate that falls to 0. `gradient` is told the step."""
    value, mean, square = start.copy(), np.zeros_like(start), np.zeros_like(start)
    for step in range(1, steps + 1):
        slope = gradient(value, step)
        mean += 0.1 * (slope - mean)
        square += 0.01 * (slope * slope - square)
        correction = np.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        value -= float(rate * correction * (1 - step / steps)) * mean / (np.sqrt(square) + 1e-8)
        progress(step / steps)
    return value
