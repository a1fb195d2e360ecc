"""OpenVINO on a CPU as a runner: named arrays in, named arrays out."""

import importlib
import importlib.util
import sys
import threading
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from nnexport.errors import InputError
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.timing import checked_threads
from nnexport.tensors import Batch, TensorSpec

SETUP_KEY = "nnexport.openvino"  # in the ONNX file's metadata
_TELEMETRY = "openvino_telemetry"


class Setup(BaseModel):
    """How a file is to be compiled. The file itself holds this, so a candidate runs as its result will."""

    bf16: bool = False  # for what is not int8, on a CPU that has it
    fixed: dict[str, tuple[int, ...]] = {}  # the inputs' shapes, if a copy compiled for them alone is faster


def openvino_obstacle() -> str | None:
    if importlib.util.find_spec("openvino") is None:
        return "OpenVINO is not installed (pip install 'nnexport[openvino]')"
    return None


@cache
def library() -> Any:
    """Importing `openvino` reports the import to Intel, if it finds its telemetry package. So hide that."""
    loaded = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]
        if loaded:
            sys.modules[_TELEMETRY] = loaded


@cache
def core() -> Any:
    return library().Core()


def has_bf16() -> bool:
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoRunner:
    """Calls from several threads take turns, and each uses all of `threads`."""

    def __init__(self, file: Path, *, threads: int | None = None, allow_bf16: bool = True) -> None:
        self.inputs, self.outputs, self.setup = _interface(file)
        self._options = {
            "INFERENCE_PRECISION_HINT": "bf16" if self.setup.bf16 and allow_bf16 and has_bf16() else "f32",
            "INFERENCE_NUM_THREADS": checked_threads(threads),
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # or it rounds the input of a layer with int8 weights
            "ENABLE_CPU_PINNING": False,  # or every process would take the same cores
        }
        self._model = core().read_model(file)
        self._tables = _expose_indices(self._model)
        self._wide = [spec.name for spec in self.inputs if spec.dtype in ("int64", "uint32", "uint64")]
        self._requests = {False: self._compiled(fixed=False)}
        self._turn = threading.Lock()
        self._in_onnx_runtime = cache(partial(OrtRunner, file, threads=threads))

    def __call__(self, batch: Batch) -> Batch:
        if not all(x.size for x in batch.values()):  # OpenVINO crashes, or repeats its last answer
            return self._in_onnx_runtime()(batch)
        for name in self._wide:
            if (batch[name] != batch[name].astype(np.int32)).any():
                raise InputError(
                    f"Input {name!r} has integers beyond 32 bits, which OpenVINO would cut off. "
                    "Run this result in ONNX Runtime, with --provider cpu."
                )
        shapes = self.setup.fixed
        fixed = bool(shapes) and all(x.shape == shapes.get(name) for name, x in batch.items())
        with self._turn:
            if fixed not in self._requests:
                self._requests[fixed] = self._compiled(fixed)
            request, names = self._requests[fixed]
            try:
                results = request.infer([batch[name] for name in names], share_inputs=True).to_tuple()
            except RuntimeError as error:
                raise RuntimeError(cause_of(error)) from error
        for ids, rows in zip(results[len(self.outputs) :], self._tables, strict=True):
            if ids.size and (ids.max() >= rows or ids.min() < -rows):
                raise IndexError(f"an index is out of data bounds, for a table of {rows} rows")
        return {spec.name: y for spec, y in zip(self.outputs, results, strict=False)}

    def _compiled(self, fixed: bool) -> tuple[Any, list[str]]:
        """A request, and the inputs that it takes."""
        model = self._model.clone()
        names = [next(x.name for x in self.inputs if x.name in port.names) for port in model.inputs]
        if fixed:
            model.reshape({n: list(self.setup.fixed[name]) for n, name in enumerate(names)})
        return core().compile_model(model, "CPU", self._options).create_infer_request(), names


def open_file(file: Path, threads: int | None) -> OpenVinoRunner:
    try:
        return OpenVinoRunner(file, threads=threads)
    except InputError:
        raise
    except Exception as error:  # protobuf's and OpenVINO's errors share no other base
        raise InputError(
            f"OpenVINO cannot load {file}: {cause_of(error)} Copy the whole result folder, or upgrade "
            "OpenVINO, or run it in ONNX Runtime with --provider cpu."
        ) from error


def cause_of(error: Exception) -> str:
    """OpenVINO's messages begin with the places in its source that passed the error on."""
    lines = (line for line in str(error).splitlines() if not line.startswith("Exception from"))
    return " ".join(" ".join(lines).split())[-500:]


def _expose_indices(model: Any) -> list[int]:
    """OpenVINO reads zeros outside a table. Each lookup's indices become an output; returns the sizes."""
    sizes: dict[Any, int] = {}
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Gather":
            table, ids, axis = node.input_values()
            if table.partial_shape.is_static and ids.get_node().get_type_name() != "Constant":
                rows = list(table.shape)[axis.get_node().get_data().item()]
                sizes[ids] = min(rows, sizes.get(ids, rows))
    model.add_results([library().opset13.result(ids) for ids in sizes])
    return list(sizes.values())


def _interface(file: Path) -> tuple[list[TensorSpec], list[TensorSpec], Setup]:
    """OpenVINO drops the axes' names and the file's metadata."""
    import onnx

    def spec(value: onnx.ValueInfoProto) -> TensorSpec:
        tensor = value.type.tensor_type
        shape = tuple(
            size.dim_value if size.HasField("dim_value") else size.dim_param or f"{value.name}_{axis}"
            for axis, size in enumerate(tensor.shape.dim)
        )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
        return TensorSpec(value.name, shape, dtype.name)

    model = onnx.load(file, load_external_data=False)
    stored = next((entry.value for entry in model.metadata_props if entry.key == SETUP_KEY), "{}")
    inputs, outputs = ([spec(x) for x in side] for side in (model.graph.input, model.graph.output))
    return inputs, outputs, Setup.model_validate_json(stored)
