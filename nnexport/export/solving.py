"""Inverses and solutions of small linear systems, with each step of the elimination written out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

MOST_ROWS = 16  # each row adds about 20 nodes to the file


def _is_small(a: Tensor) -> bool:
    return isinstance(a.shape[-1], int) and 0 < a.shape[-1] <= MOST_ROWS and not a.is_complex()


def _eliminated(a: Tensor, b: Tensor, *, pivoting: bool = True) -> tuple[Tensor, Tensor]:
    """`x` with `a @ x = b`, and the pivots, by Gauss-Jordan. Each is the largest value left in its column."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    system = torch.cat([a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)], -1)
    rows, pivots = torch.arange(a.shape[-1])[:, None], []
    for step in range(a.shape[-1]):
        top = system.narrow(-2, step, 1)
        if pivoting and step < a.shape[-1] - 1:
            is_pivot = rows - step == system[..., step:, :1].abs().argmax(-2, keepdim=True)
            top, system = (
                torch.where(is_pivot, system, 0).sum(-2, keepdim=True),
                torch.where(is_pivot, top, system),
            )
        pivots.append(top[..., :1])
        scaled = top[..., 1:] / pivots[-1]
        system = torch.where(rows == step, scaled, system[..., 1:] - system[..., :1] * scaled)
    return system, torch.cat(pivots, -1).squeeze(-2)


def _info(pivots: Tensor) -> Tensor:
    """LAPACK's: the number of the first pivot that is zero, from 1. Then the result is not finite."""
    is_singular, first = (pivots == 0).float().max(-1)
    return torch.where(is_singular > 0, first + 1, 0).int()


def _identity(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype)


def _inverse(a: Tensor) -> Any:
    return _eliminated(a, _identity(a))[0] if _is_small(a) else NotImplemented


def _inverse_ex(a: Tensor, *, check_errors: bool = False) -> Any:
    if not _is_small(a):
        return NotImplemented
    x, pivots = _eliminated(a, _identity(a))
    return x, _info(pivots)


def _solve_ex(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    if not _is_small(a):
        return NotImplemented
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    b = b.unsqueeze(-1) if is_vector else b
    x, pivots = _eliminated(a, b) if left else _eliminated(a.mT, b.mT)
    own = (0,) * (pivots.ndim - a.ndim + 1) + tuple(slice(size) for size in a.shape[:-2])  # `b` may have more
    return x.squeeze(-1) if is_vector else x if left else x.mT, _info(pivots[own])


def _solve(a: Tensor, b: Tensor, *, left: bool = True) -> Any:
    return _solve_ex(a, b, left=left)[0] if _is_small(a) else NotImplemented


def _triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    if not _is_small(a):
        return NotImplemented
    if not left:
        return _triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    a = torch.where(_identity(a) > 0, 1, a) if unitriangular else a
    if upper:  # in reverse order it is lower, and then elimination is plain substitution
        return _eliminated(a.triu().flip(-2, -1), b.flip(-2), pivoting=False)[0].flip(-2)
    return _eliminated(a.tril(), b, pivoting=False)[0]


def _cholesky_solve(self: Tensor, factor: Tensor, upper: bool = False) -> Any:
    if not _is_small(factor):
        return NotImplemented
    lower = factor.mT if upper else factor
    return _triangular(lower.mT, _triangular(lower, self, upper=False), upper=True)


def _old_triangular(
    self: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    if not _is_small(a):
        return NotImplemented
    x = _triangular(a.mT if transpose else a, self, upper=upper != transpose, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


SOLVING: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.linalg_inv.default, aten.inverse.default), _inverse),
    aten.linalg_inv_ex.default: _inverse_ex,
    aten.linalg_solve_ex.default: _solve_ex,
    aten.linalg_solve.default: _solve,
    aten.linalg_solve_triangular.default: _triangular,
    aten.triangular_solve.default: _old_triangular,
    aten.cholesky_solve.default: _cholesky_solve,
    aten.cholesky_inverse.default: lambda self, upper=False: _cholesky_solve(_identity(self), self, upper),
}
