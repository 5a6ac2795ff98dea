"""The recipe of examples/fashion_mnist.cpp under Accelerate."""

import gzip
import sys
import time
from pathlib import Path

import torch
from common import make_accelerator, make_mlp, report
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

EPOCHS = 5
Batch = tuple[Tensor, Tensor]


class Split(Dataset[Batch]):
    """Fetches a batch with one indexing operation, as accel's loader does for tensors."""

    def __init__(self, folder: Path, name: str) -> None:
        def read(kind: str, header: int) -> Tensor:
            path = folder / f"{name}-{kind}-ubyte"
            zipped = path.with_suffix(".gz")
            data = path.read_bytes() if path.exists() else gzip.decompress(zipped.read_bytes())
            return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

        self.images = (read("images-idx3", 16).view(-1, 784) / 255 - 0.286) / 0.353
        self.labels = read("labels-idx1", 8).long()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: list[int]) -> Batch:
        rows = torch.tensor(indices)
        return self.images.index_select(0, rows), self.labels.index_select(0, rows)


def main(folder: Path) -> None:
    accelerator = make_accelerator()
    torch.manual_seed(0)
    mlp = make_mlp()
    adamw = torch.optim.AdamW(mlp.parameters(), 1e-3, fused=True)
    model, optimizer, train, test = accelerator.prepare(
        mlp,
        adamw,
        DataLoader(Split(folder, "train"), 64, shuffle=True, collate_fn=tuple),
        DataLoader(Split(folder, "t10k"), 256, collate_fn=tuple),
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(adamw, EPOCHS * len(train))

    start = time.perf_counter()
    for _ in range(EPOCHS):
        for images, labels in train:
            accelerator.backward(functional.cross_entropy(model(images), labels))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    seconds = time.perf_counter() - start

    with torch.no_grad():
        hits = [accelerator.gather_for_metrics(mlp(x).argmax(1) == y) for x, y in test]
    correct = torch.cat(hits).double()
    if accelerator.is_main_process:
        report(images=len(correct), accuracy=100 * correct.mean().item(), seconds=seconds)
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
