"""Drift of each layer of an ONNX file against the user's untouched model."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from nnexport.compare.metrics import Tally, finite
from nnexport.drift.detail import Detail, StepErrors
from nnexport.export.editing import EXACT, FED, MOVING, SEEN, attribute, extracted, instrumented
from nnexport.export.probes import METADATA_KEY, Encoding, LayerEntry, LayerMap, Probe
from nnexport.graph.layers import ROOT, Call
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part
from nnexport.loading.messages import explained
from nnexport.results.records import Layer
from nnexport.runtimes.scratch import Scratch, store, stored
from nnexport.tensors import Batch, Runner, TensorSpec
from nnexport.verdict.rule import severity

_DETAILED = 5  # how many of the worst layers get a histogram and per-channel errors
# Such an operation adds no error, though it passes on the rounding of what it reads.
_MOVING = {*MOVING, "MaxPool", "DequantizeLinear"}

_Pair = tuple[str, np.ndarray, np.ndarray]  # a tensor's name, its reference and its value


class LayerDrift(NamedTuple):
    layers: list[Layer]
    disagreement: float  # between the outputs of the instrumented copy and of the file itself


@dataclass
class _Tallies:
    accumulated: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    local: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    details: dict[str, Detail] = field(default_factory=dict)
    steps: dict[str, StepErrors] = field(default_factory=dict)

    def worst(self) -> list[str]:
        return sorted(self.local, key=lambda name: -severity(self.local[name].error))[:_DETAILED]

    def add_local(self, pairs: Iterable[_Pair]) -> None:
        for name, reference, result in pairs:
            self.local[name].add(reference, result)

    def add_accumulated(self, pairs: Iterable[_Pair]) -> None:
        for name, reference, result in pairs:
            for figures in (self.accumulated[name], self.details.get(name), self.steps.get(name)):
                if figures is not None:
                    figures.add(reference, result)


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
    present = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for entry in layer_map.layers:
        kept = [probe for probe in entry.probes if probe.tensor in present]
        if len(kept) < len(entry.probes):
            entry.probes, entry.reason = kept, "its tensor is no longer in the file"
    tensors = dict.fromkeys(probe.tensor for entry in layer_map.layers for probe in entry.probes)
    probes = [probe for entry in layer_map.layers for probe in entry.probes]
    tallies = _Tallies(
        steps={probe.tensor: StepErrors(probe.time) for probe in probes if probe.time is not None}
    )
    finder = scratch.open(extracted(model, [layer_map.kept])) if layer_map.kept in present else None
    exact = {name for name in tensors if _only_moves(present[name], tensors)}
    # One copy of the file is open at a time, and the original's values wait on disk in between.
    cut, folder = scratch.open(instrumented(model, tensors, cut=True)), scratch.new_folder()
    for number, batch in enumerate(batches):
        tokens = finder(batch)[f"{layer_map.kept}{SEEN}"] if finder else None
        references = _References(original, layer_map, batch, tokens)
        feeds = references.feeds(cut.inputs)
        if len(feeds) + len(batch) >= len(cut.inputs):  # else the original took another path for this batch
            tallies.add_local(x for x in references.pairs(cut(batch | feeds)) if x[0] not in exact)
        store(references, folder / str(number))
        del references, feeds
    del cut
    tallies.details = {name: Detail() for name in tallies.worst()}
    whole, agreement = scratch.open(instrumented(model, tensors, cut=False)), Tally()
    for number, batch in enumerate(batches):
        seen = whole(batch)
        tallies.add_accumulated(stored(folder / str(number)).pairs(seen))
        for name, output in shipped(batch).items():
            agreement.add(output, seen[name])
        del seen
    return LayerDrift(_records(layer_map, tallies), agreement.error)


def _without_a_map(original: Original, batch: Batch) -> list[Layer]:
    with original.watched(lambda *_: None) as calls:
        original.call(batch)
    reason = "the file does not say which of its tensors belong to which layer"
    return [
        Layer(name=call.name, call=call.number, type=info.type, status="unmeasured", reason=reason)
        for call, info in calls.items()
    ]


def _only_moves(value: ir.Value, probed: Collection[str]) -> bool:
    """Whether `value` holds nothing but values of the probed tensors before it."""
    node = value.producer()
    if node is None or not (node.op_type in _MOVING or _repeats(node)):
        return False
    data = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    return all(x is not None and (x.name in probed or _only_moves(x, probed)) for x in data)


def _repeats(node: ir.Node) -> bool:
    return node.op_type == "Resize" and attribute(node, "mode", "nearest") == "nearest"


class _References:
    """The original's value for each probed tensor. `kept` says which tokens the file computes."""

    def __init__(
        self, original: Original, layer_map: LayerMap, batch: Batch, kept: np.ndarray | None
    ) -> None:
        self._encodings, self._kept = defaultdict(Encoding, layer_map.encodings), kept
        self._probes: dict[tuple[Call, str], list[Probe]] = defaultdict(list)
        for entry in layer_map.layers:
            for probe in entry.probes:
                self._probes[entry.call, probe.side].append(probe)
        self._values: dict[str, tuple[Probe, np.ndarray]] = {}
        each_step: dict[str, list[list[torch.Tensor]]] = defaultdict(list)

        def listen(call: Call, side: str, values: list[torch.Tensor]) -> None:
            if any(probe.steps for probe in self._probes.get((Call(call.name), side), ())):
                each_step[call.name].append([value.clone() for value in values])
            else:
                self._keep(call, side, values)

        with original.watched(listen):
            original.call(batch)
        for name, calls in each_step.items():
            self._keep(Call(name), "out", [torch.stack(slot) for slot in zip(*calls, strict=True)])

    def _keep(self, call: Call, side: str, values: list[torch.Tensor]) -> None:
        for probe in self._probes.get((call, side), ()):
            if probe.tensor not in self._values and probe.slot < len(values):
                value = values[probe.slot].detach()
                value = value.flip(0) if probe.steps < 0 else value
                for axis, start, stop in probe.rows:
                    value = torch.ops.aten.slice(value, axis, start, stop)
                value = value if probe.channels is None else value[..., list(probe.channels)]
                clip = self._encodings[probe.tensor].clip
                # Always a copy: the next layer may work in place.
                real = (value.clamp(*clip) if clip else value.clone()).contiguous().numpy()
                self._values[probe.tensor] = probe, self._tokens(probe, real) if probe.packed else real

    def _tokens(self, probe: Probe, x: np.ndarray) -> np.ndarray:
        """(1, kept tokens, features)"""
        assert self._kept is not None
        (rows, length), (row, position) = self._kept.shape, self._kept.nonzero()
        picks = row * length + position if probe.tokens == "batch_first" else position * rows + row
        return x.reshape(1, -1, x.shape[-1])[:, picks]

    def feeds(self, specs: Iterable[TensorSpec]) -> Batch:
        """For the inputs that cutting the file has added."""
        found = {}
        for spec in specs:
            name = spec.name.removesuffix(FED).removesuffix(EXACT)
            if name != spec.name and name in self._values:
                real = _fitted(self._values[name][1], len(spec.shape))
                found[spec.name] = self._encodings[name].encode(real, np.dtype(spec.dtype))
        return found

    def pairs(self, seen: Batch) -> Iterator[_Pair]:
        for name, (probe, reference) in self._values.items():
            encoding = self._encodings[name]
            result = encoding.decode(seen[name + SEEN])
            reference = reference.reshape(result.shape) if reference.size == result.size else reference
            if encoding.floored and reference.shape == result.shape:
                reference = np.maximum(reference, encoding.decode(np.zeros_like(result)))
            if probe.tokens and not probe.packed:
                reference, result = self._tokens(probe, reference), self._tokens(probe, result)
            yield name, reference, result


def _fitted(reference: np.ndarray, rank: int) -> np.ndarray:
    """Where a single row is all that is still computed, the file may hold it without that axis."""
    while reference.ndim > rank > 0 and 1 in reference.shape[1:]:
        reference = reference.squeeze(reference.shape.index(1, 1))
    return reference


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
        elif any(probe.channels for probe in entry.probes if probe.side == "out"):
            layer.reason = "measured on the neurons that pruning has left"
        elif (
            outputs[0] in made and (own := layer_map.encodings.get(outputs[0])) and (own.clip or own.floored)
        ):
            layer.reason = "measured within the range that its activation lets through"
    return layer
