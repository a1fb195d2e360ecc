"""The oldest ONNX Runtime that runs a result rightly: by its opset, and by the kernel that each node takes.

`kernels.json` lists, for each opset that we write, the kernels that came after the opset itself. It is made
from the runtimes' own registries by `python -m tools.old_runtimes --kernels`. A kernel that was there but
gave wrong values is avoided in `portable.py` or, where that would cost speed, listed in `_mended`.
"""

import json
from collections.abc import Iterator
from functools import cache
from importlib import resources
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from nnexport.export.editing import attribute, operand, source
from nnexport.export.portable import WIDE
from nnexport.results.folder import ENCODER_FILE
from nnexport.results.records import Needs
from nnexport.runtimes.versions import OLDEST, Version, parsed, spelled

OPSETS = {20: OLDEST, 23: (1, 23)}  # the first runtime that reads each
EIGHT_BIT_BLOCKS = (1, 23)  # MatMulNBits is older, but took 8 bits only from 1.22, and on Arm from 1.23
CACHE = (1, 22)  # GroupQueryAttention is older, but took no bias on a CPU


def runtime_needs(file: Path, min_runtime: str | None) -> tuple[Needs, list[str]]:
    """Of `file` and the encoder beside it. With a problem, if that is newer than was asked for."""
    models = [ir.load(path) for path in (file, file.with_name(ENCODER_FILE)) if path.exists()]
    for model in models:  # the nodes that a lowering adds declare no type
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    opset = max(model.opset_imports[""] for model in models)
    nodes = (node for model in models for node in ir.traversal.RecursiveGraphIterator(model.graph))
    listed = max(opset, min(OPSETS))  # an older opset needs no more than this one
    found = [(OPSETS[listed], f"opset {opset}"), *(need for node in nodes for need in _needs(node, listed))]
    version, cause = max(found, key=lambda need: need[0])
    problem = (
        f"The model needs ONNX Runtime {spelled(version)} for its {cause}, and --min-runtime is "
        f"{min_runtime}. Raise that, or write the operation another way."
    )
    too_new = min_runtime is not None and version > parsed(min_runtime)
    return Needs(onnxruntime=spelled(version), opset=opset), [problem] * too_new


@cache
def _kernels() -> dict[str, dict[str, dict[str, str]]]:
    """Opset -> operator -> "" or a type constraint such as "T=int64" -> version."""
    return json.loads(resources.files(__package__).joinpath("kernels.json").read_bytes())


def _needs(node: ir.Node, opset: int) -> Iterator[tuple[Version, str]]:
    if node.op_type == "MatMulNBits" and node.attributes.get_int("bits") == 8:
        yield EIGHT_BIT_BLOCKS, "8-bit MatMulNBits"
    if node.op_type == "GroupQueryAttention":
        yield CACHE, "key-value cache"
    if node.domain:
        return
    yield from _mended(node)
    if not (since := _kernels()[str(opset)].get(node.op_type)):
        return
    if "" in since:
        yield parsed(since[""]), node.op_type
    schema = onnx.defs.get_schema(node.op_type, opset)
    values = (
        *zip(schema.inputs, node.inputs, strict=False),
        *zip(schema.outputs, node.outputs, strict=False),
    )
    for formal, value in values:
        if value is not None and value.dtype is not None:
            dtype = value.dtype.name.lower()
            computed = "float" if dtype == "float16" else dtype  # without a kernel for it, a runtime casts
            if version := since.get(f"{formal.type_str}={computed}"):
                yield parsed(version), f"{node.op_type} on {dtype}"


def _mended(node: ir.Node) -> Iterator[tuple[Version, str]]:
    """The release from which a node gives the right values, where earlier ones load it."""
    match node.op_type:
        case "ReduceMax" | "ReduceMin" if WIDE in node.metadata_props:
            yield (1, 32), f"{node.op_type} on int64"
        case "DFT" if attribute(node, "inverse") and attribute(node, "onesided"):
            yield (1, 27), "inverse real FFT"
        case "MaxPool" | "AveragePool" if attribute(node, "ceil_mode") and _overhang_matters(node):
            yield (1, 21), f"{node.op_type} with ceil_mode"
        case "Clip" if source(node).dtype == ir.DataType.FLOAT16 and not (
            operand(node, 1) and operand(node, 2)
        ):
            yield (1, 20), "Clip on float16 with one limit"


def _overhang_matters(pool: ir.Node) -> bool:
    """Old releases count what a last window has beyond the padding, and keep one that begins in it."""
    kernel = np.array(attribute(pool, "kernel_shape"))
    strides, dilations = (np.array(attribute(pool, name, 1)) for name in ("strides", "dilations"))
    before, after = np.reshape(attribute(pool, "pads", [0] * 2 * len(kernel)), (2, -1))
    reach, overhang = (kernel - 1) * dilations + 1, strides - 1
    if (shape := source(pool).shape) is not None and all(isinstance(size, int) for size in shape[2:]):
        overhang = (reach - before - after - np.array(shape[2:])) % strides
    return bool(
        np.any((overhang > 0) & bool(attribute(pool, "count_include_pad")) | (after + overhang >= reach))
    )
