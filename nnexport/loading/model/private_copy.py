"""Copy a module for export: in float32, on the CPU, in eval mode, and with weights that are constants.

The copy shares the weights' storage where it can, and the original is never touched.
"""

import contextlib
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
from nnexport.loading.model.torchscript import convert_script

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, AveragedModel)
# What module.compile() and ExportedProgram.module() put on an instance; the last two only raise.
_PATCHES = ("_compiled_call_impl", "train", "eval")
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
    converted = _convert_tensors(modules, memo)
    for module in modules:
        attributes = {
            key: _copy(value, memo)
            for key, value in vars(module).items()
            if not (key in _PATCHES and callable(value))
        }
        vars(memo[id(module)]).update(attributes)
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
    plain = unwrap(module)
    if isinstance(plain, torch.jit.ScriptModule):
        plain = convert_script(plain, None, trusted=True, path=path).module
    yield module, plain
    for name, child in plain.named_children():
        yield from _stand_ins(child, f"{path}.{name}".lstrip("."))


def _convert_tensors(modules: list[nn.Module], memo: dict[int, Any]) -> set[torch.dtype]:
    """Enter every tensor in `memo`. Returns the float types that had to change."""
    changed = set()
    by_memory: dict[object, torch.Tensor] = {}  # weights can be tied by storage alone
    # forward may write to a buffer, and an embedding with max_norm writes to its weight.
    written = {id(m.weight) for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.max_norm}
    for tensor in (tensor for module in modules for tensor in _tensors(module)):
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


def _tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    """Parameters, buffers, and tensors kept as plain attributes or in a list or dict."""
    for value in vars(module).values():
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(item, torch.Tensor):
                yield item


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float32  # as in x.to(self.dtype)
    if isinstance(value, types.FunctionType):
        return _rebind(value, memo)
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


def _rebind(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    """Point a closure such as `lambda x: self.fc(x)` at the copy. deepcopy would leave it on the original."""

    def moved(cell: types.CellType) -> types.CellType:
        with contextlib.suppress(ValueError, KeyError):  # empty, or not part of the model
            return types.CellType(memo[id(cell.cell_contents)])
        return cell

    if not function.__closure__:
        return function
    closure = tuple(map(moved, function.__closure__))
    result = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(vars(function))
    return result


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
