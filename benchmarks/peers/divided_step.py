"""Times the step of ../divided_step.cpp with PyTorch's tensor parallelism or pipelines."""

import sys
from collections.abc import Callable

import torch
from common import median_milliseconds, report
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional

VOCABULARY, CONTEXT, WIDTH, HEAD = 256, 128, 256, 64


class Embed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        nn.init.normal_(self.tokens.weight, 0, 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        # Each head has its query, key and value side by side, so a plain cut keeps heads whole.
        query, key, value = (
            self.qkv(self.norm1(x)).unflatten(2, (-1, 3, HEAD)).permute(3, 0, 2, 1, 4)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def divide_layers(model: nn.Sequential) -> tuple[nn.Module, Callable[[], None]]:
    plan: dict[str, ParallelStyle] = {
        "0.tokens": RowwiseParallel(input_layouts=Replicate()),
        "6": ColwiseParallel(use_local_output=False),
    }
    for block in range(1, 5):
        plan |= {f"{block}.{name}": ColwiseParallel() for name in ("qkv", "up")}
        plan |= {f"{block}.{name}": RowwiseParallel() for name in ("out", "down")}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    tokens = torch.randint(VOCABULARY, (2, CONTEXT))

    def backward() -> None:
        with loss_parallel():
            token_loss(model(tokens), tokens.roll(-1, 1)).backward()

    return model, backward


def divide_stages(model: nn.Sequential) -> tuple[nn.Module, Callable[[], None]]:
    rank = distributed.get_rank()
    own = model[3:] if rank else model[:3]
    schedule = Schedule1F1B(PipelineStage(own, rank, 2, torch.device("cpu")), 4, token_loss)
    tokens = torch.randint(VOCABULARY, (8, CONTEXT))

    def backward() -> None:
        schedule.step(target=tokens.roll(-1, 1)) if rank else schedule.step(tokens)

    return own, backward


def main(axis: str) -> None:
    distributed.init_process_group("gloo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    blocks = (Block() for _ in range(4))
    whole = nn.Sequential(Embed(), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    model, backward = divide_layers(whole) if axis == "tensor" else divide_stages(whole)
    # The fused kernel takes no mixture of the two kinds.
    groups = [
        [weight for weight in model.parameters() if isinstance(weight, DTensor) == kind]
        for kind in (False, True)
    ]
    optimizer = torch.optim.AdamW([{"params": one} for one in groups if one], 1e-3, fused=True)

    def step() -> None:
        backward()
        optimizer.step()
        optimizer.zero_grad()

    report(ms=median_milliseconds(20, step))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
