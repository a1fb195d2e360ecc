"""OpenVINO on a CPU as a runner: named arrays in, named arrays out."""

import importlib
import importlib.util
import re
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from nnexport.errors import InputError
from nnexport.runtimes.contract import Guarded, Unreliable
from nnexport.runtimes.openvino_limits import CallLimits
from nnexport.runtimes.timing import checked_threads
from nnexport.tensors import Batch, TensorSpec

SETUP_KEY = "nnexport.openvino"  # in the ONNX file's metadata
_TELEMETRY = "openvino_telemetry"
_THREADS = "INFERENCE_NUM_THREADS"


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
    """Calls from several threads take turns, and each uses all of `threads`.

    It raises `Unreliable` where OpenVINO's integers are too narrow. `open_file` adds the checks of floats.
    """

    def __init__(self, file: Path, *, threads: int | None = None, allow_bf16: bool = True) -> None:
        self.inputs, self.outputs, self.setup = _interface(file)
        self._options = {
            "INFERENCE_PRECISION_HINT": "bf16" if self.setup.bf16 and allow_bf16 and has_bf16() else "f32",
            _THREADS: checked_threads(threads),
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # or it rounds the input of a layer with int8 weights
            "ENABLE_CPU_PINNING": False,  # or every process would take the same cores
        }
        self._model = core().read_model(file, config={"ENABLE_MMAP": False})  # the file may change later
        ports = self._model.inputs
        self._names = [next(x.name for x in self.inputs if x.name in port.names) for port in ports]
        self._limits = CallLimits(self._model, library().opset13)
        self._requests = {False: self._compiled(fixed=False)}
        self._turn = threading.Lock()

    def __call__(self, batch: Batch) -> Batch:
        arrays = [batch[name] for name in self._names]
        if not all(x.size for x in arrays):  # it would crash
            raise Unreliable("OpenVINO cannot take an input without elements.")
        spans = self._limits.check_inputs(arrays)
        shapes = self.setup.fixed
        fixed = bool(shapes) and all(x.shape == shapes.get(name) for name, x in batch.items())
        with self._turn:
            # A request that fails is not put back: its compiled model would keep failing, or crash.
            request = self._requests.pop(fixed, None) or self._compiled(fixed)
            try:
                results = request.infer(arrays, share_inputs=True).to_tuple()
            except RuntimeError as error:
                raise RuntimeError(cause_of(error)) from error
            self._requests[fixed] = request
        self._limits.check_inner(spans, results[len(self.outputs) :])
        return {spec.name: y for spec, y in zip(self.outputs, results, strict=False)}

    def _compiled(self, fixed: bool) -> Any:
        """With one stream of one thread, `infer` hides a failure and returns the last answer.

        With no stream it also runs on the caller's thread alone, and raises.
        """
        model = self._model.clone()
        if fixed:
            model.reshape({n: list(self.setup.fixed[name]) for n, name in enumerate(self._names)})
        if self._options[_THREADS] != 1:
            compiled = core().compile_model(model, "CPU", self._options)
            if compiled.get_property(_THREADS) > 1:  # it may find fewer cores than it is offered
                return compiled.create_infer_request()
            self._options[_THREADS] = 1
        return core().compile_model(model, "CPU", self._options | {"NUM_STREAMS": 0}).create_infer_request()


def open_file(file: Path, threads: int | None) -> Guarded:
    try:
        return Guarded(OpenVinoRunner(file, threads=threads), file, threads=threads)
    except InputError:
        raise
    except Exception as error:  # protobuf's and OpenVINO's errors share no other base
        raise InputError(
            f"OpenVINO cannot load {file}: {cause_of(error)} Copy the whole result folder, or upgrade "
            "OpenVINO, or run it in ONNX Runtime with --provider cpu."
        ) from error


def cause_of(error: Exception) -> str:
    """OpenVINO's messages begin with the places in its source that passed the error on."""
    unconverted = r"-- (\S+) with a message|No conversion rule found for operations: (.+)"
    if names := dict.fromkeys(map("".join, re.findall(unconverted, str(error)))):
        return f"It cannot convert {', '.join(names)}."
    lines = (line for line in str(error).splitlines() if not line.startswith("Exception from"))
    return " ".join(" ".join(lines).split())[-500:]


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
