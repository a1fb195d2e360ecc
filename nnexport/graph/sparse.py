"""The sparse tensors that a model holds, such as a graph's adjacency. Neither a trace nor ONNX takes those.

During capture each is replaced by an object that computes with dense tensors.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from nnexport import structure, torch_private
from nnexport.loading.model.attributes import reachable

_DENSE_FROM = 1 / 32  # the share of nonzero entries at which a dense product is about as fast as a gather
_MOST_ELEMENTS = 1 << 27  # of a dense copy
_PRODUCTS = {"mm", "matmul", "spmm", "dsmm", "_sparse_mm"}


def replace_sparse(module: nn.Module) -> None:
    """In parameters, buffers, attributes, lists and dicts. A `Snapshot` puts them back."""
    for _, holder in list(reachable(module)):
        if isinstance(holder, nn.Module):
            for table in torch_private.member_tables(holder):  # torch.export would look at what is in them
                vars(holder).update({key: table.pop(key) for key, x in list(table.items()) if _is_sparse(x)})
            holder = vars(holder)
        if isinstance(holder, dict | list):
            for key, x in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if _is_sparse(x):
                    holder[key] = _SparseConstant(x.detach())


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided and not value.is_nested


class _SparseConstant:
    """What the model works out from it alone is a constant. With other tensors it acts as a dense one."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_indices", "_values", "_nnz"):
            raise AttributeError(name)
        if callable(method := getattr(Tensor, name)):
            return partial(self.call, method)
        return self.call(operator.attrgetter(name))

    def call(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(method, (), (self, *args), kwargs)

    __matmul__ = partialmethod(call, torch.matmul)
    __add__ = __radd__ = partialmethod(call, torch.add)
    __mul__ = __rmul__ = partialmethod(call, torch.mul)
    __truediv__ = partialmethod(call, torch.div)
    __getitem__ = partialmethod(call, operator.getitem)
    __len__ = partialmethod(call, len)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def called_on(convert: Callable[[Tensor], Tensor]) -> Any:
            given: Any = fx.node.map_aggregate(
                (args, kwargs or {}), lambda x: convert(x.tensor) if isinstance(x, cls) else x
            )
            return func(*given[0], **given[1])

        if not structure.tensors([args, kwargs]):
            with torch_private.untraced():
                result = called_on(lambda x: x)
            return (
                cls(result) if _is_sparse(result) else _traced(result) if torch.is_tensor(result) else result
            )
        if getattr(func, "__name__", "") in _PRODUCTS and len(args) == 2 and not kwargs:
            left, right = args
            if isinstance(left, cls) and left.ndim == 2 and right.ndim >= 2:
                return _product(left.tensor, right)
            if isinstance(right, cls) and right.ndim == 2 and left.ndim >= 2:
                return _product(right.t().tensor, left.mT).mT
        return called_on(_traced)


def _traced(constant: Tensor) -> Tensor:
    """A real tensor as a dense constant of the trace."""
    with torch_private.untraced():
        if _is_sparse(constant) and constant.numel() > _MOST_ELEMENTS:
            raise ValueError(f"a sparse tensor of shape {list(constant.shape)} is too large to make dense")
        values = constant.to_dense().numpy()
    return torch.tensor(values)


def _product(matrix: Tensor, x: Tensor) -> Tensor:
    """`matrix @ x`. If the matrix is mostly zero, each of its rows gathers the rows of `x` that it weighs."""
    with torch_private.untraced():
        entries = matrix.to_sparse_coo().coalesce()
        is_dense = _DENSE_FROM * matrix.numel() <= len(entries.values()) and matrix.numel() <= _MOST_ELEMENTS
        groups = [] if is_dense else list(_rows_by_count(entries))
        order = torch.cat([rows for rows, _, _ in groups]).argsort() if groups else None
    if order is None:
        return _traced(matrix) @ x
    x = F.pad(x, (0, 0, 0, 1))
    sums = []
    for _, columns, values in groups:
        weights = _traced(values)
        gathered = x.index_select(-2, _traced(columns).flatten()).unflatten(-2, weights.shape)
        sums.append((weights.unsqueeze(1) @ gathered).squeeze(-2))
    return torch.cat(sums, -2).index_select(-2, _traced(order))


def _rows_by_count(matrix: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Rows with about as many entries, their columns and their values. A scatter would be far slower.

    A row is filled up to a power of two with zeros, in a column behind the last.
    """
    (rows, columns), (height, behind) = matrix.indices(), matrix.shape
    columns, values = F.pad(columns, (0, 1), value=behind), F.pad(matrix.values(), (0, 1))
    counts = rows.bincount(minlength=height)
    starts, widths = counts.cumsum(0) - counts, 2 ** counts.clamp(min=1).double().log2().ceil().long()
    for width in widths.unique().tolist():
        chosen, place = (widths == width).nonzero(), torch.arange(width)
        taken = torch.where(place < counts[chosen], starts[chosen] + place, -1)
        yield chosen[:, 0], columns[taken], values[taken]
