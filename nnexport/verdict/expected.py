"""The original's outputs, with what else would be right: near ties that fall the other way, and float noise.

A threshold, `argmax`, `topk` or sort turns a tiny change of its scores into a large change of the outputs.
So the original runs again with each such decision leaning one way and then the other, wherever its scores
are closer than the budget lets them move. `nnexport.verdict.ties` holds a result to all of these runs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnexport import torch_private
from nnexport.compare.informative import masked
from nnexport.graph.original import Original
from nnexport.runtimes.scratch import store, stored
from nnexport.tensors import Batch, digest

_COMPARING = {"gt", "ge", "lt", "le"}
_CHOOSING = {"argmax": 1, "max": 1, "argmin": -1, "min": -1}
_RANKING = {"topk", "sort"}
_ROUNDING = {"round", "floor", "trunc"}
_SELECTING = {"nonzero", "masked_select", "_unique2", "nms"}  # the length of their result depends on values
_SUMMING = {"mm", "addmm", "bmm", "baddbmm", "convolution", "sum", "mean", "_softmax", "native_layer_norm"}
_EPSILON = float(torch.finfo(torch.float32).eps)
_MOST_TIED = 0.25  # of a threshold's rarer side, so that a threshold near zero does not tie with everything
_NOISE_MARGIN, _ENOUGH_VALUES = 8, 8


@dataclass
class Expected:
    """What is right for one batch."""

    outputs: Batch
    noise: dict[str, float] = field(default_factory=dict)  # a difference that float32 rounding explains
    alternatives: list[Batch] = field(default_factory=list)  # with near ties decided the other way
    lists: dict[str, int] = field(default_factory=dict)  # the axis along which an output lists chosen items
    reach: int = 0  # how many ranks a near tie can move an item
    decides: bool = False  # the model takes decisions on float scores
    selects: bool = False  # and the number of items that it returns may depend on them


class Reference:
    """`width` is how far scores may move, as a share of their spread.

    With a folder to `keep_in`, the original runs once on each batch. What it gives waits on disk, since a
    language model's outputs are large.
    """

    def __init__(self, original: Original, width: float, keep_in: Path | None = None) -> None:
        self.original, self.width, self._folder = original, min(width, 1.0), keep_in
        self._jitter: _Jitter | None = None
        self._noise: dict[str, float] = {}
        self._lists: dict[str, int] = {}

    def __call__(self, batch: Batch, outputs: Batch | None = None) -> Expected:
        """`outputs` are the original's, if it has run already."""
        if outputs is not None or self._folder is None:
            return self._expected(batch, self.original(batch) if outputs is None else outputs)
        if (file := self._folder / digest(batch)).exists():
            return stored(file)
        store(expected := self._expected(batch, self.original(batch)), file)
        return expected

    @property
    def decides(self) -> bool:
        """Whether the model may take decisions on float scores. Its first batch tells."""
        return self._jitter is None or bool(self._jitter.seen & {"decides", "ranks"})

    def _expected(self, batch: Batch, outputs: Batch) -> Expected:
        if self._jitter is None:
            self._jitter = _Jitter()
            self._noise = self._measure_noise(batch, outputs, self._jitter)
        seen = self._jitter.seen
        if not self.decides:
            return Expected(outputs, self._noise)
        leans = [_Lean(direction, self.width) for direction in (1, -1)]
        alternatives = [found for lean in leans if (found := self._run(batch, lean)) and lean.changed]
        if "ranks" in seen and (rolled := self._run(batch, _roll_ranks)):
            axes = {name: _shifted_axis(y, rolled[name]) for name, y in outputs.items()}
            self._lists |= {name: axis for name, axis in axes.items() if axis is not None}
        reach = max(lean.reach for lean in leans)
        return Expected(outputs, self._noise, alternatives, dict(self._lists), reach, True, "selects" in seen)

    def _run(self, batch: Batch, change: Callable[..., Any]) -> Batch | None:
        with torch_private.changing_operations(change):
            return self.original.attempt(batch)

    def _measure_noise(self, batch: Batch, outputs: Batch, jitter: "_Jitter") -> dict[str, float]:
        """How far the outputs move when each sum is rounded differently, as another runtime will round it."""
        floats = {name: y for name, y in outputs.items() if y.dtype.kind == "f" and y.size}
        few = any(y.size < _ENOUGH_VALUES for y in floats.values())
        runs = [found for _ in range(3 if few else 1) if (found := self._run(batch, jitter))]
        noise = {}
        for name, y in floats.items():
            finite = np.isfinite(y)
            moved = [np.abs(x[name][finite] - y[finite]) for x in runs if x[name].shape == y.shape]
            if moved and finite.any():  # the cap keeps a random or chaotic model from excusing everything
                usual = float(np.quantile(np.concatenate(moved)[: 1 << 20], 0.9))
                noise[name] = _NOISE_MARGIN * min(usual, _NOISE_MARGIN * _EPSILON * jitter.scale)
        return noise


def _name(operation: Any) -> str:
    return str(operation.__name__).split(".")[0]


def _scores(args: tuple) -> torch.Tensor | None:
    x = args[0] if args else None
    return x if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() else None


def _chooses(name: str, result: Any) -> bool:
    """`max` without an axis, or of two tensors, returns no index."""
    return name in _CHOOSING and (name.startswith("arg") or isinstance(result, tuple))


class _Jitter:
    """Moves the result of each sum by about one bit, and notes which kinds of decision the model takes."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.scale = 0.0
        self.seen: set[str] = set()

    def __call__(self, operation: Any, args: tuple, _kwargs: dict, result: Any) -> Any:
        name = _name(operation)
        if name in _SELECTING or (name == "index" and any(_is_boolean(index) for index in args[1])):
            self.seen.add("selects")
        if _scores(args) is None:
            return result
        if name in _RANKING:
            self.seen.add("ranks")
        elif self.scale and (name in _COMPARING | _ROUNDING or _chooses(name, result)):
            self.seen.add("decides")  # before the first sum, scores are the inputs themselves, and exact
        if name in _SUMMING and (y := result[0] if isinstance(result, tuple) else result).numel():
            self.scale = max(self.scale, float(y.nan_to_num(0, 0, 0).abs_().mean()))
            bits = torch.from_numpy(self.random.integers(-1, 2, y.shape, np.int8))
            y.mul_(bits.to(y.dtype).mul_(_EPSILON).add_(1))
        return result


def _is_boolean(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype == torch.bool


@dataclass
class _Lean:
    """Decides each near tie in one `direction`: 1 or -1."""

    direction: int
    width: float
    changed: bool = False
    reach: int = 0

    def __call__(self, operation: Any, args: tuple, kwargs: dict, result: Any) -> Any:
        name, x = _name(operation), _scores(args)
        if x is None:
            return result
        if name in _COMPARING:
            return self._compare(x, args[1], result)
        if name in _ROUNDING and not kwargs:
            moved = operation(x + self.direction * min(self._margin(x), 0.1))
            return self._note(result, torch.where(x == result, result, moved))
        if name in _RANKING and x.ndim:
            return self._rank(name, x, _named(operation, args, kwargs), result)
        if _chooses(name, result) and x.ndim:
            return self._choose(x * _CHOOSING[name], _named(operation, args, kwargs)["dim"], result)
        return result

    def _note(self, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        self.changed |= not torch.equal(before, after)
        return after

    def _margin(self, *groups: torch.Tensor) -> float:
        """The best few of many scores spread more widely than all of them, so the widest group counts."""
        spreads = [0.0]
        for group in groups:
            values = group.double().numpy()
            values = values[np.isfinite(values) & ~masked(values)]
            spreads += [float(values.std())] if values.size else []
        return self.width * max(spreads)

    def _compare(self, x: torch.Tensor, threshold: Any, result: torch.Tensor) -> torch.Tensor:
        """A score that equals the threshold was clamped to it, and is no tie."""
        gap = x - threshold
        rarer = result if 2 * result.sum() < result.numel() else ~result
        distance = torch.where((result != (self.direction > 0)) & (gap != 0), gap.abs(), math.inf)
        most = max(1, math.ceil(_MOST_TIED * int(rarer.sum())))
        margin = min(self._margin(gap, gap[rarer]), float(distance.flatten().kthvalue(most).values))
        tied = distance <= (_NOISE_MARGIN * _EPSILON * x.abs()).nan_to_num(0, 0).clamp(min=margin)
        return self._note(result, result ^ tied)

    def _choose(self, x: torch.Tensor, axis: int | None, result: Any) -> Any:
        """The second best, or in one direction the third, where it is as good as the best."""
        chosen = result[1] if isinstance(result, tuple) else result
        rows = x.reshape(1, -1) if axis is None else x.movedim(axis, -1).reshape(-1, x.shape[axis])
        values, order = rows.topk(min(3, rows.shape[1]))
        tied = (values[:, :1] - values[:, 1:] <= self._margin(rows, values)).sum(1, keepdim=True)
        other = order.gather(1, tied.clamp(max=1 if self.direction > 0 else 2)).reshape(chosen.shape)
        self._note(chosen, other)
        return (result[0], other) if isinstance(result, tuple) else other

    def _rank(self, name: str, x: torch.Tensor, options: dict, result: tuple) -> tuple:
        """The runners-up enter the list. Exact ties go to the lower index, as they do in ONNX."""
        axis, count = options["dim"], result[1].shape[options["dim"]]
        ascending = (-x if options.get("largest", options.get("descending")) else x).movedim(axis, -1)
        values, order = ascending.contiguous().sort(stable=True)
        ranks, margin = torch.arange(values.shape[-1]), self._margin(values, values[..., : 2 * count])
        within = torch.searchsorted(values, values[..., :count] + margin, right=True) - ranks[:count] - 1
        reach = int(within.max()) if count and options.get("sorted", True) else count
        self.reach = max(self.reach, reach)
        if name == "sort":  # any part of it may be used, so every rank gives way to one of the next
            later = (ranks + (1 if self.direction < 0 else 2)).clamp(max=count - 1)
            gap = values[..., later] - values
            order = torch.where((gap > 0) & (gap <= margin), order[..., later], order)
        elif self.direction < 0:
            order = order.gather(-1, (values + margin * (ranks < count)).argsort(stable=True))
        self._note(result[1], order[..., :count].movedim(-1, axis))
        return result[0], order[..., :count].movedim(-1, axis).contiguous()


def _named(operation: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    defaults = torch_private.operator_defaults(operation)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _roll_ranks(operation: Any, args: tuple, kwargs: dict, result: Any) -> Any:
    """Every index moves down one rank, which shows the outputs that list items in that order."""
    if _name(operation) not in _RANKING or _scores(args) is None or not args[0].ndim:
        return result
    return result[0], result[1].roll(1, _named(operation, args, kwargs)["dim"])


def _shifted_axis(before: np.ndarray, after: np.ndarray) -> int | None:
    if before.shape != after.shape or np.array_equal(before, after):
        return None
    for axis in (n for n in range(before.ndim) if before.shape[n] > 1):
        a, b = (np.moveaxis(y, axis, 0).astype(np.float64) for y in (before, after))
        if np.allclose(a[:-1], b[1:], 1e-4, 1e-6) or np.allclose(a[1:], b[:-1], 1e-4, 1e-6):
            return axis
    return None
