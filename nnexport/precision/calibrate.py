"""Run the float model on the calibration samples, and collect what the quantizer needs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import onnx_ir as ir
import torch

from nnexport.export import standard
from nnexport.export.editing import SEEN, instrumented, source
from nnexport.export.exporter import Exported
from nnexport.loading.data.split import Part
from nnexport.precision import regions
from nnexport.precision.equalize import equalize
from nnexport.precision.forms import QParams
from nnexport.precision.plan import Kernels
from nnexport.precision.statistics import ClippingHistogram, Moments, Ranges, patches
from nnexport.precision.weights import Weight
from nnexport.runtimes.scratch import Scratch

_COVARIANCE_BYTES = 640 << 20  # in all; the widest layers beyond it are rounded without GPTQ
_KEPT_ROWS = 256
_WINDOWS_PER_COLUMN = 12  # enough for a covariance; a convolution's other windows are skipped


@dataclass
class Calibration:
    activations: dict[str, QParams] = field(default_factory=dict)  # of the values around convolutions
    ranges: dict[Weight, Ranges] = field(default_factory=dict)  # of linear layers' inputs
    moments: dict[Weight, Moments] = field(default_factory=dict)


def observe(
    exported: Exported, names: Collection[str], samples: Part, scratch: Scratch
) -> Iterator[dict[str, torch.Tensor]]:
    """The named values of the float model, for one batch after another."""
    if not names:
        return
    run = scratch.open(standard.lowered(instrumented(exported.model, names, cut=False)))
    for batch in chain(samples, samples.larger or ()):
        seen = run(batch)
        yield {name: torch.from_numpy(seen[name + SEEN]) for name in names}


def calibrate(
    exported: Exported, weights: Sequence[Weight], samples: Part, kernels: Kernels, scratch: Scratch
) -> Calibration:
    """The first run finds the channels' ranges, by which `exported` is equalized in place."""
    integer_ops = ("Conv", "ConvTranspose") if kernels.transposed else ("Conv",)
    convolutions = {node for weight in weights if weight.op in integer_ops for node in weight.nodes}
    values, inherited = _values_to_quantize(exported.model.graph, convolutions)
    ranges = {name: Ranges(axis=1) for name in values}
    for seen in observe(exported, values, samples, scratch):
        for name, x in seen.items():
            ranges[name].add(x)
    if not all(found.finite for found in ranges.values()):
        ranges = {}
    equalize(exported, weights, ranges)

    result = _empty_statistics(weights, samples, convolutions=bool(ranges))
    by_name = ir.convenience.create_value_mapping(exported.model.graph)
    histograms = {
        name: ClippingHistogram(
            float(found.low.min()), float(found.high.max()), regions.bounds_of(by_name[name])
        )
        for name, found in ranges.items()
        if name not in inherited
    }
    inputs = [str(source(node).name) for weight in result.moments for node in weight.nodes]
    for seen in observe(exported, dict.fromkeys([*histograms, *inputs]), samples, scratch):
        for name, histogram in histograms.items():
            histogram.add(seen[name])
        for weight in result.moments:
            for node in weight.nodes:
                _add_input(result, weight, node, seen[str(source(node).name)], samples)

    result.activations = {name: found.qparams(kernels.signed) for name, found in histograms.items()}
    result.activations.update(
        (name, result.activations[origin]) for name, origin in inherited.items() if ranges
    )
    for weight, moments in list(result.moments.items()):
        if not moments.count or not moments.variance.isfinite().all():
            del result.moments[weight]
    return result


def _values_to_quantize(graph: ir.Graph, convolutions: set[ir.Node]) -> tuple[list[str], dict[str, str]]:
    """Every value that some plan may hold in int8, and those of them that take another's scale."""
    values: dict[str, None] = {}
    inherited: dict[str, str] = {}
    for node, inputs in regions.integer_nodes(graph, convolutions):
        results = [str(value.name) for value, _ in regions.results_of(node)]
        values.update(dict.fromkeys([*(str(x.name) for x in inputs), *results]))
        if node.op_type in regions.SELECTING:
            inherited |= dict.fromkeys(results, inherited.get(str(inputs[0].name), str(inputs[0].name)))
    return list(values), inherited


def _empty_statistics(weights: Sequence[Weight], samples: Part, *, convolutions: bool) -> Calibration:
    result, room = Calibration(), _COVARIANCE_BYTES
    batches = -(-len(samples) // samples.batch_size)
    for weight in sorted(weights, key=lambda weight: weight.array[0].size):
        if weight.op == "Linear" or (weight.op == "Conv" and convolutions):
            room -= 2 * weight.array[0].size ** 2 * (weight.groups == 1)
            kept = -(-_KEPT_ROWS // (batches * len(weight.nodes))) if weight.op == "Linear" else 0
            result.moments[weight] = Moments(weight.groups == 1 and room >= 0, kept)
            if weight.op == "Linear":
                result.ranges[weight] = Ranges(axis=-1)
    return result


def _add_input(result: Calibration, weight: Weight, node: ir.Node, x: torch.Tensor, samples: Part) -> None:
    if weight.op == "Linear":
        result.ranges[weight].add(x)
        result.moments[weight].add(x.reshape(-1, x.shape[-1]))
    else:
        wanted = max(_WINDOWS_PER_COLUMN * weight.array[0].size, 4096) * len(x) // len(samples)
        result.moments[weight].add(patches(x, node, weight.array.shape[2:], wanted + 1))
