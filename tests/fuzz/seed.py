"""Fills a folder with a first corpus for each fuzzer."""

import io
import json
import re
import sys
import zipfile
from pathlib import Path

import torch

FIXTURES = Path(__file__).parent.parent / "checkpoint/fixtures"


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def deflated(archive):
    old, file = zipfile.ZipFile(io.BytesIO(archive)), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return file.getvalue()


def pickle_and_source(archive):
    records = zipfile.ZipFile(io.BytesIO(archive))
    names = [name for name in records.namelist() if name.endswith(("/data.pkl", "/__torch__.py"))]
    return b"\n".join(map(records.read, names))


class Scripted(torch.nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(2))
        self.sizes = [1, 2]
        self.inner = inner


class Exported(torch.nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            mask = torch.full_like(x, -torch.inf)
        return super().forward(x).maximum(mask)[: x.shape[0] // 2].chunk(2, 1)


def exported():
    """Return an archive, and its JSON without the long texts that the reader skips."""
    dynamic = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(Exported(2, 2), (torch.ones(4, 2),), dynamic_shapes=dynamic)
    file = io.BytesIO()
    torch.export.save(program, file)
    records = zipfile.ZipFile(file)
    ends = "models/model.json", "weights_config.json"
    texts = [
        records.read(name) for end in ends for name in records.namelist() if name.endswith(end)
    ]
    return file.getvalue(), re.sub(
        rb'"(stack_trace|from_node)": "(\\.|[^"])*"', b'"": ""', b"\n".join(texts)
    )


def read_all(pattern):
    return [file.read_bytes() for file in sorted(FIXTURES.glob(f"*/{pattern}"))]


state = torch.nn.BatchNorm1d(2).state_dict(keep_vars=True)
state |= {"view": torch.ones(3, 4).t()[1:], "new": torch.ones(2).to(torch.uint16), "set": {2**70}}
sparse = {"coo": torch.eye(2).to_sparse(), "csr": torch.eye(2).to_sparse_csr(), "_extra_state": {}}
wrapped = {"epoch": 3, "model": sparse, "optimizer": {"param_groups": []}, "ema": [torch.ones(1)]}
script = torch.jit.script(Scripted(Scripted())).save_to_buffer()
archives = [saved(state), saved(state, pickle_protocol=5), saved(wrapped), script]
archives += read_all("s*.bin")
index = json.dumps({"weight_map": {"gain": "a/b.bin", "tied": "./c.safetensors"}}).encode()
archive, texts = exported()
corpora = {
    "exported_archive": [archive, deflated(archive)],
    "exported_program": [texts],
    "safetensors": read_all("*.safetensors"),
    "torch_file": [
        *archives,
        deflated(archives[0]),
        saved(state, _use_new_zipfile_serialization=False),
    ],
    "pickles": [pickle_and_source(archive) for archive in archives],
    "listings": [*read_all("*.json"), index],
}
for reader, seeds in corpora.items():
    folder = Path(sys.argv[1]) / reader
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / f"seed{number}").write_bytes(seed)
