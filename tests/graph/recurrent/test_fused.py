import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from nnexport.graph.recurrent.standard import DIRECTIONS, GATES, RECURRENCE, stepwise


def operands(cell, direction, dtype=torch.float64):
    torch.manual_seed(0)
    sides, rows = len(DIRECTIONS[direction]), 4 * len(GATES[cell])
    shapes = [(6, 5, 3), (sides, rows, 3), (sides, rows, 4), (sides, 2 * rows)]
    shapes += [(sides, 5, 4)] * (2 if cell == "lstm" else 1)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])  # oneDNN takes only the second
@pytest.mark.parametrize("lengths", [None, torch.tensor([2, 6, 0, 9, 1])])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("cell", GATES)
def test_values_and_gradients_are_those_of_the_loop(cell, direction, lengths, dtype):
    x, w, r, b, *initial = inputs = operands(cell, direction, dtype)
    actual = RECURRENCE(x, w, r, b, lengths, initial, cell, direction)
    expected = stepwise(x, (w, r, b), lengths, initial, cell, direction)
    assert all(y.is_contiguous() for y in actual)
    gradients = (torch.autograd.grad(sum(y.square().sum() for y in ys), inputs) for ys in (actual, expected))
    tolerance = 1e-10 if dtype == torch.float64 else 1e-4
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("lengths", [None, torch.tensor([2, 6, 3, 4, 1])])
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh", "rnn_relu"])
def test_a_standard_cell_is_one_call_of_torchs_kernel(cell, lengths):
    x, w, r, b, *initial = operands(cell, "bidirectional", torch.float32)
    with torch.no_grad(), profile(activities=[ProfilerActivity.CPU]) as trace:
        RECURRENCE(x, w, r, b, lengths, initial, cell, "bidirectional")
    assert [event.name for event in trace.events()].count(f"aten::{cell}") == 1
