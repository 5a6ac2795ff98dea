"""Usage: products.py ROWS INNER COLUMNS

Times a linear layer's three float32 products in LibTorch's BLAS and in its oneDNN, on one thread.
`choose_library` in src/kernels/products.cpp follows from the result.
"""

import sys
from collections.abc import Callable

import torch
from common import median_milliseconds, report
from torch import Tensor


def main(rows: int, inner: int, columns: int) -> None:
    torch.set_num_threads(1)
    x, weight, gradient = (
        torch.randn(rows, inner),
        torch.randn(columns, inner),
        torch.randn(rows, columns),
    )

    def rate(linear: Callable[[Tensor, Tensor], Tensor]) -> float:
        pairs = (x, weight), (gradient, weight.T), (gradient.T, x.T)
        duration = median_milliseconds(9, lambda: [linear(*pair) for pair in pairs])
        return 6 * rows * inner * columns / duration / 1e6

    report(
        blas=rate(torch.nn.functional.linear),
        onednn=rate(
            lambda left, right: torch.ops.mkldnn._linear_pointwise(
                left, right, None, "none", [], ""
            )
        ),
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
