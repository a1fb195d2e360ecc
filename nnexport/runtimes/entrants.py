"""What `bench` times: a result folder in its own runtime, or a plain ONNX file in ONNX Runtime."""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from nnexport.errors import InputError, first_line
from nnexport.paths import checked_path
from nnexport.results.folder import ENCODER_FILE, ENGINE_FILE, MODEL_FILE, read_report
from nnexport.results.records import Report
from nnexport.runtimes.checks import Runtime, failures_explained, run_checked
from nnexport.runtimes.decoder import LOGITS, Decoder
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.session import open_runner
from nnexport.runtimes.timing import Timed
from nnexport.tensors import Batch

_RUNTIMES = {"openvino": "OpenVINO", "tensorrt": "a TensorRT engine"}
# The protobuf entry that names a tensor's file. An install for serving has no `onnx` to parse it with.
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


@dataclass
class Entrant:
    """A model that is open. A plain file has no `report`."""

    path: Path
    report: Report | None
    runner: Runtime
    provider: str

    def __str__(self) -> str:
        return str(self.path)

    @property
    def decoder(self) -> Decoder | None:
        return self.runner if isinstance(self.runner, Decoder) else None

    def answer(self, batch: Batch) -> Batch:
        """A call that fails with a clear message. A decoder's answer is its scores for the first token."""
        if not self.decoder:
            return run_checked(self.runner, batch)
        tokens = batch[self.decoder.names.tokens]
        with failures_explained(batch):
            return {LOGITS: self.decoder.start(batch, len(tokens), tokens.shape[1]).feed(tokens)}

    def timed(self, batch: Batch) -> Timed:
        """The runtime alone, without the checks of a `Session`. For a decoder, one step after the prompt."""
        if not self.decoder:
            return partial(self.runner, batch)
        tokens = batch[self.decoder.names.tokens]
        decoding = self.decoder.start(batch, len(tokens), tokens.shape[1] + 1)
        decoding.feed(tokens)

        def step() -> None:
            decoding.feed(tokens[:, -1:])
            decoding.rewind(1)  # so that every step reads a cache of the same length

        return step

    def size(self) -> int:
        """The bytes of the files that its runtime reads."""
        if not self.report:
            return _with_weights(self.path)
        if self.provider == _RUNTIMES["tensorrt"] and (self.path / ENGINE_FILE).is_file():
            return (self.path / ENGINE_FILE).stat().st_size
        files = (self.path / name for name in (MODEL_FILE, ENCODER_FILE))
        return sum(_with_weights(file) for file in files if file.is_file())


def is_onnx_file(path: Path) -> bool:
    return checked_path("the model", path).suffix.lower() == ".onnx" and not path.is_dir()


def open_entrant(path: Path, *, threads: int, provider: str | None) -> Entrant:
    if is_onnx_file(path):
        return Entrant(path, None, _open_file(path, threads, provider or "cpu"), provider or "cpu")
    report = read_report(path)
    runner = open_runner(path, report, threads=threads, provider=provider)
    own = "cpu" if isinstance(runner, OrtRunner | Decoder) else _RUNTIMES.get(report.settings.target, "")
    return Entrant(path, report, runner, provider or own)


@contextmanager
def naming(entrant: Entrant) -> Iterator[None]:
    """Among several models, a message has to say which one it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{entrant}: {error}") from error


def _open_file(file: Path, threads: int, provider: str) -> OrtRunner:
    if not file.is_file():
        raise InputError(f"There is no regular file {file}. Check the path.")
    try:
        runner = OrtRunner(file, threads=threads, provider=provider, alone=True)
    except InputError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise InputError(
            f"ONNX Runtime cannot load {file}: {first_line(error).rstrip('.')}. Check that it is complete, "
            "with any file of weights beside it."
        ) from error
    for spec in runner.inputs:
        if spec.dtype not in np.sctypeDict or np.dtype(spec.dtype).kind not in "biuf":
            raise InputError(f"{file} takes {spec}, and `bench` can give it only arrays of numbers.")
    return runner


def _with_weights(file: Path) -> int:
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        names = {content[x.end() : x.end() + _varint(x[1])] for x in _LOCATION.finditer(content)}
    files = {file, *(file.parent / name.decode(errors="replace") for name in names)}
    return sum(each.stat().st_size for each in files if each.is_file())


def _varint(data: bytes) -> int:
    return sum((byte & 0x7F) << (7 * n) for n, byte in enumerate(data))
