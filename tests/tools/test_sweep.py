"""The sweep must be able to fail."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.support import Net
from tools.sweep import Row, drift, verify
from tools.sweep_cases import Case


def case(**settings):
    def inputs(draw):
        return {"x": draw.rng().normal(size=(draw.count, draw.size)).astype(np.float32)}

    return Case("torch", lambda: Net(lambda m, x: x), inputs, (4, 6), **settings)


@pytest.mark.parametrize(
    ("shape", "body", "class_axis", "outcome"),
    [
        ("B, N", "y = Identity(x)", -1, ("verified", True, True)),
        ("2, 4", "y = Identity(x)", -1, ("verified", False, False)),
        ("B, N", "c = Constant<value = float {1.05}>() y = Mul(x, c)", -1, ("verified", True, True)),
        ("B, N", "c = Constant<value = float {1.15}>() y = Mul(x, c)", None, ("WRONG", True, True)),
        ("B, N", "y = Sqrt(x)", None, ("WRONG", True, True)),
        ("B, N", "c = Constant<value_ints = [-1, 4]>() y = Reshape(x, c)", None, ("WRONG", True, True)),
    ],
    ids=["exact", "fixed", "within the budget", "over the budget", "NaN", "fails at another length"],
)
def test_verdicts(tmp_path, shape, body, class_axis, outcome):
    header = '<ir_version: 10, opset_import: ["": 20]>'
    text = f"{header} net (float[{shape}] x) => (float[?, ?] y) {{ {body} }}"
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    row, checked = Row("net", "nnexport"), case(class_axis=class_axis)
    verify(row, checked, checked.build(), tmp_path / "model.onnx", tmp_path)
    assert (row.verdict, row.other_batch, row.other_size) == outcome


def test_the_outside_figures_against_a_worked_example():
    session = SimpleNamespace(run=lambda _, batch: [batch["x"] + [np.log(3), 0]])
    error, kl = drift(Net(lambda m, x: x), session, [{"x": np.ones((1, 2))}], case())
    assert error == pytest.approx(np.log(3) / 2**0.5)
    assert kl == pytest.approx((np.log(0.5 / 0.75) + np.log(0.5 / 0.25)) / 2)
