"""Remove the in-place operations from a traced program. For most models that takes no second trace."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.multiprocessing.reductions import StorageWeakRef

from nnexport import torch_private
from nnexport.graph.graph import same_shape


def functional(program: ExportedProgram, decompositions: dict[Any, Any]) -> ExportedProgram:
    """`program` was traced with `decompositions`, which also apply to what a write turns into.

    torch has to trace it again if a write shows through a view, or if it has subgraphs.
    """
    _mend_users(program.graph)
    sharing: dict[StorageWeakRef, list[fx.Node]] = defaultdict(list)
    for node in program.graph.nodes:
        if node.op == "get_attr":
            return program.run_decompositions(dict(decompositions))
        if isinstance(value := node.meta.get("val"), torch.Tensor) and value.layout == torch.strided:
            sharing[StorageWeakRef(value.untyped_storage())].append(node)
    writes = {node for node in program.graph.nodes if torch_private.is_mutating(node.target)}
    replacements = {}
    for first, *later in sharing.values():
        if first.op == "call_function":
            # Each write has to be the last to see the value before it; views of the final value do no harm.
            for before, node in zip([first, *later], later, strict=False):
                if node not in writes or node.args[0] is not before or max(before.users) is not node:
                    break
                replacements[node] = _out_of_place(node, decompositions)
    if not all(map(replacements.get, writes)):
        return program.run_decompositions(dict(decompositions))
    for node, target in replacements.items():
        node.target = target
    program.graph_module.recompile()
    return program


def _mend_users(graph: fx.Graph) -> None:
    """When torch inlines the code around a `no_grad` block, it forgets some users of that code's result."""
    for node in graph.nodes:
        for operand in node.all_input_nodes:
            operand.users.setdefault(node)


def _out_of_place(node: Any, decompositions: dict[Any, Any]) -> Any:
    """The operator that returns what `node` writes, in the same type and layout; None if there is none."""
    name, _, overload = node.target.__name__.partition(".")
    target = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
    if target is None or not name.endswith("_") or node.target.namespace != "aten":
        return None
    if torch_private.schema_of(target)[1:] != torch_private.schema_of(node.target)[1:]:
        return None
    if torch.Tag.inplace_view in node.target.tags and name != "detach_":
        return None
    written, (args, kwargs) = (
        node.meta["val"],
        fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"]),
    )
    with written.fake_mode, torch_private.python_kernels():
        if target in decompositions and decompositions[target](*args, **kwargs) is not NotImplemented:
            return None
        value = target(*args, **kwargs)
    return target if value.dtype == written.dtype and same_shape(value.stride(), written.stride()) else None
