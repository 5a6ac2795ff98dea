"""What examples/gpt2/finetune.cpp does, with transformers and Accelerate, and without dropout.

Arguments: prepare.py's folder, the steps, the batch size, the context, the accumulation steps, and
a file for lines as the JSON Lines tracker writes them.
"""

import json
import sys
import time
from pathlib import Path

import numpy
import torch
from common import make_accelerator
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from transformers import GPT2LMHeadModel, get_linear_schedule_with_warmup


def main(
    data: Path, steps: int, batch_size: int, context: int, accumulation: int, log: Path
) -> None:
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

    lines: list[str] = []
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
        lines.append(
            json.dumps(
                {"step": len(lines) + 1, "time": time.time(), "values": {"train/loss": mean}}
            )
        )
        if len(lines) == steps:
            break
    if accelerator.is_main_process:
        log.write_text("\n".join(lines) + "\n")
    accelerator.end_training()


if __name__ == "__main__":
    steps, batch_size, context, accumulation = map(int, sys.argv[2:6])
    main(Path(sys.argv[1]), steps, batch_size, context, accumulation, Path(sys.argv[6]))
