"""Copy a module for export: in float32, on the CPU, in eval mode, and with weights that are constants.

The copy shares the weights' storage where it can, and the original is never touched.
"""

import copy
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim.swa_utils import AveragedModel

from nnexport import torch_private
from nnexport.loading.messages import listed
from nnexport.loading.model import qat
from nnexport.loading.model.attributes import reachable
from nnexport.loading.model.torchscript import convert_script

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, AveragedModel)
# What module.compile() and ExportedProgram.module() put on an instance; the last two only raise.
_PATCHES = ("_compiled_call_impl", "train", "eval")
_METHODS = (types.MethodType, types.BuiltinMethodType)
# Each kind of hook, and the suffixes of the tensors that it computes the weight from.
WEIGHT_HOOKS = {
    WeightNorm: ("_g", "_v"),
    SpectralNorm: ("_orig", "_u", "_v"),
    prune.BasePruningMethod: ("_orig", "_mask"),
}


def unwrap(module: nn.Module) -> nn.Module:
    """The model inside DataParallel, DistributedDataParallel, AveragedModel or torch.compile."""
    inner = module.module if type(module) in WRAPPERS else torch_private.uncompiled(module)
    return module if inner is module else unwrap(inner)  # type: ignore[arg-type]


def private_copy(original: nn.Module) -> tuple[nn.Module, list[str]]:
    """`copy.deepcopy`, told in advance what each module and tensor becomes."""
    stand_ins = {id(module): stand_in for module, stand_in in _stand_ins(original, "")}
    modules = list({id(module): module for module in stand_ins.values()}.values())
    memo: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    memo |= {key: memo[id(stand_in)] for key, stand_in in stand_ins.items()}
    tables = [
        {key: value for key, value in vars(module).items() if not (key in _PATCHES and callable(value))}
        for module in modules
    ]
    parts = {id(part): part for _, part in reachable(modules, through_functions=False)}
    converted = _convert_tensors(modules, [x for x in parts.values() if isinstance(x, torch.Tensor)], memo)
    functions = _Functions(modules, {*parts, *stand_ins}, memo)
    for module, table in zip(modules, tables, strict=True):
        vars(memo[id(module)]).update({key: _copy(value, memo) for key, value in table.items()})
    functions.bind()
    return memo[id(original)], conversion_notes(converted)


def conversion_notes(dtypes: set[torch.dtype]) -> list[str]:
    names = sorted(str(dtype).removeprefix("torch.") for dtype in dtypes - {torch.float32})
    return [f"Converted {listed(names, 4)} weights to float32."] if names else []


def clear_training_flags(model: nn.Module) -> nn.Module:
    """Unlike eval(), this runs none of the model's own code."""
    for module in model.modules():
        module.training = False
    return model


def _stand_ins(module: nn.Module, path: str) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each module, with the ordinary one to copy in its place: usually itself."""
    plain = nn.Identity() if qat.only_observes(module) else unwrap(module)
    if isinstance(plain, torch.jit.ScriptModule):
        plain = convert_script(plain, None, trusted=True, path=path).module
    yield module, plain
    for name, child in plain.named_children():
        yield from _stand_ins(child, f"{path}.{name}".lstrip("."))


def _convert_tensors(
    modules: list[nn.Module], tensors: list[torch.Tensor], memo: dict[int, Any]
) -> set[torch.dtype]:
    """Enter every tensor in `memo`. Returns the float types that had to change."""
    changed = set()
    by_memory: dict[object, torch.Tensor] = {}  # weights can be tied by storage alone
    # forward may write to a buffer, and an embedding with max_norm writes to its weight.
    written = {id(m.weight) for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.max_norm}
    for tensor in tensors:
        if id(tensor) in memo:
            continue
        is_parameter = isinstance(tensor, nn.Parameter)
        place: object = id(tensor)
        if is_parameter and tensor.layout == torch.strided and tensor.numel():
            place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if place not in by_memory:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            if dtype != tensor.dtype:
                changed.add(tensor.dtype)
            shared = is_parameter and id(tensor) not in written and not tensor.is_inference()
            data = tensor.detach().to("cpu", dtype, copy=not shared)
            by_memory[place] = nn.Parameter(data, requires_grad=False) if is_parameter else data
            vars(by_memory[place]).update(vars(tensor))
        memo[id(tensor)] = by_memory[place]
    return changed


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float32  # as in x.to(self.dtype)
    if type(value) is list:
        memo[id(value)] = items = []
        items += [_copy(item, memo) for item in value]
        return items
    if type(value).__name__ in ("dict", "OrderedDict"):
        memo[id(value)] = entries = type(value)()
        entries.update({key: _copy(item, memo) for key, item in value.items()})
        return entries
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # a lock, an open file, a trainer: nothing that we would change
        return value


class _Functions:
    """Points the model's functions at the copy. deepcopy would leave them on the original.

    A function such as `lambda x: self.fc(x)` reaches the model through its closure, its default arguments
    or a global name. Each such function gets a twin in `memo`, so deepcopy puts that wherever it was held.
    What is no part of the model stays shared, as code outside the model may read it.
    """

    def __init__(self, modules: list[nn.Module], parts: set[int], memo: dict[int, Any]) -> None:
        self._parts, self._memo = parts - {id(())}, memo
        self._cells: dict[int, tuple[types.CellType, types.CellType]] = {}
        self._twins: list[tuple[types.FunctionType, types.FunctionType]] = []
        found = [part for _, part in reachable(modules)]
        for function in (part for part in found if isinstance(part, types.FunctionType)):
            if self._globals_in_model(function) or self._reaches_model(function):
                memo[id(function)] = self._twin(function)
        for method in (part for part in found if isinstance(part, _METHODS)):
            if isinstance(method, types.MethodType) and id(method.__func__) in memo:
                memo[id(method)] = types.MethodType(memo[id(method.__func__)], self._moved(method.__self__))
            elif isinstance(method, types.BuiltinMethodType) and id(method.__self__) in self._parts:
                memo[id(method)] = getattr(_copy(method.__self__, memo), method.__name__)

    def bind(self) -> None:
        """Fill in the twins, now that the model's parts have their copies."""
        for cell, twin_cell in self._cells.values():
            twin_cell.cell_contents = self._moved(cell.cell_contents)
        for function, twin in self._twins:
            twin.__defaults__ = tuple(map(self._moved, function.__defaults__ or ()))
            twin.__kwdefaults__ = {key: self._moved(x) for key, x in (function.__kwdefaults__ or {}).items()}
            vars(twin).update({key: self._moved(x) for key, x in vars(function).items()})
            for name in self._globals_in_model(function):
                twin.__globals__[name] = self._moved(function.__globals__[name])

    def _twin(self, function: types.FunctionType) -> types.FunctionType:
        closure = tuple(
            self._cells.setdefault(id(cell), (cell, types.CellType()))[1]
            if self._reaches_model(cell)
            else cell
            for cell in function.__closure__ or ()
        )
        names = dict(function.__globals__) if self._globals_in_model(function) else function.__globals__
        twin = types.FunctionType(function.__code__, names, function.__name__, None, closure)
        self._twins.append((function, twin))
        return twin

    def _globals_in_model(self, function: types.FunctionType) -> list[str]:
        values = {name: function.__globals__.get(name) for name in function.__code__.co_names}
        return [name for name, value in values.items() if self._is_part(value)]

    def _is_part(self, value: Any) -> bool:
        return id(value) in self._parts and not isinstance(value, torch.dtype | torch.device)

    def _reaches_model(self, value: Any) -> bool:
        return any(
            self._is_part(x) or (isinstance(x, types.FunctionType) and bool(self._globals_in_model(x)))
            for _, x in reachable(value)
        )

    def _moved(self, value: Any) -> Any:
        return _copy(value, self._memo) if self._reaches_model(value) else value


@torch.no_grad()
def freeze_weights(model: nn.Module) -> list[str]:
    """Replace weights that are recomputed on every call by their values, so that passes see constants.

    The model must be in eval mode, in which spectral norm takes no further power iteration. torch's own
    `remove_*` functions write to the tensor or to the module's class, and the copy shares both.
    """
    frozen = [
        f"{path}.{name}".lstrip(".")
        for path, module in list(model.named_modules())
        for name in _freeze_parametrizations(module) + _freeze_hooks(module)
    ]
    return (
        [f"Computed normalized, pruned or parametrized weights once: {listed(frozen, 4)}."] if frozen else []
    )


def _freeze_parametrizations(module: nn.Module) -> list[str]:
    if not parametrize.is_parametrized(module):
        return []
    values = {name: getattr(module, name) for name in module.parametrizations}  # type: ignore[union-attr]
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        setattr(module, name, nn.Parameter(value, requires_grad=False))
    return list(values)


def _freeze_hooks(module: nn.Module) -> list[str]:
    frozen = []
    hooks = torch_private.forward_pre_hooks(module)
    for key, hook in reversed(list(hooks.items())):  # a later hook may compute an earlier one's input
        if suffixes := next((s for kind, s in WEIGHT_HOOKS.items() if isinstance(hook, kind)), None):
            name = torch_private.hooked_tensor_name(hook)
            hook(module, ())
            value = getattr(module, name)
            for suffix in ("", *suffixes):
                delattr(module, name + suffix)
            setattr(module, name, nn.Parameter(value, requires_grad=False))
            del hooks[key]
            frozen.append(name)
    return frozen
