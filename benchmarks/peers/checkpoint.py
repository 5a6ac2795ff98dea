"""Times Accelerate's save_state and load_state, as ../checkpoint.cpp does accel's."""

import os
import time
from collections.abc import Callable

import torch
from accelerate import Accelerator
from common import make_accelerator, report
from step import make_workload
from torch.nn import functional


def milliseconds(accelerator: Accelerator, work: Callable[[], object]) -> float:
    accelerator.wait_for_everyone()
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    accelerator = make_accelerator()
    net, inputs, targets, _ = make_workload("big")
    model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), fused=True))
    accelerator.backward(functional.cross_entropy(model(inputs).flatten(0, -2), targets))
    optimizer.step()
    optimizer.zero_grad()
    os.sync()
    save = milliseconds(accelerator, lambda: accelerator.save_state("peer"))
    durable = save + milliseconds(accelerator, os.sync)
    optimizer.state.clear()
    load = milliseconds(accelerator, lambda: accelerator.load_state("peer"))
    report(peer_save=save, peer_durable=durable, peer_load=load)
    accelerator.end_training()


if __name__ == "__main__":
    main()
