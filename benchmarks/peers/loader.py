"""Times PyTorch's DataLoader under Accelerate, as ../loader.cpp does accel's."""

import os
import sys
from pathlib import Path

import torch
from common import make_accelerator, median_milliseconds, report
from torch.utils.data import DataLoader, Dataset, TensorDataset

IMAGES_IN_MEMORY = 16384
IMAGE_BYTES = 3 * 32 * 32


class ImagesInMemory(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self) -> None:
        self.images = torch.rand(IMAGES_IN_MEMORY, 3, 32, 32)
        self.labels = torch.randint(10, (IMAGES_IN_MEMORY,))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[index], self.labels[index]


class ImageFiles(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, folder: str) -> None:
        self.paths = sorted(str(path) for path in Path(folder).iterdir())

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        record = bytearray(1 + IMAGE_BYTES)
        file = os.open(self.paths[index], os.O_RDONLY)
        count = os.readv(file, [record])
        os.close(file)
        if count != len(record):
            raise OSError(f"cannot read {self.paths[index]}")
        image = torch.frombuffer(record, dtype=torch.uint8, offset=1)
        return image.view(3, 32, 32).float(), record[0]


def main() -> None:
    accelerator = make_accelerator()
    torch.manual_seed(0)
    workers = int(sys.argv[2])
    dataset: Dataset[object]
    if sys.argv[1] == "files":
        dataset = ImageFiles(sys.argv[3])
    else:
        data = ImagesInMemory()
        dataset = TensorDataset(data.images, data.labels) if sys.argv[1] == "tensors" else data
    loader = accelerator.prepare(
        DataLoader(
            dataset,
            batch_size=64,
            shuffle=True,
            num_workers=workers,
            persistent_workers=workers > 0,
        )
    )

    def run_epoch() -> None:
        for _ in loader:
            pass

    report(ms=median_milliseconds(5, run_epoch) / len(loader))
    accelerator.end_training()


if __name__ == "__main__":
    main()
