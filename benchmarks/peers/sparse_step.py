"""Times one step with a sparse embedding under PyTorch's DDP, as ../sparse_step.cpp does."""

import sys

import torch
from common import median_milliseconds, report
from torch import distributed, nn

TABLE_ROWS = 1_000_000
TABLE_WIDTH = 64
BATCH_ROWS = 256
LOOKUPS = 8
STEPS_PER_RUN = 256


def main(kind: str) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    table = nn.Embedding(TABLE_ROWS, TABLE_WIDTH, sparse=True)
    head = nn.Linear(LOOKUPS * TABLE_WIDTH, 1)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(table, nn.Flatten(), head), gradient_as_bucket_view=True
    )
    optimizers = [
        torch.optim.SparseAdam(table.parameters())
        if kind == "sparse_adam"
        else torch.optim.SGD(table.parameters(), 0.01),
        torch.optim.SGD(head.parameters(), 0.01),
    ]
    torch.manual_seed(distributed.get_rank())

    def run() -> None:
        for _ in range(STEPS_PER_RUN):
            model(torch.randint(TABLE_ROWS, (BATCH_ROWS, LOOKUPS))).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    report(ms=median_milliseconds(3, run) / STEPS_PER_RUN)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
