"""A decision that flips on a near tie is no drift; one that flips on a clear case is."""

import copy

import pytest
import torch
from torch import nn

from nnexport.graph.original import Original
from nnexport.loading.data.samples import load_samples
from nnexport.loading.model import load_model
from nnexport.verdict.budget import Budget, Drift
from nnexport.verdict.expected import Reference
from nnexport.verdict.outputs import batch_error
from tests.purposes import as_numbers


def detections(y):
    scores, index = y[..., 0].topk(10)
    return y[..., 1:].gather(1, index[..., None].expand(-1, -1, 4)), scores, index % 5


def above_threshold(y):
    kept = y[y[..., 0] > 1]
    return kept[kept[:, 0].argsort(descending=True)]


DECISIONS = {
    "threshold": lambda y: y > 1.8,
    "threshold into floats": lambda y: torch.where(y[..., :1] > 1, y[..., 1:], 0),
    "argmax": lambda y: y.argmax(-1),
    "routing": lambda y: y[..., 3:].gather(2, y[..., :2].max(-1, keepdim=True).indices),
    "rounded probability": lambda y: y.sigmoid().round(),
    "topk": detections,
    "smallest": lambda y: y[..., 0].topk(8, largest=False).indices,
    "sort": lambda y: y[..., 0].argsort(1),
    "sliced sort": lambda y: y[..., 0].argsort(1, descending=True)[:, :5],
    "filter": lambda y: y[y[..., 0] > 1],
    "filter and sort": above_threshold,
    "nonzero": lambda y: (y[..., 0] > 1).nonzero(),
}


class Decides(nn.Module):
    def __init__(self, decide):
        super().__init__()
        self.decide, self.score = decide, nn.Linear(16, 5, bias=False)
        nn.init.orthogonal_(self.score.weight)

    def forward(self, x):
        return self.decide(self.score(x))


def judged(decide, noise, other=None):
    """The outputs and the problems of a copy whose scores have an error of `noise`."""
    torch.manual_seed(0)
    model, x = Decides(decide), torch.randn(8, 8, 60, 16)
    moved = copy.deepcopy(model)
    moved.score.weight.data += noise / 4 * torch.randn(5, 16)
    moved.decide = other or decide
    binding = load_samples(load_model(model), x[0]).binding
    original, batches = Original(model, binding), [{"x": each.numpy()} for each in x]
    budget = Budget(0.1, None, as_numbers(original(batches[0])), reference=Reference(original, 0.1))
    outputs = budget.compare(Original(moved, binding), batches)
    return outputs, list(budget.problems(Drift(outputs)))


@pytest.mark.parametrize("kind", DECISIONS)
def test_near_ties_pass_and_are_counted(kind):
    outputs, problems = judged(DECISIONS[kind], 0.02)
    assert not problems and outputs[0].tied > 0


@pytest.mark.parametrize("kind", DECISIONS)
def test_scores_far_over_the_budget_fail(kind):
    assert judged(DECISIONS[kind], 0.4)[1]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (detections, lambda y: tuple(part.flip(1) for part in detections(y))),
        (detections, lambda y: (detections(y)[0], detections(y)[1], detections(y)[2].flip(1))),
        (lambda y: y.relu() > 0, lambda y: y.relu() >= 0),
        (lambda y: (4 * y - 14).sigmoid() > 0.003, lambda y: (4 * y - 14).sigmoid() > 0.0001),
        (lambda y: y[y[..., 0] > 1], lambda y: y[y[..., 0] > 1][:-20]),
        (lambda y: y[y[..., 0] > 1], lambda y: y[y[..., 0] > 9]),
    ],
)
def test_a_wrong_order_pairing_threshold_or_length_is_no_tie(right, wrong):
    assert judged(right, 0, wrong)[1]


def test_exact_ties_may_go_to_the_lower_index():
    def stable(y):
        return y[..., 0].clamp(max=0).sort(dim=1, descending=True, stable=True).indices[:, :10]

    outputs, problems = judged(lambda y: y[..., 0].clamp(max=0).topk(10).indices, 0, stable)
    assert outputs[0].mismatch > 0.5 and not problems


def test_rounding_noise_is_no_error_but_a_small_output_is_judged():
    def residual(y):
        return (y - y.mean(-1, keepdim=True)).sum(-1)

    outputs, problems = judged(residual, 0, lambda y: residual(y.flip(-1)))
    assert outputs[0].error > 0.5 and not problems
    assert judged(lambda y: y * 1e-9, 0.3)[1]


def test_randomness_is_not_taken_for_rounding():
    assert judged(lambda y: y + torch.randn_like(y), 0)[1]


def test_a_float_export_is_not_excused_by_a_mask_or_an_offset():
    torch.manual_seed(0)
    for hide in (lambda y: y + 1e4, lambda y: y.masked_fill(torch.arange(5) == 0, -1e9)):
        model, batch = Decides(hide), {"x": torch.randn(4, 16).numpy()}
        original = Original(model, load_samples(load_model(model), batch).binding)
        wrong = original({"x": -batch["x"]})
        assert batch_error(original, batch, original(batch), wrong) > 1
