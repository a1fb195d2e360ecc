"""What loading hands to the rest of the toolkit, and the checks that its module must pass.

Each limit is checked before the work that it would make slow.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from nnexport import torch_private
from nnexport.errors import InputError
from nnexport.loading.messages import listed, shown
from nnexport.loading.model import qat
from nnexport.loading.model.hub import Repository
from nnexport.tensors import TensorSpec

_ORIGIN = "_nnexport_origin"
_MISSING = "_nnexport_missing"
MAX_WEIGHT_BYTES = 64 * 2**30  # as float32, and as unpacked from an archive
MAX_STRUCTURE_BYTES = 512 * 2**20  # the pickle or graph that describes the model, without its weights
MAX_MODULES = 100_000  # a shared module counts once for each path to it
MAX_DEPTH = 64  # modules inside modules, or dicts inside a checkpoint
_UNSAFE = re.compile(r'["\\\x00-\x1f]')


@dataclass(frozen=True)
class MissingWeights:
    """What a checkpoint lacks. If the model reads one, the message names it between these two texts."""

    keys: list[str]
    problem: str
    remedy: str


@dataclass
class Source:
    """A model ready to capture.

    `module` is a private copy in eval mode, float32, on the CPU. Its parameters may share storage with
    the caller's module, so never write to them.
    """

    module: nn.Module
    name: str
    declared: list[TensorSpec] | None = None  # the inputs, where the file itself fixes them
    hints: list[TensorSpec] | None = None  # likely inputs, for when the user gives none
    notes: list[str] = field(default_factory=list)  # what was assumed or converted
    repository: Repository | None = None  # the Hugging Face model or folder that it was loaded from
    given: nn.Module | None = None  # what `module` is a copy of, until the two have been compared
    missing: MissingWeights | None = None  # `probe` refuses those that the model reads


def describe(module: nn.Module, path: str) -> tuple[str, str]:
    """The user's own path and class name for `module`, which `named_modules()` lists at `path`."""
    return vars(module).get(_ORIGIN, (path, type(module).__name__))


def set_origin(module: nn.Module, path: str, type_name: str) -> None:
    """Record what a module rebuilt from a graph stands for."""
    vars(module)[_ORIGIN] = (path, type_name)


def mark_missing(model: nn.Module, missing: MissingWeights) -> None:
    """A constructor may leave any bytes in a weight, so these are made finite."""
    vars(model)[_MISSING] = missing
    for key, tensor in model.state_dict().items():
        if key in missing.keys:
            tensor.nan_to_num_(0, 0, 0)


def take_missing(model: nn.Module) -> MissingWeights | None:
    return vars(model).pop(_MISSING, None)


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB, over the limit of {limit / 2**30:g} GiB. "
            "Export the model in parts."
        )


def too_deep(what: str) -> InputError:
    return InputError(f"{what} is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


def too_many_modules() -> InputError:
    return InputError(f"The model has over {MAX_MODULES:,} modules, which is the limit. Export it in parts.")


def check_structure(model: nn.Module) -> None:
    """What must hold before the module is copied."""
    for count, (path, module) in enumerate(_walk(model, "", ())):
        if count >= MAX_MODULES:
            raise too_many_modules()
        if type(module).__module__.startswith("torch.ao.nn.") and ".quantized" in type(module).__module__:
            raise InputError(f"The model is already quantized ({shown(path)}). Give the float model.")
        qat.refuse_rounding(module, path)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    if lazy := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
        raise InputError(f"Lazy layers have no weights yet: {listed(lazy, 4)}. Give the trained model.")
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise InputError(
            f"These tensors are on the meta device, without values: {listed(empty, 4)}. Load them."
        )
    size = sum(4 * tensor.numel() for tensor in tensors.values())
    check_size("The weights in float32", size, MAX_WEIGHT_BYTES)


def check_values(model: nn.Module) -> None:
    """NaN is never meant. Infinity is, in a mask or a bound, but not in a weight or a running statistic."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or not tensor.numel() or tensor.layout != torch.strided:
            continue
        low, high = torch.aminmax(tensor)  # NaN spreads to both, and nothing large is allocated
        if low.isfinite() and high.isfinite():
            continue
        is_learned = isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var"))
        is_mask = "mask" in name.rpartition(".")[2] and high <= 0
        if low.isnan() or (is_learned and not is_mask):
            raise InputError(
                f"The weight {shown(name)} holds {'NaN' if low.isnan() else 'infinite'} values. Training "
                "may have diverged or overflowed half precision: use an earlier checkpoint."
            )


def _walk(module: nn.Module, path: str, parents: tuple[nn.Module, ...]) -> Iterator[tuple[str, nn.Module]]:
    if any(module is parent for parent in parents):
        raise InputError(f"The module {shown(path)} contains itself. Remove that reference to its parent.")
    if len(parents) > MAX_DEPTH:
        raise too_deep("The model")
    yield path, module
    for name, child in torch_private.child_table(module).items():  # with repeats, as export walks them
        if child is not None:
            yield from _walk(child, f"{path}.{name}".lstrip("."), (*parents, module))


def sanitize_names(model: nn.Module) -> None:
    """Rename layers with unsafe names in a Sequential, which never looks them up; refuse them elsewhere.

    torch.export writes each module's and weight's name between quotes in Python source, unescaped, and
    runs that source. A name with a quote in it is therefore a way to run code.
    """
    origins = [(module, describe(module, path)) for path, module in model.named_modules()]
    for module, (path, kind) in origins:
        children = torch_private.child_table(module)
        if _UNSAFE.search(path):
            set_origin(module, path, kind)
        if isinstance(module, nn.Sequential) and any(map(_UNSAFE.search, children)):
            renamed = {
                _UNSAFE.sub(lambda m: f"%{ord(m[0]):02x}", key): child for key, child in children.items()
            }
            if len(renamed) == len(children):
                children.clear()
                children.update(renamed)
        tensors = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
        tensors += [(key, value) for key, value in vars(module).items() if torch.is_tensor(value)]
        if unsafe := [name for name in (*children, *dict(tensors)) if _UNSAFE.search(name)]:
            raise InputError(
                f"torch.export cannot handle the name {listed(unsafe, 1)} in {shown(path or kind)}. "
                "Rename it without double quotes, backslashes or line breaks."
            )
