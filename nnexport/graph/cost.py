"""The arithmetic and the memory traffic of one operation.

As in torch's own FLOP counter, only products count, with two FLOPs for each multiply-add.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from nnexport import structure
from nnexport.graph.graph import Graph
from nnexport.graph.recurrent.scan import SCAN, decode
from nnexport.graph.recurrent.standard import RECURRENCE
from nnexport.tensors import Axis, Batch
from nnexport.torch_private import example_size, size_expression, watching_operations

aten = torch.ops.aten


def flops(node: fx.Node) -> int:
    """At the sizes of the graph's example."""
    if node.op != "call_function":
        return 0
    args: Any = fx.node.map_arg(node.args, lambda arg: arg.meta.get("val"))
    if node.target is SCAN:
        step, initial, sequences, shared, _ = args
        slices = [x.new_empty(x.shape[1:]) for x in sequences]
        return _size(sequences[0].shape[:1]) * _flops_inside(decode(step), [*initial, *slices, *shared])
    if _packet(node.target) in (aten.einsum, aten.tensordot, aten.bilinear, aten.linalg_multi_dot):
        return _flops_inside(node.target, args)
    return operation_flops(node.target, args, node.meta.get("val"))


def sample_ratio(graph: Graph) -> float:
    """The size of one sample against that of the graph's example: the factor for `flops`."""
    largest = max(graph.example, key=lambda name: graph.sample[name].size)
    return graph.sample[largest].size / max(graph.example[largest].size, 1)


def largest_value(graph: Graph, sizes: Mapping[Axis, int]) -> int:
    """The elements of the largest tensor that depends on the inputs' `sizes`, without running anything."""
    inputs = zip(graph.inputs, graph.module.graph.find_nodes(op="placeholder"), strict=True)
    traced = {(spec.name, n): size for spec, x in inputs for n, size in enumerate(x.meta["val"].shape)}
    symbols = {size_expression(x): sizes[axis] for axis, x in traced.items() if isinstance(x, torch.SymInt)}
    tensors = (x for node in graph.nodes() for x in structure.tensors(node.meta.get("val")))
    counts = {size_expression(x.numel()) for x in tensors}
    known = (count.subs(symbols) for count in counts if not count.is_number)
    return max((int(count) for count in known if count.is_number), default=0)


class Load(NamedTuple):
    """What one operation does in one call."""

    products: float  # multiply-adds
    values: int  # in its result
    steps: int = 1  # of a loop
    moves: bool = True  # it is no mere view


def loads_at(graph: Graph, batch: Batch) -> dict[str, Load]:
    """By the name of each operation, from one run of the graph."""
    recorder = _Loads(graph.module)
    with torch.no_grad():
        recorder.run(*(torch.tensor(batch[spec.name]) for spec in graph.inputs))
    return recorder.loads


class _Loads(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.loads: dict[str, Load] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.op != "call_function" or not (results := structure.tensors(result)):
            return result
        args: Any = self.fetch_args_kwargs_from_env(node)[0]
        if node.target is SCAN:  # its formula takes only the example's tensors, so it is scaled
            actual, example = args[2][0], cast(Any, node.args[2])[0].meta["val"]
        else:
            actual, example = results[0], structure.tensors(node.meta.get("val", result))[0]
        work = operation_flops(node.target, args, result)
        work = work or flops(node) * actual.numel() // max(_size(example.shape), 1)
        steps = len(actual) if node.target is SCAN or node.target is RECURRENCE else 1
        moves = not (
            getattr(node.target, "is_view", False) or _packet(node.target) in (None, aten._unsafe_view)
        )
        self.loads[node.name] = Load(work / 2, results[0].numel(), steps, moves)
        return result


def operation_flops(operation: Any, args: Sequence[Any], result: Any) -> int:
    formula = _FORMULAS.get(_packet(operation))
    return 2 * formula(result, *args) if formula else 0


def operation_bytes(operation: Any, args: Sequence[Any], result: Any) -> int:
    """Each argument read once and each result written once. A view moves nothing, a lookup only its rows."""
    if getattr(operation, "is_view", False) or _packet(operation) is aten._unsafe_view:
        return 0
    if _packet(operation) in (aten.embedding, aten.index, aten.index_select, aten.gather):
        args = [result, *args[1:]]
    if _packet(operation) is aten.mkldnn_rnn_layer:
        result = result[:3]  # the rest is a workspace for training
    return sum(_stored_elements(x) * x.element_size() for x in structure.tensors((args, result)))


def _stored_elements(x: Tensor) -> int:
    return _size([size for size, stride in zip(x.shape, x.stride(), strict=True) if stride])


def _packet(operation: Any) -> Any:
    return getattr(operation, "overloadpacket", None)


def _size(sizes: Sequence[Any]) -> int:
    """The product of sizes, without fixing a dynamic one. A size that depends on the data counts as 1."""
    return math.prod(example_size(size, fallback=1) for size in sizes)


def _flops_inside(function: Any, args: Sequence[Any]) -> int:
    """Count the kernels of something made of simpler operations, by running it on tensors without data."""

    def concrete(arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return torch.empty([_size([size]) for size in arg.shape], dtype=arg.dtype)
        return _size([arg]) if isinstance(arg, torch.SymInt) else arg

    counts: list[int] = []
    fake: Any = structure.tensors(args)[0]
    with fake.fake_mode, watching_operations(lambda *call: counts.append(operation_flops(*call))):
        function(*fx.node.map_aggregate(tuple(args), concrete))
    return sum(counts)


def _product(result: Tensor, x: Tensor, *_: Any) -> int:
    return _size(result.shape) * _size(x.shape[-1:])


def _product_and_sum(result: Tensor, _addend: Tensor, x: Tensor, *_: Any) -> int:
    return _product(result, x)


def _convolution(result: Tensor, x: Tensor, weight: Tensor, *options: Any) -> int:
    transposed = options[4]
    return _size((x if transposed else result).shape) * _size(weight.shape[1:])


def _attention(_result: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    return _size((*query.shape[:-1], key.shape[-2], query.shape[-1] + value.shape[-1]))


def _recurrence(_result: Any, x: Tensor, input_weight: Tensor, state_weight: Tensor, *_: Any) -> int:
    return _size(x.shape[:-1]) * (_size(input_weight.shape) + _size(state_weight.shape))


def _stacked_recurrence(_result: Any, x: Tensor, *options: Any) -> int:
    weights = [tensor for tensor in options[1] if tensor.ndim == 2] if isinstance(options[1], list) else []
    return _size(x.shape[:-1]) * sum(_size(weight.shape) for weight in weights)


# Multiply-adds, from the result and the arguments.
_FORMULAS: dict[Any, Callable[..., int]] = {
    **dict.fromkeys((aten.linear, aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot), _product),
    **dict.fromkeys((aten.addmm, aten.baddbmm, aten.addmv), _product_and_sum),
    **dict.fromkeys((aten.convolution, aten._convolution), _convolution),
    aten.scaled_dot_product_attention: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    **dict.fromkeys((RECURRENCE.overloadpacket, aten.mkldnn_rnn_layer), _recurrence),
    **dict.fromkeys((aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu), _stacked_recurrence),
}
