"""Drift of each layer of an ONNX file against the user's untouched model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from nnexport.drift.detail import Detail, StepErrors
from nnexport.drift.metrics import Tally, finite
from nnexport.export.editing import FED, SEEN, instrumented
from nnexport.export.probes import METADATA_KEY, Encoding, LayerEntry, LayerMap, Probe
from nnexport.graph.layers import ROOT, Call
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part
from nnexport.loading.messages import explained
from nnexport.report.records import Layer
from nnexport.report.wording import severity
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Batch, Runner

_DETAILED = 5  # how many of the worst layers get a histogram and per-channel errors


class LayerDrift(NamedTuple):
    layers: list[Layer]
    disagreement: float  # between the outputs of the instrumented copy and of the file itself


@dataclass
class _Tallies:
    accumulated: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    local: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    details: dict[str, Detail] = field(default_factory=dict)
    steps: dict[str, StepErrors] = field(default_factory=dict)


def measure_layers(
    original: Original,
    path: Path,
    shipped: Runner,
    batches: Part,
    scratch: Scratch,
) -> LayerDrift:
    model = ir.load(path)
    if METADATA_KEY not in model.metadata_props:
        return LayerDrift(_without_a_map(original, next(iter(batches))), 0.0)
    with explained(f"Cannot read the layer map in {path}", "Run `nnexport optimize` again."):
        layer_map = LayerMap.model_validate_json(model.metadata_props[METADATA_KEY])
    present = ir.convenience.create_value_mapping(model.graph)
    for entry in layer_map.layers:
        kept = [probe for probe in entry.probes if probe.tensor in present]
        if len(kept) < len(entry.probes):
            entry.probes, entry.reason = kept, "its tensor is no longer in the file"
    tensors = dict.fromkeys(probe.tensor for entry in layer_map.layers for probe in entry.probes)
    tallies = _Tallies()

    run = scratch.open(instrumented(model, tensors, cut=True))
    for batch in batches:
        references = _references(original, layer_map, batch)
        feeds = {}
        for spec in run.inputs:
            if (name := spec.name.removesuffix(FED)) != spec.name and name in references:
                real = _fitted(references[name], len(spec.shape))
                feeds[spec.name] = layer_map.encodings.get(name, Encoding()).encode(
                    real, np.dtype(spec.dtype)
                )
        if len(feeds) + len(batch) >= len(run.inputs):  # else the original took another path for this batch
            for name, reference, result in _pairs(layer_map, references, run(batch | feeds)):
                tallies.local[name].add(reference, result)
    del run

    worst = sorted(tallies.local, key=lambda name: -severity(tallies.local[name].error))[:_DETAILED]
    tallies.details = {name: Detail() for name in worst}
    probes = [probe for entry in layer_map.layers for probe in entry.probes]
    tallies.steps = {probe.tensor: StepErrors(probe.time) for probe in probes if probe.time is not None}
    agreement = Tally()
    run = scratch.open(instrumented(model, tensors, cut=False))
    for batch in batches:
        seen = run(batch)
        for name, reference, result in _pairs(layer_map, _references(original, layer_map, batch), seen):
            tallies.accumulated[name].add(reference, result)
            if name in tallies.details:
                tallies.details[name].add(reference, result)
            if name in tallies.steps:
                tallies.steps[name].add(reference, result)
        for name, output in shipped(batch).items():
            agreement.add(output, seen[name])
    return LayerDrift(_records(layer_map, tallies), agreement.error)


def _without_a_map(original: Original, batch: Batch) -> list[Layer]:
    with original.watched(lambda *_: None) as calls:
        original.call(batch)
    reason = "the file does not say which of its tensors belong to which layer"
    return [
        Layer(name=call.name, call=call.number, type=info.type, status="unmeasured", reason=reason)
        for call, info in calls.items()
    ]


def _references(original: Original, layer_map: LayerMap, batch: Batch) -> Batch:
    """The original's value for each probed tensor."""
    probes: dict[tuple[Call, str], list[Probe]] = defaultdict(list)
    for entry in layer_map.layers:
        for probe in entry.probes:
            probes[entry.call, probe.side].append(probe)
    references: Batch = {}

    each_step: dict[str, list[list[torch.Tensor]]] = defaultdict(list)

    def listen(call: Call, side: str, values: list[torch.Tensor]) -> None:
        if any(probe.steps for probe in probes.get((Call(call.name), side), ())):
            each_step[call.name].append([value.clone() for value in values])
        else:
            keep(call, side, values)

    def keep(call: Call, side: str, values: list[torch.Tensor]) -> None:
        for probe in probes.get((call, side), ()):
            if probe.tensor not in references and probe.slot < len(values):
                value = values[probe.slot].detach()
                value = value.flip(0) if probe.steps < 0 else value
                for axis, start, stop in probe.rows:
                    value = torch.ops.aten.slice(value, axis, start, stop)
                clip = layer_map.encodings.get(probe.tensor, Encoding()).clip
                # Always a copy: the next layer may work in place.
                references[probe.tensor] = (
                    (value.clamp(*clip) if clip else value.clone()).contiguous().numpy()
                )

    with original.watched(listen):
        original.call(batch)
    for name, calls in each_step.items():
        keep(Call(name), "out", [torch.stack(slot) for slot in zip(*calls, strict=True)])
    return references


def _fitted(reference: np.ndarray, rank: int) -> np.ndarray:
    """Where a single row is all that is still computed, the file may hold it without that axis."""
    while reference.ndim > rank > 0 and 1 in reference.shape[1:]:
        reference = reference.squeeze(reference.shape.index(1, 1))
    return reference


def _pairs(
    layer_map: LayerMap, references: Batch, seen: Batch
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for name, reference in references.items():
        result = layer_map.encodings.get(name, Encoding()).decode(seen[name + SEEN])
        yield name, reference.reshape(result.shape) if reference.size == result.size else reference, result


def _records(layer_map: LayerMap, tallies: _Tallies) -> list[Layer]:
    """Each tensor's local error goes to the one call that computed it.

    That is the first to return it or, if none does, the parent of the first to receive it.
    """
    made: dict[Call, list[str]] = defaultdict(list)
    claimed: set[str] = set()
    for side in ("out", "in"):
        for entry in layer_map.layers:
            maker = entry.call if side == "out" else entry.parent
            for probe in entry.probes:
                if probe.side == side and probe.tensor not in claimed and maker is not None:
                    claimed.add(probe.tensor)
                    made[maker].append(probe.tensor)
    layers = [_record(entry, made[entry.call], layer_map, tallies) for entry in layer_map.layers]
    # The model itself is listed only where it matters: alone, or adding error that no submodule accounts for.
    others = [layer for layer in layers if layer.name != ROOT.name]
    needed = any(layer.into == ROOT.name for layer in others) or layer_map.root_has_weights or not others
    return layers if needed else others


def _record(entry: LayerEntry, made: list[str], layer_map: LayerMap, tallies: _Tallies) -> Layer:
    layer = Layer(name=entry.call.name, call=entry.call.number, type=entry.type, status="unmeasured")
    outputs = [p.tensor for p in entry.probes if p.side == "out" and p.tensor in tallies.accumulated]
    if entry.into is not None:
        layer.status, (layer.into, layer.into_call) = "absorbed", entry.into
    elif not outputs:
        layer.reason = entry.reason or "it did not run on these samples"
    else:
        local = [tallies.local[name].error for name in made if name in tallies.local]
        layer.status = "measured"
        layer.error = finite(max((tallies.accumulated[name].error for name in outputs), key=severity))
        layer.local_error = finite(max(local, key=severity, default=0.0))
        if detail := next((tallies.details[name] for name in made if name in tallies.details), None):
            layer.histogram, layer.channel_error = detail.histogram(), detail.channel_error()
        layer.step_error = next(
            (tallies.steps[name].errors() for name in outputs if name in tallies.steps), None
        )
        if any(probe.rows for probe in entry.probes if probe.side == "out"):
            layer.reason = "measured on the rows that are still computed"
        elif outputs[0] in made and layer_map.encodings.get(outputs[0], Encoding()).clip:
            layer.reason = "measured after the activation that is fused into it"
    return layer
