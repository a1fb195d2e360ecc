"""Helpers that tests of graphs and passes share."""

from collections import Counter

import pytest
import torch
from torch import nn

from nnexport import structure
from nnexport.graph import axes
from nnexport.graph.capture import capture
from nnexport.graph.graph import taps
from nnexport.graph.original import Original
from nnexport.loading.data.binding import Binding
from nnexport.tensors import resized


class Net(nn.Module):
    """A model from a function of (self, x) and the parts that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def shaken(model):
    """Eval mode, with norms that are not the identity."""
    with torch.no_grad():
        for module in model.modules():
            if "Norm" in type(module).__name__:
                for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
                    if tensor.is_floating_point():
                        positive = name in ("weight", "running_var")
                        tensor.copy_(torch.rand_like(tensor) + (0.5 if positive else -0.5))
    return model.eval()


def captured(model, **inputs):
    example = {name: x.numpy() for name, x in inputs.items()}
    original = Original(model.eval(), Binding({name: (name,) for name in inputs}, {}))
    return capture(original, example, axes.requested(example, dict.fromkeys(inputs, 0)))


def captured_static(model, **inputs):
    """With every axis fixed, which is several times faster to capture."""
    example = {name: x.numpy() for name, x in inputs.items()}
    original = Original(model.eval(), Binding({name: (name,) for name in inputs}, {}))
    specs = axes.requested(example, {})
    return capture(original, example, axes.pinned(specs, example, list(axes.named_axes(specs))))


def op_counts(graph):
    return Counter(node.target.__name__.split(".")[0] for node in graph.nodes())


def check_pass(rewrite, model, *, applied, ops=None, refused=None, **inputs):
    """Run an exact pass in float64 and hold it to everything that such a pass promises.

    `applied` is the number of rewrites, `ops` some operation counts afterwards, and `refused` a part of
    the reason that a refusal must give. Returns the graph.
    """
    model = shaken(model).double()
    inputs = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    graph = captured(model, **inputs)
    interface = (list(graph.inputs), list(graph.outputs))

    outcomes = list(rewrite(graph))
    graph.tidy()

    assert sum(outcome.applied for outcome in outcomes) == applied, outcomes
    if refused:
        assert any(refused in outcome.reason for outcome in outcomes if not outcome.applied), outcomes
    counts = op_counts(graph)
    assert {name: counts[name] for name in ops or {}} == (ops or {}), counts
    assert (graph.inputs, graph.outputs) == interface
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, weights[name]), f"{name} was overwritten"

    fresh = resized(graph.example, axes.named_axes(graph.inputs).get("batch", []), 5)
    fresh = {name: torch.tensor(x) for name, x in fresh.items()}
    fresh = {name: torch.randn_like(x) if x.is_floating_point() else x for name, x in fresh.items()}
    assert_same_values(graph, fresh)
    assert not any(outcome.applied for outcome in rewrite(graph)), "a second run changed something"
    return graph


def assert_same_values(graph, inputs):
    """The outputs and every tapped value equal the original's, and every layer is accounted for."""
    seen = {}

    def listen(call, side, values):
        seen.update({(call, side, slot): x.clone() for slot, x in enumerate(values)})

    with graph.original.watched(listen):
        expected = structure.tensors(graph.original.call({name: x.numpy() for name, x in inputs.items()}))
    interpreter = torch.fx.Interpreter(graph.module, garbage_collect_values=False)
    torch.testing.assert_close(list(interpreter.run(*inputs.values())), expected, rtol=1e-9, atol=1e-10)

    accounted = set()
    for node in graph.module.graph.nodes:
        for tap in taps(node):
            if tap.side != "in":
                accounted.add(tap.call)
            if tap.side != "absorbed":
                reference = seen[tap.call, tap.side, tap.slot]
                for axis, start, stop in tap.rows:
                    reference = torch.ops.aten.slice(reference, axis, start, stop)
                actual = interpreter.env[node]
                torch.testing.assert_close(actual, reference.reshape(actual.shape), rtol=1e-9, atol=1e-10)
    returning_floats = {
        call for (call, side, _), x in seen.items() if side == "out" and x.is_floating_point()
    }
    missing = [call for call, layer in graph.layers.items() if not layer.unmeasured and call not in accounted]
    assert not returning_floats.intersection(missing), missing


def mostly_slow(cases, quick):
    """Parameters for a list of cases that repeats one mechanism: all but the `quick` ones are marked slow."""
    assert all(case in cases for case in quick)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
