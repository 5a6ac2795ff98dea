"""Usage: architectures.py [--no-dropout] NAME...

Exports models of zoo.py, and records what PyTorch computes. NAME.pt holds, for each of a few
sizes of input: one training step under a seed, then an evaluation.
"""

import sys
from unittest import mock

import torch
import zoo
from torch.export import Dim
from torch.utils._pytree import tree_leaves

# Their graphs cannot tell what evaluation does.
NEED_SECOND_PROGRAM = {"swin", "unusual"}


def export(model, example, path):
    dynamic = {name: dict.fromkeys(range(one.dim()), Dim.AUTO) for name, one in example.items()}
    program = torch.export.export(model, (), example, dynamic_shapes=dynamic)
    torch.export.save(program, path)


def record(model, inputs):
    torch.manual_seed(1)
    model.zero_grad()
    outputs = tree_leaves(model.train()(**inputs))
    outputs[0].sin().sum().backward()
    found = {f"input {name}": tensor for name, tensor in inputs.items()}
    found |= {f"output {index}": tensor for index, tensor in enumerate(outputs)}
    weights = model.named_parameters()
    found |= {f"gradient {name}": one.grad for name, one in weights if one.grad is not None}
    found["evaluated"] = tree_leaves(model.eval()(**inputs))[0]
    found |= {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
    return {name: tensor.detach().clone() for name, tensor in found.items()}


def without_layer_drop(size, **options):
    return 1.0 if size == [] else RAND(size, **options)


def remove_dropout(module):
    for key, rate in vars(module).items():
        if isinstance(rate, float) and (key == "p" or "drop" in key):
            setattr(module, key, 0.0)


RAND = torch.rand
for name in (word for word in sys.argv[1:] if word != "--no-dropout"):
    torch.manual_seed(0)
    model, make_inputs = zoo.MODELS[name]()
    if "--no-dropout" in sys.argv:
        model.apply(remove_dropout)
    with mock.patch("torch.rand", without_layer_drop):
        export(model.train(), make_inputs(3, 7), f"{name}.pt2")
        if name in NEED_SECOND_PROGRAM:
            export(model.eval(), make_inputs(3, 7), f"{name}_eval.pt2")
        cases = [record(model, make_inputs(*size)) for size in ((4, 9), (1, 6))]
    torch.save(cases, f"{name}.pt")
