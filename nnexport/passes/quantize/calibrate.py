"""Run the float model on the calibration samples, and collect what the quantizer needs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import onnx_ir as ir
import torch

from nnexport.drift.instrument import SEEN, instrumented
from nnexport.export import standard
from nnexport.export.editing import source
from nnexport.export.exporter import Exported
from nnexport.loading.data.split import Part
from nnexport.passes.quantize.equalize import equalize
from nnexport.passes.quantize.sites import Site
from nnexport.passes.quantize.statistics import Histogram, Moments, Ranges, patches
from nnexport.runtimes.scratch import Scratch
from nnexport.targets import regions
from nnexport.targets.plan import Grid

_COVARIANCE_BYTES = 768 << 20  # in all; the widest layers beyond it are rounded without compensation
_KEPT_ROWS = 256
_WINDOWS_PER_COLUMN = 12  # enough for a covariance; a convolution's other windows are skipped


@dataclass
class Calibration:
    grids: dict[str, Grid] = field(default_factory=dict)  # of the values around convolutions
    ranges: dict[Site, Ranges] = field(default_factory=dict)  # of linear layers' inputs
    moments: dict[Site, Moments] = field(default_factory=dict)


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
    exported: Exported,
    sites: Sequence[Site],
    samples: Part,
    scratch: Scratch,
    *,
    signed: bool,
    transposed: bool = False,
) -> Calibration:
    """The first run finds the channels' ranges, by which `exported` is equalized in place."""
    gridded = ("Conv", "ConvTranspose") if transposed else ("Conv",)
    convolutions = {node for site in sites if site.op in gridded for node in site.nodes}
    values, inherited = _values_to_grid(exported.model.graph, convolutions)
    ranges = {name: Ranges(axis=1) for name in values}
    for seen in observe(exported, values, samples, scratch):
        for name, x in seen.items():
            ranges[name].add(x)
    if not all(found.finite for found in ranges.values()):
        ranges = {}
    equalize(exported, sites, ranges)

    result = _empty_statistics(sites, samples, convolutions=bool(ranges))
    histograms = {
        name: Histogram(float(found.low.min()), float(found.high.max()))
        for name, found in ranges.items()
        if name not in inherited
    }
    inputs = [str(source(node).name) for site in result.moments for node in site.nodes]
    for seen in observe(exported, dict.fromkeys([*histograms, *inputs]), samples, scratch):
        for name, histogram in histograms.items():
            histogram.add(seen[name])
        for site in result.moments:
            for node in site.nodes:
                _add_input(result, site, node, seen[str(source(node).name)], samples)

    by_name = ir.convenience.create_value_mapping(exported.model.graph)
    result.grids = {
        name: found.grid(regions.bounds_of(by_name[name]), signed) for name, found in histograms.items()
    }
    result.grids.update((name, result.grids[origin]) for name, origin in inherited.items() if ranges)
    for site, moments in list(result.moments.items()):
        if not moments.count or not moments.variance.isfinite().all():
            del result.moments[site]
    return result


def _values_to_grid(graph: ir.Graph, convolutions: set[ir.Node]) -> tuple[list[str], dict[str, str]]:
    """Every value that some plan may hold in int8, and those of them that take another's grid."""
    values: dict[str, None] = {}
    inherited: dict[str, str] = {}
    for node, inputs in regions.integer_nodes(graph, convolutions):
        result = str(regions.result_of(node).value.name)
        values.update(dict.fromkeys([*(str(x.name) for x in inputs), result]))
        if node.op_type in regions.SELECTING:
            inherited[result] = inherited.get(str(inputs[0].name), str(inputs[0].name))
    return list(values), inherited


def _empty_statistics(sites: Sequence[Site], samples: Part, *, convolutions: bool) -> Calibration:
    result, room = Calibration(), _COVARIANCE_BYTES
    batches = -(-len(samples) // samples.batch_size)
    for site in sorted(sites, key=lambda site: site.weight[0].size):
        if site.op == "Linear" or (site.op == "Conv" and convolutions):
            room -= 4 * site.weight[0].size ** 2 * (site.groups == 1)
            kept = -(-_KEPT_ROWS // (batches * len(site.nodes))) if site.op == "Linear" else 0
            result.moments[site] = Moments(site.groups == 1 and room >= 0, kept)
            if site.op == "Linear":
                result.ranges[site] = Ranges(axis=-1)
    return result


def _add_input(result: Calibration, site: Site, node: ir.Node, x: torch.Tensor, samples: Part) -> None:
    if site.op == "Linear":
        result.ranges[site].add(x)
        result.moments[site].add(x.reshape(-1, x.shape[-1]))
    else:
        wanted = max(_WINDOWS_PER_COLUMN * site.weight[0].size, 4096) * len(x) // len(samples)
        result.moments[site].add(patches(x, node, site.weight.shape[2:], wanted + 1))
