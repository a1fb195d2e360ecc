"""Binds data to `forward`: which key or position of a batch fills which argument, and under which name.

`match_arguments` lists the possible matches. The one that is chosen gives a `Binding`, which turns flat
named tensors back into a call.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

import numpy as np
import torch

from nnexport.errors import InputError
from nnexport.loading.data.arrays import Array, is_numeric, read, require_numbers
from nnexport.loading.data.batches import (
    KeyPath,
    RawBatch,
    arrays_in,
    flat_name,
    is_label,
    is_mask,
    leaves,
    listed_keys,
    lone_input,
)
from nnexport.loading.devices import on_cpu
from nnexport.loading.messages import listed
from nnexport.loading.model.floats import float_rules

# Optional arguments that make a model return its training loss.
_LOSS_ARGUMENT = re.compile(r"labels?|targets?|(start|end)_positions|next_sentence_label")

Routes = dict[KeyPath, KeyPath]  # a place in forward's arguments -> the place in a batch that fills it


@dataclass(frozen=True)
class Binding:
    """Where each input goes: `state_1` has the path ("state", 1), the second item of the argument `state`."""

    paths: dict[str, KeyPath]
    constants: dict[str, Any] = field(default_factory=dict)
    inner_constants: dict[KeyPath, Any] = field(default_factory=dict)  # beside tensors, inside an argument
    afterwards: tuple[Callable[[Any, Mapping[str, torch.Tensor]], Any], ...] = ()

    def then(self, step: Callable[[Any, Mapping[str, torch.Tensor]], Any]) -> "Binding":
        """`step` is given what `forward` returned and the inputs, and makes the result from them."""
        return replace(self, afterwards=(*self.afterwards, step))

    def call(self, module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> Any:
        values = {path: tensors[name] for name, path in self.paths.items()} | self.inner_constants
        arguments = {**self.constants, **_nest(values)}
        bound = inspect.signature(module.forward).bind_partial()
        bound.arguments.update(arguments)
        weight = next(module.parameters(), None)  # only the caller's own model can be on a GPU
        device = on_cpu() if weight is None or weight.is_cpu else nullcontext()
        # torch.cond compiles its branches on every call, and that fails once a call of ours has watched it.
        stance = nullcontext() if torch.compiler.is_exporting() else torch.compiler.set_stance("force_eager")
        with stance, float_rules(module), device:
            result = module(*bound.args, **bound.kwargs)
        for step in self.afterwards:
            result = step(result, tensors)
        return result


def _nest(values: dict[KeyPath, Any]) -> Any:
    """Rebuild containers from paths: numbers index a tuple, and other keys a dict."""
    if () in values:
        return values[()]
    groups: dict[Any, dict[KeyPath, Any]] = {}
    for path, value in values.items():
        groups.setdefault(path[0], {})[path[1:]] = value
    if groups and set(groups) == set(range(len(groups))):
        return tuple(_nest(groups[index]) for index in range(len(groups)))
    return {key: _nest(group) for key, group in groups.items()}


class Forward:
    """The parameters of a model's `forward`, and the flat input names that they go by."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.parameters = dict(inspect.signature(function).parameters)
        kinds = {parameter.kind: name for name, parameter in self.parameters.items()}
        self.args = kinds.get(Parameter.VAR_POSITIONAL)
        self.kwargs = kinds.get(Parameter.VAR_KEYWORD)
        self.named = [name for name in self.parameters if name not in (self.args, self.kwargs)]
        self.positional = [n for n in self.named if self.parameters[n].kind != Parameter.KEYWORD_ONLY]
        self.required = [name for name in self.named if self.parameters[name].default is Parameter.empty]

    def slot(self, index: int) -> KeyPath | None:
        """Where the positional argument `index` lands."""
        if index < len(self.positional):
            return (self.positional[index],)
        return (self.args, index - len(self.positional)) if self.args else None

    def path_of(self, key: str) -> KeyPath | None:
        """The place that a flat name stands for: `x`, `state_0` or `batch_image`."""
        if key in self.named:
            return (key,)
        for name in sorted(self.parameters, key=len, reverse=True):
            if name != self.kwargs and key.startswith(f"{name}_"):
                rest = key[len(name) + 1 :]
                indexed = re.fullmatch(r"\d+(_\d+)*", rest)
                return (name, *map(int, rest.split("_"))) if indexed else (name, rest)
        return None

    def input_name(self, path: KeyPath) -> str:
        return flat_name(path[1:] if path[0] == self.kwargs else path)

    def ordered(self, paths: Collection[KeyPath]) -> list[KeyPath]:
        names = list(self.parameters)
        return sorted(paths, key=lambda p: (names.index(str(p[0])), [k for k in p if isinstance(k, int)]))

    def bind_names(self, names: Collection[str]) -> Binding:
        """The binding of inputs that were declared by their flat names."""
        paths = []
        for name in names:
            path = self.path_of(name) or (self.kwargs and (self.kwargs, name))
            if not path:
                raise InputError(f"--input names {name}, but forward takes {self}. Use one of those names.")
            paths.append(path)
        return Binding({self.input_name(path): path for path in self.ordered(paths)})

    def __str__(self) -> str:
        return f"({listed(self.parameters)})"


@dataclass
class ArgumentMatch:
    """One way to feed a batch to `forward`. `maybe_unused` inputs stay only if the model really uses them."""

    forward: Forward
    routes: Routes
    maybe_unused: list[KeyPath] = field(default_factory=list)

    def binding(self, raw: RawBatch) -> Binding:
        values = self._values(raw)
        fixed = {path: value for path, value in values.items() if not isinstance(value, Array)}
        return Binding(
            {self.forward.input_name(path): path for path in values if path not in fixed},
            {str(path[0]): value for path, value in fixed.items() if len(path) == 1},
            {path: value for path, value in fixed.items() if len(path) > 1},
        )

    def arrays(self, raw: RawBatch) -> dict[str, Array]:
        values = self._values(raw).items()
        arrays = {self.forward.input_name(path): value for path, value in values if isinstance(value, Array)}
        return require_numbers(arrays, raw.origin)

    def _values(self, raw: RawBatch) -> dict[KeyPath, Any]:
        found = leaves(raw.content)
        missing = [source for source in self.routes.values() if source not in found]
        if missing and len(self.routes) == 1 and (lone := lone_input(arrays_in(raw.content))) is not None:
            return dict.fromkeys(self.routes, found[lone])
        if missing:
            raise InputError(
                f"{raw.origin} lacks {listed_keys(missing)}, which the first batch has. "
                "Give every batch the same inputs."
            )
        return {path: found[self.routes[path]] for path in self.forward.ordered(self.routes)}


def match_arguments(raw: RawBatch, forward: Forward, declared: Collection[str]) -> list[ArgumentMatch]:
    """Matches that fill every required and declared input, likeliest first. Running the model decides."""
    found = arrays_in(raw.content)
    if not found:
        raise InputError(f"{raw.origin} holds no tensors. A batch is a tensor, or a tuple or dict of them.")
    complete: list[ArgumentMatch] = []
    lacking = []
    for match in _candidates(raw.content, (), forward, declared):
        arguments, names = {path[0] for path in match.routes}, set(map(forward.input_name, match.routes))
        missing = [name for name in forward.required if name not in arguments]
        missing += [name for name in declared if name not in names and name not in missing]
        if missing:
            lacking.append(missing)
        elif set(match.routes.values()) & set(found) and all(match.routes != r.routes for r in complete):
            complete.append(match)
    if not complete:
        raise InputError(lacks_message(raw, forward, min(lacking, key=len, default=forward.named[:1])))
    return complete


def lacks_message(raw: RawBatch, forward: Forward, missing: Collection[object]) -> str:
    return (
        f"There is no {listed(missing)} in {raw.origin}, which holds {listed_keys(arrays_in(raw.content))}. "
        f"Key the arrays by the arguments of forward{forward}."
    )


def _candidates(
    content: Any, at: KeyPath, forward: Forward, declared: Collection[str]
) -> Iterator[ArgumentMatch]:
    first = (forward.required[0],) if forward.required else forward.slot(0)
    if isinstance(content, Mapping):
        if list(content) == [f"arr_{index}" for index in range(len(content))]:  # np.savez(file, x, y)
            yield from _by_position({(*at, key): item for key, item in content.items()}, forward, declared)
        yield from _by_key(content, at, forward, declared, first)
    elif isinstance(content, list | tuple):
        if content and isinstance(content[0], Mapping):  # ({"ids": ..., "mask": ...}, labels)
            yield from _candidates(content[0], (*at, 0), forward, declared)
        yield from _by_position({(*at, i): item for i, item in enumerate(content)}, forward, declared)
        if content and isinstance(content[0], list | tuple):  # ((a, b), labels)
            yield from _candidates(content[0], (*at, 0), forward, declared)
    if first:  # the batch is itself the first argument
        is_dict = isinstance(content, Mapping)
        routes = _routes(first, at, content, optional=is_dict)
        yield ArgumentMatch(forward, routes, list(routes) if is_dict else [])


def _routes(to: KeyPath, source: KeyPath, value: Any, optional: bool = False) -> Routes:
    """Everything inside `value`. What is `optional` leaves out arrays of text, such as file names."""
    return {
        (*to, *path): (*source, *path)
        for path, leaf in leaves(value).items()
        if not (optional and isinstance(leaf, Array) and not is_numeric(leaf.dtype))
    }


def _by_key(
    content: Mapping[Any, Any],
    at: KeyPath,
    forward: Forward,
    declared: Collection[str],
    first: KeyPath | None,
) -> Iterator[ArgumentMatch]:
    exact: Routes = {}
    members: Routes = {}
    extra: Routes = {}
    for key, value in content.items():
        path = forward.path_of(str(key))
        if path and len(path) == 1:
            if not _is_loss_argument(str(key), forward, declared):
                exact |= _routes(path, (*at, key), value)
        elif path and path[0] not in content:
            members |= _routes(path, (*at, key), value)
        elif forward.kwargs and (key in declared or not is_label(key)):
            extra |= _routes((forward.kwargs, str(key)), (*at, key), value, optional=True)
    if first and not any(path[0] == first[0] for path in exact):
        others = [path for path in arrays_in(content, at) if path not in exact.values()]
        lone = lone_input(others)
        if lone is not None and (len(content) == 1 or not is_label(flat_name(lone))):
            yield ArgumentMatch(forward, {first: lone} | exact)
    maybe_unused = [path for path in extra if forward.input_name(path) not in declared]
    yield ArgumentMatch(forward, exact | members | extra, maybe_unused)
    yield ArgumentMatch(forward, exact | members)
    yield ArgumentMatch(forward, exact)


def _by_position(
    items: dict[KeyPath, Any], forward: Forward, declared: Collection[str]
) -> Iterator[ArgumentMatch]:
    """All the items that forward has room for, then without the last one, which may be the labels."""
    taken = []
    for index, (source, value) in enumerate(items.items()):
        slot = forward.slot(index)
        if slot is None or (index and _is_misplaced_label(str(slot[0]), value, forward, declared)):
            break
        taken.append(_routes(slot, source, value))
    for count in (len(taken), len(taken) - 1):
        if count > 0:
            routes = {to: source for part in taken[:count] for to, source in part.items()}
            needed = {*forward.required, *declared}
            maybe_unused = [to for to in taken[count - 1] if not {to[0], flat_name(to)} & needed]
            yield ArgumentMatch(forward, routes, maybe_unused if count > 1 else [])


def _is_loss_argument(name: str, forward: Forward, declared: Collection[str]) -> bool:
    return bool(_LOSS_ARGUMENT.fullmatch(name)) and name not in forward.required and name not in declared


def _is_misplaced_label(name: str, value: Any, forward: Forward, declared: Collection[str]) -> bool:
    """Whether an item would land on an optional parameter that is plainly not meant for it."""
    if name in forward.required or name in declared:
        return False
    if not isinstance(value, Array):
        return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    if is_mask(name) and value.dtype.kind in "iu":
        return value.ndim < 2 or not np.isin(read(value, 0, 0, 2), (0, 1)).all()
    is_option = isinstance(forward.parameters[name].default, bool | int | float | str) and value.ndim > 0
    return is_option or _is_loss_argument(name, forward, declared) or not is_numeric(value.dtype)
