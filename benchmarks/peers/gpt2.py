"""What examples/gpt2/finetune.cpp does, with transformers and Accelerate, and without dropout.

Arguments: prepare.py's folder, the steps, the batch size, the context and the accumulation steps.
"""

import sys
import time
from pathlib import Path

import numpy
import torch
from common import make_accelerator, report
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from transformers import GPT2LMHeadModel, get_linear_schedule_with_warmup


def main(data: Path, steps: int, batch_size: int, context: int, accumulation: int) -> None:
    accelerator = make_accelerator()
    accelerator.gradient_accumulation_steps = accumulation
    tokens = torch.from_numpy(numpy.fromfile(data / "tokens.bin", "<i4")).long()
    loader = DataLoader(TensorDataset(tokens.unfold(0, context + 1, context)), batch_size)
    model = GPT2LMHeadModel.from_pretrained(
        data / "model", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    scheduler = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    ends: list[float] = []
    losses = []
    for (rows,) in loader:
        with accelerator.accumulate(model):
            logits = model(rows[:, :-1]).logits
            loss = functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
            accelerator.backward(loss)
        losses.append(loss.detach())
        if not accelerator.sync_gradients:
            continue
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        mean = accelerator.reduce(torch.stack(losses).mean(), "mean").item()
        losses.clear()
        if accelerator.is_main_process:
            report(loss=mean)
        ends.append(time.perf_counter())
        if len(ends) == steps:
            break
    report(seconds=float(numpy.median(numpy.diff(ends))))
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
