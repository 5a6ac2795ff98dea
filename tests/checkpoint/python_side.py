"""Python's half of python_test.cpp. It works in the current folder."""

import shutil
import sys
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from accelerate import Accelerator, load_checkpoint_in_model
from torch import nn

OPTIMIZERS = {
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01, amsgrad=True),
    "adam": lambda weights: torch.optim.Adam(weights, 0.01, weight_decay=0.1),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, 0.01, lr_decay=0.1),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 0.001, momentum=0.5, centered=True),
}


class Counter:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def make_net():
    layers = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 6)
    net = nn.Sequential(*layers).double()
    net[0].bias = None
    return net


def train(name, source, target):
    """Load `source`, make 3 updates, save `target`, make 3 more, and keep the weights."""
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu", enabled=True)
    net, counter = make_net(), Counter()
    plain = OPTIMIZERS[name](net.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(plain, lambda step: 0.9**step)
    model, optimizer, scheduler = accelerator.prepare(net, plain, schedule)
    accelerator.register_for_checkpointing(counter)
    if source:
        accelerator.load_state(source)
    for update in range(6):
        rows = torch.rand(8, 6, dtype=torch.double)
        accelerator.backward(nn.functional.mse_loss(model(rows), rows))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        counter.value += 1
        if update == 2:
            accelerator.save_state(target, safe_serialization=name != "sgd")
    extras = {
        "counter": torch.tensor(counter.value),
        "scale": torch.tensor(accelerator.scaler.get_scale()),
    }
    safetensors.torch.save_file(net.state_dict() | extras, f"{target}.safetensors")


def rename_as_under_fsdp(source, target):
    """Accelerate's FSDP needs a GPU, so its layout is made from a plain checkpoint."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("model.*"))
    weights = safetensors.torch.load_file(source / "model.safetensors")
    torch.save(weights, target / "pytorch_model_fsdp.bin")
    names = [name for name, _ in make_net().named_parameters()]
    saved = torch.load(source / "optimizer.bin")
    saved["state"] = {names[key]: state for key, state in saved["state"].items()}
    saved["param_groups"][0]["params"] = names[::-1]
    torch.save(saved, target / "optimizer.bin")


def save_unnamed():
    """Checkpoints in which each weight's momentum equals the weight."""
    for target, widths in {
        "distinct": {"query": 2, "key": 3},
        "numbered": {"fc1": 2, "fc2": 2},
        "alike": {"query": 2, "key": 2},
        "named": {"query": 2, "key": 2},
    }.items():
        accelerator = Accelerator(cpu=True)
        net = nn.ModuleDict({name: nn.Linear(1, width) for name, width in widths.items()})
        weights = net.named_parameters() if target == "named" else net.parameters()
        plain = torch.optim.SGD(weights, 0.1, momentum=0.9)
        for weight in net.parameters():
            plain.state[weight]["momentum_buffer"] = weight.detach().clone()
        accelerator.prepare(net, plain)
        accelerator.save_state(target)


def resume_each():
    for name in OPTIMIZERS:
        for file in Path(f"cpp_{name}").glob("*.bin"):
            assert zipfile.ZipFile(file).testzip() is None
        train(name, f"cpp_{name}", f"continued_{name}")
        train(name, None, f"python_{name}")
    rename_as_under_fsdp(Path("python_adamw"), Path("fsdp"))
    save_unnamed()


def weights():
    """Read what accel exported, and write it again in every form that Python has."""
    accelerator = Accelerator(cpu=True)
    nets = {}
    for name in ("safe", "pickled", "merged"):
        net = nets[name] = nn.Sequential(nn.Linear(4, 4), nn.Conv2d(2, 3, 2), nn.Linear(4, 4))
        net[2].weight = net[0].weight
        if name == "merged":
            safetensors.torch.load_model(net, "merged/model.safetensors")
        else:
            load_checkpoint_in_model(net, name)
        assert all(map(torch.equal, net.parameters(), nets["safe"].parameters()))
    net = net.to(memory_format=torch.channels_last)
    accelerator.save_model(net, "out/safe", max_shard_size=100)
    accelerator.save_model(net, "out/pickled", max_shard_size=100, safe_serialization=False)
    torch.save(net.state_dict(), "out/old.bin", _use_new_zipfile_serialization=False)
    torch.save(net.state_dict(keep_vars=True), "out/protocol5.pt", pickle_protocol=5)
    views = {
        name: torch.stack([-value, value], -1)[..., 1] for name, value in net.state_dict().items()
    }
    torch.save(views, "out/views.bin")

    typed = torch.load("types/pytorch_model.bin", weights_only=True, mmap=True)
    assert all(str(value.dtype) == f"torch.{name}" for name, value in typed.items())
    torch.save(typed, "types/again.bin")


{"resume_each": resume_each, "weights": weights}[sys.argv[1]]()
