"""The ONNX exporter can multiply complex tensors, such as spectra, but hardly make or rearrange them."""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from nnexport.graph.graph import Graph, arguments

aten = torch.ops.aten

# These move, pick or add up elements, so they treat the real and the imaginary part alike.
_PARTWISE = (
    *(aten.unsqueeze, aten.squeeze, aten.expand, aten.repeat, aten.flip, aten.roll, aten.clone),
    *(aten.index, aten.index_select, aten.gather, aten.split, aten.split_with_sizes, aten.unbind),
    *(aten.select, aten.slice_scatter, aten.select_scatter, aten.index_put),
    *(aten.sum, aten.mean, aten.cumsum, aten.where, aten.masked_fill, aten.pad, aten.constant_pad_nd),
)


def split_complex(graph: Graph) -> None:
    """f(z)   becomes   complex(f(z.real), f(z.imag)), for each `f` of which that holds."""
    for node in graph.nodes():
        if getattr(node.target, "overloadpacket", None) not in _PARTWISE or not _is_partwise(node):
            continue
        with graph.editing(node):
            parts = [_on_part(graph, node, part) for part in (0, 1)]
            if isinstance(node.meta["val"], torch.Tensor):
                graph.replace(node, graph.call(aten.complex.default, *parts))
                continue
            for item in list(node.users):
                picked = [graph.call(operator.getitem, part, item.args[1]) for part in parts]
                graph.replace(item, graph.call(aten.complex.default, *picked))


def _is_complex(node: fx.Node) -> bool:
    return isinstance(value := node.meta.get("val"), torch.Tensor) and value.is_complex()


def _is_partwise(node: fx.Node) -> bool:
    """A number or a real tensor among the values would go into both parts, unless it is zero."""
    if not any(map(_is_complex, node.all_input_nodes)):
        return False
    named = arguments(node)
    values = (named.get(name) for name in ("input", "self", "other", "value", "values", "src"))
    return not named.get("dtype") and all(_is_complex(x) if isinstance(x, fx.Node) else not x for x in values)


def _on_part(graph: Graph, node: Any, part: int) -> fx.Node:
    def taken(x: fx.Node) -> fx.Node:
        if not _is_complex(x):
            return x
        if x.meta["val"].is_conj():  # torch only marks such a tensor, and gives no view of its parts
            plain = taken(graph.call(aten._conj.default, x))
            return graph.call(aten.neg.default, plain) if part else plain
        return graph.call(aten.select.int, graph.call(aten.view_as_real.default, x), -1, part)

    args, kwargs = fx.node.map_arg((node.args, node.kwargs), taken)
    return graph.call(node.target, *args, **kwargs)


def _parts(x: Tensor) -> tuple[Any, ...]:
    """A real tensor has None for its imaginary part."""
    return torch.view_as_real(x.resolve_conj()).unbind(-1) if x.is_complex() else (x, None)


def _made(make: Any, *args: Any, dtype: torch.dtype | None = None, **named: Any) -> Any:
    """`zeros(size, dtype=cfloat)` and its like, from two real tensors."""
    like = args[0].dtype if isinstance(args[0], Tensor) else None
    dtype = dtype or like or (torch.complex64 if isinstance(args[-1], complex) else torch.float32)
    if like is not None and like.is_complex:
        args = (_parts(args[0])[0], *args[1:])
    elif not dtype.is_complex:
        return NotImplemented
    x = make(*(x.real if isinstance(x, complex) else x for x in args), dtype=dtype.to_real(), **named)
    imaginary = args[-1].imag if isinstance(args[-1], complex) else 0
    return torch.complex(x, torch.full_like(x, imaginary)) if dtype.is_complex else x


def _converted(self: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if dtype is None or not (dtype.is_complex or self.is_complex()):
        return NotImplemented
    real, imaginary = _parts(self)
    if not dtype.is_complex:
        return (real != 0) | (imaginary != 0) if dtype == torch.bool else real.to(dtype, copy=True)
    real = real.to(dtype.to_real())
    return torch.complex(real, torch.zeros_like(real) if imaginary is None else imaginary.to(real.dtype))


def _multiplied(product: Callable[[list[Tensor]], Tensor], factors: Sequence[Tensor]) -> Any:
    """`product` is linear in each factor, so it is a sum over their parts, each with its power of i."""
    if not any(x.is_complex() for x in factors):
        return NotImplemented
    totals: dict[int, Tensor] = {}
    choices = ([(power, x) for power, x in enumerate(_parts(z)) if x is not None] for z in factors)
    for chosen in itertools.product(*choices):
        term = product([x for _, x in chosen])
        is_negative, part = divmod(sum(power for power, _ in chosen) % 4, 2)
        totals[part] = (
            (torch.sub if is_negative else torch.add)(totals[part], term) if part in totals else term
        )
    return torch.complex(totals[0], totals[1])


def _einsum(equation: str, tensors: Sequence[Tensor], **named: Any) -> Any:
    return _multiplied(lambda parts: aten.einsum(equation, parts, **named), tensors)


def _bilinear(product: Any, a: Tensor, b: Tensor, *others: Any) -> Any:
    return _multiplied(lambda parts: product(*parts, *others), [a, b])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    y = _bilinear(aten.linear.default, input, weight)
    return y if y is NotImplemented or bias is None else y + bias


def _linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, **named: Any) -> Any:
    if not (dtype.is_complex if dtype else isinstance(start + end, complex)):
        return NotImplemented
    a, b, real = complex(start), complex(end), (dtype or torch.complex64).to_real()
    line = partial(aten.linspace.default, steps=steps, dtype=real, **named)
    return torch.complex(line(a.real, b.real), line(a.imag, b.imag))


_FACTORIES = (
    *(aten.zeros.default, aten.ones.default, aten.full.default, aten.empty.memory_format),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default, aten.empty_like.default),
    *(aten.new_zeros.default, aten.new_ones.default, aten.new_full.default, aten.new_empty.default),
    *(aten.eye.default, aten.eye.m, aten.scalar_tensor.default),
)

COMPLEX: dict[Any, Callable[..., Any]] = {
    **{make: partial(_made, make) for make in _FACTORIES},
    **{
        op.default: partial(_bilinear, op.default)
        for op in (aten.tensordot, aten.outer, aten.inner, aten.dot, aten.mv, aten.mm, aten.bmm, aten.kron)
    },
    aten._to_copy.default: _converted,
    aten.einsum.default: _einsum,
    aten.linear.default: _linear,
    aten.linspace.default: _linspace,
}
