"""Operations that would fix an axis or export as a loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Net, assert_same_values, captured, mostly_slow, op_counts

POOLS = {
    "max_pool1d": lambda m, x: F.max_pool1d(x[:, 0], 3, 2, 1),
    "dilated, with ceil_mode": lambda m, x: F.max_pool1d(x[:, 0], 2, dilation=2, ceil_mode=True),
    "max over the length": lambda m, x: F.max_pool1d(x[:, 0], x.size(3)),
    "mean over the picture": lambda m, x: F.avg_pool2d(x, x.shape[2:]),
    "mean over the width": lambda m, x: F.avg_pool2d(x, (1, x.size(3))),
    "adaptive max": lambda m, x: F.adaptive_max_pool2d(x, 1),
    "adaptive mean that keeps the width": lambda m, x: F.adaptive_avg_pool2d(x, (1, None)),
    "adaptive mean over uneven windows": lambda m, x: F.adaptive_avg_pool2d(x, (4, 5)),
    "adaptive max over uneven windows": lambda m, x: F.adaptive_max_pool2d(x, (4, 5)),
    "adaptive mean that enlarges": lambda m, x: F.adaptive_avg_pool1d(x[:, 0], 30),
}


ONE_OF_EACH_KIND = ["max_pool1d", "mean over the width", "adaptive max", "adaptive mean over uneven windows"]


@pytest.mark.parametrize("name", mostly_slow(POOLS, quick=ONE_OF_EACH_KIND))
def test_a_pool_leaves_its_axes_dynamic(name):
    graph = captured(Net(POOLS[name]), x=torch.randn(2, 3, 6, 12, dtype=torch.float64))
    assert graph.inputs[0].shape[3] == "x_3"
    assert_same_values(graph, {"x": torch.randn(3, 3, 6, 17, dtype=torch.float64)})


@pytest.mark.parametrize(("mode", "padding"), [("sum", None), ("mean", None), ("max", None), ("mean", 0)])
def test_bags_of_one_length_are_a_lookup(mode, padding):
    model = Net(lambda m, x: m.bag(x), bag=nn.EmbeddingBag(5, 4, mode=mode, padding_idx=padding)).double()
    graph = captured(model, x=torch.randint(5, (2, 3)))
    assert op_counts(graph)["embedding"] == 1
    assert_same_values(graph, {"x": torch.tensor([[0, 0, 0, 0], [1, 0, 4, 4], [2, 3, 1, 0]])})


def test_a_grouped_product_takes_any_sizes_of_groups():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.Parameter(torch.randn(3, 8, 4))

        def forward(self, x, ends):
            return F.grouped_mm(x, self.experts, offs=ends)

    model = Mixture()
    graph = captured(model, x=torch.randn(6, 8), ends=torch.tensor([2, 3, 6], dtype=torch.int32))
    assert op_counts(graph)["linear"] == 3
    x, (first, _, last) = torch.randn(9, 8), model.experts
    (y,) = graph.module(x, torch.tensor([4, 4, 9], dtype=torch.int32))
    torch.testing.assert_close(y, torch.cat([x[:4] @ first, x[4:] @ last]))
