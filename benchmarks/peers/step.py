"""Times one AdamW step under Accelerate or PyTorch's FSDP2, as ../step.cpp does under accel."""

import os
import sys

import torch
from common import make_accelerator, make_mlp, median_milliseconds, report
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.nn import functional


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attention_in(x).unflatten(2, (3 * self.heads, -1)).transpose(1, 2)
        query, key, value = heads.chunk(3, 1)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(
        self, context: int, width: int, heads: int, layers: int, vocabulary: int = 256
    ) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(vocabulary, width) * 0.02)
        self.position = nn.Parameter(torch.randn(context, width) * 0.02)
        self.body = nn.Sequential(
            *(Layer(width, heads) for _ in range(layers)), nn.LayerNorm(width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.embedding) + self.position
        return functional.linear(self.body(x), self.embedding)


def shard(model: nn.Module, ranks: int, device: str, bf16: bool, offloads: bool) -> None:
    """Apply FSDP2 to each block. Accelerate itself does not shard on CPUs."""
    mesh = init_device_mesh(device, (ranks,))
    precision = (
        MixedPrecisionPolicy(torch.bfloat16, torch.float32) if bf16 else MixedPrecisionPolicy()
    )
    offload = CPUOffloadPolicy() if offloads else OffloadPolicy()
    for module in [*(block for block in model.modules() if isinstance(block, Layer)), model]:
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)


def make_workload(name: str) -> tuple[nn.Module, Tensor, Tensor, int]:
    """Return the model, a batch's inputs and targets, and how often to repeat a step."""
    if name == "mlp":
        return make_mlp(), torch.randn(64, 784), torch.randint(10, (64,)), 300
    if name == "billion":
        tokens = torch.randint(32768, (4, 2048))
        return Gpt(2048, 2048, 16, 20, 32768), tokens, tokens.roll(-1, 1).flatten(), 5
    big = name == "big"
    model, repeats = (Gpt(64, 768, 12, 12), 5) if big else (Gpt(128, 256, 4, 4), 20)
    inputs = torch.randint(256, (1, 64) if big else (2, 128))
    return model, inputs, inputs.roll(-1, 1).flatten(), repeats


def main(workload: str, strategy: str = "NO_SHARD", device: str = "cpu", *features: str) -> None:
    """The features are `bf16`, `offload`, and `compile` or `graphs`, which adds CUDA graphs."""
    accelerator = make_accelerator(device, "bf16" if "bf16" in features else "no")
    if workload == "billion":
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    model, inputs, targets, repeats = make_workload(workload)
    model.to(accelerator.device)
    inputs, targets = inputs.to(accelerator.device), targets.to(accelerator.device)
    if "compile" in features or "graphs" in features:
        model.compile(mode="reduce-overhead" if "graphs" in features else "default")
    if strategy == "FULL_SHARD":
        shard(model, accelerator.num_processes, device, "bf16" in features, "offload" in features)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    if strategy == "NO_SHARD":
        model, optimizer = accelerator.prepare(model, optimizer)

    def step() -> None:
        logits = model(inputs).float().flatten(0, -2)
        accelerator.backward(functional.cross_entropy(logits, targets))
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    report(ms=median_milliseconds(repeats, step))
    if device == "cuda":
        report(gpu_mib=torch.cuda.max_memory_allocated() >> 20)
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
