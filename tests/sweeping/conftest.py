import csv

import numpy as np
import pytest

from tests.mixing.conftest import bench as bench

SOURCES = ["web", "code", "math"]


def write_csv(path, header, rows, **format):
    with open(path, "w", newline="", encoding=format.pop("encoding", "utf-8")) as file:  # noqa: PTH123
        csv.writer(file, **format).writerows([header, *rows])
    return path


def write_table(path, columns, values, names=None):
    names = names or [f"r{number:02}" for number in range(len(values))]
    return write_csv(path, ["run", *columns], [[name, *row] for name, row in zip(names, values, strict=True)])


def read_weights(folder):
    header, *rows = csv.reader((folder / "weights.csv").read_text().splitlines())
    return [row[0] for row in rows], header[1:], np.array([row[1:] for row in rows], float)


def codes(result):
    return {finding["code"] for finding in result["findings"]}


@pytest.fixture(scope="session")
def swarm():
    """The shares of 30 runs, and two losses that depend on them smoothly."""
    random = np.random.default_rng(0)
    shares = random.dirichlet(np.ones(3), 30)
    losses = 2 + (shares @ [[1, 0.1], [0.1, 1], [0.2, 0.3]]) ** -0.3
    return shares, losses + random.normal(0, 0.002, losses.shape)
