"""ONNX Runtime as a runner: named arrays in, named arrays out."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from nnexport.errors import InputError
from nnexport.garbage import release_freed_memory
from nnexport.runtimes.timing import checked_threads
from nnexport.runtimes.versions import parsed
from nnexport.tensors import Batch, TensorSpec

VERSION = parsed(ort.__version__)
PROVIDERS = {
    "cpu": ["CPUExecutionProvider"],
    "cuda": ["CUDAExecutionProvider", "CPUExecutionProvider"],
    "tensorrt": ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"],
}
_PROVIDER_OPTIONS = {"CUDAExecutionProvider": {"use_tf32": "0"}}  # the budget has seen only true fp32
_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_FATAL_ONLY = 4  # errors arrive as exceptions; the log would print them a second time

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    ort.disable_telemetry_events()  # the variable came too late if a program imported ONNX Runtime first


@dataclass(frozen=True)
class InMemory:
    """An ONNX file, and the file of weights beside it if it has one."""

    model: bytes
    weights: Mapping[str, bytes]

    @classmethod
    def read(cls, file: Path) -> "InMemory":
        beside = file.with_name(f"{file.name}.data")
        return cls(file.read_bytes(), {beside.name: beside.read_bytes()} if beside.exists() else {})


class OrtRunner:
    """One session with default graph optimizations, so that its numbers are those that a user gets.

    By default, ONNX Runtime's workers spin for some 50 ms after a call, on the cores that another session may
    need. They do so here only in a session that runs `alone`, where waking them would slow down every call.
    """

    def __init__(
        self,
        model: Path | bytes | InMemory,
        *,
        threads: int | None = None,
        provider: str = "cpu",
        alone: bool = False,
        options: Mapping[str, str] | None = None,
    ) -> None:
        """`options` are for the provider that is named, and not for those that it falls back on."""
        providers = checked_providers(provider)
        settings = [dict(_PROVIDER_OPTIONS.get(name, {})) for name in providers]
        settings[0].update(options or {})
        session_options = _options(threads, alone)
        if isinstance(model, InMemory):
            for name, data in model.weights.items():
                session_options.add_external_initializers_from_files_in_memory([name], [data], [len(data)])
            model = model.model
        source = model if isinstance(model, bytes) else str(model)
        self.session = ort.InferenceSession(source, session_options, providers, settings, enable_fallback=0)
        release_freed_memory()  # what loading the file has used
        if providers[0] not in self.session.get_providers():
            raise InputError(
                f"ONNX Runtime could not start its {provider} provider. "
                "Check the GPU's driver and libraries, or use --provider cpu."
            )
        self.inputs = [_spec(value) for value in self.session.get_inputs()]
        self.outputs = [_spec(value) for value in self.session.get_outputs()]
        self._output_names = [spec.name for spec in self.outputs]

    def __call__(self, batch: Batch) -> Batch:
        names = self._output_names
        return dict(zip(names, self.session.run(names, batch), strict=True))


def checked_providers(provider: str) -> list[str]:
    if not isinstance(provider, str) or provider not in PROVIDERS:
        raise InputError(f"There is no provider {provider!r}. Choose from: {', '.join(PROVIDERS)}.")
    if PROVIDERS[provider][0] not in ort.get_available_providers():
        raise InputError(
            f"This ONNX Runtime has no {provider} provider. Install onnxruntime-gpu, or use --provider cpu."
        )
    return PROVIDERS[provider]


def _options(threads: int | None, alone: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = checked_threads(threads)
    if not alone:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _spec(value: Any) -> TensorSpec:
    """An axis that the file leaves without a name gets one of its own."""
    dtype = value.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(f"{value.name}_{axis}" if size is None else size for axis, size in enumerate(value.shape))
    return TensorSpec(value.name, shape, _NUMPY_NAMES.get(dtype, dtype))
