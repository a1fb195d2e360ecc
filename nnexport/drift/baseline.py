"""Speed and size of the result against the stock fp32 export."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnexport.cache import Cache
from nnexport.export import standard
from nnexport.export.exporter import Exported, export_stock
from nnexport.graph.graph import Graph
from nnexport.loading.data.split import Split
from nnexport.progress import announce
from nnexport.results.records import Precision, Size, Speed
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.scratch import Opened, Scratch, save_apart, size_on_disk
from nnexport.runtimes.timing import interleaved
from nnexport.tensors import Batch, resized

_FILES = ("stock.onnx", "stock.onnx.data")
_NO_GAIN, _LOSS = 1.05, 0.95
_TIMING: dict[str, Any] = {"seconds": 1, "min_rounds": 10}


class Comparison(NamedTuple):
    size: Size | None
    speed: Speed | None
    notes: list[str]

    def warnings(self, wanted: Precision, reached: Precision) -> Iterator[str]:
        """Says so if the result is no faster. The summary gives the cause beside the speed."""
        if self.speed is None:
            return
        if (speedup := self.speed.speedup) < _LOSS:
            yield f"The result is slower than the stock fp32 export, by {1 / speedup:.2f}x."
        elif reached == "fp16" and speedup < _NO_GAIN:
            yield "fp16 is no faster than fp32 on this CPU; the gain is in size alone."
        elif wanted in ("int4", "int8") and speedup < _NO_GAIN:
            size = "" if reached == "fp32" else "; any gain is in size alone"
            yield f"The result is no faster than the stock fp32 export{size}."


def compare_with_stock(
    result: Path,
    graph: Graph,
    exported: Exported,
    split: Split,
    scratch: Scratch,
    cache: Cache,
    *,
    timed: bool,
) -> Comparison:
    """The baseline has the timed sizes fixed, as by default, so it pays for none of our dynamic axes."""
    announce("Comparing with the stock fp32 export")
    sample, stock, notes = split.served, scratch.path(_FILES[0]), []
    if longer := [
        (name, n)
        for name, n in graph.rolled
        if (name, n) not in split.ranges and sample[name].shape[n] > graph.example[name].shape[n]
    ]:
        for name, n in longer:
            sample = resized(sample, [(name, n)], length := graph.example[name].shape[n])
        notes.append(f"Speed was compared at length {length}, because the stock export unrolls the loop.")
    run = scratch.open_file(result) if timed else None  # first, since expanding its weights takes memory
    try:
        cache.at(sample, stage="stock export").kept_files(
            stock.parent, _FILES, lambda: save_apart(export_stock(graph, sample), stock)
        )
        baseline = OrtRunner(stock, threads=scratch.threads)
        baseline(sample)
    except OSError:
        raise
    except Exception:  # we handle some models that the stock exporter, or ONNX Runtime on its file, does not
        notes.append("The stock exporter fails on this model, so the baseline is our own fp32 export.")
        save_apart(standard.lowered(exported.model), stock)
        baseline = OrtRunner(stock, threads=scratch.threads)
    size = Size(fp32_bytes=size_on_disk(stock), result_bytes=size_on_disk(result))
    return Comparison(size, _speed(baseline, run, sample) if run else None, notes)


def _speed(baseline: OrtRunner, result: Opened, sample: Batch) -> Speed:
    times = interleaved({"fp32": partial(baseline, sample), "result": partial(result, sample)}, **_TIMING)
    fp32_ms, result_ms = (1000 * float(np.median(found)) for found in times.values())
    speedup, (low, high) = fp32_ms / result_ms, np.quantile(times["fp32"] / times["result"], [0.1, 0.9])
    return Speed(
        fp32_ms=fp32_ms,
        result_ms=result_ms,
        speedup=speedup,
        low=min(low, speedup),
        high=max(high, speedup),
        noisy=times.noisy,
        shapes={name: list(x.shape) for name, x in sample.items()},
    )
