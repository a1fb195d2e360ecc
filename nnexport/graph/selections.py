"""Operations whose result has a size that depends on the values, written with `nonzero`."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _masked_select(self: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(self, mask)
    return x.flatten().index_select(0, mask.flatten().nonzero()[:, 0])


def _pdist(self: Tensor, p: float = 2) -> Tensor:
    first, second = _combinations(torch.arange(self.shape[0])).unbind(1)
    return torch.linalg.vector_norm(self.index_select(0, first) - self.index_select(0, second), p, 1)


def _combinations(self: Tensor, r: int = 2, with_replacement: bool = False) -> Any:
    if not r:
        return NotImplemented
    places = torch.meshgrid([torch.arange(self.shape[0])] * r, indexing="ij")
    is_ordered = torch.ones_like(places[0], dtype=torch.bool)
    for earlier, later in itertools.pairwise(places):
        is_ordered = is_ordered & (earlier <= later if with_replacement else earlier < later)
    return self[is_ordered.nonzero()]


def _runs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Along the first axis: one slice of each run of equal ones, each slice's run, and each run's length."""
    places = torch.arange(x.shape[0])
    differs = x != x.index_select(0, (places - 1).clamp(min=0))
    is_first = (differs.flatten(1).any(1) if x.ndim > 1 else differs) | (places == 0)
    starts, runs = is_first.nonzero()[:, 0], is_first.long().cumsum(0) - 1
    return (
        x.index_select(0, starts),
        runs,
        torch.zeros_like(starts).scatter_add(0, runs, torch.ones_like(runs)),
    )


def _unique_consecutive(
    self: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    values, runs, counts = _runs(self.flatten() if dim is None else self.movedim(dim, 0))
    return (
        (values, runs.reshape(self.shape), counts) if dim is None else (values.movedim(0, dim), runs, counts)
    )


def _unique(
    self: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """ONNX Runtime's Unique takes NaN for equal to any number."""
    if not self.is_floating_point():
        return NotImplemented
    ordered, order = self.flatten().sort()
    values, runs, counts = _runs(ordered)
    return values, torch.zeros_like(runs).scatter(0, order, runs).reshape(self.shape), counts


SELECTIONS: dict[Any, Callable[..., Any]] = {
    aten.masked_select.default: _masked_select,
    aten.pdist.default: _pdist,
    aten.unique_consecutive.default: _unique_consecutive,
    aten._unique2.default: _unique,
    aten.combinations.default: _combinations,
}
