"""TorchScript, mirrored as ordinary modules that a small interpreter runs, so that torch.export sees into it.

torch's own converter needs example inputs, fixes their shapes, and loses the module names.
"""

import copy
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from nnexport import torch_private
from nnexport.errors import InputError
from nnexport.loading.messages import explained, listed, needs_trust
from nnexport.loading.model import operators
from nnexport.loading.model.source import Source, check_structure, set_origin

_TYPES: dict[str, Any] = {"Tensor": torch.Tensor, "int": int | torch.SymInt, "float": float, "str": str}


@dataclass
class ScriptNode:
    kind: str  # such as aten::linear or prim::If
    inputs: list[int]
    outputs: list[int]
    blocks: list["ScriptBlock"]
    detail: Any  # a constant's value, an attribute's or method's name, or an operator's overload


@dataclass
class ScriptBlock:
    """A method's graph, or a branch or loop body in it."""

    inputs: list[int]
    outputs: list[int]
    steps: list[ScriptNode]

    def __deepcopy__(self, memo: object) -> "ScriptBlock":
        return self  # it never changes

    def walk(self) -> Iterator[ScriptNode]:
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.walk()


def _read_graph(graph: Any) -> ScriptBlock:
    """Functions are inlined. Calls of modules' methods are hidden from the inliner, and so stay calls."""
    graph = graph.copy()
    for node in graph.findAllNodes("prim::CallMethod"):
        call = graph.create("prim::CallModule", list(node.inputs()), 1).insertBefore(node)
        call.s_("name", node.s("name")).output().setType(node.output().type())
        node.output().replaceAllUsesWith(call.output())
        node.destroy()
    torch_private.inline_script_calls(graph)
    return _block(graph)


def _block(block: Any) -> ScriptBlock:
    steps = [
        ScriptNode(node.kind(), *_ids(node), [*map(_block, node.blocks())], _detail(node))
        for node in block.nodes()
    ]
    return ScriptBlock(*_ids(block), steps)


def _ids(part: Any) -> tuple[list[int], list[int]]:
    """The numbers of a node's or block's inputs, and of its outputs."""
    return [value.unique() for value in part.inputs()], [value.unique() for value in part.outputs()]


def _detail(node: Any) -> Any:
    if node.kind() == "prim::Constant":
        return None if node.hasAttribute("name") else _constant(node.output().toIValue())
    if node.hasAttribute("name"):
        return node.s("name")
    if node.kind() == "prim::isinstance":
        return str(node).partition("types=[")[2].rpartition("]](")[0]
    return node.schema().partition("(")[0].partition(".")[2] or "default"


def _constant(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor):
        return value
    if value.dim() == 0 and value.dtype in (torch.int64, torch.float64):
        return value.item()  # tracing wraps Python's numbers in tensors
    return value.detach().to("cpu", torch.float32 if value.is_floating_point() else value.dtype)


@dataclass(frozen=True)
class _ParameterName:
    """Stands for one of the module's parameters, which export swaps out by name."""

    name: str


class Scripted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.script_methods: dict[str, ScriptBlock] = {}
        self.script_signatures: dict[str, inspect.Signature] = {}
        self.script_attributes: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        """The Python code around a scripted part may call its other methods, and read its attributes."""
        if not name.startswith("__") and name in vars(self).get("script_signatures", ()):
            return partial(self.call_method, name)
        if not name.startswith("__") and name in vars(self).get("script_attributes", ()):
            return self.script_attribute(name)
        return super().__getattr__(name)

    def call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Without the module's hooks."""
        bound = self.script_signatures[name].bind(self, *args, **kwargs)
        bound.apply_defaults()
        return _run(self.script_methods[name], list(bound.args), {})[0]

    def forward(self, *args: Any, method: str = "forward") -> Any:
        return _run(self.script_methods[method], [self, *args], {})[0]

    def script_attribute(self, name: str) -> Any:
        if name == "training":
            return self.training
        if name == "num_batches_tracked":  # a trace made in training mode counts its calls here
            return self.get_buffer(name).clone()
        if name not in self.script_attributes:
            return getattr(self, name)  # a parameter, buffer or submodule: the compiler checked that
        value = self.script_attributes[name]
        if isinstance(value, list):
            return [getattr(self, item.name) if isinstance(item, _ParameterName) else item for item in value]
        return value


def _run(code: ScriptBlock, inputs: list[Any], known: dict[int, Any]) -> list[Any]:
    known.update(zip(code.inputs, inputs, strict=True))
    for step in code.steps:
        results = _results(step, [known[each] for each in step.inputs], known)
        known.update(zip(step.outputs, results, strict=False))
    return [known[each] for each in code.outputs]


def _results(step: ScriptNode, args: list[Any], known: dict[int, Any]) -> Any:
    match step.kind:
        case "prim::Constant":
            return [copy.copy(step.detail) if isinstance(step.detail, list | dict) else step.detail]
        case "prim::GetAttr" if isinstance(args[0], Scripted):
            return [args[0].script_attribute(step.detail)]
        case "prim::CallModule" if isinstance(args[0], Scripted):
            # Tracing names a module's later calls forward1, forward2 and so on.
            if re.fullmatch(r"forward\d*", step.detail) and type(args[0]) is Scripted:
                return [args[0](*args[1:], method=step.detail)]
            return _run(args[0].script_methods[step.detail], args, {})
        case "prim::If":
            return _run(step.blocks[0 if args[0] else 1], [], known)
        case "prim::Loop":
            return _loop(step.blocks[0], args, known)
        case "prim::ListUnpack" | "prim::TupleUnpack":
            return args[0]
        case "prim::isinstance" if step.detail in _TYPES or step.detail.endswith(("[]", ")")):
            return [isinstance(args[0], _TYPES.get(step.detail, list if step.detail[-1] == "]" else tuple))]
        case kind if kind in operators.SCRIPT_BUILTINS:
            return [operators.SCRIPT_BUILTINS[kind](*args)]
        case kind if not kind.startswith("prim::"):
            result = operators.run_operator(kind, step.detail, args)
            return result if len(step.outputs) > 1 else [result]
    raise InputError(
        f"The TorchScript model uses {step.kind}, which cannot be converted. Give the original model."
    )


def _loop(body: ScriptBlock, args: list[Any], known: dict[int, Any]) -> list[Any]:
    count, going, *carried = args
    for index in range(count):
        if not going:
            break
        going, *carried = _run(body, [index, *carried], known)
    return carried


def convert_script(script: Any, name: str | None, trusted: bool, path: str = "") -> Source:
    """`path` is where the script sits, if it is only a part of the model."""
    check_structure(script)
    with explained("Cannot convert the TorchScript model", "Give the original model instead."):
        root = _mirror(script, path, _root_class(torch_private.script_methods(script)["forward"].schema))
    modules = [module for module in root.modules() if isinstance(module, Scripted)]
    steps = [step for module in modules for code in module.script_methods.values() for step in code.walk()]
    kinds = {step.kind for step in steps} - {"aten::warn"}
    foreign = sorted(
        k for k in kinds if not k.startswith("prim::") and not operators.only_computes(*k.split("::"))
    )
    if foreign and not trusted:
        names = listed(foreign, 4)
        raise needs_trust(f"The TorchScript model uses operators that may do more than compute: {names}")
    notes = ["Converted from TorchScript. If it was traced, it has only the branches that its example took."]
    if script.training and not any(
        step.kind == "prim::GetAttr" and step.detail == "training" for step in steps
    ):
        notes.append(operators.TRAINING_NOTE)
    return Source(root, name or script.original_name, notes=notes)


def _signature(schema: Any) -> inspect.Signature:
    parameters = [
        inspect.Parameter(
            argument.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
        )
        for argument in schema.arguments
    ]
    return inspect.Signature(parameters)


def _root_class(schema: Any) -> type[Scripted]:
    """A class whose forward shows the script's argument names."""

    class Root(Scripted):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return self.call_method("forward", *args, **kwargs)

    Root.forward.__signature__ = _signature(schema)  # type: ignore[attr-defined]
    return Root


def _mirror(script: Any, path: str, kind: type[Scripted]) -> Scripted:
    module = kind()
    module.training = script.training
    set_origin(module, path, script.original_name)
    for name, method in torch_private.script_methods(script).items():
        module.script_methods[name] = _read_graph(method.graph)
        module.script_signatures[name] = _signature(method.schema)
    own = {}
    for name, tensor in script.named_parameters(recurse=False, remove_duplicate=False):
        module.register_parameter(name, nn.Parameter(tensor.detach(), requires_grad=False))
        own[tensor.data_ptr()] = _ParameterName(name)
    for name, tensor in script.named_buffers(recurse=False, remove_duplicate=False):
        module.register_buffer(name, tensor)
    for name, child in script.named_children():
        module.add_module(name, _mirror(child, f"{path}.{name}".lstrip("."), Scripted))
    for name, value in torch_private.script_attributes(script).items():
        if isinstance(value, list):  # a recurrent layer lists its own weights a second time
            value = [own.get(x.data_ptr(), x) if isinstance(x, torch.Tensor) else x for x in value]
        module.script_attributes[name] = value
    return module
