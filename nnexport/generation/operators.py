"""The operations through which a decoder may know of positions, in torch and as ONNX nodes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nnexport.export.translations import ours
from nnexport.graph.recurrent.standard import define

HIDDEN = -1e30  # the bias of a key that a query cannot see; finite, so that no row of a softmax is NaN


def _table_rows(like: Tensor, count: int) -> list[Tensor]:
    """`arange(count)`. The exporter cannot fold it, so the file holds a table's formula, not its values."""
    return [torch.arange(count)]


def _positions(tokens: Tensor) -> list[Tensor]:
    return [torch.arange(tokens.shape[1]).expand(tokens.shape).contiguous()]


def _kept(x: Tensor, axis: int) -> list[Tensor]:
    """Marks the point from which only the wanted positions need be computed."""
    return [x.clone()]


def _with_history(x: Tensor, count: int) -> list[Tensor]:
    """(batch, channels, time), after the `count` positions before it: zeros, at a sequence's start."""
    return [torch.nn.functional.pad(x, (count, 0))]


def pair_slices(half: int, interleaved: int) -> tuple[slice, slice]:
    """The first and the second feature of each of `half` rotated pairs."""
    if interleaved:
        return slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    return slice(0, half, 1), slice(half, 2 * half, 1)


def rotate(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, heads: int, interleaved: int
) -> list[Tensor]:
    """Rotary positions (Su et al., 2021) on (batch, time, heads * width). The tables are (context, pairs)."""
    x, cos, sin = x.unflatten(-1, (heads, -1)), cos[positions][:, :, None], sin[positions][:, :, None]
    first, second = pair_slices(cos.shape[-1], interleaved)
    y = x.clone(memory_format=torch.contiguous_format)
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., first] * sin + x[..., second] * cos
    return [y.flatten(2)]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    relative: Tensor | None,
    visible: Tensor | None,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int,
    softcap: float,
) -> list[Tensor]:
    """Causal attention on (batch, time, heads * width). A `window` or a `softcap` of 0 is none.

    `relative` is a bias for each head and distance, and `visible` says which keys are not padding.
    """
    q = query.unflatten(-1, (heads, -1)).transpose(1, 2)
    k, v = (
        x.unflatten(-1, (kv_heads, -1)).transpose(1, 2).repeat_interleave(heads // kv_heads, 1)
        for x in (key, value)
    )
    scores = q @ k.mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    distance = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    if relative is not None:
        scores = scores + relative[:, distance.clamp(min=0)]
    if visible is not None:
        scores = scores.masked_fill(~visible[:, None, None], HIDDEN)
    scores = scores.masked_fill((distance < 0) | (distance >= (window or math.inf)), -math.inf)
    return [(scores.softmax(-1) @ v).transpose(1, 2).flatten(2).contiguous()]


def _like_first(x: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape)]


def _attended(query: Tensor, _key: Tensor, value: Tensor, *others: Any) -> list[Tensor]:
    heads, kv_heads = others[2:4]
    return [query.new_empty(*query.shape[:2], value.shape[2] // kv_heads * heads)]


TABLE_ROWS = define("table_rows", _table_rows, lambda like, count: [like.new_empty(count, dtype=torch.int64)])
POSITIONS = define(
    "positions", _positions, lambda tokens: [tokens.new_empty(tokens.shape, dtype=torch.int64)]
)
KEPT = define("kept", _kept, _like_first)
WITH_HISTORY = define(
    "with_history", _with_history, lambda x, count: [x.new_empty(*x.shape[:2], count + x.shape[2])]
)
ROTATE = define("rotate", rotate, _like_first)
ATTEND = define("attend", attend, _attended)


def _table_rows_node(like: Any, count: int) -> Any:
    return [ours("TableRows", like, count=count)]


def _positions_node(tokens: Any) -> Any:
    return [ours("Positions", tokens)]


def _kept_node(x: Any, axis: int) -> Any:
    return [ours("Kept", x, axis=axis)]


def _with_history_node(x: Any, count: int) -> Any:
    return [ours("WithHistory", x, count=count, channels=x.shape[1])]


def _rotate_node(x: Any, positions: Any, cos: Any, sin: Any, heads: int, interleaved: int) -> Any:
    pairs = cos.shape[1]
    return [ours("Rotate", x, positions, cos, sin, heads=heads, interleaved=interleaved, pairs=pairs)]


def _attend_node(
    query: Any,
    key: Any,
    value: Any,
    relative: Any,
    visible: Any,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int,
    softcap: float,
) -> Any:
    """`visible` is left out: in the file, the attention mask stands for it."""
    sizes = {"key_width": key.shape[2] // kv_heads, "value_width": value.shape[2] // kv_heads}
    sizes |= {"heads": heads, "kv_heads": kv_heads, "window": window}
    return [ours("Attend", query, key, value, relative, scale=float(scale), softcap=float(softcap), **sizes)]


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    TABLE_ROWS: _table_rows_node,
    POSITIONS: _positions_node,
    KEPT: _kept_node,
    WITH_HISTORY: _with_history_node,
    ROTATE: _rotate_node,
    ATTEND: _attend_node,
}
