"""The oldest ONNX Runtime that loads a file: by its opset, and by the kernel that each node takes.

`kernels.json` lists, for each opset that we write, the kernels that came after the opset itself. It is made
from the runtimes' own registries by `python -m tools.old_runtimes --kernels`.
"""

import json
from collections.abc import Iterator
from functools import cache
from importlib import resources
from pathlib import Path

import onnx
import onnx_ir as ir

from nnexport.results.records import Needs
from nnexport.runtimes.versions import OLDEST, Version, parsed, spelled

OPSETS = {20: OLDEST, 23: (1, 23)}  # the first runtime that reads each
EIGHT_BIT_BLOCKS = (1, 23)  # MatMulNBits is older, but took 8 bits only from 1.22, and on Arm from 1.23
CACHE = (1, 22)  # GroupQueryAttention is older, but took no bias on a CPU


def runtime_needs(file: Path, min_runtime: str | None) -> tuple[Needs, list[str]]:
    """With a problem, if the model itself needs a newer runtime than was asked for."""
    model = ir.load(file)
    opset = model.opset_imports[""]
    nodes = ir.traversal.RecursiveGraphIterator(model.graph)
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
    if node.domain or not (since := _kernels()[str(opset)].get(node.op_type)):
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
            if version := since.get(f"{formal.type_str}={dtype}"):
                yield parsed(version), f"{node.op_type} on {dtype}"
