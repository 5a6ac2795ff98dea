"""Usage: small.py [odd]. Exports small models, and with `odd` also files that must be refused."""

import json
import sys
import zipfile

import torch
from torch import nn
from torch.export import Dim


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.norm = nn.LayerNorm(6)
        self.up, self.down = nn.Linear(6, 700), nn.Linear(700, 6)
        self.drop = nn.Dropout(rate)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x.to(x.dtype))).tanh()))


class Net(nn.Module):
    """From six numbers to three, with a tied matrix, both kinds of buffer and a factory call."""

    def __init__(self, rate=0.0):
        super().__init__()
        self.blocks = nn.Sequential(Block(rate), Block(rate))
        self.blocks[1].up.weight = self.blocks[0].up.weight
        self.norm = nn.BatchNorm1d(6)
        self.head = nn.Linear(6, 3)
        self.register_buffer("order", torch.tensor([5, 4, 3, 2, 1, 0]))
        self.register_buffer("gain", torch.full((6,), 0.5), persistent=False)

    def forward(self, x):
        shift = torch.arange(6, device=x.device, dtype=x.dtype) * torch.tensor(
            [0.25], dtype=x.dtype
        )
        return self.head(self.norm(self.blocks(x[:, self.order] * self.gain + shift)))


class Forked(nn.Module):
    def __init__(self, chooses):
        super().__init__()
        self.chooses = chooses
        self.left, self.right = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x):
        if self.chooses:
            return torch.cond(x.sum() > 0, lambda x: self.left(x), lambda x: self.right(x), (x,))
        return self.left(x).tanh(), self.right(x.sin()).exp(), x.argmax(1)


def export(name, model, *inputs, dynamic=None, decompose=False):
    dynamic = dynamic or [{0: Dim.AUTO}] * len(inputs)
    program = torch.export.export(model, inputs, dynamic_shapes=tuple(dynamic))
    torch.export.save(program.run_decompositions() if decompose else program, f"{name}.pt2")


def rewrite(name, record="", change=None, source="net", compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(f"{source}.pt2") as old,
        zipfile.ZipFile(f"{name}.pt2", "w", compression) as new,
    ):
        for path in old.namelist():
            data = old.read(path)
            if change and path.endswith(record):
                value = json.loads(data)
                change(value)
                data = json.dumps(value)
            new.writestr(path, data)


def call(name, target):
    def change(program):
        program["graph_module"]["graph"]["nodes"][-1]["target"] = f"torch.ops.{target}"

    rewrite(name, "models/model.json", change)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, first, second):
        return self.function(first, second) * self.scale


def repeat_twice(first, second):
    def body(count, value):
        return count + 1, value * second

    return torch.while_loop(lambda count, _: count < 2, body, (torch.tensor(0), first))[1]


def write_odd_files():
    x = torch.randn(4, 6)
    export("evaluating", Net(0.5).eval(), x)
    export("decomposed", net, x, decompose=True)
    export("half", Net().bfloat16(), x.bfloat16())
    export("noisy", Lambda(lambda a, b: a + torch.rand_like(b)), x, x.clone())
    export("looping", Lambda(repeat_twice), x, x.clone())
    rows = Dim("rows", max=8)
    export(
        "doubled",
        Lambda(lambda a, b: a.repeat(2, 1) + b),
        x,
        torch.ones(8, 6),
        dynamic=[{0: rows}, {0: 2 * rows}],
    )
    export("branching", Lambda(lambda a, b: a + b if a.shape[0] % 2 == 0 else a - b), x, x.clone())
    rewrite("deflated", compression=zipfile.ZIP_DEFLATED)
    call("missing", "mine.secret.default")
    call("reading", "aten.from_file.default")
    call("sending", "c10d.barrier.default")
    call("mistyped", "aten.relu.default")
    rewrite("newer", "models/model.json", lambda value: value["schema_version"].update(major=9))
    rewrite("headless", "models/model.json", lambda value: value.pop("graph_module"))
    listing = "weights_config.json"
    rewrite("pickled", listing, lambda value: value["config"]["head.bias"].update(use_pickle=True))
    large = {"sizes": [{"as_int": 4}]}
    rewrite(
        "outside", listing, lambda value: value["config"]["head.bias"]["tensor_meta"].update(large)
    )
    torch.save(net.state_dict(), "state.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    net = Net()
    export("net", net, torch.randn(4, 6))
    export("dropping", Net(0.5), torch.randn(4, 6))
    export("forked", Forked(chooses=False), torch.randn(4, 6))
    export("choosing", Forked(chooses=True), torch.randn(4, 6))
    if sys.argv[1:]:
        write_odd_files()
