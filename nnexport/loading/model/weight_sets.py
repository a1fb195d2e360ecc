"""Find the sets of weights in a checkpoint, and choose one."""

import shlex
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nnexport.errors import InputError
from nnexport.loading.messages import listed, shown
from nnexport.loading.model.pickles import COMPILED, Pickled
from nnexport.loading.model.source import MAX_DEPTH, MAX_MODULES, too_deep, too_many_modules


@dataclass
class WeightSet:
    """A state dict or a whole module, somewhere in a checkpoint."""

    path: str  # the dotted keys that lead to it; empty at the top
    tensors: dict[str, Any]
    module: Any = None  # the module or its pickled record, if it was saved whole
    versions: dict[str, Any] = field(default_factory=dict)  # what layers need to read their older layouts
    beside: list[str] = field(default_factory=list)  # keys outside the prefix that was cut off

    @property
    def label(self) -> str:
        return self.path or "."

    def is_named(self, key: str) -> bool:
        """`--weights ema` names `state_dict.ema.module` too."""
        return key == self.label or f".{key}." in f".{self.path}."


def find_weight_sets(checkpoint: Any) -> list[WeightSet]:
    found, seen = [], set()
    queue = deque([("", checkpoint, 0)])
    while queue:
        path, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if _module_attributes(value):
            found.append(WeightSet(path, dict(_module_tensors(value)), module=value))
            continue
        children = _children(value)
        if "param_groups" in children:  # an optimizer
            continue
        if children and depth > MAX_DEPTH:
            raise too_deep("The checkpoint")
        if tensors := {key: item for key, item in children.items() if _is_weight(key, item)}:
            versions = getattr(value, "_metadata", None)
            found.append(WeightSet(path, tensors, versions=versions if isinstance(versions, dict) else {}))
        nested = Mapping | list | tuple | Pickled | nn.Module
        queue += [
            (join(path, k), item, depth + 1) for k, item in children.items() if isinstance(item, nested)
        ]
    return found


def choose(sets: list[WeightSet], key: str | None, file: object) -> WeightSet:
    """The one set that `--weights` names, or the only one there is. Equal copies count as one."""
    named = sets
    if key is not None:
        named = [each for each in sets if each.label == key] or [each for each in sets if each.is_named(key)]
    labels = listed(each.label for each in named or sets)
    if not named:
        raise InputError(f"{file} has no usable weights named {key}. --weights can be: {labels}.")
    if not all(same_values(named[0].tensors, other.tensors) for other in named[1:]):
        raise InputError(
            f"{file} holds several sets of weights: {labels}. "
            f"Pick one, as in --weights {shlex.quote(shown(named[-1].label))}."
        )
    return named[0]


def same_values(first: dict[str, Any], second: dict[str, Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        return not (torch.is_tensor(a) and torch.is_tensor(b)) or (a.dtype == b.dtype and torch.equal(a, b))

    return len(first) == len(second) and all(map(same, first.values(), second.values()))


def join(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def _is_weight(key: object, value: Any) -> bool:
    if not isinstance(key, str):
        return False
    if isinstance(value, Pickled) and value.name == "_rebuild_qtensor":
        raise InputError(f"The weights are already quantized ({shown(key)}). Give the float checkpoint.")
    if isinstance(value, Pickled) and (value.is_tensor or value.module == "torch._utils"):
        return True
    return torch.is_tensor(value) or key.endswith("_extra_state")


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, Pickled):
        return value.entries or (value.state if isinstance(value.state, dict) else {})
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, Mapping) else {}


def _module_attributes(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Pickled) and value.full_name() == COMPILED:
        value = value.args[0]
    attributes = vars(value) if isinstance(value, nn.Module) else getattr(value, "state", None)
    if isinstance(value, Pickled) and value.name.endswith("graph_module") and value.args:
        attributes = value.args[0]  # torch.fx pickles a module as a call that compiles its source
    return attributes if isinstance(attributes, dict) and "_modules" in attributes else None


def _module_tensors(root: Any) -> Iterator[tuple[str, Any]]:
    """What `state_dict()` would list, for a module or its pickled record."""
    stack = [("", root, 0)]
    for _ in range(MAX_MODULES + 1):
        if not stack:
            return
        path, module, depth = stack.pop()
        if depth > MAX_DEPTH:
            raise too_deep("The model")
        attributes = _module_attributes(module) or {}
        transient = attributes.get("_non_persistent_buffers_set", ())
        if isinstance(transient, Pickled):
            transient = transient.args[0]
        for key, tensor in {**attributes.get("_parameters", {}), **attributes.get("_buffers", {})}.items():
            if torch.is_tensor(tensor) and key not in transient:
                yield join(path, key), tensor
        children = reversed(attributes.get("_modules", {}).items())
        stack += [(join(path, key), child, depth + 1) for key, child in children]
    raise too_many_modules()
