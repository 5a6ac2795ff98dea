"""Saves what PyTorch and Accelerate compute, for python_peers_test.cpp."""

import sys

import torch
from accelerate import Accelerator
from torch import nn


def scaler():
    """Return the planted overflows, and the scale and weight after each step."""
    overflows = torch.rand(300) < 0.2
    weight = torch.zeros(1, requires_grad=True)
    sgd = torch.optim.SGD([weight], 1.0)
    grad_scaler = torch.amp.GradScaler("cpu", backoff_factor=0.7, growth_interval=3)
    scales, weights = [], []
    for overflow in overflows:
        grad_scaler.scale(weight.sum() * (torch.inf if overflow else 1.0)).backward()
        grad_scaler.step(sgd)
        grad_scaler.update()
        sgd.zero_grad()
        scales.append(grad_scaler.get_scale())
        weights.append(weight.item())
    return [overflows, torch.tensor(scales), torch.tensor(weights)]


def bf16():
    """Return the inputs and targets, and the flattened weights before and after training."""
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    net = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 5))
    inputs, targets = torch.randn(40, 8, 16), torch.randint(5, (40, 8))
    before = nn.utils.parameters_to_vector(net.parameters()).detach()
    sgd = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, fused=True)
    model, optimizer = accelerator.prepare(net, sgd)
    for batch, target in zip(inputs, targets, strict=True):
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(batch), target))
            optimizer.step()
            optimizer.zero_grad()
    return [inputs, targets, before, nn.utils.parameters_to_vector(net.parameters()).detach()]


torch.manual_seed(0)
torch.save({"scaler": scaler, "bf16": bf16}[sys.argv[1]](), "result.pt")
