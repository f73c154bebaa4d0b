"""Multiply a tall matrix's transpose by a vector, a block of rows at a time, with numpy.

    python examples/matrix_vector.py

A record is a row of the matrix A, followed by that row's entry of the vector x. Each block gives
its share of Aᵀx, and each reduce function adds up one slice of it.
"""

import tempfile
from pathlib import Path

import numpy as np

import design
import executor

ROWS = 2_000
COLUMNS = 600


class MatrixVector(executor.BlockJob):
    record_size = (COLUMNS + 1) * 8

    def map(self, block):
        records = np.frombuffer(block.data, np.float64).reshape(-1, COLUMNS + 1)
        # Not `x @ A`: BLAS rounds differently on different processors, and every server that
        # maps a block must give the same bytes.
        product = (records[:, :-1] * records[:, -1:]).sum(axis=0)
        return dict(enumerate(np.array_split(product, block.functions)))

    def reduce(self, values):
        yield sum(np.frombuffer(value[:], np.float64) for value in values)


def main() -> None:
    random = np.random.default_rng(0)
    A = random.normal(size=(ROWS, COLUMNS))
    x = random.normal(size=ROWS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.bin")
        np.column_stack([A, x]).tofile(path)
        report = executor.run(MatrixVector(), path, plan=design.build(5, 0.6, r_star=2))
    print(report)
    error = np.abs(np.concatenate(report.results) - A.T @ x).max()
    print(f"largest difference from numpy's own product: {error:.1e}")


if __name__ == "__main__":
    main()
