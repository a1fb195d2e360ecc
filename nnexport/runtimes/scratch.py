"""Write ONNX models, and open and time the short-lived ones that calibration, search and drift try out."""

import math
import pickle
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.timing import undisturbed
from nnexport.tensors import Batch, TensorSpec

_INLINE_BYTES = 1800 << 20  # protobuf stops at 2 GiB
_CLEAR_SHARE, _CLEAR_SECONDS = 0.03, 2e-6  # a smaller difference is taken for noise
_CLEARLY_SLOWER, _TIMINGS = 1.05, 3


def save(model: ir.Model, path: Path) -> None:
    """One file where it fits; else the weights go beside it, under a relative name."""
    tensors = [value.const_value for value in model.graph.initializers.values()]
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > _INLINE_BYTES:
        save_apart(model, path)
    else:
        ir.save(model, path)


def save_apart(model: ir.Model, path: Path) -> None:
    ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=1024)


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, path.with_name(f"{path.name}.data")) if file.exists())


def store(value: object, file: Path) -> None:
    """Put something aside until later in this run."""
    with file.open("wb") as stream:
        pickle.dump(value, stream, pickle.HIGHEST_PROTOCOL)  # which makes no copy of an array


def stored(file: Path) -> Any:
    with file.open("rb") as stream:
        return pickle.load(stream)


class Opened(Protocol):
    """A model in some runtime: named arrays in, named arrays out."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    def __call__(self, batch: Batch) -> Batch: ...


@dataclass
class Scratch:
    """A folder for short-lived files. A target with another runtime overrides `open_file`."""

    folder: Path
    threads: int

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def path(self, name: str) -> Path:
        return self.new_folder() / name

    def open(self, model: ir.Model) -> Opened:
        path = self.path("model.onnx")
        save_apart(model, path)  # through protobuf, there would be two more copies of the weights
        try:
            return self.open_file(path)
        finally:
            shutil.rmtree(path.parent, ignore_errors=True)

    def open_file(self, path: Path) -> Opened:
        return OrtRunner(path, threads=self.threads)


@dataclass
class Stopwatch:
    scratch: Scratch
    sample: Batch

    def seconds(self, models: Iterable[ir.Model]) -> np.ndarray:
        """What a call of each model takes."""
        return undisturbed([partial(self.scratch.open(model), self.sample) for model in models], seconds=0.5)

    def speedup(self, baseline: ir.Model, other: ir.Model) -> float:
        return clear_ratio(*self.seconds([baseline, other]))

    def slowdown(self, baseline: ir.Model, other: ir.Model) -> float:
        """Exactly 1 unless `other` is clearly the slower in each of several timings."""
        calls, least = [partial(self.scratch.open(x), self.sample) for x in (baseline, other)], math.inf
        for _ in range(_TIMINGS):
            if (least := min(least, 1 / clear_ratio(*undisturbed(calls, seconds=0.3)))) < _CLEARLY_SLOWER:
                return 1.0
        return least


def clear_ratio(baseline: float, other: float) -> float:
    """How many times faster `other` is; exactly 1 if timing cannot tell the two apart."""
    return baseline / other if abs(baseline - other) > max(_CLEAR_SHARE * other, _CLEAR_SECONDS) else 1.0
