"""What every runtime promises: a call gives what ONNX Runtime gives, or raises, and the next call works.

OpenVINO and TensorRT keep that promise only for some calls. `Guarded` gives the others to ONNX Runtime.
"""

import warnings
from functools import cached_property
from pathlib import Path

from nnexport.errors import InputError
from nnexport.progress import FallbackWarning
from nnexport.runtimes.checks import Runtime
from nnexport.runtimes.onnxruntime import InMemory, OrtRunner
from nnexport.tensors import Batch


class Unreliable(InputError):
    """A runner's answer to this call could differ from ONNX Runtime's. The message says why."""


class Guarded:
    """A runner with the checks that it lacks. It reads `file` here, and never again."""

    def __init__(
        self, runner: Runtime, file: Path, *, threads: int | None = None, checks_indices: bool = True
    ) -> None:
        """`checks_indices` says whether the runner notices an index out of range, or a division by zero."""
        from nnexport.runtimes.indices import IndexCheck  # an install for serving on a CPU has no `onnx`
        from nnexport.runtimes.nonfinite import FiniteCheck

        self.inputs, self.outputs, self.runner = runner.inputs, runner.outputs, runner
        self._model, self._threads = InMemory.read(file), threads
        self._finite = FiniteCheck(self._model)
        self._indices = None if checks_indices else IndexCheck(self._model)

    def __call__(self, batch: Batch) -> Batch:
        cause = self._finite.doubt(batch) or (self._indices and self._indices.doubt(batch))
        if not cause:
            try:
                return self.runner(batch)
            except Unreliable as error:
                cause = str(error)
        outputs = self._reference(batch)
        if all(x.size for x in batch.values()):  # an empty call is as quick there
            warnings.warn(f"This call ran in ONNX Runtime on the CPU. {cause}", FallbackWarning, stacklevel=4)
        return outputs

    @cached_property
    def _reference(self) -> OrtRunner:
        return OrtRunner(self._model, threads=self._threads)
