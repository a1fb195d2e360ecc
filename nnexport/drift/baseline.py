"""Speed and size of the result against the stock fp32 export."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch.export import ExportedProgram

from nnexport.export import standard
from nnexport.export.exporter import Exported, export_stock
from nnexport.graph.graph import Graph
from nnexport.loading.data.split import Part
from nnexport.report.progress import announce
from nnexport.report.records import Precision, Size, Speed
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.scratch import Scratch, save, size_on_disk
from nnexport.runtimes.timing import interleaved, ratio
from nnexport.tensors import Batch, resized

_NO_GAIN, _LOSS = 1.05, 0.95
_NO_INT8 = "int8 gains nothing for this model here, so the result is fp32. The layers give the reasons."
_TIMING: dict[str, Any] = {"seconds": 1, "min_rounds": 15}


class Comparison(NamedTuple):
    size: Size | None
    speed: Speed | None
    notes: list[str]

    def warnings(self, wanted: Precision, reached: Precision) -> Iterator[str]:
        """Says so if the result is no faster."""
        if self.speed is None:
            return
        if (speedup := self.speed.speedup) < _LOSS:
            yield f"The result is slower than the stock fp32 export on this CPU ({speedup:.2f}x)."
        elif reached == "fp16" and speedup < _NO_GAIN:
            yield "fp16 is no faster than fp32 on this CPU; the gain is in size alone."
        elif wanted in ("int4", "int8") and reached == "fp32":
            yield _NO_INT8
        elif wanted in ("int4", "int8") and speedup < _NO_GAIN:
            yield f"{reached} is no faster than fp32 for this model on this CPU; the gain is in size alone."


def compare_with_stock(
    result: Path,
    program: ExportedProgram,
    graph: Graph,
    exported: Exported,
    samples: Part,
    scratch: Scratch,
    *,
    timed: bool,
) -> Comparison:
    """`program` is the model as it was captured, before any pass."""
    announce("Comparing with the stock fp32 export")
    sample, stock, notes = samples.sample(), scratch.path("stock.onnx"), []
    try:
        save(export_stock(program, graph), stock)
        baseline = OrtRunner(stock, threads=scratch.threads)
        if length := _unrolled_length(baseline, sample):
            notes.append(f"Speed was compared at length {length}, because the stock export unrolls the loop.")
            sample = _cut_like(graph.example, sample, samples.samples.batch_axes)
        baseline(sample)
    except OSError:
        raise
    except Exception:  # we handle some models that the stock exporter, or ONNX Runtime on its file, does not
        notes.append("The stock exporter fails on this model, so the baseline is our own fp32 export.")
        save(standard.lowered(exported.model), stock)
        baseline = OrtRunner(stock, threads=scratch.threads)
    size = Size(fp32_bytes=size_on_disk(stock), result_bytes=size_on_disk(result))
    speed = _speed(baseline, OrtRunner(result, threads=scratch.threads), sample) if timed else None
    return Comparison(size, speed, notes)


def _speed(baseline: OrtRunner, result: OrtRunner, sample: Batch) -> Speed:
    times = interleaved({"fp32": partial(baseline, sample), "result": partial(result, sample)}, **_TIMING)
    fp32_ms, result_ms = (1000 * float(sorted(found)[len(found) // 2]) for found in times.values())
    shapes = {name: list(x.shape) for name, x in sample.items()}
    return Speed(fp32_ms=fp32_ms, result_ms=result_ms, speedup=ratio(*times.values()), shapes=shapes)


def _unrolled_length(baseline: OrtRunner, sample: Batch) -> int | None:
    """The stock export of a loop takes only the few steps that it was captured with."""
    pairs = (pair for x in baseline.inputs for pair in zip(x.shape, sample[x.name].shape, strict=True))
    return next((size for size, own in pairs if isinstance(size, int) and size != own), None)


def _cut_like(example: Batch, sample: Batch, batch_axes: dict[str, int]) -> Batch:
    for name, x in example.items():  # a mask is cut too, though the export leaves it dynamic
        for axis, size in enumerate(x.shape):
            if axis != batch_axes.get(name):
                sample = resized(sample, [(name, axis)], size)
    return sample
