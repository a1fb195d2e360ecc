"""Every use of a private torch API, so that a new torch release has one place to break."""

import copy
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import IO, Any
from unittest import mock

import sympy
import torch
import torch.fx.experimental.symbolic_shapes
from torch._ops import HigherOrderOperator


def untyped_storage(storage: Any) -> torch.UntypedStorage:
    """The bytes of a storage that torch.load made. The public `untyped()` warns of a deprecation."""
    return storage._untyped_storage


def archive_reader(file: IO[bytes]) -> Any:
    """torch's own zip reader, with `get_all_records` and `get_record`. Python's can see other entries."""
    return torch._C.PyTorchFileReader(file)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that torch.compile wrapped, or `module` itself."""
    is_wrapper = type(module).__module__ == "torch._dynamo.eval_frame"
    return module.get_submodule("_orig_mod") if is_wrapper else module


def import_compiler() -> None:
    """It lists torch's functions on import and on first use, which must come before any is replaced."""
    importlib.import_module("torch._dynamo.variables.torch").TorchInGraphFunctionVariable._get_handlers()


def forward_pre_hooks(module: torch.nn.Module) -> dict[int, Any]:
    """The module's own table of hooks, for removing one without its handle."""
    return module._forward_pre_hooks


def hooked_tensor_name(hook: Any) -> str:
    """The attribute that a weight norm, spectral norm or pruning hook computes."""
    return getattr(hook, "name", None) or hook._tensor_name


def storage_file_offset(tensor: torch.Tensor) -> int:
    """Where a tensor's storage starts in its file, after torch.load with map_location="meta"."""
    return tensor.untyped_storage()._checkpoint_offset or 0


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table of children, in order and with repeats."""
    return module._modules


def member_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The module's own children, parameters and buffers, as the dicts that assignments go to."""
    return [module._modules, module._parameters, module._buffers]


def schema_of(op: Any) -> list[tuple[str, str, bool]]:
    """Each argument of an operator overload: its name, its type, and whether it is keyword-only."""
    return [(each.name, str(each.type), each.kwarg_only) for each in op._schema.arguments]


def deserialize_program(program: dict[str, Any], weights: dict[str, Any], constants: dict[str, Any]) -> Any:
    """An ExportedProgram from a .pt2's parsed JSON. It evaluates parts of that JSON, so vet it first."""
    from torch._export.serde import schema, serialize

    parsed = serialize._dict_to_dataclass(schema.ExportedProgram, program)
    return serialize.ExportedProgramDeserializer().deserialize(parsed, weights, constants)


def serialized_dtype(code: int) -> torch.dtype:
    """The dtype that a .pt2 means by a number."""
    from torch._export.serde import serialize

    return serialize.deserialize_scalar_type(code)  # type: ignore[arg-type]


def script_methods(script: Any) -> dict[str, Any]:
    """A TorchScript module's compiled methods, by name."""
    return {name: script._c._get_method(name) for name in script._c._method_names()}


def script_attributes(script: Any) -> dict[str, Any]:
    """A TorchScript module's attributes, other than its parameters, buffers and submodules."""
    kind: Any = torch._C.ConcreteModuleType.from_jit_type(script._c._type())
    values = {name: script._c.getattr(name) for name in kind.get_attributes()}
    weights = {*script._parameters.keys(), *script._buffers.keys()}
    return {name: value for name, value in values.items() if value is None or name not in weights}


def inline_script_calls(graph: Any) -> None:
    """Replace each call in a TorchScript graph by the body of what it calls."""
    torch._C._jit_pass_inline(graph)


# The classes in torch's symbolic sizes, each with the operation of `graph/conditions.py` that it is.
SIZE_OPERATIONS = {
    kind: operation
    for operation, kinds in {
        "+": "Add",
        "*": "Mul",
        "/": "IntTrueDiv FloatTrueDiv",
        "//": "FloorDiv CleanDiv",
        "%": "Mod PythonMod",
        "**": "Pow PowByNatural FloatPow",
        "min": "Min",
        "max": "Max",
        "abs": "Abs",
        "float": "ToFloat",
        "floor": "FloorToInt floor",
        "ceil": "CeilToInt ceiling",
        "trunc": "TruncToInt",
        "round": "RoundToInt",
        "sqrt": "OpaqueUnaryFn_sqrt",
        "==": "Equality",
        "!=": "Unequality",
        "<": "StrictLessThan",
        "<=": "LessThan",
        ">": "StrictGreaterThan",
        ">=": "GreaterThan",
        "and": "And",
        "or": "Or",
        "not": "Not",
    }.items()
    for kind in kinds.split()
}


def size_symbol(size: Any) -> Any:
    """The symbol that an input's size began as, even if tracing has since replaced it; else None."""
    return size.node._expr if isinstance(size, torch.SymInt) and size.node._expr.is_Symbol else None


def size_expression(size: Any) -> Any:
    """A size, traced or fixed, as a SymPy expression in the inputs' sizes."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def example_size(size: Any, fallback: int) -> int:
    """A traced size as it was in the example, without fixing it; `fallback` if it depends on the data."""
    shapes: Any = torch.fx.experimental.symbolic_shapes
    hint = getattr(shapes, "optimization_hint", None) or shapes.size_hint  # its name in torch 2.11
    return hint(size, fallback=fallback)


def traced_tensor_class() -> Any:
    """The class of the tensors that a model sees in a trace."""
    return torch._subclasses.FakeTensor


def python_kernels() -> Any:
    """A context with the kernels that tracing uses. In torch 2.11 the C++ `matmul` takes no traced size."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def size_guards(size: Any) -> list[Any]:
    """All that the trace which made `size` has assumed of its sizes, as SymPy expressions."""
    shapes = size.node.shape_env
    asserted = [entry.expr for entries in shapes.deferred_runtime_asserts.values() for entry in entries]
    return [*(guard.expr for guard in shapes.guards), *asserted]


@contextmanager
def watching_branches(
    listener: Callable[[Any, bool], None],
    is_models: Callable[[str], bool],
    reads_cache: Callable[[FrameType], bool],
    needs_no_key: Callable[[FrameType], bool],
) -> Iterator[None]:
    """`listener(expression, is_branch)` hears what held each time the model's code tested a traced size.

    torch's own list leaves out what follows from its assumption that no size is 0 or 1. `is_models` says
    whether a Python module's name is of that code. There a size may also be a dict's key, which fixes it.
    Where the code `needs_no_key`, a size stays unhashable, as torch has it.

    A line that `reads_cache` sees a size larger than any before it, which fixes nothing and is no branch.
    """
    truth: Any = torch.SymBool
    size: Any = torch.SymInt
    decide, hashed = truth.__bool__, size.__hash__
    keys: dict[int, tuple[Any, int]] = {}  # torch goes through the model's dicts afterwards

    def calling_model() -> FrameType | None:
        frame = sys._getframe(2)
        while frame.f_globals.get("__name__") == "torch" and frame.f_back:  # as in `if size % 2`
            frame = frame.f_back
        return frame if is_models(frame.f_globals.get("__name__", "")) else None

    def watched(self: Any) -> bool:
        expression, frame = self.node.expr, calling_model()
        has_limit = expression.is_Relational and any(side.is_Number for side in expression.args)
        misses = bool(frame and has_limit and reads_cache(frame))
        result = (
            bool(expression.subs(dict.fromkeys(expression.free_symbols, 2**40))) if misses else decide(self)
        )
        if frame:
            listener(expression if result else sympy.Not(expression), not misses)
        return result

    def as_key(self: Any) -> int:
        if frame := calling_model():
            if needs_no_key(frame):
                return hashed(self)
            keys[id(self)] = self, hash(self.node.expr if reads_cache(frame) else int(self))
        return keys[id(self)][1] if id(self) in keys else hashed(self)

    truth.__bool__, size.__hash__ = watched, as_key
    try:
        yield
    finally:
        truth.__bool__, size.__hash__ = decide, hashed


@contextmanager
def sizes_as_text(needs_digits: Callable[[FrameType], bool]) -> Iterator[None]:
    """A traced size prints as its symbol. Where `needs_digits(caller)`, it becomes a number first."""
    size: Any = torch.SymInt
    symbol = size.__repr__

    def text(self: Any) -> str:
        return str(int(self)) if needs_digits(sys._getframe(1)) else symbol(self)

    with mock.patch.object(size, "__repr__", text):
        yield


@contextmanager
def watching_fixed_sizes() -> Iterator[dict[Any, tuple[traceback.StackSummary, bool]]]:
    """For each symbol that tracing finds constant: the calls under way, and whether one wanted a number."""
    kind: Any = torch.fx.experimental.symbolic_shapes.ShapeEnv
    replace, fixed = kind._set_replacement, {}

    def watched(self: Any, symbol: Any, value: Any, *args: Any, **kwargs: Any) -> None:
        if value.is_Number and symbol not in fixed:
            stack = traceback.extract_stack()
            fixed[symbol] = stack, any(frame.name in ("guard_int", "guard_float") for frame in stack)
        replace(self, symbol, value, *args, **kwargs)

    kind._set_replacement = watched
    try:
        yield fixed
    finally:
        kind._set_replacement = replace


@contextmanager
def symbols_kept() -> Iterator[None]:
    """Tracing leaves a size its symbol even after it has found it constant, so later tests still name it."""
    kind: Any = torch.fx.experimental.symbolic_shapes.ShapeEnv
    replace = kind._set_replacement
    kind._set_replacement = lambda *_, **__: None
    try:
        yield
    finally:
        kind._set_replacement = replace


def traceable_assert() -> Callable[[Any, str], None]:
    """An `assert` that torch.fx, torch.compile and torch.export all accept."""
    return torch._assert


@contextmanager
def masks_taken_as_given() -> Iterator[None]:
    """torch.nn's Transformers look at a mask's values to see if it is causal, which cannot be traced.

    The answer only selects a kernel: the mask itself gives the same result.
    """
    transformer: Any = torch.nn.modules.transformer
    detect = transformer._detect_is_causal_mask
    transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
    try:
        yield
    finally:
        transformer._detect_is_causal_mask = detect


@contextmanager
def distributions_unchecked() -> Iterator[None]:
    """torch.distributions test their arguments' values, which cannot be traced and changes no result."""
    kind: Any = torch.distributions.Distribution
    build, check = kind.__init__, kind._validate_sample

    def unchecked(self: Any, batch_shape: Any = (), event_shape: Any = (), validate_args: Any = None) -> None:
        build(self, torch.Size(batch_shape), torch.Size(event_shape), False)

    kind.__init__, kind._validate_sample = unchecked, lambda *_: None
    try:
        yield
    finally:
        kind.__init__, kind._validate_sample = build, check


@contextmanager
def in_onnx_export(answer: Any) -> Iterator[None]:
    """What `torch.onnx.is_in_onnx_export` says, under whatever name the model has imported it."""
    from torch.onnx._internal.exporter import _flags

    before, _flags._is_onnx_exporting = _flags._is_onnx_exporting, answer
    try:
        yield
    finally:
        _flags._is_onnx_exporting = before


@contextmanager
def recording_frames(keep: Any) -> Iterator[None]:
    """A node's `stack_trace` gets the frames that `keep(frames)` picks. torch's own are `forward`'s alone."""
    tracer = torch.fx.proxy.TracerBase
    with mock.patch.object(tracer, "_filter_traceback_frames", lambda _, x: keep(x), create=True):
        yield


@contextmanager
def untraced() -> Iterator[None]:
    """Inside a trace, compute with real tensors, and record nothing."""
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def failing_node(error: BaseException) -> torch.fx.Node | None:
    """The node that the ONNX exporter was translating when it raised `error`."""
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    nodes = (frame.f_locals.get("node") for frame, _ in frames)
    return next((node for node in nodes if isinstance(node, torch.fx.Node)), None)


def watching_operations(listener: Any) -> Any:
    """A context in which `listener(operation, args, result)` hears of every ATen kernel that runs."""

    def unchanged(operation: Any, args: tuple, _kwargs: dict, result: Any) -> Any:
        listener(operation, args, result)
        return result

    return changing_operations(unchanged)


def changing_operations(change: Any) -> Any:
    """A context in which every ATen kernel returns `change(operation, args, kwargs, result)`."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Changing(TorchDispatchMode):
        supports_higher_order_operators = True  # torch.cond passes through as one operation

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return change(func, args, kwargs or {}, func(*args, **(kwargs or {})))

    return Changing()


def operator_defaults(op: Any) -> dict[str, Any]:
    """Each of an ATen operator's arguments, in order, with its default or None."""
    return {each.name: each.default_value for each in op._schema.arguments}


def watching_writes(listener: Callable[[torch.Tensor], None]) -> Any:
    """A context in which `listener(tensor)` is called before a kernel writes to an existing tensor."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
            if schema is not None and schema.is_mutable:
                for position, each in enumerate(schema.arguments):
                    value = args[position] if position < len(args) else kwargs.get(each.name)
                    if each.alias_info and each.alias_info.is_write:
                        for tensor in filter(torch.is_tensor, value if isinstance(value, list) else [value]):
                            listener(tensor)
            elif func is torch.ops.aten.native_batch_norm.default and args[5]:  # its schema does not say so
                for tensor in filter(torch.is_tensor, args[3:5]):
                    listener(tensor)
            return func(*args, **kwargs)

    return Watching()


def is_mutating(target: Any) -> bool:
    """Whether an operator writes to one of its arguments."""
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


@functools.cache
def aliasing_composites() -> dict[Any, Callable[..., Any]]:
    """Operators such as `flatten`, `to` and `batch_norm`, each with its definition in plainer ones.

    They may return their input or write to it, so torch's functionalization expands just these.
    """
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    parts = (name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::"))
    table = {torch.ops.aten.native_batch_norm.default: torch.ops.aten.native_batch_norm.default.decompose}
    for name, _, overload in parts:
        op = getattr(getattr(torch.ops.aten, name), overload or "default")
        schema = op._schema
        aliases = torch.Tag.maybe_aliasing_or_mutating in op.tags or any(
            x.alias_info for x in schema.arguments
        )
        if aliases and not schema.is_mutable:
            table[op] = op.decompose
    return table


def decomposing(table: Mapping[Any, Callable[..., Any]]) -> Any:
    """A context, inside a trace, in which each of these operators is recorded as what `table` makes of it."""
    from torch.fx.experimental.proxy_tensor import decompose

    return decompose(table)


def record_call(target: Any, x: torch.Tensor, number: int) -> None:
    """Add `target(x, number)` to the trace. Nothing runs, which spares most of the time that a call takes."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    if mode and (slot := get_proxy_slot(x, mode.tracer, None)):
        mode.tracer.graph.call_function(target, (slot.proxy.node, number)).meta.update(
            val=None, nn_module_stack=slot.proxy.node.meta.get("nn_module_stack", {})
        )
    else:  # the trace has not met `x` yet
        target(x, number)


def program_of(module: torch.fx.GraphModule) -> torch.export.ExportedProgram:
    """What torch.export would make of a functional graph whose nodes have their `val`, without a trace."""
    from torch.export import graph_signature as signature

    body, weights = torch.fx.Graph(), {}
    copies: dict[torch.fx.Node, torch.fx.Node] = {}
    lifted: dict[Any, torch.fx.Node] = {}
    inputs = []
    for node in [*module.graph.find_nodes(op="get_attr"), *module.graph.find_nodes(op="placeholder")]:
        if node.target not in lifted:
            lifted[node.target] = body.placeholder(node.name)
            lifted[node.target].meta["val"] = node.meta["val"]
            argument = signature.TensorArgument(lifted[node.target].name)
            if node.op == "get_attr":
                weights[node.target] = getattr(module, node.target)
                inputs.append(signature.InputSpec(signature.InputKind.BUFFER, argument, node.target, True))
            else:
                inputs.append(signature.InputSpec(signature.InputKind.USER_INPUT, argument, None))
        copies[node] = lifted[node.target]
    results: Any = body.graph_copy(module.graph, copies)
    body.output(tuple(results))
    kind = signature.OutputKind.USER_OUTPUT
    outputs = [signature.OutputSpec(kind, signature.TensorArgument(y.name), None) for y in results]
    return torch.export.ExportedProgram(
        torch.nn.Module(), body, signature.ExportGraphSignature(inputs, outputs), weights, {}, []
    )


@functools.cache
def _onnx_registry(opset: int) -> Any:
    """The exporter's translations, which it would collect again for every export."""
    from torch.onnx._internal.exporter import _registration

    return _registration.ONNXRegistry.from_torchlib(opset_version=opset)


@functools.cache
def onnx_decompositions(opset: int) -> dict[Any, Callable[..., Any]]:
    """How the ONNX exporter rewrites the operators that it cannot translate."""
    from torch.onnx._internal.exporter import _decomp

    translated = set(_decomp.get_onnx_implemented_overloads(_onnx_registry(opset)))
    aliasing = {op: rule for op, rule in aliasing_composites().items() if op not in translated}
    return _decomp.create_onnx_friendly_decomposition_table(translated) | aliasing


def own_decompositions(operators: Collection[Any]) -> dict[Any, Callable[..., Any]]:
    """torch's definitions of these operators in plainer ones."""
    return dict(torch._decomp.get_decompositions(list(operators)))


def needs_decomposing(graph: torch.fx.Graph, table: Collection[Any]) -> bool:
    """Whether `graph` has to be traced with that table before the ONNX exporter can translate it."""
    operators = (node.target for node in graph.nodes if node.op == "call_function")
    return any(op in table or is_mutating(op) or isinstance(op, HigherOrderOperator) for op in operators)


@contextmanager
def quick_onnx_export(
    needing: Collection[Any], table: dict[Any, Callable[..., Any]], opset: int
) -> Iterator[None]:
    """`torch.onnx.export` keeps its translations, and decomposes by `table` only for an op in `needing`."""
    from torch.onnx._internal.exporter import _fx_passes, _registration
    from torch.onnx._internal.fx.passes import type_promotion

    registry = copy.copy(_onnx_registry(opset))
    registry.functions = {name: list(functions) for name, functions in registry.functions.items()}
    promoter: Any = type_promotion._TypePromotionInterpreter
    promote = promoter.run_node

    def decompose(program: torch.export.ExportedProgram, _registry: Any) -> torch.export.ExportedProgram:
        return (
            program.run_decompositions(dict(table)) if needs_decomposing(program.graph, needing) else program
        )

    def promote_if_mixed(self: Any, node: torch.fx.Node) -> Any:
        is_known = node.op == "call_function" and "val" in node.meta
        if is_known and not type_promotion.get_type_promotion_rule(node, self.type_promotion_table):
            return node.meta["val"]
        return promote(self, node)

    with (
        mock.patch.object(_registration.ONNXRegistry, "from_torchlib", lambda *_, **__: registry),
        mock.patch.object(_fx_passes, "decompose_with_registry", decompose),
        mock.patch.object(promoter, "run_node", promote_if_mixed),
    ):
        yield
