"""Decide which outputs are class or token scores, which the KL budget then covers."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import fx

from nnexport.graph.graph import Graph, arguments, same, shape
from nnexport.tensors import BATCH, Batch
from nnexport.verdict.informative import masked
from nnexport.verdict.outputs import Scores

aten = torch.ops.aten

_SOFTMAX = {"softmax": True, "_softmax": True, "log_softmax": False, "_log_softmax": False}
_KEEPS_CLASSES = {"reshape", "squeeze", "unsqueeze", "select", "slice", "mean", "_to_copy", "getitem"}
_KEEPS_CLASSES |= {"adaptive_avg_pool1d", "adaptive_avg_pool2d", "_native_batch_norm_legit_no_training"}
_MOVES_CLASSES = {"transpose", "permute"}
_ARITHMETIC = {"add", "sub", "mul", "div"}
_MASKING = {"masked_fill", "where"}
_WEIGHTED = {"linear", "convolution", "matmul", "mm", "bmm", "embedding"}
_LOGIT_SIZE, _BIAS_SIZE, _UNEQUAL = 16, 0.5, 8


def find_scores(graph: Graph, forced: bool) -> dict[str, Scores]:
    """`forced` (the user gave --max-kl) takes every float output for scores."""
    results = zip(graph.outputs, graph.results(), strict=True)
    return {name: _judge(graph, name, node, forced) for name, node in results}


def _judge(graph: Graph, name: str, node: fx.Node, forced: bool) -> Scores:
    sizes = shape(node)
    if not node.meta["val"].is_floating_point() or not sizes:
        return Scores("it is not a tensor of floats")
    head, axis = _head(graph, node)
    kind = _kind(head)
    spatial = kind == "convolution" or kind.startswith("upsample")
    if axis is None:
        axis = 1 if spatial and len(sizes) > 1 else len(sizes) - 1
    if isinstance(sizes[axis], int) and sizes[axis] < 2:
        return Scores("it has a single value for each sample or position")
    if any(
        same(sizes[axis], size) for size in _batch_sizes(graph)
    ):  # as in similarities of texts to pictures
        return Scores("it has a value for each sample where the classes would be")
    if kind in _SOFTMAX:
        return Scores("it comes from a softmax", axis, _SOFTMAX[kind], certain=True)
    if re.search("logit|score", name, re.IGNORECASE):
        return Scores("it is named like scores", axis, certain="logit" in name.lower())
    if forced:
        return Scores("--max-kl was given", axis)
    if re.search("embed|hidden|feature|state|box", name, re.IGNORECASE):
        return Scores("it is named like features, not scores")
    if (
        len(sizes) > 1
        and isinstance(sizes[axis], int)
        and (kind == "linear" or (spatial and len(sizes) == 2))
    ):
        return Scores("it comes straight from a final linear layer", axis)
    return Scores("it comes from neither a softmax nor a final linear layer")


def _batch_sizes(graph: Graph) -> Iterator[Any]:
    placeholders = graph.module.graph.find_nodes(op="placeholder")
    for spec, node in zip(graph.inputs, placeholders, strict=True):
        if BATCH in spec.shape:
            yield shape(node)[spec.shape.index(BATCH)]


def confirmed(scores: Mapping[str, Scores], outputs: Iterable[Batch]) -> dict[str, Scores]:
    """A final linear layer may as well be a regression. Its columns are taken for logits if they behave so.

    `outputs` are the original's, on a few samples, and are read only if there is a doubt.
    """
    rows: dict[str, list[np.ndarray]] = {
        n: [] for n, x in scores.items() if x.axis is not None and not x.certain
    }
    for batch in outputs if rows else ():
        for name, found in rows.items():
            y, axis = batch[name], cast(int, scores[name].axis)
            y = np.moveaxis(y, min(axis, y.ndim - 1), -1)
            found.append(y.reshape(-1, y.shape[-1])[:: 1 + y.size // y.shape[-1] // 64] if y.size else y)
    return dict(scores) | {name: scores[name]._replace(certain=_like_logits(x)) for name, x in rows.items()}


def _like_logits(rows: list[np.ndarray]) -> bool:
    """No large offset, no column on a scale of its own, and no column whose offset alone makes it win."""
    if len({y.shape[1:] for y in rows}) != 1:
        return False
    values = np.concatenate(rows).astype(np.float64)
    values = np.ma.masked_array(values, ~np.isfinite(values) | masked(values))
    means, spreads = values.mean(0).compressed(), values.std(0)[values.count(0) > 1].compressed()
    usual = float(np.sqrt(np.mean(spreads**2))) if spreads.size else 0.0
    return bool(
        means.size
        and np.abs(means).mean() <= _LOGIT_SIZE
        and means.std() <= max(2 * usual, _BIAS_SIZE)
        and _UNEQUAL * spreads.min(initial=usual) >= usual
        and spreads.max(initial=0) <= _UNEQUAL * np.median(spreads if spreads.size else 0)
    )


def _is_mask(node: fx.Node) -> bool:
    """A condition, or a tensor made from conditions and constants, or from an input that is called a mask."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or "_like" in _kind(node):
        return True
    if node.op == "placeholder":
        return "mask" in node.name.lower()
    return _kind(node) not in _WEIGHTED and all(map(_is_mask, node.all_input_nodes))


def _kind(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").split(".")[0]


def _head(graph: Graph, output: fx.Node) -> tuple[fx.Node, int | None]:
    """The last operation that does more than rearrange or rescale, and the output axis of its classes."""
    node, moved = output, False
    while node.op == "call_function":
        variable = [arg for arg in node.all_input_nodes if graph.constant(arg) is None]
        kind = _kind(node)
        if kind in _MASKING or (kind in ("add", "sub") and len(variable) > 1):
            variable = [arg for arg in variable if not _is_mask(arg)]
        if kind not in _KEEPS_CLASSES | _MOVES_CLASSES and (
            kind not in _ARITHMETIC | _MASKING or len(variable) != 1
        ):
            break
        if not variable:
            break
        node, moved = variable[0], moved or kind in _MOVES_CLASSES
    if _kind(node) not in (*_SOFTMAX, "linear"):
        return node, None
    axis = arguments(node).get("dim", -1) % len(shape(node))
    if len(shape(node)) == len(shape(output)) and not moved and str(shape(node)) == str(shape(output)):
        return node, axis
    matching = [n for n, size in enumerate(shape(output)) if str(size) == str(shape(node)[axis])]
    return node, matching[-1] if matching else None
