"""Run the float model on the calibration samples, and collect what the quantizer needs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch

from nnexport.export.editing import source
from nnexport.export.exporter import Exported
from nnexport.loading.data.split import Part
from nnexport.precision import regions
from nnexport.precision.equalize import equalize
from nnexport.precision.forms import Form, QParams
from nnexport.precision.plan import Kernels
from nnexport.precision.sections import Sections
from nnexport.precision.statistics import (
    ChannelPeaks,
    ClippingHistogram,
    EntryRange,
    Moments,
    Ranges,
    patches,
    some_of,
)
from nnexport.precision.weights import Weight
from nnexport.runtimes.scratch import Scratch

_BLOCK_BYTES = 320 << 20  # of the float weights and the covariances that are in memory at one time
_KEPT_ROWS = 256
# In eight bits, GPTQ works within runs of at most this many columns, so that its work grows with a wider
# layer's width and not with the cube of it. With runs of 768, DistilBERT's error was a fifth higher.
_GPTQ_COLUMNS = 3072
_ROWS_PER_COLUMN, _FEWEST_ROWS = 2, 4096  # enough for a covariance; the other rows count only for ranges
_EQUALIZING_SHARE, _FEWEST_TO_EQUALIZE = 4, 16  # one sample in four shows the channels' sizes well enough
_MOST_OUTSIDE = 0.1  # if more of the samples would take the float branch, integers gain too little
_NOT_FINITE = "its activations are not finite"


@dataclass
class Calibration:
    activations: dict[str, QParams] = field(default_factory=dict)  # of the values around convolutions
    ranges: dict[Weight, Ranges] = field(default_factory=dict)  # of linear layers' inputs
    moments: dict[Weight, Moments] = field(default_factory=dict)


@dataclass
class Calibrator:
    """`exported` is equalized in place."""

    exported: Exported
    samples: Part
    kernels: Kernels
    scratch: Scratch
    _addends: dict[str, regions.Addend] = field(default_factory=dict)

    def blocks(self, forms: Mapping[Weight, Sequence[Form]]) -> Iterator[tuple[list[Weight], Calibration]]:
        """The weights in blocks, in the order in which they run. The first finds the convolutions' ranges."""
        histograms, entries, inherited = self._prepare_convolutions(forms)
        sections, activations = Sections(self.exported.model, self.samples, self.scratch), None
        blocks = list(_fitting_in_memory(self.exported.model.graph, forms))
        for number, weights in enumerate(blocks, 1):
            result = self._empty_statistics({weight: forms[weight] for weight in weights})
            stage = f"Calibrating on {len(self.samples)} samples"
            stage += f": block {number} of {len(blocks)}" * (len(blocks) > 1)
            self._collect(sections, result, histograms | entries if activations is None else {}, stage)
            if activations is None:
                activations = self._ranges(forms, histograms, entries, inherited)
            result.activations = activations
            yield weights, result

    def _prepare_convolutions(
        self, forms: Mapping[Weight, Sequence[Form]]
    ) -> tuple[dict[str, ClippingHistogram], dict[str, EntryRange], dict[str, str]]:
        """A first run finds the channels' ranges, by which the model is equalized."""
        graph = self.exported.model.graph
        static = [w for w, found in forms.items() if w.op != "Linear" and any(x.clips for x in found)]
        values, inherited = _values_to_quantize(graph, {node for weight in static for node in weight.nodes})
        ranges = {name: ChannelPeaks() for name in values}
        peaked = regions.before_a_maximum(graph)
        self._addends = regions.flattened_addends(graph, set(values) - peaked)
        some = self.samples.first(max(len(self.samples) // _EQUALIZING_SHARE, _FEWEST_TO_EQUALIZE))
        for _, seen in Sections(self.exported.model, some, self.scratch).run(
            values, "Equalizing the channels"
        ):
            for name in seen:
                ranges[name].add(self._unflattened(name, seen).nan_to_num(0, 0, 0))
        equalize(self.exported, list(forms), ranges)
        by_name = ir.convenience.create_value_mapping(graph)
        entering = {str(x.name) for stretch in regions.stretches(graph) for x in stretch.inputs}
        histograms = {
            name: ClippingHistogram(
                float(x.low.min()),
                float(x.high.max()),
                regions.bounds_of(by_name[name]),
                may_clip=name not in peaked,
            )
            for name, x in ranges.items()
            if name not in inherited and name not in entering
        }
        entries = {name: EntryRange(self.kernels.keeps_pixels) for name in values if name in entering}
        return histograms, entries, inherited

    def _ranges(
        self,
        forms: Mapping[Weight, Sequence[Form]],
        histograms: Mapping[str, ClippingHistogram],
        entries: Mapping[str, EntryRange],
        inherited: Mapping[str, str],
    ) -> dict[str, QParams]:
        if not all(x.finite for found in (histograms, entries) for x in found.values()):
            for weight in (weight for weight in forms if weight.op != "Linear"):
                weight.unfit = _NOT_FINITE
            return {}
        signed = self.kernels.signed
        found = {
            n: x.tested(x.qparams(signed)._replace(floored=n in self._addends)) for n, x in histograms.items()
        }
        found |= {name: x.qparams(signed) for name, x in entries.items()}
        found |= {n: found[origin]._replace(test=None, floored=False) for n, origin in inherited.items()}
        for stretch in regions.stretches(self.exported.model.graph):
            shares = (entries[str(x.name)].share_outside for x in stretch.inputs if x.name in entries)
            if max(shares, default=0) > _MOST_OUTSIDE:
                for weight in forms:
                    if weight.op != "Linear" and set(weight.nodes).intersection(stretch.nodes):
                        weight.unfit = (
                            "its samples differ too much in size, or not at all, for one fixed range"
                        )
        return found

    def _unflattened(self, name: str, seen: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The value, raised at each position to the least that still changes a result there."""
        if (addend := self._addends.get(name)) is None:
            return seen[name]
        x, first, *rest = seen[name], *(seen[other].relu() for other in addend.others)
        floor = addend.floor - sum(rest, first)
        spread = [n for n, size in enumerate(floor.shape) if size > x.shape[n]]
        return torch.maximum(x, floor.amin(spread, keepdim=True) if spread else floor)

    def _empty_statistics(self, forms: Mapping[Weight, Sequence[Form]]) -> Calibration:
        result = Calibration()
        for weight, found in forms.items():
            if found and weight.op in ("Linear", "Conv") and not weight.recurrent:
                result.moments[weight] = Moments(weight.groups == 1, _gptq_columns(weight, found))
                if weight.op == "Linear":
                    result.ranges[weight] = Ranges(axis=-1)
        return result

    def _collect(
        self,
        sections: Sections,
        result: Calibration,
        others: Mapping[str, ClippingHistogram | EntryRange],
        stage: str,
    ) -> None:
        inputs = [str(source(node).name) for weight in result.moments for node in weight.nodes]
        random = np.random.default_rng(0)
        for count, seen in sections.run(inputs, stage, beyond=others):
            share = count / len(self.samples)
            for name, statistic in others.items():
                statistic.add(self._unflattened(name, seen))
            for weight, moments in result.moments.items():
                wanted = max(_ROWS_PER_COLUMN * (moments.block or 0), _FEWEST_ROWS)
                for node in weight.nodes:
                    x = seen[str(source(node).name)]
                    most = math.ceil(wanted * share)
                    if weight.op == "Conv":
                        moments.add(patches(x, node, weight.array.shape[2:], most, random))
                    else:
                        result.ranges[weight].add(x)
                        rows = x.reshape(-1, x.shape[-1])
                        kept = math.ceil(_KEPT_ROWS * share / len(weight.nodes))
                        moments.add(rows[some_of(len(rows), most, random)], kept)
        for weight, moments in list(result.moments.items()):
            ranges = result.ranges.get(weight)
            if not moments.count or not moments.variance.isfinite().all() or (ranges and not ranges.finite):
                weight.unfit = _NOT_FINITE
                del result.moments[weight]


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


def _gptq_columns(weight: Weight, forms: Sequence[Form]) -> int:
    """Each run has an even number of input channels, so that no pair of a kernel lies across two runs."""
    channels, columns = weight.array.shape[1], weight.array[0].size
    if weight.groups > 1 or any(form.weight_format.bits < 8 for form in forms):
        return columns
    counts = [n for n in range(2, 2 * columns // _GPTQ_COLUMNS + 2) if channels % (2 * n) == 0]
    enough = (n for n in (1, *counts) if columns // n <= _GPTQ_COLUMNS)
    return columns // next(enough, max(counts, default=1))


def _fitting_in_memory(graph: ir.Graph, forms: Mapping[Weight, Sequence[Form]]) -> Iterator[list[Weight]]:
    places = {node: number for number, node in enumerate(graph)}
    block: list[Weight] = []
    used = 0
    for weight in sorted(forms, key=lambda x: max((places.get(node, 0) for node in x.nodes), default=0)):
        size = weight.array.nbytes * bool(weight.nodes)
        if weight.op in ("Linear", "Conv") and weight.groups == 1:
            size += 3 * weight.array[0].size * _gptq_columns(weight, forms[weight])  # the bands' bytes
        if block and used + size > _BLOCK_BYTES:
            yield block
            block, used = [], 0
        block.append(weight)
        used += size
    yield block
