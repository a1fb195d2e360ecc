"""Helpers for the tests of recurrences."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from torch import nn

from nnexport.export.exporter import export
from nnexport.graph import axes, loops
from nnexport.graph.capture import capture
from nnexport.graph.graph import taps
from nnexport.graph.original import Original
from nnexport.graph.rolling import roll_loops
from nnexport.loading.data.binding import Binding
from nnexport.passes.pack_gates import pack_gates
from nnexport.precision.plan import Plan
from nnexport.targets import cpu
from tests.support import shaken

TIME = 9  # of the examples; no other axis has this size


class Net2(nn.Module):
    """Like `Net`, for a function of (self, x, y)."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, y):
        return self.function(self, x, y)


def packed(model, **inputs):
    """Shorten, capture, roll and pack, as the pipeline does. Returns the graph and the outcomes."""
    example = {name: x.numpy() for name, x in inputs.items()}
    original = Original(shaken(model), Binding({name: (name,) for name in inputs}, {}))
    wanted = axes.requested(example, {})
    graph = capture(original, loops.shortened(original, example, wanted), wanted)
    graph.sample = example
    graph, outcomes = roll_loops(graph)
    outcomes += pack_gates(graph)
    graph.tidy()
    return graph, outcomes


def recurrences(graph):
    """The cell of each recurrent operation, or "scan"."""
    ours = torch.ops.nnexport
    return [
        "scan" if node.target is ours.scan.default else node.args[6]
        for node in graph.nodes(ours.recurrence.default, ours.scan.default)
    ]


def at_length(inputs, length):
    """Fresh values, with `length` in place of `TIME`."""

    def fresh(x):
        sizes = [length if size == TIME else size for size in x.shape]
        return (
            torch.randn(sizes, dtype=x.dtype)
            if x.is_floating_point()
            else torch.randint(1, 4, sizes).clamp(max=length)
        )

    return {name: fresh(x).numpy() for name, x in inputs.items()}


def in_torch(graph):
    return lambda batch: [y.detach().numpy() for y in graph.module(*map(torch.tensor, batch.values()))]


def in_onnxruntime(graph):
    """Returns a function from a batch to its outputs, and the file's operations."""
    model = ir.to_proto(cpu.lower(export(graph), Plan()))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return (lambda batch: session.run(None, batch)), [node.op_type for node in model.graph.node]


def assert_right(graph, run, inputs, lengths=(1, 4, 17)):
    for length in lengths:
        batch = at_length(inputs, length)
        for expected, actual in zip(graph.original(batch).values(), run(batch), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def assert_layers_accounted_for(graph):
    tapped = {tap.call for node in graph.module.graph.nodes for tap in taps(node) if tap.side != "in"}
    assert tapped == set(graph.layers)
    assert all(call.number < 2 for call in graph.layers), "a layer is listed once for each step"
