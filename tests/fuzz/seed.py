"""Fills a folder with a first corpus for each fuzzer."""

import io
import json
import sys
import zipfile
from pathlib import Path

import torch

FIXTURES = Path(__file__).parent.parent / "checkpoint/fixtures"


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def read_all(pattern):
    return [file.read_bytes() for file in sorted(FIXTURES.glob(f"*/{pattern}"))]


state = torch.nn.BatchNorm1d(2).state_dict(keep_vars=True)
state |= {"view": torch.ones(3, 4).t()[1:], "new": torch.ones(2).to(torch.uint16), "set": {2**70}}
archives = [saved(state), saved(state, pickle_protocol=5), *read_all("s*.bin")]
pickles = [zipfile.ZipFile(io.BytesIO(archive)).read("archive/data.pkl") for archive in archives]
index = json.dumps({"weight_map": {"gain": "a/b.bin", "tied": "c.safetensors"}}).encode()
corpora = {
    "safetensors": read_all("*.safetensors"),
    "torch_file": [*archives, saved(state, _use_new_zipfile_serialization=False)],
    "pickles": pickles,
    "listings": [*read_all("*.json"), index],
}
for reader, seeds in corpora.items():
    folder = Path(sys.argv[1]) / reader
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / f"seed{number}").write_bytes(seed)
