"""Speed and size of the result against the stock fp32 export."""

from functools import partial
from pathlib import Path
from typing import Any

from nnexport.export.exporter import export_stock
from nnexport.job import Job
from nnexport.report.records import Report, Size, Speed
from nnexport.rewrite import Rewritten
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.scratch import save, size_on_disk
from nnexport.runtimes.timing import interleaved, ratio
from nnexport.targets import cpu
from nnexport.targets.plan import Plan
from nnexport.tensors import Batch, resized

_NO_GAIN, _LOSS = 1.05, 0.95
_TIMING: dict[str, Any] = {"seconds": 1, "min_rounds": 15}


def compare_with_stock(job: Job, rewritten: Rewritten, result: Path, report: Report, *, timed: bool) -> None:
    """Fill in the report's `size` and, if `timed`, its `speed`; and say so if the result is no faster."""
    sample = next(iter(job.split.held_out.first(1)))
    stock = job.scratch.path("stock.onnx")
    try:
        save(export_stock(rewritten.program, rewritten.graph), stock)
        baseline = OrtRunner(stock, threads=job.settings.threads)
        sample = _fitted(sample, baseline, job, report)
        baseline(sample)
    except OSError:
        raise
    except Exception:  # we handle some models that the stock exporter, or ONNX Runtime on its file, does not
        report.notes.append("The stock exporter fails on this model, so the baseline is our own fp32 export.")
        save(cpu.lower(job.exported, Plan(), using=()), stock)
        baseline = OrtRunner(stock, threads=job.settings.threads)
    report.size = Size(fp32_bytes=size_on_disk(stock), result_bytes=size_on_disk(result))
    if not timed:
        return
    runs = {"fp32": baseline, "result": OrtRunner(result, threads=job.settings.threads)}
    times = interleaved({name: partial(run, sample) for name, run in runs.items()}, **_TIMING)
    fp32_ms, result_ms = (1000 * float(sorted(found)[len(found) // 2]) for found in times.values())
    shapes = {name: list(x.shape) for name, x in sample.items()}
    report.speed = Speed(fp32_ms=fp32_ms, result_ms=result_ms, speedup=ratio(*times.values()), shapes=shapes)
    report.warnings += _verdict(report.speed, report)


def _fitted(sample: Batch, baseline: OrtRunner, job: Job, report: Report) -> Batch:
    """The stock export of a loop is unrolled, and takes only the few steps that it was captured with."""
    fixed = [
        size
        for spec in baseline.inputs
        for size, own in zip(spec.shape, sample[spec.name].shape, strict=True)
        if isinstance(size, int) and size != own
    ]
    if not fixed:
        return sample
    report.notes.append(
        f"Speed was compared at length {fixed[0]}, because the stock export unrolls the loop."
    )
    for name, example in job.graph.example.items():  # a mask is cut too, though the export leaves it dynamic
        for axis, size in enumerate(example.shape):
            if axis != job.split.held_out.samples.batch_axes.get(name):
                sample = resized(sample, [(name, axis)], size)
    return sample


def _verdict(speed: Speed, report: Report) -> list[str]:
    if speed.speedup < _LOSS:
        return [f"The result is slower than the stock fp32 export on this CPU ({speed.speedup:.2f}x)."]
    if report.precision == "fp16" and speed.speedup < _NO_GAIN:
        return ["fp16 is no faster than fp32 on this CPU; the gain is in size alone."]
    if report.settings.precision != "int8" or "quantize" in report.settings.skip:
        return []
    if report.precision == "fp32":
        return ["int8 gains nothing for this model here, so the result is fp32. The layers give the reasons."]
    if speed.speedup < _NO_GAIN:
        return ["int8 is no faster than fp32 for this model on this CPU; the gain is in size alone."]
    return []
