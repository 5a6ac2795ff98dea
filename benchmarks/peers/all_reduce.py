"""Times a float32 sum over the ranks with Gloo, which Accelerate uses on CPUs."""

import sys

import torch
from common import median_milliseconds, report
from torch import distributed


def main(size_in_bytes: int) -> None:
    distributed.init_process_group("gloo")
    tensor = torch.zeros(size_in_bytes // 4)
    repeats = min(max(2**27 // tensor.numel(), 10), 1000)
    report(gloo=median_milliseconds(repeats, lambda: distributed.all_reduce(tensor)))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
