"""Compute a few of a model's inner values in ONNX Runtime, with only the nodes that they need."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import onnx

from nnexport.runtimes.onnxruntime import InMemory, OrtRunner

MOVES = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
    | {"Slice", "Split", "Concat", "Pad", "Gather", "GatherElements", "GatherND"}
)
# An excerpt with one of these would repeat much of the model's work.
LAYERS = frozenset(
    {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "DeformConv", "Attention"}
    | {"LSTM", "GRU", "RNN", "Loop", "Scan"}
)


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """A loop or a branch also reads the values that its nodes name."""
    yield from filter(None, node.input)
    for body in bodies(node):
        for inner in body.node:
            yield from reads(inner)


def integer_attribute(node: onnx.NodeProto, name: str, default: int = 0) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def open_excerpt(stored: InMemory, model: onnx.ModelProto, outputs: Iterable[str]) -> OrtRunner:
    """`model` is `stored`, parsed. The excerpt takes all of its inputs."""
    graph, names = model.graph, list(dict.fromkeys(outputs))
    needed, nodes = set(names), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed.update(reads(node))
    inputs = {value.name: value for value in graph.input}
    results = [inputs.get(name) or onnx.ValueInfoProto(name=name) for name in names]
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    part = onnx.helper.make_graph(nodes[::-1], "excerpt", graph.input, results, weights)
    excerpt = onnx.helper.make_model(part, ir_version=model.ir_version, opset_imports=model.opset_import)
    return OrtRunner(replace(stored, model=excerpt.SerializeToString()), threads=1)
