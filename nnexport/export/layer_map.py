"""Record, in a lowered model, which of its tensors stands for which layer."""

from collections import deque

import onnx_ir as ir

from nnexport.export.editing import RECURRENT, WEIGHTED, source
from nnexport.export.exporter import Exported
from nnexport.export.probes import METADATA_KEY, Encoding, LayerEntry, LayerMap, Probe
from nnexport.graph.layers import ROOT, Call

# A value of the float model -> the tensor of the lowered model that holds it, and how.
Moved = dict[str, tuple[str, Encoding]]


def attach_layer_map(exported: Exported, model: ir.Model, moved: Moved) -> None:
    """Store the map in `model`, a lowered copy of `exported`. Values keep their names unless `moved`."""
    graph = model.graph
    present = {value.name for value in (*graph.inputs, *graph.initializers.values())}
    present.update(value.name for node in graph for value in node.outputs)
    entries = {
        call: LayerEntry(call=call, type=info.type, parent=info.parent, reason=info.unmeasured)
        for call, info in exported.layers.items()
    }
    encodings: dict[str, Encoding] = {}
    measured: dict[str, Call] = {}  # value -> the first layer whose output it is
    order = {call: number for number, call in enumerate(entries)}
    for value, taps in exported.taps.items():
        tensor, encoding = moved.get(value, (value, exported.encodings.get(value)))
        if tensor not in present:
            continue
        for tap in sorted(taps, key=lambda tap: order[tap.call]):
            if tap.side == "out":
                measured.setdefault(value, tap.call)
            if tap.side == "out" or (tap.side == "in" and not any(t.side == "out" for t in taps)):
                entries[tap.call].probes.append(Probe(tensor=tensor, **vars(tap)))
                if encoding is not None and (tensor not in encodings or encoding.clip):
                    encodings[tensor] = encoding
    _settle_the_rest(exported, entries, measured)
    _find_time_axes(exported, entries, measured)
    weighted = any(
        ROOT in exported.owners_of(node) and node.op_type in WEIGHTED for node in exported.model.graph
    )
    layer_map = LayerMap(
        layers=list(entries.values()), encodings=encodings, root_has_weights=weighted, kept=exported.kept
    )
    model.metadata_props[METADATA_KEY] = layer_map.model_dump_json(exclude_none=True)


def _settle_the_rest(exported: Exported, entries: dict[Call, LayerEntry], measured: dict[str, Call]) -> None:
    """A layer whose output is gone is absorbed into the next one that is measured."""
    values = ir.convenience.create_value_mapping(exported.model.graph)
    ends = {tap.call: name for name, taps in exported.taps.items() for tap in taps if tap.side != "in"}
    for call, entry in entries.items():
        if any(probe.side == "out" for probe in entry.probes):
            entry.reason = None
        elif call in ends and ends[call] in values:
            entry.into = _next_measured(values[ends[call]], measured)
            entry.reason = None if entry.into else "no later layer is measured"
        elif call in ends:
            entry.reason = "its output is a constant, which the export folded away"
        elif entry.reason is None:
            entry.reason = "it returns no floating-point tensor"


def _find_time_axes(exported: Exported, entries: dict[Call, LayerEntry], measured: dict[str, Call]) -> None:
    """The first layer that returns a recurrence's steps, and those around it, get an error for each step."""
    values = ir.convenience.create_value_mapping(exported.model.graph)
    for node in exported.model.graph:
        if node.op_type not in (*RECURRENT, "Scan"):
            continue
        is_scan = node.op_type == "Scan"
        steps = source(node, -1 if is_scan else 0).shape
        call = _next_measured(node.outputs[-1 if is_scan else 0], measured)
        while call is not None and steps is not None:
            for probe in entries[call].probes:
                sizes = list(values[probe.tensor].shape or ()) if probe.tensor in values else []
                if probe.side == "out" and (probe.steps or sizes.count(steps[0]) == 1):
                    probe.time = 0 if probe.steps else sizes.index(steps[0])
            call = entries[call].parent


def _next_measured(start: ir.Value, measured: dict[str, Call]) -> Call | None:
    pending, seen = deque([start]), {start}
    while pending:
        value = pending.popleft()
        if value.name in measured:
            return measured[value.name]
        fresh = [y for node in value.consumers() for y in node.outputs if y not in seen]
        seen.update(fresh)
        pending += fresh
    return None
