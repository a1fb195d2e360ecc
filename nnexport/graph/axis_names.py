"""Call an input's axes `height`, `width` or `sequence`, where the operations that read them show it."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from nnexport.graph.graph import Graph, shape
from nnexport.graph.recurrent.scan import SCAN
from nnexport.graph.recurrent.standard import RECURRENCE
from nnexport.tensors import TensorSpec

aten = torch.ops.aten

_SPATIAL = {3: ("sequence",), 4: ("height", "width"), 5: ("depth", "height", "width")}


def named_by_role(graph: Graph, given: Collection[str]) -> list[TensorSpec]:
    """The graph's inputs. `given` are the names that the user chose, which stay."""
    inputs = zip(graph.module.graph.find_nodes(op="placeholder"), graph.inputs, strict=True)
    sizes = {
        name: (spec, size) for x, spec in inputs for name, size in zip(spec.shape, shape(x), strict=True)
    }
    roles: dict[Any, str] = {}
    for node in graph.nodes():
        for size, role in _roles(node):
            if len(symbols := _symbols(size)) == 1:
                roles.setdefault(symbols.pop(), role)
    names: dict[int | str, str] = {}
    for name, (spec, size) in sizes.items():
        if name not in ("batch", *given) and len(symbols := _symbols(size)) == 1 and symbols <= roles.keys():
            role = roles[symbols.pop()]  # axes that may differ need names that differ
            free = (x for x in (role, f"{spec.name}_{role}") if x not in (*sizes, *names.values()))
            names[name] = next(free, str(name))
    return [spec._replace(shape=tuple(names.get(x, x) for x in spec.shape)) for spec in graph.inputs]


def _symbols(size: Any) -> set[Any]:
    return set(torch.fx.experimental.symbolic_shapes.free_symbols(size))


def _roles(node: fx.Node) -> Iterator[tuple[Any, str]]:
    if node.target is aten.convolution.default:
        sizes = shape(node.args[0])
        yield from zip(sizes[2:], _SPATIAL.get(len(sizes), ()), strict=False)
    elif node.target is aten.scaled_dot_product_attention.default:
        yield from ((shape(x)[-2], "sequence") for x in node.args[:2])
    elif node.target is aten.softmax.int and len(sizes := shape(node)) > 2 and _symbols(sizes[-2]):
        yield sizes[-1], "sequence"
    elif node.target is aten.embedding.default and len(sizes := shape(node.args[1])) == 2:
        yield from ((size, "sequence") for size in sizes)  # the batch has its name already
    elif node.target in (RECURRENCE, SCAN):
        tensors = (x for x in node.all_input_nodes if isinstance(x.meta["val"], torch.Tensor))
        yield from ((shape(x)[0], "sequence") for x in tensors if len(shape(x)) == 3)
