"""The search's sensitivities follow the figures that the verdict holds."""

import numpy as np
import pytest

from tests.purposes import task
from tests.verdict.test_budget import judge

CASES = [
    ("classify", (64, 10), "error", "between classes", 0),
    ("classify", (64, 3), "error", "best two", 1),
    ("classify", (64, 10), "KL", "all values", 2),
    ("embed", (64, 40), "error", "the standard deviation", 0),
    ("multilabel", (64, 1), "KL", "label 0", 1),
]


@pytest.mark.parametrize(("name", "shape", "metric", "part", "reading"), CASES)
def test_a_probe_predicts_its_figure(name, shape, metric, part, reading):
    random, dims = np.random.default_rng(0), ("batch", *shape[1:])
    y, error = (scale * random.standard_normal(shape, np.float32) for scale in (2, 0.05))
    (figure,) = (
        x for x in judge(y, y + error, (name, 1))[0].parts if x.metric == metric and x.part.endswith(part)
    )
    probe = task(name, 1, dims=dims).readings("y")[reading].probe
    moves = [
        (probe(y, dims, {}, random.standard_normal(shape, np.float32)) * error).sum() for _ in range(1500)
    ]
    predicted = np.mean(np.square(moves)) ** (0.5 if metric == "error" else 1)
    assert predicted == pytest.approx(figure.value, rel=0.15)
