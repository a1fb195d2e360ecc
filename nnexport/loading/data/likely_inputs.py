"""Likely inputs for a model: the shapes that its weights suggest, likeliest first, and values to fill them.

Values make sense for their input: ids lie inside their table, masks are valid, and lengths fit.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import nn

from nnexport.loading.data.arrays import Shape
from nnexport.loading.data.batches import is_mask
from nnexport.tensors import Batch, TensorSpec

ShapeAndDtype = tuple[tuple[int | str, ...], str]

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_SIDES = (32, 28, 64, 224, 96, 128, 256, 48, 16, 8, 84, 112, 160, 192, 227, 299, 384, 512)
_LENGTHS = (128, 64, 32, 16, 8, 256, 512, 1024, 16000, 4)
_DEEP = 8  # convolutions, from which on a model is taken for one that reads full-size pictures
_MAX_LAYERS = 6
_LENGTHS_NAME = re.compile(r"(.*_)?(len|lens|length|lengths)", re.IGNORECASE)
_MARKS_WHAT_TO_SKIP = re.compile(r".*pad.*|(src|tgt|memory|attn)_mask", re.IGNORECASE)  # as torch.nn does


def likely_sizes(module: nn.Module, spatial_axes: int) -> list[int]:
    """Likely lengths of a sequence (one axis), or sides of a picture or volume."""
    if spatial_axes >= 3:
        return [16, 32, 8, 64]
    convs = [layer for layer in module.modules() if isinstance(layer, _CONVS)]
    if spatial_axes == 2:
        stride = convs[0].stride[0] if convs else 1
        grids = [math.isqrt(rows) for rows in _table_rows(module) if rows - math.isqrt(rows) ** 2 <= 2]
        patched = [grid * stride for grid in grids if stride > 1 and 1 < grid <= 1024 // stride]
        kernels = sum(parameter.ndim == 4 for parameter in module.parameters())
        deep = kernels >= _DEEP or stride >= 8 or math.prod(conv.stride[0] for conv in convs) >= 16
        return list(dict.fromkeys([*patched[:2], *([224, 256] if deep else []), *_SIDES]))
    audio = [16000] if math.prod(conv.stride[0] for conv in convs) >= 64 else []
    limits = [rows for rows in _table_rows(module) if 4 < rows <= 4096]
    short = sorted((rows for rows in limits if rows < _LENGTHS[0]), reverse=True)
    return list(dict.fromkeys([*audio, _LENGTHS[0], *short[:3], *_LENGTHS, *limits[:4]]))


def _table_rows(module: nn.Module) -> list[int]:
    """The lengths of what may be position tables."""
    tables = [layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)]
    for layer in module.modules():
        if not isinstance(layer, (*_CONVS, nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)):
            tables += [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    squeezed = [[size for size in table.shape if size > 1] for table in tables]
    return list(dict.fromkeys(shape[0] for shape in squeezed if len(shape) == 2))


def likely_specs(module: nn.Module, name: str) -> list[TensorSpec]:
    """Shapes for one input. The axis `time` is as long in every input, and is sized later."""
    options: list[ShapeAndDtype]
    if _LENGTHS_NAME.fullmatch(name):
        options = [(("batch",), "int64")]
    elif is_mask(name):
        dtypes = ("bool", "float32", "int64") if "pad" in name else ("int64", "bool", "float32")
        shapes = (
            ("batch", "time"),
            ("time", "time"),
            ("batch", "time", "time"),
            ("batch", 1, "side", "side"),
        )
        options = [(shape, dtype) for shape in shapes for dtype in dtypes]
    else:
        sequences = any(isinstance(m, nn.RNNBase | nn.MultiheadAttention) for m in module.modules())
        by_layer = [tuple(_by_layer(layer, sequences)) for layer in module.modules()]
        distinct = [options for options in dict.fromkeys(by_layer) if options]
        options = [option for options in distinct[:_MAX_LAYERS] + distinct[-2:] for option in options]
        options += _by_weight(module)
        options += [(("batch", 3, "side", "side"), "float32"), (("batch", "time"), "float32")]
        options += [(("batch",), "float32"), (("batch",), "int64")]
    return [TensorSpec(name, *option) for option in dict.fromkeys(options)]


def _by_weight(module: nn.Module) -> Iterator[ShapeAndDtype]:
    """For a model of functional calls or one rebuilt from a graph, whose layers have no class to go by."""
    firsts = {p.ndim: p.shape for p in reversed(list(module.parameters())) if p.ndim > 1 and len(p) > 1}
    for rank, shape in sorted(firsts.items(), reverse=True):
        if rank > 2:
            yield ("batch", shape[1], *(("time",) if rank == 3 else ("side",) * (rank - 2))), "float32"
        else:
            yield from _features(shape[1], sequences=False)
            yield from _features(shape[0], sequences=False)
            yield ("batch", "time"), "int64"


def _by_layer(layer: nn.Module, sequences: bool) -> Iterator[ShapeAndDtype]:
    if isinstance(layer, _CONVS):
        rank = len(layer.kernel_size)
        axes = ("time",) if rank == 1 else ("side",) * rank
        yield ("batch", layer.in_channels, *axes), "float32"
        if rank == 1:
            yield ("batch", "time", layer.in_channels), "float32"
        if layer.transposed:
            yield ("batch", layer.in_channels, *(1,) * rank), "float32"
    elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        yield from ((shape, "int64") for shape in (("batch", "time"), ("batch",), ("time", "batch")))
    elif isinstance(layer, nn.Linear):
        yield from _features(layer.in_features, sequences)
    elif isinstance(layer, nn.MultiheadAttention):
        yield from _features(layer.embed_dim, sequences=True)
    elif isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        if not getattr(layer, "batch_first", True):
            yield ("time", "batch", layer.input_size), "float32"
        yield from _features(layer.input_size, sequences=True)


def _features(width: int, sequences: bool) -> Iterator[ShapeAndDtype]:
    shapes: list[tuple[int | str, ...]] = [("batch", "time", width), ("time", "batch", width)]
    shapes.insert(2 if sequences else 0, ("batch", width))
    yield from ((shape, "float32") for shape in shapes)


def concrete(spec: TensorSpec, batch_size: int) -> Shape:
    return tuple(batch_size if isinstance(size, str) else size for size in spec.shape)


def make_batch(
    specs: Sequence[TensorSpec], batch_size: int, random: np.random.Generator, table_sizes: Mapping[str, int]
) -> Batch:
    """`specs` have numbers on all axes but the batch axis. Integers of unknown range are 0 or 1."""
    batch = {}
    for spec in specs:
        shape = concrete(spec, batch_size)
        if is_mask(spec.name):
            values = _mask(spec, shape, random)
        elif _LENGTHS_NAME.fullmatch(spec.name) and spec.name not in table_sizes:
            values = np.full(shape, _sequence_length(specs))
        elif spec.dtype.startswith("float"):
            values = random.standard_normal(shape, np.float32)
        else:
            limit = table_sizes.get(spec.name, 256 if spec.dtype == "uint8" else 2)
            values = random.integers(
                0, limit if spec.dtype == "bool" else min(limit, np.iinfo(spec.dtype).max), shape
            )
        batch[spec.name] = np.array(values, spec.dtype, order="C")
    return batch


def _mask(spec: TensorSpec, shape: Shape, random: np.random.Generator) -> np.ndarray:
    """Everything is kept, except some padding at the end of a (batch, time) mask's later rows."""
    keep = np.ones(shape, bool)
    if len(shape) == 2 and spec.shape[0] == "batch":
        for row in keep[1:]:
            row[len(row) - random.integers(0, len(row) // 4 + 1) :] = False
    return ~keep if spec.dtype == "bool" and _MARKS_WHAT_TO_SKIP.fullmatch(spec.name) else keep


def _sequence_length(specs: Sequence[TensorSpec]) -> int:
    """The first axis of the first sequence that is not its batch axis."""
    for spec in specs:
        if len(spec.shape) > 1:
            return int(spec.shape[0 if spec.shape[1] == "batch" else 1])
    return 1
