"""Random graphs from the parts that the pass knows. None may change its values, grow or slow down."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch import nn

from nnexport.graph.cost import flops
from nnexport.passes.merge_linears import merge_linears
from tests.support import assert_same_values, captured_static, shaken

KINDS = [
    "linear",
    "linear",
    "matmul",
    "conv",
    "again",
    "lora",
    "sum",
    "sum",
    "scale",
    "shift",
    "norm",
    "tanh",
    "view",
]
# A kind of step, how far back its two inputs are, and a width.
STEP = st.tuples(
    st.sampled_from(KINDS), st.sampled_from([1, 1, 1, 2, 3]), st.integers(1, 4), st.sampled_from([1, 4, 4, 7])
)


class RandomGraph(nn.Module):
    """Every value is (batch, 4, width), so that a width of 4 can be mistaken for the other axis."""

    def __init__(self, steps, one_hot):
        super().__init__()
        self.one_hot, self.steps, self.parts = one_hot, [], nn.ModuleList()
        widths, linears = [4], {}
        for kind, back, other, width in steps:
            a, b = max(len(widths) - back, 0), max(len(widths) - other, 0)
            have = widths[a]
            if kind == "again" and have in linears:
                part = linears[have]
            elif kind in ("linear", "again", "matmul"):
                part = linears[have] = nn.Linear(have, width, bias=other % 2 == 1)
            elif kind == "conv":
                part = nn.Conv1d(have, width, 1)
            elif kind == "lora":
                part = nn.ModuleList([nn.Linear(have, width), nn.Linear(have, 1), nn.Linear(1, width)])
            else:
                part = nn.LayerNorm(have)
            b = b if widths[b] in (1, have) else a
            self.steps.append((kind, a, b))
            self.parts.append(part)
            widths.append(width if kind in ("conv", "lora") else getattr(part, "out_features", have))

    def forward(self, x):
        values = [F.one_hot(x, 4).double() if self.one_hot else x]
        for (kind, a, b), part in zip(self.steps, self.parts, strict=True):
            values.append(run(kind, part, values[a], values[b]))
        read = {a for _, a, _ in self.steps} | {b for kind, _, b in self.steps if kind == "sum"}
        return [value for number, value in enumerate(values) if number not in read]


def run(kind, part, x, other):
    special = {
        "matmul": lambda: x @ part.weight.T,
        "conv": lambda: part(x.transpose(1, 2)).transpose(1, 2),
        "lora": lambda: part[0](x) + 0.5 * part[2](part[1](F.dropout(x, training=False))),
        "sum": lambda: torch.sub(x, other, alpha=2),
        "scale": lambda: x / part.weight,
        "shift": lambda: part.bias - x,
        "tanh": x.tanh,
        "view": lambda: x.transpose(1, 2) if x.shape[2] == 4 else x.flatten(0, 1).unflatten(0, (-1, 4)),
    }
    return special[kind]() if kind in special else part(x)


def cost(graph):
    matrices = {w.untyped_storage().data_ptr(): w.numel() for w in graph.module.buffers() if w.ndim > 1}
    return sum(map(flops, graph.nodes())), sum(matrices.values())


@pytest.mark.slow
def test_random_graphs():
    rewrites = set()

    @settings(
        max_examples=30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @example(
        [("norm", 1, 1, 4), ("view", 1, 1, 4), ("view", 1, 1, 4), ("lora", 1, 1, 7), ("conv", 2, 1, 4)], False
    )
    @given(st.lists(STEP, min_size=6, max_size=12), st.booleans())
    def check(steps, one_hot):
        def sample():
            return torch.randint(4, (2, 4)) if one_hot else torch.randn(2, 4, 4).double()

        torch.manual_seed(0)
        graph = captured_static(shaken(RandomGraph(steps, one_hot)).double(), x=sample())
        before = cost(graph)
        rewrites.update(outcome.reason for outcome in merge_linears(graph) if outcome.applied)
        graph.tidy()
        assert_same_values(graph, {"x": sample()})
        assert all(new <= old for new, old in zip(cost(graph), before, strict=True))
        assert not any(outcome.applied for outcome in merge_linears(graph))

    check()
    for rule in ("chain", "split", "summed", "scale", "norm", "lookup"):
        assert any(rule in reason for reason in rewrites), f"no graph exercised: {rule}"
