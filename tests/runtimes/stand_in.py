"""A stand-in for a TensorRT engine, which needs a GPU. It has the faults that TensorRT's documents state."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from nnexport.runtimes.tensorrt import spec_of


def _inside(indices, sizes):
    return np.where((indices >= -sizes) & (indices < sizes), indices, 0)


class Gather(OpRun):
    def _run(self, x, indices, axis=0):
        return (np.take(x, _inside(indices, x.shape[axis]), axis),)


class GatherElements(OpRun):
    def _run(self, x, indices, axis=0):
        return (np.take_along_axis(x, _inside(indices, x.shape[axis]), axis),)


class GatherND(OpRun):
    def _run(self, x, indices, batch_dims=0):
        return (x[tuple(_inside(indices, np.array(x.shape[: indices.shape[-1]])).T)],)


class ScatterElements(OpRun):
    def _run(self, x, indices, updates, axis=0, reduction=None):
        np.put_along_axis(y := x.copy(), _inside(indices, x.shape[axis]), updates, axis)
        return (y,)


class ScatterND(OpRun):
    def _run(self, x, indices, updates, reduction=None):
        y = x.copy()
        y[tuple(_inside(indices, np.array(x.shape[: indices.shape[-1]])).T)] = updates
        return (y,)


class Div(OpRun):
    def _run(self, a, b):
        is_float = a.dtype.kind == "f"
        return (a / b if is_float else np.sign(a) * np.sign(b) * (abs(a) // abs(b)),)


class Relu(OpRun):
    def _run(self, x):
        return (np.fmax(x, 0),)


class CarelessEngine:
    """No index and no divisor makes it fail, and its ReLU turns NaN into 0."""

    def __init__(self, _library, engine, graph):
        self.inputs, self.outputs = ([spec_of(x) for x in side] for side in (graph.inputs, graph.outputs))
        self._model = onnx.load_from_string(engine)

    def __call__(self, batch):
        careless = [Gather, GatherElements, GatherND, ScatterElements, ScatterND, Div, Relu]
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(self._model, new_ops=careless).run(None, batch)
        return {spec.name: np.array(y) for spec, y in zip(self.outputs, results, strict=True)}
