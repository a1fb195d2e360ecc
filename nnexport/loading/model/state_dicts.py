"""Find the state dicts and modules in a checkpoint, choose one, match its keys to a model, and load it.

A weight is never left as it was initialized.
"""

import shlex
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nnexport.errors import InputError
from nnexport.loading.messages import explained, listed, shown
from nnexport.loading.model import qat
from nnexport.loading.model.pickles import COMPILED, Pickled
from nnexport.loading.model.source import (
    MAX_DEPTH,
    MAX_MODULES,
    MissingWeights,
    mark_missing,
    too_deep,
    too_many_modules,
)

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# What trainers call the model, when they keep a loss or a metric beside it.
_MODEL_NAMES = {"model", "net", "network", "ema", "ema_model", "model_ema"}
_REMEDY = "The model has to be built as it was for training: the same class, with the same arguments."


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


class ModelKeys:
    """The keys that a model needs, and the prefixes under which a checkpoint may hold them."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.name = model, type(model).__name__
        self.tensors = model.state_dict(keep_vars=True)
        self.by_plain_key = {_plain(key): key for key in self.tensors}
        if len(self.by_plain_key) < len(self.tensors):  # the model has both `module.x` and `x`
            self.by_plain_key = {}
        ties = defaultdict(list)
        for key, tensor in self.tensors.items():
            if torch.is_tensor(tensor) and not key.endswith("num_batches_tracked"):
                ties[id(tensor)].append(key)
        self.ties = list(ties.values())  # one key of each group is enough: safetensors stores only one

    def missing(self, weights: WeightSet) -> list[str]:
        return [keys[0] for keys in self.ties if not any(key in weights.tensors for key in keys)]

    def views(self, weights: WeightSet) -> list[WeightSet]:
        """`weights` under the model's own keys: once for each prefix that fits, or else the closest."""
        if weights.tensors.keys() == self.tensors.keys():
            return [weights]
        votes = Counter(prefix for key in weights.tensors for prefix in self._prefixes(key))
        ranked = [prefix for prefix, count in votes.most_common() if count >= len(self.ties)]
        fitting = [prefix for prefix in ranked if not self.missing(self._view(weights, prefix, []))]
        closest = [prefix for prefix, _ in votes.most_common(1)] or [""]
        return [self._view(weights, prefix, fitting) for prefix in fitting or closest]

    def load(self, weights: WeightSet, file: object, chosen: bool) -> list[str]:
        """Copy the weights in. `chosen` says that the user picked them, and so expects others beside them."""
        self._check_shapes(weights, file)
        state = OrderedDict(weights.tensors)
        for keys in self.ties:
            given = [key for key in keys if key in state]
            if any(not torch.equal(state[given[0]], state[key]) for key in given[1:]):
                raise InputError(f"The model ties {listed(given, 4)}, but in {file} they differ. {_REMEDY}")
            state.update({key: state[given[0]] for key in keys if given})
        state._metadata = weights.versions  # type: ignore[attr-defined]
        with explained(f"Cannot load {file} into {self.name}", _REMEDY):
            is_empty = any(parameter.is_meta for parameter in self.model.parameters())
            result = self.model.float().load_state_dict(state, strict=False, assign=is_empty)
        # torch's lists are the ones to trust, since a layer may translate the keys of its older versions.
        missing = [key for key in result.missing_keys if not key.endswith("num_batches_tracked")]
        mismatch = f"The keys in {file} do not match {self.name}:"
        has_values = all(_holds_values(self.tensors.get(key)) for key in missing)
        if missing and has_values and not result.unexpected_keys:
            mark_missing(self.model, MissingWeights(missing, f"{mismatch} the file lacks", _REMEDY))
            missing = []
        problems = [f"the file lacks {listed(missing, 4)}"] if missing else []
        if result.unexpected_keys:
            problems.append(f"the model has no place for {listed(result.unexpected_keys, 4)}")
        if problems:
            remedy = (
                qat.CHECKPOINT_REMEDY if any(map(qat.is_observers_key, result.unexpected_keys)) else _REMEDY
            )
            raise InputError(f"{mismatch} {'; '.join(problems)}. {remedy}")
        if not weights.beside:
            return []
        if not chosen and weights.path.rpartition(".")[2] not in _MODEL_NAMES:
            raise InputError(
                f"Only part of {file} fits {self.name}, which has no place for "
                f"{listed(weights.beside, 4)}. {_REMEDY} To take just that part, "
                f"add --weights {shlex.quote(shown(weights.label))}."
            )
        return [f"Left out what is not part of the model: {listed(weights.beside, 4)}."]

    def _prefixes(self, key: str) -> list[str]:
        parts = self._comparable(key).split(".")
        known = self.by_plain_key or self.tensors
        return [join(*parts[:cut]) for cut in range(len(parts)) if join(*parts[cut:]) in known]

    def _comparable(self, key: str) -> str:
        return _plain(key) if self.by_plain_key else key

    def _view(self, weights: WeightSet, prefix: str, rivals: list[str]) -> WeightSet:
        def inside(key: str, prefix: str) -> str | None:
            key = self._comparable(key)
            return (
                key[len(prefix) :].lstrip(".") if not prefix or f"{key}.".startswith(f"{prefix}.") else None
            )

        view = WeightSet(join(weights.path, prefix), {})
        for key, tensor in weights.tensors.items():
            rest = inside(key, prefix)
            if rest in self.by_plain_key or rest in self.tensors:
                view.tensors[self.by_plain_key.get(rest, rest)] = tensor
            elif rest == "n_averaged" or any(inside(key, r) for r in rivals if r and r != prefix):
                continue  # an average's step count, or another set of the same weights
            elif rest is None:
                view.beside.append(key)
            else:
                view.tensors[rest] = tensor
        order = {key: place for place, key in enumerate(self.tensors)}
        view.tensors = dict(sorted(view.tensors.items(), key=lambda item: order.get(item[0], len(order))))
        for key, version in weights.versions.items():
            if (rest := inside(f"{key}.", prefix)) is not None:
                view.versions[rest.strip(".")] = version
        return view

    def _check_shapes(self, weights: WeightSet, file: object) -> None:
        wrong = [
            f"{key} is {list(saved.shape)} in the file and {list(own.shape)} in the model"
            for key, saved in weights.tensors.items()
            if torch.is_tensor(own := self.tensors.get(key)) and torch.is_tensor(saved)
            if not nn.parameter.is_lazy(own) and saved.shape != own.shape and saved.numel() * own.numel() != 1
            if not qat.is_observers_key(key)  # those take the saved shape
        ]
        if wrong:
            raise InputError(f"{file} does not fit {self.name}: {listed(wrong, 2)}. {_REMEDY}")
        for key, saved in weights.tensors.items():
            own = self.tensors.get(key)
            if isinstance(own, nn.Parameter) and saved.dtype in (torch.int8, torch.uint8) != own.dtype:
                raise InputError(f"{shown(key)} in {file} is already quantized. Give the float checkpoint.")


def _holds_values(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_meta or nn.parameter.is_lazy(value))


def _plain(key: str) -> str:
    """The key without the steps that DataParallel, torch.compile and their kind insert."""
    *path, leaf = key.split(".")
    return ".".join([*(step for step in path if step not in _WRAPPERS), leaf])
