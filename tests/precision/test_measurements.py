"""Figures that were kept under one budget are those that a run under another would measure."""

import numpy as np
import pytest
import torch
from torch import nn

from nnexport.cache import Cache, private_folder
from nnexport.graph.original import Original
from nnexport.loading.data.samples import load_samples
from nnexport.loading.data.split import Part
from nnexport.loading.model import load_model
from nnexport.precision.measurements import Contender
from nnexport.verdict.budget import Budget
from nnexport.verdict.expected import Reference
from tests.purposes import task


class Gated(nn.Linear):
    def forward(self, input):
        y = super().forward(input)
        return y * (y > 0.1)


def measuring(model):
    """A function that measures a noisy copy in a new run, checks the figures, and tells whether it ran."""
    source = load_model(model)
    samples = load_samples(source, torch.randn(128, 8))
    original, part = Original(source.module, samples.binding), Part(samples, range(128), 8, first_draw=16)
    tasks = {"output": task("classify", 1, dims=("batch", 6), output="output")}

    def noisy(batch):
        return {name: y + np.float32(0.03) * np.sin(1000 * y) for name, y in original(batch).items()}

    def measure(max_drift, max_kl=0.02):
        budget = Budget(max_drift, max_kl, tasks, reference=Reference(original, max_drift))
        budget.reference(part.sample())
        contender = Contender(lambda: noisy, Cache(private_folder()).at("a mix"))
        found, wanted = contender.measure(budget, part), budget.measure(noisy, part, scored=False)
        assert (found.samples, found.looks) == (wanted.samples, wanted.looks)
        assert [x.model_dump() for x in found.figures] == [
            pytest.approx(x.model_dump()) for x in wanted.figures
        ]
        return found, "run" in vars(contender)

    return measure


def test_a_first_look_serves_every_budget_that_it_leaves_in_no_doubt():
    measure = measuring(nn.Linear(8, 6))
    first, ran = measure(0.5)
    assert ran and first.samples == 16
    assert [measure(*limits)[1] for limits in ((0.9, 0.1), (0.001, 0.02), (0.5, 1e-7))] == [False] * 3

    close = max(x.value / x.limit for x in first.figures if x.metric == "error") * 0.5
    later, ran = measure(close)
    assert ran and later.samples > 16
    assert [measure(limit)[1] for limit in (close, 1.01 * close, 0.5)] == [False, True, False]
    assert measure(0.5, None)[1] and measure(0.0)[1]


def test_nothing_is_kept_of_a_model_whose_near_ties_are_as_wide_as_the_budget():
    measure = measuring(Gated(8, 6))
    assert measure(0.5)[1] and measure(0.05)[1]
