"""The rewritten graph as a torch program for Torch-TensorRT, with bounded axes and explicit precisions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram

from nnexport.graph import axes
from nnexport.graph.graph import Graph
from nnexport.precision.casts import MASKED
from nnexport.precision.plan import Fp16Model
from nnexport.tensors import Range, resized


def export_program(graph: Graph, profile: Mapping[str, Range], half: Fp16Model | None) -> ExportedProgram:
    """It takes the inputs in order and returns a tuple. The nodes that `half` names compute in fp16.

    Torch-TensorRT reads an engine's profile from the program: the bounds of each size, and its example.
    """
    example, bounds = graph.example, {}
    for name, group in axes.named_axes(graph.inputs).items():
        least, usual, most = profile[name]
        example = resized(example, group, min(max(usual, 2), most))  # tracing fixes a size of 1
        if least < most:
            bounds[name] = Dim.AUTO(min=least, max=most)
    shapes = tuple(
        {n: bounds[size] for n, size in enumerate(x.shape) if size in bounds} for x in graph.inputs
    )
    inputs = tuple(torch.tensor(example[spec.name]) for spec in graph.inputs)
    with torch.no_grad():
        return torch.export.export(_Mixed(graph.module, half), inputs, dynamic_shapes=(shapes,))


class _Mixed(nn.Module):
    def __init__(self, body: fx.GraphModule, half: Fp16Model | None) -> None:
        super().__init__()
        self.body, self.half_nodes = body, half

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_Casting(self.body, self.half_nodes).run(*inputs))


class _Casting(fx.Interpreter):
    """Gives each node its fp32 arguments in the precision that it runs in."""

    def __init__(self, body: fx.GraphModule, half: Fp16Model | None) -> None:
        super().__init__(body)
        self._half, self._masking = (half.origins, half.masking) if half else (set(), set())

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> tuple[tuple, dict]:
        dtype = torch.float16 if n.name in self._half else torch.float32
        floor = MASKED if n.name in self._masking else None

        def cast(argument: Any) -> Any:
            if not isinstance(argument, fx.Node):
                return floor if floor and isinstance(argument, int | float) and argument < floor else argument
            value, was_fp32 = (
                self.env[argument],
                getattr(argument.meta.get("val"), "dtype", None) == torch.float32,
            )
            if not was_fp32 or value.dtype == dtype:
                return value
            return (value.clamp(min=floor) if floor else value).to(dtype)

        return tuple(fx.node.map_aggregate(n.args, cast)), dict(fx.node.map_aggregate(n.kwargs, cast))
