import torch
from torch import nn

from nnexport.graph.rolling import roll_loops
from nnexport.passes.pack_gates import pack_gates
from tests.graph.rolling.support import Net2
from tests.support import check_pass


def _after_rolling(graph):
    """Rolling comes first, and must leave these cells to the pass."""
    rolled, outcomes = roll_loops(graph)
    assert rolled is graph and not outcomes
    return pack_gates(graph)


def _four_gates(self, x, h):
    i, f, g, o = (w(x) + u(h) for w, u in zip(self.w, self.u, strict=True))
    return o.sigmoid() * (f.sigmoid() * h + i.sigmoid() * g.tanh()).tanh()


def _gate_layers():
    return {name: nn.ModuleList(nn.Linear(n, 4) for _ in range(4)) for name, n in (("w", 3), ("u", 4))}


def test_a_lone_cell_gets_one_product():
    inputs = {"x": torch.randn(2, 3), "y": torch.randn(2, 4)}
    check_pass(_after_rolling, Net2(_four_gates, **_gate_layers()), applied=1, ops={"linear": 1}, **inputs)
    builtin = Net2(lambda self, x, y: self.cell(x, (y, y)), cell=nn.LSTMCell(3, 4))
    check_pass(_after_rolling, builtin, applied=1, ops={"linear": 1}, **inputs)


def test_a_loop_of_fixed_count_stays_and_its_steps_share_one_packed_weight():
    def forward(self, x, h):
        for _ in range(3):
            h = _four_gates(self, x, h)
        return h

    inputs = {"x": torch.randn(2, 3), "y": torch.randn(2, 4)}
    graph = check_pass(
        _after_rolling, Net2(forward, **_gate_layers()), applied=1, ops={"linear": 3}, **inputs
    )
    assert len(list(graph.module.buffers())) == 2
