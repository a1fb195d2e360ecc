"""Declared inputs: reading `--input`, and checking arrays against what was declared."""

import re
from collections.abc import Mapping, Sequence

from nnexport.errors import InputError
from nnexport.loading.data.arrays import Shape
from nnexport.tensors import TensorSpec

_FLAG = re.compile(r"(?P<name>[^=\s]+)\s*=\s*[(\[]?(?P<shape>[^:]*?)[)\]]?\s*(:\s*(?P<dtype>\S+))?")
_DTYPES = ("float32", "int64", "int32", "int16", "int8", "uint8", "bool")
_MAX_AXES, _MAX_DIGITS = 32, 18  # what numpy's functions and int64 take
_EXAMPLE = "as in x=batch,3,224,224 or ids=batch,time:int64"


def parse_inputs(flags: Sequence[str]) -> tuple[list[TensorSpec], set[str]]:
    """The specs, and the names of those whose dtype was spelled out."""
    specs: dict[str, TensorSpec] = {}
    typed = set()
    for flag in [flags] if isinstance(flags, str) else flags:
        match = _FLAG.fullmatch(flag.strip())
        if not match:
            raise InputError(f"--input {flag} is not NAME=SHAPE[:DTYPE], {_EXAMPLE}.")
        name, dtype = match["name"], match["dtype"] or "float32"
        if dtype not in _DTYPES:
            raise InputError(f"--input {flag}: the dtype must be one of {', '.join(_DTYPES)}.")
        if name in specs:
            raise InputError(f"--input names {name} twice. Give each input once.")
        axes = match["shape"].removesuffix(",").split(",") if match["shape"] else []
        if len(axes) > _MAX_AXES:
            raise InputError(f"--input {name} has {len(axes)} axes, and the limit is {_MAX_AXES}.")
        specs[name] = TensorSpec(name, tuple(_axis(axis.strip(), flag) for axis in axes), dtype)
        if match["dtype"]:
            typed.add(name)
    return list(specs.values()), typed


def _axis(text: str, flag: str) -> int | str:
    if text.isdecimal() and len(text) <= _MAX_DIGITS and int(text) > 0:
        return int(text)
    if text.isidentifier():
        return text
    raise InputError(f"--input {flag}: an axis is a positive number or a name, not '{text}', {_EXAMPLE}.")


def merge_declared(by_file: list[TensorSpec], given: list[TensorSpec], typed: set[str]) -> list[TensorSpec]:
    """`--input` may name or fix the axes that the model's file leaves open, but not change the others."""
    specs = {spec.name: spec for spec in by_file}
    for spec in given:
        if fixed := specs.get(spec.name):
            spec = spec if spec.name in typed else spec._replace(dtype=fixed.dtype)
            if not fits(spec.shape, fixed) or spec.dtype != fixed.dtype:
                raise InputError(
                    f"--input {spec} contradicts the model's file, which fixes {fixed}. "
                    "Leave the flag out, or export the model again with that shape."
                )
        specs[spec.name] = spec
    return list(specs.values())


def fits(shape: Sequence[int | str], spec: TensorSpec) -> bool:
    return len(shape) == len(spec.shape) and all(
        not isinstance(wanted, int) or size == wanted for size, wanted in zip(shape, spec.shape, strict=True)
    )


def lacks_batch_axis(shapes: Mapping[str, Shape], specs: Sequence[TensorSpec]) -> bool:
    """Whether the arrays are one sample, saved without its batch axis."""
    return bool(specs) and all(fits((1, *shapes[spec.name]), spec) for spec in specs)


def fixed_rows(shapes: Mapping[str, Shape], specs: Sequence[TensorSpec]) -> int | None:
    """The declared size of the first axis, if the arrays hold more rows and so must be cut into batches."""
    for spec in specs:
        shape = shapes[spec.name]
        if shape and spec.shape and isinstance(spec.shape[0], int) and shape[0] > spec.shape[0]:
            return spec.shape[0]
    return None


def fixed_axes(specs: Sequence[TensorSpec]) -> set[tuple[str, int]]:
    return {
        (spec.name, axis) for spec in specs for axis, size in enumerate(spec.shape) if isinstance(size, int)
    }


def named_batch_axes(specs: Sequence[TensorSpec]) -> dict[str, int]:
    return {spec.name: spec.shape.index("batch") for spec in specs if "batch" in spec.shape}


def check_shapes(shapes: Mapping[str, Shape], specs: Sequence[TensorSpec], origin: str) -> None:
    for spec in specs:
        shape = shapes[spec.name]
        if fits(shape, spec):
            continue
        remedy = "Save the samples in that shape."
        if len(shape) > 2 and fits((shape[0], shape[-1], *shape[1:-1]), spec):
            remedy = channels_last_remedy(len(shape))
        raise InputError(f"{spec.name} in {origin} has shape {shape}, but the input is {spec}. {remedy}")


def check_batch(shapes: Mapping[str, Shape], specs: Sequence[TensorSpec], origin: str) -> None:
    """The shapes must be the declared ones, and axes of one name equal."""
    check_shapes(shapes, specs, origin)
    seen: dict[str, tuple[str, int]] = {}
    for spec in specs:
        for axis, size in zip(spec.shape, shapes[spec.name], strict=True):
            if isinstance(axis, str) and seen.setdefault(axis, (spec.name, size))[1] != size:
                raise InputError(
                    f"In {origin}, the axis '{axis}' is {seen[axis][1]} long in {seen[axis][0]} but {size} "
                    f"in {spec.name}. Axes of one name must be equal: fix the data, or name them apart."
                )


def channels_last_remedy(rank: int) -> str:
    order = ", ".join(map(str, (0, rank - 1, *range(1, rank - 1))))
    return f"The data is channels-last and the model takes channels first: save array.transpose({order})."
