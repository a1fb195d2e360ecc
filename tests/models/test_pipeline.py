"""Every reference layer goes through the main job, with a bound on each layer's drift."""

import pytest

import nnexport
from nnexport import models, structure
from nnexport.jobs import pipeline
from tests.jobs import ALL_INT8, AS_IF_LARGE, assert_as_dynamic_as_stock, error, optimize
from tests.models.cases import CASES

BOUNDS = {"fp32": 1e-4, "int8": 0.08}
# One of each family is in the quick tests.
QUICK = {"LoRALinear", "Embedding", "GELU-tanh", "Conv2d-reflect", "ConvTranspose1d", "AdaptiveMaxPool1d"}
QUICK |= {"GroupNorm", "LSTMCell", "MultiheadAttention-sizes", "MLP"}
NEEDING_THE_SEARCH = {
    "ResNet",
    "ResNet-bottleneck",
}  # their outputs barely vary, so all in int8 is too near the limit


def flat(inputs):
    return {"_".join(map(str, path)): x.numpy() for path, x in structure.leaves(inputs)}


def has_a_weight_for_int8(model):
    """UnfoldConv2d multiplies by a stack of matrices, one for each group, which stays in float."""
    weights = (
        x for part in model.modules() if "Norm" not in type(part).__name__ for x in part.parameters(False)
    )
    return any(weight.ndim > 1 for weight in weights) and not isinstance(model, models.UnfoldConv2d)


@pytest.fixture
def one_export(monkeypatch):
    """Exporting takes most of a run, so both precisions start from one export."""
    done, prepare = [], pipeline.prepare

    def once(*args):
        done[:] = done or [prepare(*args)]
        return done[0]

    monkeypatch.setattr(pipeline, "prepare", once)


@pytest.mark.usefixtures("one_export")
@pytest.mark.parametrize(
    "case", [pytest.param(c, id=c.name, marks=() if c.name in QUICK else pytest.mark.slow) for c in CASES]
)
def test_drift_of_each_layer(case, tmp_path):
    model = case.build()
    data = [case.inputs(batch=48, length=9) | case.options for _ in range(4)]
    inputs = case.inputs(batch=5, length=7)
    expected = structure.tensors(model(**inputs, **case.options))
    skip = AS_IF_LARGE if case.name in NEEDING_THE_SEARCH else ALL_INT8
    for precision in ("fp32", "int8") if has_a_weight_for_int8(model) else ("fp32",):
        result = optimize(model, data, tmp_path, precision=precision, skip=skip)
        report, bound = result.report, BOUNDS[precision]
        assert report.ok and report.precision == precision
        assert not [layer.label for layer in report.layers if layer.status == "unmeasured"]
        measured = [layer for layer in report.layers if layer.status == "measured"]
        assert measured and max(max(layer.error, layer.local_error) for layer in measured) < bound

        outputs = nnexport.load(result.path)(**flat(inputs))
        assert max(map(error, expected, outputs.values())) < bound and len(outputs) == len(expected)
    assert_as_dynamic_as_stock(model, inputs, report, **case.options)
