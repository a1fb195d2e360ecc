"""The tensors inside nested tuples, dicts and dataclasses."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

Path = tuple[str | int, ...]


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and items; None for anything else."""
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    items = children(value)
    if items is None:
        yield path, value
        return
    for key, item in items:
        yield from leaves(item, (*path, key))


def tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def outputs(result: Any) -> list[torch.Tensor]:
    """As a file returns them. ONNX has no complex numbers, so the two parts lie along a new last axis."""
    resolved = (
        y.resolve_conj() if y.is_conj() else y.resolve_neg() if y.is_neg() else y for y in tensors(result)
    )
    return [torch.view_as_real(y) if y.is_complex() else y for y in resolved]


def output_names(result: Any, taken: Collection[str]) -> list[str]:
    """`output` for a lone tensor, `output_0` in a tuple, the key in a dict; never the name of an input."""
    names: list[str] = []
    for path, leaf in leaves(result):
        if isinstance(leaf, torch.Tensor):
            parts = path if path and isinstance(path[0], str) and path[0] else ("output", *path)
            name = re.sub(r"\s", "_", "_".join(map(str, parts)))
            while name in taken or name in names:
                name += "_out"
            names.append(name)
    return names
