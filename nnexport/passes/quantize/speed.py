"""Time the ways in which each site can run on this machine, and keep those that earn their error."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from nnexport.export.exporter import OPSET, Exported
from nnexport.export.translations import DOMAIN
from nnexport.passes.quantize.sites import Site
from nnexport.runtimes.scratch import Scratch
from nnexport.runtimes.stopwatch import CLEAR_SECONDS
from nnexport.runtimes.timing import interleaved
from nnexport.targets.backend import Backend
from nnexport.targets.plan import Choice, Kind, Plan

# A kind's time as a share of float's, where it is not measured.
NOMINAL: dict[Kind, float] = {"static": 0.35, "dynamic": 0.45, "blockwise": 0.7, "weight-only": 1.0}

_CLEAR = 1.1  # a smaller ratio of two timings is taken for noise
_SMALL_WEIGHT = 4096  # elements; an integer kernel's set-up takes longer than such a product
_FEW_ROWS, _MORE_ROWS = 8, 32
_MOST_SHAPES = 16


def time_linears(
    choices: Mapping[Site, Mapping[Kind, Choice]],
    rows: Mapping[Site, int],
    backend: Backend,
    scratch: Scratch,
) -> dict[Site, dict[Kind, float]]:
    """For each linear site, the kinds worth having, with their time as a share of float's.

    Layers of one shape share a measurement, which is rounded so that noise seldom changes a choice.
    """
    by_shape: dict[tuple, list[Site]] = defaultdict(list)
    for site in sorted(choices, key=lambda site: -site.weight.size * rows[site]):
        by_shape[rows[site], site.weight.shape, tuple(choices[site])].append(site)
    result = {}
    for number, sites in enumerate(by_shape.values()):
        first = sites[0]
        shares = {kind: NOMINAL[kind] for kind in choices[first]}
        if first.weight.size <= _SMALL_WEIGHT and rows[first] < _MORE_ROWS:
            shares = {}
        elif number < _MOST_SHAPES:
            shares = _measure(first, choices[first], rows[first], backend, scratch)
        result.update(dict.fromkeys(sites, _worthwhile(shares)))
    return result


def _measure(
    site: Site, choices: Mapping[Kind, Choice], rows: int, backend: Backend, scratch: Scratch
) -> dict[Kind, float]:
    """A kind must not lose at the sample's own size. With few rows, a larger batch has an equal say."""
    kernels = {kind: _bare(choice) for kind, choice in choices.items() if kind != "weight-only"}
    alone = _lone_linear(site)
    plans = {"float": Plan()} | {str(kind): Plan({"weight": choice}) for kind, choice in kernels.items()}
    runs = {name: scratch.open(backend.lower(alone, plan)) for name, plan in plans.items()}
    shares: dict[Kind, list[float]] = {kind: [] for kind in kernels}
    for count in (rows, _MORE_ROWS) if rows < _FEW_ROWS else (rows,):
        x = {"x": np.random.default_rng(0).standard_normal((count, site.weight.shape[1]), np.float32)}
        times = interleaved({name: partial(run, x) for name, run in runs.items()}, seconds=0.2)
        best = {name: float(np.quantile(found, 0.2)) for name, found in times.items()}  # noise only adds time
        for kind in list(shares):
            shares[kind].append(best[kind] / best["float"])
            if count == rows and best[kind] > best["float"] * _CLEAR + CLEAR_SECONDS:
                del shares[kind]
    return {
        kind: _CLEAR ** (2 * round(np.log(found).mean() / math.log(_CLEAR) / 2))
        for kind, found in shares.items()
    }


def _worthwhile(shares: Mapping[Kind, float]) -> dict[Kind, float]:
    """A less exact kind stays only if it is clearly faster than every more exact one."""
    kept: dict[Kind, float] = {"weight-only": 1.0}
    if "static" in shares and "dynamic" in shares:
        # It is the same kernel with more work around it, whatever the noise says.
        shares = {**shares, "dynamic": max(shares["dynamic"], shares["static"] * _CLEAR**2)}
    for kind in reversed(NOMINAL):
        if kind in shares and shares[kind] * _CLEAR < min(kept.values()):
            kept[kind] = shares[kind]
    return kept


def _bare(choice: Choice) -> Choice:
    return Choice(choice.kind, choice.values, choice.scale, choice.correction, grid=choice.grid)


def _lone_linear(site: Site) -> Exported:
    outputs, inputs = site.weight.shape
    x = ir.val("x", ir.DataType.FLOAT, ["rows", inputs])
    weight = ir.val("weight", const_value=ir.tensor(site.weight))
    y = ir.val("y", ir.DataType.FLOAT, ["rows", outputs])
    node = ir.node("Linear", [x, weight], domain=DOMAIN, outputs=[y], name="linear")
    graph = ir.Graph([x], [y], nodes=[node], initializers=[weight], opset_imports={"": OPSET}, name="timing")
    return Exported(ir.Model(graph, ir_version=10), {}, {}, {})
