"""Turn an ExportedProgram back into an ordinary module, with the original's module names."""

import inspect
import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from nnexport.errors import InputError
from nnexport.loading.messages import explained, shown
from nnexport.loading.model import operators
from nnexport.loading.model.replay import (
    GraphValue,
    OperatorCall,
    Replayed,
    WeightPath,
    fill,
    nest,
    values_in,
)
from nnexport.loading.model.source import Source, set_origin
from nnexport.tensors import TensorSpec

Route = tuple[Any, ...]  # an argument's name, then the keys and indices that lead to a tensor in it
aten = torch.ops.aten
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# Regions under no_grad or autocast, and where the region is among the arguments. Neither matters here.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def rebuild(program: ExportedProgram, name: str | None = None) -> Source:
    with explained("Cannot use the exported program", "Give the original model instead."):
        interface = _ProgramInterface(program)
        reader = _GraphReader(program)
        weights = {s.arg.name: WeightPath(s.target) for s in program.graph_signature.input_specs if s.target}
        placeholders = program.graph.find_nodes(op="placeholder")
        results = reader.read(
            program.graph, [(weights | interface.bound)[node.name] for node in placeholders]
        )
        root = _root(interface, reader.steps, _user_outputs(program, results))
        _populate(root, program, reader.types)
    notes = interface.notes + ([operators.TRAINING_NOTE] if reader.was_training else [])
    return Source(root, name or reader.types.get("", "model"), declared=interface.specs, notes=notes)


class _ProgramInterface:
    """A program's inputs and outputs: their names, nesting and shapes."""

    def __init__(self, program: ExportedProgram) -> None:
        self.specs: list[TensorSpec] = []
        self.values: list[GraphValue] = []
        self.bound: dict[str, Any] = {}  # placeholder's name -> its value, or the constant it was fixed at
        self.notes: list[str] = []
        self._routes: list[Route] = []
        self._axis_names: dict[str, str] = {}
        self._ranges = {str(size): bounds for size, bounds in program.range_constraints.items()}
        self._limits: list[tuple[int, int, int, int | None]] = []  # input, axis, least and greatest size
        self.out_spec = program.call_spec.out_spec
        examples = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
        inputs = [s.arg for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT]
        for route, index in _routes(_arguments(program, [each.name for each in inputs]), ()):
            self._add(route, inputs[index], examples[inputs[index].name])
        names = dict.fromkeys(route[0] for route in self._routes)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        arguments = self.signature.bind(*args, **kwargs).arguments
        values = [_follow(arguments, route) for route in self._routes]
        for index, axis, least, most in self._limits:  # capture makes these the file's size conditions
            size = values[index].shape[axis]
            if (least > 1 and size < least) or (most is not None and size > most):
                allowed = f"{least} or more" if most is None else f"{least} to {most}"
                name = self.specs[index].name
                raise ValueError(f"axis {axis} of {name} was exported for sizes {allowed}, not {size}")
        return values

    def _add(self, route: Route, argument: Any, example: Any) -> None:
        name = "_".join(map(str, route))
        if not isinstance(example, torch.Tensor):
            self.bound[argument.name] = value = argument.value if hasattr(argument, "value") else int(example)
            if value is not None:
                self.notes.append(f"The argument {shown(name)} stays {shown(value)}, as it was exported.")
            return
        shape = tuple(self._axis(size, name, axis) for axis, size in enumerate(example.shape))
        for axis, size in enumerate(example.shape):
            if bounds := self._ranges.get(str(size)):  # its branches were decided for this range alone
                least = int(bounds.lower) if bounds.lower > 2 else 1  # torch writes 2 where any size will do
                most = int(bounds.upper) if bounds.upper < 2**62 else None
                self._limits.append((len(self.specs), axis, least, most))
        dtype = torch.float32 if example.is_floating_point() else example.dtype
        self.specs.append(TensorSpec(name, shape, str(dtype).removeprefix("torch.")))
        self._routes.append(route)
        self.values.append(GraphValue())
        self.bound[argument.name] = self.values[-1]

    def _axis(self, size: Any, name: str, axis: int) -> int | str:
        """Axes that the program ties together get one name."""
        if str(size).isdigit():
            return int(size)
        is_batch = axis == 0 and "batch" not in self._axis_names.values()
        return self._axis_names.setdefault(str(size), "batch" if is_batch else f"{name}_axis{axis}")


def _arguments(program: ExportedProgram, placeholders: list[str]) -> dict[str, Any]:
    """forward's arguments by name, with each leaf's position among the flat inputs in place of the leaf."""
    args, kwargs = program.call_spec.in_spec.unflatten(list(range(len(placeholders))))
    signature = program.module_call_graph[0].signature
    names = [name for name in (signature and signature.forward_arg_names) or [] if name not in kwargs]
    if len(names) != len(args):
        names = [placeholders[arg] if isinstance(arg, int) else f"arg{n}" for n, arg in enumerate(args)]
    return dict(zip(names, args, strict=True)) | kwargs


def _routes(tree: Any, route: Route) -> Iterator[tuple[Route, int]]:
    if isinstance(tree, int):
        yield route, tree
    elif tree is not None:
        items = enumerate(tree) if isinstance(tree, tuple | list) else _fields(tree).items()
        for key, child in items:
            yield from _routes(child, (*route, key))


def _follow(value: Any, route: Route) -> Any:
    for key in route:
        value = value[key] if isinstance(value, tuple | list) else _fields(value)[key]
    return value


def _fields(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else vars(value)


class _GraphReader:
    """Lists a graph's steps as they would be in eval mode, in float32, on the CPU."""

    def __init__(self, program: ExportedProgram) -> None:
        self.steps: list[OperatorCall] = []
        self.types: dict[str, str] = {}  # module path -> class name
        self.was_training = False
        values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
        self.converted = {x.dtype for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()}

    def read(self, graph: fx.Graph, inputs: Sequence[Any]) -> Any:
        known = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), partial(self._argument, known))
            if node.op == "get_attr":
                known[node] = operator.attrgetter(node.target)(graph.owning_module)
            elif node.op == "call_function":
                known[node] = self._call(node, args, kwargs)
        return args[0]

    def _argument(self, known: dict[fx.Node, Any], item: Any) -> Any:
        if isinstance(item, torch.device):
            return torch.device("cpu")
        if isinstance(item, torch.dtype) and item in self.converted:
            return torch.float32
        return known[item] if isinstance(item, fx.Node) else item

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        if (place := _REGIONS.get(op.__name__)) is not None:
            return self.read(args[place].graph, args[place + 1 :])
        if op is operator.getitem and isinstance(args[0], tuple | list):
            return args[0][args[1]]
        if op is aten._assert_tensor_metadata.default:
            return None  # it would insist on the old dtype and device
        if op in (aten.add_.Tensor, aten.add.Tensor) and _is_step_count(args[0]):
            return args[0]
        if not hasattr(op, "overloadpacket"):
            return self._add(node, partial(op, **kwargs) if kwargs else op, args)
        named = operators.by_name(op, args) | kwargs
        if changes := operators.eval_changes(named):
            self.was_training |= named.get("dropout") != 0  # a recurrent layer says so even without any
            named |= changes
        if changes and op is aten._native_batch_norm_legit_functional.default:
            del named["training"]
            output = self._add(
                node, partial(operators.call, aten._native_batch_norm_legit_no_training.default), (named,)
            )
            return [self._add(node, operator.getitem, (output, 0)), None, None, None, None]
        return self._add(node, partial(operators.call, op), (named,))

    def _add(self, node: fx.Node, function: Any, args: Any) -> GraphValue:
        stack = node.meta.get("nn_module_stack", {})
        for path, kind in stack.values():
            self.types[path] = getattr(kind, "__name__", str(kind)).rpartition(".")[2]
        scope = tuple((key, path) for key, (path, _) in stack.items() if path)
        has_tensors = isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
        self.steps.append(OperatorCall(function, args, scope if has_tensors else None))
        return self.steps[-1].result


def _is_step_count(value: Any) -> bool:
    return isinstance(value, WeightPath) and value.path.endswith("num_batches_tracked")


def _user_outputs(program: ExportedProgram, results: Sequence[Any]) -> list[Any]:
    specs = program.graph_signature.output_specs
    for spec in specs:
        changes_state = spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)
        if changes_state and not (spec.target or "").endswith(_STATISTICS):
            raise InputError(
                f"The exported program changes {shown(spec.target)} each time it runs. "
                "Export it after model.eval(), with any state as an input and an output."
            )
    return [
        result for spec, result in zip(specs, results, strict=True) if spec.kind == OutputKind.USER_OUTPUT
    ]


def _root(interface: _ProgramInterface, steps: list[OperatorCall], results: list[Any]) -> nn.Module:
    block = nest(steps, interface.values, values_in(results))

    class Exported(nn.Module):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            outputs = block.run(self, interface.flatten(args, kwargs))
            known = dict(zip(block.outputs, outputs, strict=True))
            return interface.out_spec.unflatten(list(fill(results, known, self)))

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    Exported.forward.__signature__ = inspect.Signature([own, *interface.signature.parameters.values()])  # type: ignore[attr-defined]
    return Exported()


def _populate(root: nn.Module, program: ExportedProgram, types: dict[str, str]) -> None:
    def module_at(path: str) -> nn.Module:
        module = root
        for name in filter(None, path.split(".")):
            if not hasattr(module, name):
                module.add_module(name, Replayed())
            module = module.get_submodule(name)
        return module

    for path in types:
        module_at(path)
    for path, tensor in (program.state_dict | program.constants).items():
        owner, _, name = path.rpartition(".")
        if isinstance(tensor, nn.Parameter):
            module_at(owner).register_parameter(name, tensor)
        elif isinstance(tensor, torch.Tensor):
            module_at(owner).register_buffer(name, tensor)
        else:
            raise InputError(f"The exported program holds {shown(path)}, which is not a tensor.")
    for path, module in root.named_modules():
        module.training = False
        set_origin(module, path, types.get(path, "Module"))
