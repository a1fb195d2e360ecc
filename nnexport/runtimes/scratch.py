"""Write ONNX models, and open and time the short-lived ones that calibration, search and drift try out."""

import ctypes
import math
import platform
import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.timing import interleaved, ratio
from nnexport.tensors import Batch

_INLINE_BYTES = 1800 << 20  # protobuf stops at 2 GiB
CLEAR_SECONDS = 2e-6  # a smaller difference is taken for noise
_BEYOND_NOISE = 1.5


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


def _release_freed_memory() -> None:
    """glibc keeps what the last stage freed for small blocks, so a session's large ones would come on top."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@dataclass
class Scratch:
    folder: Path
    threads: int
    too_noisy: bool = False  # a timing in this run could not be used

    def path(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder), name)

    def open(self, model: ir.Model) -> OrtRunner:
        path = self.path("model.onnx")
        save_apart(model, path)  # through protobuf, there would be two more copies of the weights
        _release_freed_memory()
        try:
            return OrtRunner(path, threads=self.threads)
        finally:
            shutil.rmtree(path.parent, ignore_errors=True)


@dataclass
class Stopwatch:
    scratch: Scratch
    sample: Batch

    def speedup(self, baseline: ir.Model, other: ir.Model) -> float | None:
        """How many times faster `other` is; exactly 1 unless nearly every round agrees on the winner.

        None if noise could hide the difference. The caller then decides as it would without timing.
        """
        runs = {"a": self.scratch.open(baseline), "b": self.scratch.open(other)}
        calls = {name: partial(run, self.sample) for name, run in runs.items()}
        times = interleaved(calls, seconds=0.5, min_rounds=10)
        speedup, wins = ratio(times["a"], times["b"]), float(np.mean(times["b"] < times["a"]))
        if times.noisy and (max(wins, 1 - wins) < 0.8 or abs(math.log(speedup)) < math.log(_BEYOND_NOISE)):
            self.scratch.too_noisy = True
            return None
        apart = abs(float(np.median(times["a"] - times["b"]))) > CLEAR_SECONDS
        return speedup if apart and max(wins, 1 - wins) >= 0.8 and abs(math.log(speedup)) > 0.03 else 1.0
