"""Time the forms of each linear layer, and keep a form only if it is faster than every more exact one."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import DOMAIN
from nnexport.export.exporter import OPSET, Exported
from nnexport.precision.candidates import Candidates
from nnexport.precision.forms import DYNAMIC, FORMS, STATIC, WEIGHT_ONLY, Form
from nnexport.precision.plan import Kernels, Plan
from nnexport.precision.weights import Weight
from nnexport.runtimes.scratch import CLEAR_SECONDS, Scratch
from nnexport.runtimes.timing import interleaved

_CLEAR = 1.1  # a smaller ratio of two timings is taken for noise
_SMALL_WEIGHT = 4096  # elements; an integer kernel's set-up takes longer than such a product
_FEW_ROWS, _MORE_ROWS, _MOST_ROWS = 8, 32, 512
_MOST_SHAPES = 16


def time_linears(
    candidates: Mapping[Weight, Candidates],
    rows: Mapping[Weight, int],
    kernels: Kernels,
    scratch: Scratch,
) -> dict[Weight, dict[Form, float]]:
    """For each weight, the forms worth having, with their time as a share of float's.

    Layers of one shape share a measurement, which is rounded so that noise seldom changes a choice.
    """
    by_shape: dict[tuple, list[Weight]] = defaultdict(list)
    for weight in sorted(candidates, key=lambda weight: -weight.array.size * rows[weight]):
        by_shape[rows[weight], weight.array.shape, tuple(candidates[weight])].append(weight)
    result = {}
    for number, weights in enumerate(by_shape.values()):
        first = weights[0]
        shares = {form: form.nominal_time for form in candidates[first]}
        if first.array.size <= _SMALL_WEIGHT and rows[first] < _MORE_ROWS:
            shares = {}
        elif number < _MOST_SHAPES:
            shares = _measure(first, candidates[first], rows[first], kernels, scratch)
        result.update(dict.fromkeys(weights, _worthwhile(shares)))
    return result


def _measure(
    weight: Weight, candidates: Candidates, rows: int, kernels: Kernels, scratch: Scratch
) -> dict[Form, float]:
    """A form must not lose at the sample's own size. With few rows, a larger batch has an equal say."""
    bare = {form: replace(x, smoothing=None, shift=None) for form, x in candidates.items() if form.integer}
    alone = lone_linear(weight.array)
    plans = {"float": Plan()} | {form.name: Plan({"weight": x}) for form, x in bare.items()}
    runs = {name: scratch.open(kernels.lower(alone, plan)) for name, plan in plans.items()}
    shares: dict[Form, list[float]] = {form: [] for form in bare}
    rows = min(rows, _MOST_ROWS)
    for count in (rows, _MORE_ROWS) if rows < _FEW_ROWS else (rows,):
        x = {"x": np.random.default_rng(0).standard_normal((count, weight.array.shape[1]), np.float32)}
        times = interleaved({name: partial(run, x) for name, run in runs.items()}, seconds=0.2)
        if times.noisy:
            scratch.too_noisy = True
            return {form: form.nominal_time for form in candidates}
        best = {name: float(np.quantile(found, 0.2)) for name, found in times.items()}  # noise only adds time
        for form in list(shares):
            shares[form].append(best[form.name] / best["float"])
            if count == rows and best[form.name] > best["float"] * _CLEAR + CLEAR_SECONDS:
                del shares[form]
    return {
        form: _CLEAR ** (2 * round(np.log(found).mean() / math.log(_CLEAR) / 2))
        for form, found in shares.items()
    }


def _worthwhile(shares: Mapping[Form, float]) -> dict[Form, float]:
    """A less exact form stays only if it is clearly faster than every more exact one."""
    kept: dict[Form, float] = {WEIGHT_ONLY: 1.0}
    if STATIC in shares and DYNAMIC in shares:
        # It is the same kernel with more work around it, whatever the noise says.
        shares = {**shares, DYNAMIC: max(shares[DYNAMIC], shares[STATIC] * _CLEAR**2)}
    for form in reversed(FORMS):
        if form in shares and shares[form] * _CLEAR < min(kept.values()):
            kept[form] = shares[form]
    return kept


def lone_linear(weight: np.ndarray) -> Exported:
    """A model from `x` to `y`, whose one weight is called "weight"."""
    outputs, inputs = weight.shape
    x = ir.val("x", ir.DataType.FLOAT, ["rows", inputs])
    matrix = ir.val("weight", const_value=ir.tensor(weight))
    y = ir.val("y", ir.DataType.FLOAT, ["rows", outputs])
    node = ir.node("Linear", [x, matrix], domain=DOMAIN, outputs=[y], name="linear")
    graph = ir.Graph([x], [y], nodes=[node], initializers=[matrix], opset_imports={"": OPSET}, name="timing")
    return Exported(ir.Model(graph, ir_version=10), {}, {}, {})
