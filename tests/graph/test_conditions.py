"""Branches on sizes: the file gives the module's answer, or fails and says why."""

import itertools
import logging
import math
import numbers
import pickle

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnexport
from nnexport.export.size_checks import with_size_checks
from nnexport.graph import conditions
from nnexport.report import wording
from nnexport.results.folder import PAGE_FILE
from nnexport.runtimes import tensorrt
from nnexport.tensors import TensorSpec
from tests.jobs import ALL_INT8, Residual, error, op_types, optimize, run_plain
from tests.support import Net, captured

LEVELS = list(ort.GraphOptimizationLevel.__members__.values())


def session(model, level=ort.GraphOptimizationLevel.ORT_ENABLE_ALL):
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    return ort.InferenceSession(model, options)


def branching(test):
    return Net(lambda m, x: m.fc(x) * (-1 if test(*x.shape[:-1]) else 1), fc=nn.Linear(4, 4))


def conditions_of(test):
    graph = captured(Net(lambda m, x: x + 1 if test(*x.shape[1:]) else x), x=torch.randn(2, 6, 10))
    found = conditions.simplified([each for each in graph.conditions if each.is_branch], graph.inputs)
    return conditions.tightest(found), graph.inputs


def answers(run, x):
    try:
        return np.array_equal(run.run(None, {"x": x})[0], -x)
    except ort.capi.onnxruntime_pybind11_state.Fail as failure:
        assert "captured only for" in str(failure)
        return False


@pytest.mark.parametrize(
    ("test", "text"),
    [
        (lambda h, w: h * w >= 200, ["x_1 * x_2 <= 199"]),
        (lambda h, w: (w + 3) // 4 == 3, ["x_2 >= 9", "x_2 <= 12"]),
        (lambda h, w: w * 0.1 > 1.2 or w > 10**7, ["x_2 <= 11"]),  # 12 * 0.1 is a little over 1.2
        (lambda h, w: w > 10**12, ["x_2 <= 1000000000000"]),
        (lambda h, w: w % 5 or h == 17, ["x_2 % 5 == 0", "x_1 != 17"]),
        (lambda h, w: h / w > 0.7, ["x_1 / x_2 <= 0.7"]),
        (lambda h, w: (h - w) // 3 == -2 and (h - w) % 4 < 3, None),
        (lambda h, w: max(h, w) > 15 or math.ceil(h / 4) > math.floor(w / 3), None),
    ],
)
def test_the_check_agrees_with_python_at_every_size(test, text):
    found, specs = conditions_of(test)
    assert text is None or conditions.requirement(found, specs) == text
    x = ir.val("x", ir.DataType.FLOAT, ["batch", "x_1", "x_2"])
    node = ir.node("Neg", [x], outputs=[ir.val("y", ir.DataType.FLOAT, x.shape)], name="/Neg")
    graph = ir.Graph([x], node.outputs, nodes=[node], opset_imports={"": 20}, name="graph")
    model = with_size_checks(ir.Model(graph, ir_version=10), found, specs)
    run = session(ir.to_proto(model).SerializeToString())
    for h, w in itertools.product(range(1, 22), repeat=2):
        same_path = bool(test(h, w)) == bool(test(6, 10))
        assert answers(run, np.ones((1, h, w), np.float32)) == same_path, (h, w)


def is_large(size):
    return isinstance(size, numbers.Integral) and size > 100


@pytest.mark.parametrize("test", [lambda h, w: is_large(w), lambda h, w: type(w) is int and w > 100])
def test_a_size_passes_for_an_int(test):
    assert conditions.requirement(*conditions_of(test)) == ["x_2 <= 100"]


def test_a_size_that_is_read_as_text_is_fixed_and_one_in_a_message_is_not():
    def test(h, w):
        logging.getLogger("model").debug(f"the height is {h}")
        return len(f"{w}") > 2

    assert conditions_of(test)[1][0].shape == ("batch", "x_1", 10)


def test_a_condition_nested_under_a_size_of_one_is_checked(tmp_path):
    model = branching(lambda batch, length: batch == 1 and length > 100_000)
    result = optimize(model, torch.randn(4, 6, 4), tmp_path, precision="fp32")
    for x in (torch.randn(1, 100_000, 4), torch.randn(2, 100_001, 4)):
        assert error(model(x), *run_plain(result, x=x)) < 1e-5
    with pytest.raises(Exception, match="captured only for"):
        run_plain(result, x=torch.randn(1, 100_001, 4))


def test_axes_of_one_name_are_told_apart():
    square = conditions.Condition(conditions.Operation("==", (("x", 0), ("x", 1))))
    assert square.text([TensorSpec("x", ("n", "n"), "float32")]) == "x.shape[0] == x.shape[1]"


class TwoHeads(nn.Module):
    """The second output does not read the input whose size is tested."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32, 32)

    def forward(self, x, extra):
        sign = -1 if x.shape[1] * x.shape[2] > 100 else 1
        return self.fc(x.flatten(1, 2)) * sign, extra * sign


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    model, data = TwoHeads().eval(), {"x": torch.randn(16, 4, 5, 32), "extra": torch.randn(16, 3)}
    return model, optimize(model, data, tmp_path_factory.mktemp("limited"), skip=ALL_INT8)


def of_size(height, width):
    return {"x": torch.randn(1, height, width, 32), "extra": torch.randn(1, 3)}


@pytest.mark.parametrize("level", LEVELS)
def test_a_quantized_file_fails_past_the_branch_for_every_output(limited, level):
    model, result = limited
    assert result.report.ok and result.report.precision == "int8"
    run, inside = session(result.path / "model.onnx", level), of_size(10, 10)
    actual = run.run(None, {name: x.numpy() for name, x in inside.items()})
    assert all(error(a, b) < 0.05 for a, b in zip(model(**inside), actual, strict=True))
    for output in run.get_outputs():
        with pytest.raises(Exception, match=r"captured only for \[\[x_1 \* x_2 <= 100"):
            run.run([output.name], {name: x.numpy() for name, x in of_size(101, 1).items()})


def test_the_report_the_session_and_the_module_state_the_range(limited):
    model, result = limited
    assert result.report.size_conditions == ["x_1 * x_2 <= 100"]
    assert wording.size_range(result.report) == ["only for x_1 * x_2 <= 100; other sizes fail"]
    assert "x_1 * x_2 &lt;= 100" in (result.path / PAGE_FILE).read_text()
    with pytest.raises(nnexport.InputError, match=r"only for x_1 \* x_2 <= 100, and got x \(1, 11, 10, 32\)"):
        nnexport.load(result.path)(**of_size(11, 10))
    inside = of_size(9, 11)
    for module in (result.module, pickle.loads(pickle.dumps(result.module))):
        torch.testing.assert_close(module(**inside), model(**inside))
        with pytest.raises(AssertionError, match=r"only for x_1 \* x_2 <= 100"):
            module(**of_size(11, 10))
    exported = torch.export.export(result.module, tuple(inside.values())).module()
    torch.testing.assert_close(exported(*inside.values()), model(**inside))


@pytest.mark.slow
def test_a_size_that_an_operator_assumed_is_checked_too(tmp_path):
    model = Net(lambda m, x: torch.stack([part.sum(1) for part in x.split(5000, 1)]).sum(0))
    result = optimize(model, torch.randn(4, 6, 4), tmp_path, precision="fp32")
    assert result.report.size_conditions == ["x_1 <= 5000"]


@pytest.mark.slow
def test_data_on_both_sides_of_a_branch_is_refused(tmp_path):
    data = [torch.randn(2, 5, 4), torch.randn(2, 30, 4)]
    with pytest.raises(nnexport.InputError, match="one path if x_1 <= 20 and another if not"):
        optimize(branching(lambda _, length: length > 20), data, tmp_path, precision="fp32")


def test_what_torch_assumes_and_a_harmless_shortcut_add_no_check(tmp_path):
    def forward(m, x):
        y = F.max_pool2d(m.conv(x), 2).flatten(2).mean(2)
        return y + 0 if x.shape[0] > 1 else y

    model = Net(forward, conv=nn.Conv2d(3, 4, 3, padding=1))
    result = optimize(model, torch.randn(4, 3, 8, 8), tmp_path, precision="fp32")
    x = torch.randn(1, 3, 2, 2)
    assert not result.report.size_conditions and error(model(x), *run_plain(result, x=x)) < 1e-5


@pytest.mark.slow
def test_an_ordinary_network_gets_no_check(tmp_path):
    result = optimize(Residual(), torch.randn(4, 3, 16, 16), tmp_path, precision="fp32")
    assert not result.report.size_conditions and "Where" not in op_types(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("test", "text", "inside", "outside"),
    [
        (lambda batch, h, w: h == w, "x.shape[1] == x.shape[2]", (1, 7, 7), (1, 6, 7)),
        (lambda batch, h, w: h == 1, "x_1 != 1", (1, 2, 1), (1, 1, 6)),
        (lambda batch, h, w: batch == 1 and h > 50, "(batch != 1 or x_1 <= 50)", (2, 60, 6), (1, 60, 6)),
        (lambda batch, h, w: batch * h > 12, "batch * x_1 <= 12", (4, 3, 9), (3, 6, 6)),
    ],
)
def test_other_kinds_of_branch(tmp_path, test, text, inside, outside):
    model = branching(test)
    result = optimize(model, torch.randn(2, 6, 6, 4), tmp_path, precision="fp32")
    assert result.report.ok and result.report.size_conditions == [text]
    x = torch.randn(*inside, 4)
    assert error(model(x), *run_plain(result, x=x)) < 1e-5
    with pytest.raises(Exception, match="captured only for"):
        run_plain(result, x=torch.randn(*outside, 4))


@pytest.mark.slow
def test_a_branch_after_a_rolled_loop(tmp_path):
    def forward(m, x):
        h = x.new_zeros(x.shape[0], 4)
        for step in range(x.shape[1]):
            h = torch.tanh(m.input(x[:, step]) + m.hidden(h))
        return -h if x.shape[1] > 300 else h

    model = Net(forward, input=nn.Linear(4, 4), hidden=nn.Linear(4, 4))
    result = optimize(model, torch.randn(4, 9, 4), tmp_path, precision="fp32")
    x = torch.randn(1, 300, 4)
    assert result.report.size_conditions == ["sequence <= 300"]
    assert error(model(x), *run_plain(result, x=x)) < 1e-4


@pytest.mark.slow
def test_tensorrt_builds_the_check_and_its_profile_stays_inside(tmp_path):
    model = branching(lambda batch, h, w: batch * h > 40 or h < 3 or h / w > 2.5 or w % 2)
    result = optimize(model, torch.randn(2, 6, 6, 4), tmp_path, target="tensorrt", precision="fp16")
    assert result.report.ok and result.report.gpu.profile["batch"] == (1, 4, 4)
    assert (result.report.gpu.engine is not None) == bool(
        tensorrt.library(tensorrt.RTX) or tensorrt.gpu_name()
    )
    with pytest.raises(Exception, match="captured only for"):
        run_plain(result, x=torch.randn(1, 6, 2, 4))
    with pytest.raises(nnexport.InputError, match="go beyond that"):
        optimize(model, torch.randn(2, 6, 6, 4), tmp_path, target="tensorrt", shape_range="x_1=3:6:99")


def test_a_bound_is_tried_at_a_size_that_the_other_conditions_let_in():
    """Neither 23 nor 12 is a multiple of 8."""
    axis, operation = ("x", 2), conditions.Operation
    bound = conditions.Condition(operation(">=", (axis, 24)))
    multiple = conditions.Condition(operation("==", (operation("%", (axis, 8)), 0)))
    tried = [x[axis] for x in conditions.counterexamples(bound, {axis: 24}, [[axis]], kept=[multiple])]
    assert 16 in tried and all(size < 24 and size % 8 == 0 for size in tried)


def test_area_resizing_is_right_where_the_samples_stride_does_not_fit(tmp_path):
    model = Net(lambda m, x: F.interpolate(m.conv(x), (8, 8), mode="area"), conv=nn.Conv2d(3, 4, 1))
    result, x = (
        optimize(model, torch.randn(8, 3, 24, 24), tmp_path, precision="fp32"),
        torch.randn(1, 3, 16, 16),
    )
    assert error(model(x), run_plain(result, x=x)[0]) < 1e-5
