"""A sparse tensor that the model holds becomes a dense weight, or a gather if it is mostly zero."""

import onnx_ir as ir
import pytest
import torch
from torch import nn

from tests.jobs import error, optimize, run_plain
from tests.support import Net, assert_same_values, captured, mostly_slow, op_counts

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")

NODES = 200

USES = {
    "sparse.mm": lambda m, x: torch.sparse.mm(m.links, x[0]),
    "spmm": lambda m, x: torch.spmm(m.links.to(x.device), x[0]),
    "operator": lambda m, x: m.links @ x[0] + m.links.t() @ x[1],
    "on the right": lambda m, x: x[0].t() @ m.links,
    "scaled": lambda m, x: (0.5 * m.links).mm(x[0]) / m.links.shape[0],
    "degrees": lambda m, x: x * torch.sparse.sum(m.links, 1).to_dense()[:, None],
    "entries": lambda m, x: x[:, m.links.indices()[1]] * m.links.values()[:, None],
    "addmm": lambda m, x: torch.addmm(x[1], m.links, x[0]),
    "listed": lambda m, x: sum(links @ x[0] for links in m.supports),
}


def adjacency(share):
    random = torch.Generator().manual_seed(0)
    weights = torch.rand(NODES, NODES, generator=random, dtype=torch.float64)
    return (weights * (weights < share) / share).to_sparse()


@pytest.mark.parametrize("share", [0.005, 0.2])
@pytest.mark.parametrize("name", USES)
def test_each_use_gives_the_models_values(name, share):
    model = Net(USES[name], supports=[adjacency(share), adjacency(share).to_sparse_csr()])
    model.register_buffer("links", adjacency(share))
    graph = captured(model, x=torch.randn(2, NODES, 3, dtype=torch.float64))
    assert_same_values(graph, {"x": torch.randn(3, NODES, 5, dtype=torch.float64)})
    assert model.get_buffer("links").is_sparse and model.supports[0].is_sparse
    if name == "sparse.mm":
        assert bool(op_counts(graph)["index_select"]) == (share < 0.1)


class Convolution(nn.Linear):
    def forward(self, x, links):
        return torch.sparse.mm(links, super().forward(x))


@pytest.mark.parametrize("share", mostly_slow([0.005, 0.2], [0.005]))
def test_a_graph_convolution_that_is_handed_its_adjacency(share, tmp_path):
    model = Net(lambda m, x: m.second(m.first(x, m.links).relu(), m.links))
    model.first, model.second = Convolution(8, 16), Convolution(16, 4)
    model.register_buffer("links", adjacency(share).float())
    result = optimize(model.eval(), [{"x": torch.randn(NODES, 8)} for _ in range(20)], tmp_path, stock=True)
    x = torch.randn(NODES, 8)
    assert result.report.ok and error(model(x), *run_plain(result, x=x)) < 0.05
    assert error(model(x), result.module(x).detach().numpy()) < 1e-5
    stored = ir.load(result.path / "model.onnx").graph.initializers.values()
    assert (max(value.const_value.size for value in stored) == NODES**2) == (share > 0.1)
