"""Decide once, for each output, whether a softmax is known to follow it, may follow it, or does not.

Only the graph, the model's configuration and the user give facts. Without one, an output is held to both
readings: as class scores, by KL, and as values in their own right.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from nnexport.graph.graph import Graph, arguments, same, shape
from nnexport.tensors import BATCH
from nnexport.verdict.outputs import Scores

_SOFTMAX = {"softmax": True, "_softmax": True, "log_softmax": False, "_log_softmax": False}
_NORMS = {"layer_norm", "native_layer_norm", "rms_norm"}
_KEEPS_CLASSES = {"reshape", "squeeze", "unsqueeze", "select", "slice", "mean", "_to_copy", "getitem"}
_KEEPS_CLASSES |= {"adaptive_avg_pool1d", "adaptive_avg_pool2d", "_native_batch_norm_legit_no_training"}
_MOVES_CLASSES = {"transpose", "permute"}
_COMBINING = {"add", "sub", "mul", "div", "masked_fill", "where"}
_WEIGHTED = {"linear", "convolution", "matmul", "mm", "bmm", "embedding"}


def find_scores(graph: Graph, forced: bool) -> dict[str, Scores]:
    """`forced` (the user gave --max-kl) holds every float output to KL, and confirms likely scores."""
    computed: set[fx.Node] = set()
    for node in graph.nodes():
        value = node.meta.get("val")
        is_float = isinstance(value, tuple) or (isinstance(value, torch.Tensor) and value.is_floating_point())
        if _kind(node) in _WEIGHTED or (is_float and computed.intersection(node.all_input_nodes)):
            computed.add(node)
    results = zip(graph.outputs, graph.results(), strict=True)
    return {name: _judge(graph, name, node, computed, forced) for name, node in results}


def _judge(graph: Graph, name: str, node: fx.Node, computed: set[fx.Node], forced: bool) -> Scores:
    sizes = shape(node)
    if not node.meta["val"].is_floating_point() or not sizes:
        return Scores("it is not a tensor of floats")
    head, axis, alone = _head(graph, node, computed)
    kind = _kind(head)
    known = Scores("", bounded=alone and (kind == "sigmoid" or _SOFTMAX.get(kind, False)))
    spatial = kind == "convolution" or kind.startswith("upsample")
    if axis is None:
        axis = 1 if spatial and len(sizes) > 1 else len(sizes) - 1

    def classes(reason: str, certain: bool = False) -> Scores:
        return Scores(reason, axis, _SOFTMAX.get(kind, False), certain, axis, known.bounded)

    if isinstance(sizes[axis], int) and sizes[axis] < 2:
        return known._replace(reason="it has a single value for each sample or position")
    if any(same(sizes[axis], size) for size in _batch_sizes(graph)):  # as similarities of texts to pictures
        return known._replace(reason="it has a value for each sample where the classes would be")
    if kind in _SOFTMAX:
        return classes("it comes from a softmax", certain=alone)
    is_named = bool(re.search("logit|score", name, re.IGNORECASE))
    is_features = bool(re.search("embed|hidden|feature|state|box", name, re.IGNORECASE))
    is_head = (kind == "linear" or (spatial and len(sizes) == 2)) and len(sizes) > 1 and not is_features
    is_head &= isinstance(sizes[axis], int)
    # transformers names its outputs itself, and its configurations say what a head was trained for.
    config = getattr(graph.original.module, "config", None)
    problem = getattr(config, "problem_type", None)
    if (
        is_named
        and not problem
        and getattr(graph.original.module, "loss_type", None) == "ForImageClassification"
    ):
        return classes("transformers puts a softmax behind such an image classifier", certain=True)
    if is_named and problem == "single_label_classification":
        return classes(f"the configuration's problem_type is {problem}", certain=True)
    if is_named and same(sizes[axis], getattr(config, "vocab_size", -1)):
        return classes("it scores the configuration's vocabulary", certain=True)
    if forced:
        return classes("--max-kl was given", certain=(is_named or is_head) and not problem)
    if is_named and problem:
        return known._replace(reason=f"the configuration's problem_type is {problem}")
    if is_named:
        return classes("it is named like scores")
    if hasattr(config, "problem_type"):
        return known._replace(reason="transformers does not call it logits")
    if alone and kind in _NORMS:
        return known._replace(reason="it comes from a normalization")
    if is_head:
        return classes("it comes from a final linear layer")
    return known._replace(reason="nothing rules out that a softmax follows", kl_axis=axis)


def _batch_sizes(graph: Graph) -> Iterator[Any]:
    placeholders = graph.module.graph.find_nodes(op="placeholder")
    for spec, node in zip(graph.inputs, placeholders, strict=True):
        if BATCH in spec.shape:
            yield shape(node)[spec.shape.index(BATCH)]


def _kind(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").split(".")[0]


def _head(graph: Graph, output: fx.Node, computed: set[fx.Node]) -> tuple[fx.Node, int | None, bool]:
    """The last operation that does more than rearrange, rescale, mask or add, and the axis of its classes.

    Also whether it alone makes the output. `computed` are the floats that come from a layer with weights.
    """
    node, moved, alone = output, False, True
    while (kind := _kind(node)) in _KEEPS_CLASSES | _MOVES_CLASSES | _COMBINING:
        variable = [arg for arg in node.all_input_nodes if graph.constant(arg) is None]
        if kind in _COMBINING:
            alone &= len(variable) == 1
            variable = [arg for arg in variable if arg in computed] or variable
        if not variable or (kind in ("mul", "div") and variable[1:]):
            break
        node, moved = variable[0], moved or kind in _MOVES_CLASSES
    if _kind(node) not in (*_SOFTMAX, "linear"):
        return node, None, alone
    axis = arguments(node).get("dim", -1) % len(shape(node))
    if not moved and str(shape(node)) == str(shape(output)):
        return node, axis, alone
    matching = [n for n, size in enumerate(shape(output)) if str(size) == str(shape(node)[axis])]
    return node, matching[-1] if matching else None, alone
