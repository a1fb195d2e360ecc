"""Each formula is held to an experiment: change one position, and see where the result changes."""

import pytest
import torch
from torch import fx

from nnexport.graph import positions

aten = torch.ops.aten
X = (3, 4, 5)

# The operator, its arguments (a tuple is a tensor's shape), and the first one's axes that stay apart.
CASES = [
    (aten.add.Tensor, [X, (4, 5)], [0, 1, 2]),
    (aten.linear.default, [X, (6, 5)], [0, 1]),
    (aten.matmul.default, [X, (5, 6)], [0, 1]),
    (aten.baddbmm.default, [(3, 4, 6), X, (3, 5, 6)], [0, 1, 2]),
    (aten.scaled_dot_product_attention.default, [X, (3, 6, 5), (3, 6, 2)], [1]),
    (aten.layer_norm.default, [X, [4, 5]], [0]),
    (aten.softmax.int, [X, 1], [0, 2]),
    (aten.cumsum.default, [X, -2], [0, 2]),
    (aten.flip.default, [X, [0, 2]], [1]),
    (aten.roll.default, [X, [1]], []),
    (aten.mean.dim, [X, [0, 1]], [2]),
    (aten.sum.dim_IntList, [X, [1], True], [0, 2]),
    (aten.sum.default, [X], []),
    (aten.select.int, [X, 0, 1], [1, 2]),
    (aten.slice.Tensor, [X, 1, 1], [0, 2]),
    (aten.slice.Tensor, [X, 1], [0, 1, 2]),
    (aten.constant_pad_nd.default, [X, [0, 0, 1, -1]], [0, 2]),
    (aten.permute.default, [X, [2, 0, 1]], [0, 1, 2]),
    (aten.unsqueeze.default, [X, -2], [0, 1, 2]),
    (aten.reshape.default, [X, [12, 5]], [2]),
]


def node_of(operator, values):
    graph = fx.Graph()
    args = [graph.placeholder(f"x{n}") if torch.is_tensor(x) else x for n, x in enumerate(values)]
    node = graph.call_function(operator, tuple(args))
    for each, value in zip([*args, node], [*values, operator(*values)], strict=True):
        if isinstance(each, fx.Node):
            each.meta["val"] = value
    return node


@pytest.mark.parametrize(("operator", "arguments", "apart"), CASES, ids=[str(case[0]) for case in CASES])
def test_a_position_reaches_only_its_own_place(operator, arguments, apart):
    values = [torch.randn(x) if isinstance(x, tuple) else x for x in arguments]
    formula = positions.formula(node_of(operator, values))
    assert [n for n, x in enumerate(formula.operands[0]) if formula.destination(x) is not None] == apart
    for result_axis in range(len(formula.result)):
        for operand, axis in formula.sources(result_axis).items():
            changed = list(values)
            changed[operand] = values[operand].index_fill(axis, torch.tensor(1), 2)
            reached = (operator(*changed) != operator(*values)).nonzero()[:, result_axis]
            assert reached.unique().tolist() == [1]


def test_an_operation_without_a_formula_is_unknown():
    assert positions.formula(node_of(aten.tril.default, [torch.randn(X)])) is None
