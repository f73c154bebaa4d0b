"""Sum the gradients of four models at once, each on its own data, with a plan that sends sums.

    python examples/gradients.py

A record is a row of features followed by its target. Each block gives its share of one model's
least-squares gradient, and each reduce function adds up one slice of every model's.
"""

import tempfile
from pathlib import Path

import numpy as np

import design
import executor

ROWS = 1_000
FEATURES = 600


class Gradients(executor.BlockJob):
    record_size = (FEATURES + 1) * 8

    def __init__(self, weights):
        self.weights = weights

    def map(self, block):
        records = np.frombuffer(block.data, np.float64).reshape(-1, FEATURES + 1)
        features = records[:, :-1]
        targets = records[:, -1]
        # Not `@`: BLAS rounds differently on different processors, and replicas must agree.
        errors = (features * self.weights[block.job]).sum(axis=1) - targets
        gradient = (features * errors[:, None]).sum(axis=0)
        return dict(enumerate(np.array_split(gradient, block.functions)))

    def combine(self, values):
        return sum(np.frombuffer(value, np.float64) for value in values)

    def reduce(self, values):
        """One sum arrives for each model."""
        yield np.stack([np.frombuffer(value[:], np.float64) for value in values])


def main() -> None:
    plan = design.build(6, r=2, scheme="camr")
    random = np.random.default_rng(0)
    weights = random.normal(size=(plan.jobs, FEATURES))
    tables = random.normal(size=(plan.jobs, ROWS, FEATURES + 1))
    with tempfile.TemporaryDirectory() as folder:
        inputs = [Path(folder, f"model-{model}.bin") for model in range(plan.jobs)]
        for path, table in zip(inputs, tables, strict=True):
            table.tofile(path)
        report = executor.run(Gradients(weights), inputs, plan=plan)
    print(report)
    for model, gradient in enumerate(np.concatenate(report.results, axis=1)):
        features = tables[model, :, :-1]
        targets = tables[model, :, -1]
        error = np.abs(gradient - features.T @ (features @ weights[model] - targets)).max()
        print(f"model {model}: largest difference from numpy's own gradient: {error:.1e}")


if __name__ == "__main__":
    main()
