"""Run a TensorRT engine without torch. TensorRT, in either package, and `cuda-bindings` are optional."""

import importlib
import threading
import weakref
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from nnexport.errors import InputError
from nnexport.tensors import Batch, TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

FULL, RTX = "tensorrt", "tensorrt-rtx"  # the second builds engines without a GPU


class Library:
    """An imported TensorRT. It keeps the first logger that it is given, so there is one for the process."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.module: Any = importlib.import_module(name.replace("-", "_"))
        self.version: str = self.module.__version__
        self.errors: list[str] = []
        base, errors = self.module.ILogger, self.errors

        class Collector(base):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.Severity.ERROR):
                    errors.append(message)

        self.logger = Collector()
        self.module.init_libnvinfer_plugins(self.logger, "")  # the parser and the runtime both look them up

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def first_error(self) -> str:
        return " ".join(self.errors[0].split())[:400].rstrip(".") if self.errors else "it gave no reason"


@cache
def library(name: str) -> Library | None:
    """None if the package is absent, cannot load its shared libraries, or is older than TensorRT 10."""
    try:
        found = Library(name)
    except (ImportError, OSError):
        return None
    return None if name == FULL and int(found.version.split(".")[0]) < 10 else found


def cuda(function: str, *arguments: Any) -> Any:
    """Call CUDA's runtime. Its functions return a status, and then their result if they have one."""
    status, *results = getattr(importlib.import_module("cuda.bindings.runtime"), function)(*arguments)
    if int(status):
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None


@cache
def gpu_name() -> str | None:
    """The current device; None without one, without its driver, or without `cuda-bindings`."""
    with suppress(ImportError, OSError, RuntimeError):
        return cuda("cudaGetDeviceProperties", cuda("cudaGetDevice")).name.decode()
    return None


def gpu_capability() -> tuple[int, int]:
    device = cuda("cudaGetDeviceProperties", cuda("cudaGetDevice"))
    return device.major, device.minor


def usable_libraries() -> list[Library]:
    """Those that can build an engine here, the best first. TensorRT proper needs a GPU to time its kernels.

    TensorRT-RTX names the compute capabilities that it supports, and the H100's is not among them.
    """
    full, rtx = library(FULL) if gpu_name() else None, library(RTX)
    if rtx and gpu_name() and not hasattr(rtx.module.ComputeCapability, "SM{}{}".format(*gpu_capability())):
        rtx = None
    return [found for found in (full, rtx) if found]


def missing_library() -> str:
    """Why no library is usable on this machine's GPU."""
    cause = f"TensorRT-RTX does not support the {gpu_name()}, and " * bool(library(RTX))
    return f"{cause}TensorRT is not installed (pip install 'nnexport[tensorrt]')"


class EngineRunner:
    """One execution context on one stream. Calls from several threads take turns."""

    def __init__(self, library: Library, engine: bytes | memoryview, graph: "ir.Graph") -> None:
        """`graph` is that of the ONNX file, because an engine does not keep the names of axes."""
        self.inputs = [spec_of(value) for value in graph.inputs]
        self.outputs = [spec_of(value) for value in graph.outputs]
        self._library, self._lock = library, threading.Lock()
        library.errors.clear()
        self._runtime = library.module.Runtime(library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(engine)
        self._context: Any = None if self._engine is None else self._engine.create_execution_context()
        if self._context is None:
            raise InputError(f"{library} cannot load the engine: {library.first_error()}.")
        self._names = {self._engine.get_tensor_name(n) for n in range(self._engine.num_io_tensors)}
        self._stream = cuda("cudaStreamCreate")
        weakref.finalize(self, cuda, "cudaStreamDestroy", self._stream).atexit = False
        self._buffers = {spec.name: _Buffer() for spec in self.inputs}
        self._results = {spec.name: _allocator(library) for spec in self.outputs}
        for name, allocator in self._results.items():
            self._context.set_output_allocator(name, allocator)

    def misfit(self, batch: Batch) -> str | None:
        """How the batch's shapes leave the engine's profile, if they do."""
        for spec in self.inputs:
            if spec.name in self._names and any(isinstance(size, str) for size in spec.shape):
                least, _, most = map(tuple, self._engine.get_tensor_profile_shape(spec.name, 0))
                shape = batch[spec.name].shape
                if not all(a <= size <= b for a, size, b in zip(least, shape, most, strict=True)):
                    return f"the engine takes {spec.name} from {least} to {most}, not {shape}"
        return None

    def __call__(self, batch: Batch) -> Batch:
        if misfit := self.misfit(batch):
            raise InputError(f"{misfit}. Build it with a wider --shape-range.")
        arrays = {name: np.asarray(x, order="C") for name, x in batch.items() if name in self._names}
        with self._lock:
            self._library.errors.clear()
            for name, array in arrays.items():
                self._feed(name, array)
            if not self._context.execute_async_v3(int(self._stream)):
                raise RuntimeError(self._library.first_error())
            outputs = {spec.name: self._fetch(spec) for spec in self.outputs}
            cuda("cudaStreamSynchronize", self._stream)
        return outputs

    def _feed(self, name: str, array: np.ndarray) -> None:
        address = array.ctypes.data  # an input that sets a shape is read on the host
        if self._engine.get_tensor_location(name) == self._library.module.TensorLocation.DEVICE:
            address = self._buffers[name].at_least(array.nbytes)
            self._copy(address, array.ctypes.data, array.nbytes)
        context = self._context
        if not (context.set_input_shape(name, array.shape) and context.set_tensor_address(name, address)):
            raise RuntimeError(self._library.first_error())

    def _fetch(self, spec: TensorSpec) -> np.ndarray:
        result = self._results[spec.name]
        shape = self._context.get_tensor_shape(spec.name) if result.shape is None else result.shape
        array = np.empty(tuple(shape), self._library.module.nptype(self._engine.get_tensor_dtype(spec.name)))
        self._copy(array.ctypes.data, result.buffer.address, array.nbytes)
        return array

    def _copy(self, target: int, source: int, size: int) -> None:
        from cuda.bindings.runtime import cudaMemcpyKind

        if size:
            cuda("cudaMemcpyAsync", target, source, size, cudaMemcpyKind.cudaMemcpyDefault, self._stream)


class _Buffer:
    """Device memory that only grows, so that steady use allocates nothing."""

    def __init__(self) -> None:
        self.address, self._size = 0, 0
        self._free: weakref.finalize | None = None

    def at_least(self, size: int) -> int:
        size = max(size, 1)  # an empty tensor still needs an address
        if size > self._size:
            if self._free:
                self._free()
            self.address, self._size = 0, 0
            self.address, self._size = int(cuda("cudaMalloc", size)), size
            self._free = weakref.finalize(self, cuda, "cudaFree", self.address)
            self._free.atexit = False  # by then, CUDA may be gone
        return self.address


def _allocator(library: Library) -> Any:
    """TensorRT asks for an output's memory as it runs, which also serves shapes that depend on the data."""

    class Allocator(library.module.IOutputAllocator):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.buffer = _Buffer()
            self.shape: tuple[int, ...] | None = None

        def reallocate_output(self, _name: str, _memory: Any, size: int, *_: Any) -> int:
            return self.buffer.at_least(size)

        def reallocate_output_async(self, _name: str, _memory: Any, size: int, *_: Any) -> int:
            return self.buffer.at_least(size)

        def notify_shape(self, _name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()


def spec_of(value: "ir.Value") -> TensorSpec:
    assert value.dtype is not None
    sizes = enumerate(value.shape or ())
    shape = tuple(size if isinstance(size, int) else size.value or f"{value.name}_{n}" for n, size in sizes)
    return TensorSpec(str(value.name), shape, value.dtype.numpy().name)
