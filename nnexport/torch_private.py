"""Every use of a private torch API, so that a new torch release has one place to break."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import sympy
import torch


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


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own buffers, as the dict that assignments go to."""
    return module._buffers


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


def sizes_that_break_guards(size: Any) -> set[int]:
    """Values of a traced `SymInt`, beside the constants it was compared with, where the trace may fail."""
    if isinstance(size, int) or not size.node.expr.is_Symbol:
        return set()
    symbol, shapes = size.node.expr, size.node.shape_env
    asserted = [entry.expr for entries in shapes.deferred_runtime_asserts.values() for entry in entries]
    found = set()
    for condition in {*(guard.expr for guard in shapes.guards), *asserted}:
        condition = condition.xreplace(shapes.replacements)
        if condition.free_symbols == {symbol}:
            constants = {abs(int(atom)) for atom in condition.atoms(sympy.Integer)}
            near = {n + step for n in constants for step in (-1, 0, 1) if n + step > 1}
            found |= {n for n in near if _breaks(condition, symbol, n)}
    return found


def _breaks(condition: Any, symbol: Any, size: int) -> bool:
    try:
        return condition.xreplace({symbol: sympy.Integer(size)}) == sympy.false
    except (ZeroDivisionError, AssertionError):  # an inner size is zero or negative there
        return True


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
