"""What the Accelerate and PyTorch peers share."""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import nn


def make_accelerator(device: str = "cpu", precision: str = "no") -> Accelerator:
    """Return an Accelerator with its fastest settings."""
    options = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    accelerator = Accelerator(
        cpu=device == "cpu", mixed_precision=precision, kwargs_handlers=[options]
    )
    torch.set_num_threads(1)
    return accelerator


def make_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def median_milliseconds(repeats: int, work: Callable[[], object]) -> float:
    """Return the median time of `work`, after three untimed runs."""
    times = []
    for _ in range(3 + repeats):
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[3:])


def report(**figures: float) -> None:
    """Write one line in one piece, so that the ranks' lines do not mix."""
    sys.stdout.write(" ".join(f"{name}={value}" for name, value in figures.items()) + "\n")
