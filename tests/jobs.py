"""Helpers for tests that run the whole pipeline."""

from itertools import pairwise
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

import nnexport
from nnexport import structure
from nnexport.drift.baseline import Comparison
from nnexport.export.editing import DOMAIN
from nnexport.export.exporter import OPSET, Exported
from nnexport.jobs import pipeline
from tests.support import shaken

# Small layers stand for large ones: they compute in int8, although at their size float would be faster.
AS_IF_LARGE = ["weigh_costs", "tune_speed"]
ALL_INT8 = [*AS_IF_LARGE, "fit_budget"]  # and whatever the budget would say


def optimize(model, data, folder, *, stock=False, **options):
    """The main job, without a second export unless `stock` is set. `skip=[]` takes the default path.

    It has no cache, so that two runs of one test are independent.
    """
    options.setdefault("no_cache", True)
    options.setdefault("skip", AS_IF_LARGE)
    compare = pipeline.compare_with_stock if stock else lambda *_, **__: Comparison(None, None, [])
    with mock.patch.object(pipeline, "compare_with_stock", compare):
        return nnexport.optimize(model, data=data, out=folder / "result", threads=1, **options)


def run_plain(result, **inputs):
    """The shipped file in a default session, as a user without nnexport runs it."""
    session = ort.InferenceSession(result.path / "model.onnx")
    return session.run(None, {name: np.asarray(x) for name, x in inputs.items()})


def assert_as_dynamic_as_stock(model, inputs, report, **constants):
    """Each axis that plain `torch.export` keeps dynamic, and that the model takes larger, is dynamic here."""
    auto = tree_map(lambda x: dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO), inputs)
    try:
        program = torch.export.export(
            model, (), inputs | constants, dynamic_shapes=auto | tree_map(lambda _: None, constants)
        )
    except Exception:  # then there is nothing to fall behind
        return
    tensors, layout = tree_flatten(inputs)
    traced = (node.meta["val"] for node in program.graph.find_nodes(op="placeholder"))
    stock = [list(map(str, x.shape)) for x in traced if torch.is_tensor(x)][-len(tensors) :]
    ours = {entry.name: entry for entry in report.inputs}
    names = ["_".join(map(str, path)) for path, _ in structure.leaves(inputs)]
    for name, sizes in zip(names, stock, strict=True):
        for axis, symbol in enumerate(sizes):
            if not symbol.isdigit() and isinstance(ours[name].shape[axis], int):
                pairs = zip(tensors, stock, strict=True)
                larger = [x.repeat([1 + (size == symbol) for size in shape]) for x, shape in pairs]
                try:
                    model(**tree_unflatten(larger, layout), **constants)
                except Exception:
                    continue
                raise AssertionError(f"axis {axis} of {name} is fixed: {ours[name].fixed.get(axis)}")


def op_types(result):
    return [node.op_type for node in onnx.load(result.path / "model.onnx").graph.node]


def layers(report):
    return {layer.label: layer for layer in report.layers}


def error(reference, actual):
    reference = reference.detach().double().numpy() if torch.is_tensor(reference) else reference
    assert reference.shape == actual.shape
    return np.linalg.norm(actual - reference) / np.linalg.norm(reference)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


class Residual(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 7, 2, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.block = Block(width)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(width, 10)
        shaken(self)

    def forward(self, x):
        return self.head(self.pool(self.block(self.stem(x))).flatten(1))


def lone_linear(weight):
    """An exported model from `x` to `y`, whose one weight is called "weight"."""
    outputs, inputs = weight.shape
    x = ir.val("x", ir.DataType.FLOAT, ["rows", inputs])
    matrix = ir.val("weight", const_value=ir.tensor(weight))
    y = ir.val("y", ir.DataType.FLOAT, ["rows", outputs])
    node = ir.node("Linear", [x, matrix], domain=DOMAIN, outputs=[y], name="linear")
    graph = ir.Graph([x], [y], nodes=[node], initializers=[matrix], opset_imports={"": OPSET}, name="linear")
    return Exported(ir.Model(graph, ir_version=10), {}, {}, {})


def mlp(*widths):
    parts = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*parts[:-1]).eval()
