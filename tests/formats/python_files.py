"""Writes one model's weights to the current folder, in the ways that Python's users do."""

import argparse
import json
import pickle
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.no_buffer = torch.ones(1)

    def forward(self, rows):
        return self.norm(self.fc(rows)) * self.no_buffer


class WithExtraState(Net):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state


def deflate(source, target):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def save_with_storage_views(state, path):
    """As PyTorch 0.4 did. No later version writes such views, but all read them."""
    floats = {name: value.float() for name, value in state.items()}
    whole = torch.cat([torch.ones(3), *(value.flatten() for value in floats.values())])
    views, offset = {}, 3
    for name, value in floats.items():
        views[value.untyped_storage().data_ptr()] = (name, offset, value.numel())
        offset += value.numel()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if not isinstance(value, torch.TypedStorage):
                return None
            view = views[value._untyped_storage.data_ptr()]
            return "storage", torch.FloatStorage, "whole", "cpu", len(whole), view

    with path.open("wb") as file:
        for head in torch.serialization.MAGIC_NUMBER, 1001, {"little_endian": True}:
            pickle.dump(head, file, 2)
        Pickler(file, 2).dump(floats)
        pickle.dump(["whole"], file, 2)
        file.write(len(whole).to_bytes(8, "little") + whole.numpy().tobytes())
    assert all(map(torch.equal, torch.load(path).values(), floats.values()))


def write_wrapped(state, optimizer):
    other = {name: -value for name, value in state.items()}
    torch.save({"model": state, "epoch": 3}, "loads/wrapped.pt")
    torch.save({"weights": state, "loss": torch.ones(()), "opt": optimizer}, "loads/any_key.pt")
    torch.save(
        {"ema": other, "model_state_dict": state, "args": argparse.Namespace(seed=torch.ones(1))},
        "loads/legacy_wrapped.pt",
        _use_new_zipfile_serialization=False,
    )
    lightning = {
        "epoch": 1,
        "state_dict": {f"net.{name}": value for name, value in state.items()},
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.ones(())}},
        "optimizer_states": [optimizer],
        "hyper_parameters": {"data": Path("data"), "bytes": bytearray(3), "big": 2**4000},
    }
    torch.save(lightning, "loads/lightning.ckpt", pickle_protocol=5)
    torch.save({"critic": other, "generator": state}, "two.pt")


def write_sparse(state):
    weight = state["fc.weight"]
    coo = weight.to_sparse()
    twice = torch.sparse_coo_tensor(coo.indices().repeat(1, 2), coo.values().repeat(2) / 2, (4, 4))
    layouts = {
        "coo": coo,
        "uncoalesced": twice,
        "hybrid": weight.to_sparse(1),
        "csr": weight.to_sparse_csr(),
        "csc": weight.to_sparse_csc(),
        "bsr": weight.to_sparse_bsr((2, 2)),
        "bsc": weight.to_sparse_bsc((2, 2)),
    }
    for name, sparse in layouts.items():
        torch.save(state | {"fc.weight": sparse}, f"loads/{name}.pt")
    outside = torch.sparse_coo_tensor([[0], [4]], [1.0], (4, 4), check_invariants=False)
    torch.save(state | {"fc.weight": outside}, "outside.pt")


def write_folders(state):
    for name in "loads/unet", "loads/variant", "loads/split", "pipeline/vae":
        Path(name).mkdir(parents=True)
    safetensors.torch.save_file(state, "loads/unet/diffusion_pytorch_model.safetensors")
    torch.save(state, "loads/variant/diffusion_pytorch_model.fp16.bin")
    for name, value in state.items():
        safetensors.torch.save_file({name: value}, f"loads/split/{name}.safetensors")
    index = json.dumps({"weight_map": {name: f"./{name}.safetensors" for name in state}})
    Path("loads/split/diffusion_pytorch_model.safetensors.index.json").write_text(index)
    Path("pipeline/model_index.json").write_text("{}")
    for variant in "fp16", "non_ema":
        name = f"pipeline/vae/diffusion_pytorch_model.{variant}.safetensors"
        safetensors.torch.save_file(state, name)


def write_oversized():
    torch.save({"zeros": torch.zeros(1000)}, "zeros.pt")
    deflate("zeros.pt", "bomb.pt")
    # The directory's last record claims 2 GiB.
    bomb = bytearray(Path("bomb.pt").read_bytes())
    size = bomb.rfind(b"PK\x01\x02") + 24
    bomb[size : size + 4] = (2**31).to_bytes(4, "little")
    Path("bomb.pt").write_bytes(bomb)
    torch.save({"text": " " * 10**7}, "text.pt")
    deflate("text.pt", "pickle_bomb.pt")
    for name, value in {
        "expanded": torch.ones(1).expand(2**20, 2**20),
        "repeated": [torch.ones(2**16)] * 2**12,
    }.items():
        Path(name).mkdir()
        torch.save({"value": value}, f"{name}/pytorch_model.bin")


def main():
    Path("loads").mkdir()
    net = Net()
    adam = torch.optim.Adam(net.parameters())
    net(torch.rand(8, 4)).square().sum().backward()
    adam.step()
    state = net.state_dict()
    safetensors.torch.save_file(state, "expected.safetensors")

    write_wrapped(state, adam.state_dict())
    write_sparse(state)
    write_folders(state)
    write_oversized()
    for name, extra in {
        "dict": {"scale": torch.ones(2)},
        "tensor": torch.ones(2),
        "none": None,
    }.items():
        with_extra = WithExtraState(extra)
        with_extra.load_state_dict(state, strict=False)
        torch.save(with_extra.state_dict(), f"loads/extra_{name}.pt")
    torch.jit.script(net).save("loads/script.pt")
    torch.save(nn.DataParallel(net).state_dict(), "loads/prefixed.pt")
    deflate("loads/wrapped.pt", "loads/deflated.pt")
    save_with_storage_views(state, Path("loads/views.pt"))
    torch.save(net, "whole.pt")
    torch.save(state | {"fc.bias": torch.empty(4, device="meta")}, "meta.pt")


main()
