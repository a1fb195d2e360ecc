"""The functions of `torch.fft`, one axis at a time. torch's own fix the sizes, and ONNX lacks most."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nnexport.graph.graph import same

aten = torch.ops.aten

_DIVISORS = {"backward": 0, None: 0, "ortho": 1, "forward": 2}  # ATen's numbers for 1, sqrt(n) and n


def _conjugate(z: Tensor) -> Tensor:
    parts = torch.view_as_real(z)
    return torch.view_as_complex(torch.stack([parts[..., 0], -parts[..., 1]], -1))


def _resized(x: Tensor, axis: int, size: Any) -> Tensor:
    """Cut, or filled up with zeros. A negative padding cuts, so no two sizes have to be compared."""
    if same(size, x.shape[axis]):
        return x
    if x.is_complex():
        return torch.view_as_complex(_resized(torch.view_as_real(x), axis, size).contiguous())
    return F.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, size - x.shape[axis]])


def _mirrored(half: Tensor, axis: int, length: Any) -> Tensor:
    """The whole spectrum of a real signal: bin `length - k` is the conjugate of bin `k`."""
    bins = torch.arange(length)
    sources = torch.minimum(bins, length - bins)
    signs = torch.where((sources < bins)[:, None], 1 - 2 * torch.arange(2), 1)
    parts = torch.view_as_real(half).index_select(axis, sources)
    return torch.view_as_complex(parts * signs.reshape(-1, *[1] * (half.ndim - 1 - axis), 2))


def _transform(
    kind: str, is_inverse: bool, input: Tensor, s: Any = None, dim: Any = None, norm: str | None = None
) -> Tensor:
    """`kind` is the letter before "fft": "r" for a real signal, "h" for a real spectrum, or none."""
    s, dim = ([x] if isinstance(x, int | torch.SymInt) else x for x in (s, dim))
    axes = [axis % input.ndim for axis in dim or range(-len(s or input.shape), 0)]
    given = zip(axes, s or [-1] * len(axes), strict=True)
    sizes = {axis: input.shape[axis] if same(size, -1) else size for axis, size in given}
    divisor, last = 2 - _DIVISORS[norm] if is_inverse else _DIVISORS[norm], axes[-1]
    gives_real = kind == ("r" if is_inverse else "h")
    if gives_real:
        length = 2 * (sizes[last] - 1) if s is None or same(s[-1], -1) else sizes[last]
        sizes[last] = length // 2 + 1
    x = input.to(torch.result_type(input, 1.0))
    for axis, size in sizes.items():
        x = _resized(x, axis, size)

    if gives_real and not x.is_complex():
        x = torch.complex(x, torch.zeros_like(x))
    if not x.is_complex():
        x = aten._fft_r2c(x, [axes.pop()], divisor, bool(kind))
        x = _conjugate(x) if is_inverse else x
    for axis in axes[:-1] if gives_real else axes:
        x = aten._fft_c2c(x, [axis], divisor, not is_inverse)
    if not gives_real:
        return x
    # For ONNX's own inverse real transform, a dynamic length gets a wrong shape, and the runtime fails.
    whole = aten._fft_c2c(_mirrored(x, last, length), [last], divisor, not is_inverse)
    return torch.view_as_real(whole)[..., 0]


def _along_one(
    transform: Callable[..., Tensor], input: Tensor, n: Any = None, dim: int = -1, norm: Any = None
) -> Tensor:
    return transform(input, n, dim, norm)


def _along_two(
    transform: Callable[..., Tensor], input: Tensor, s: Any = None, dim: Any = (-2, -1), norm: Any = None
) -> Tensor:
    return transform(input, s, dim, norm)


def _shifted(sign: int, self: Tensor, dim: Any = None) -> Tensor:
    axes = range(self.ndim) if dim is None else dim
    return self.roll([sign * (self.shape[axis] // 2) for axis in axes], list(axes))


TRANSFORMS: dict[Any, Callable[..., Tensor]] = {
    aten.fft_fftshift.default: partial(_shifted, 1),
    aten.fft_ifftshift.default: partial(_shifted, -1),
} | {
    getattr(aten, f"fft_{'i' * is_inverse}{kind}fft{axes}").default: substitute
    for is_inverse in (False, True)
    for kind in ("", "r", "h")
    for transform in [partial(_transform, kind, is_inverse)]
    for axes, substitute in {
        "": partial(_along_one, transform),
        "2": partial(_along_two, transform),
        "n": transform,
    }.items()
}
