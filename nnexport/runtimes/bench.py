"""`nnexport bench`: latency percentiles and throughput over batch sizes and threads."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from nnexport.errors import InputError
from nnexport.formatting import count
from nnexport.loading.data.specs import fits
from nnexport.loading.raw.columns import Columns
from nnexport.loading.raw.preparing import find_preparer
from nnexport.progress import Progress, announce, announcing_to
from nnexport.results.folder import read_report
from nnexport.results.machine import describe_machine
from nnexport.results.records import Benchmark, Report, Timing
from nnexport.runtimes.checks import Runtime, run_checked
from nnexport.runtimes.inference import batch_size, batches_to_run
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.session import Session, open_runner, refuse_decoder
from nnexport.runtimes.timing import checked_threads, default_threads, latencies
from nnexport.tensors import BATCH, Batch, TensorSpec

_RUNTIMES = {"openvino": "OpenVINO", "tensorrt": "a TensorRT engine"}
_DEFAULT_BATCHES = (1, 8)
_DEFAULT_LENGTH = 32  # of a dynamic axis of which the report has no example
_MAX_INPUT_BYTES = 4 << 30


def bench(
    folder: Path,
    *,
    batches: Sequence[int] = (),
    threads: Sequence[int] = (),
    data: Path | None = None,
    seconds: float = 1.0,
    provider: str | None = None,
    progress: Progress | None = None,
) -> Benchmark:
    """Time each combination for `seconds`. The runtime is timed alone, without the checks of a `Session`."""
    report = read_report(folder)
    refuse_decoder(folder, report)
    timings = []
    with announcing_to(progress):
        for thread_count in dict.fromkeys(map(checked_threads, threads)) or [default_threads()]:
            runner = open_runner(folder, report, threads=thread_count, provider=provider)
            session = Session(runner, report, folder)
            example = _first_batch(data, session, folder) if data else _synthetic(runner.inputs, report)
            for size in _batch_sizes(batches, example, runner.inputs, report):
                batch = _resized(example, runner.inputs, size)
                announce(f"Timing batch {size} on {count(thread_count, 'thread')}")
                run_checked(runner, batch)  # fails with a clear message, unlike the timed calls
                timings.append(_time(runner, batch, thread_count, seconds))
    return Benchmark(
        model=str(folder),
        provider=provider or ("cpu" if isinstance(runner, OrtRunner) else _RUNTIMES[report.settings.target]),
        synthetic=data is None,
        machine=describe_machine(),
        timings=timings,
    )


def _time(runner: Runtime, batch: Batch, threads: int, seconds: float) -> Timing:
    times_ms = 1000 * latencies(partial(runner, batch), seconds=seconds)
    p50, p90, p99 = np.percentile(times_ms, [50, 90, 99])
    size = batch_size(batch, runner.inputs)
    return Timing(
        batch=size,
        threads=threads,
        shapes={name: list(array.shape) for name, array in batch.items()},
        calls=len(times_ms),
        p50_ms=p50,
        p90_ms=p90,
        p99_ms=p99,
        mean_ms=times_ms.mean(),
        samples_per_second=1000 * size / times_ms.mean(),
    )


def _batch_sizes(asked: Sequence[int], example: Batch, specs: list[TensorSpec], report: Report) -> list[int]:
    if any(BATCH in spec.shape for spec in specs):
        least, _, most = report.ranges.get(BATCH, (1, 1, max(_DEFAULT_BATCHES)))
        return list(dict.fromkeys(asked or [min(max(size, least), most) for size in _DEFAULT_BATCHES]))
    fixed = batch_size(example, specs)
    if any(size != fixed for size in asked):
        raise InputError(f"This model has no dynamic batch axis ({specs[0]}). Leave out --batch.")
    return [fixed]


def _first_batch(data: Path, session: Session, folder: Path) -> Batch:
    preparer = find_preparer(data, None, lambda: folder, Columns(stored=session.report.settings))
    for batch in batches_to_run(session, data, preparer):
        return batch
    raise InputError(f"{data} holds no samples.")


def _synthetic(specs: list[TensorSpec], report: Report) -> Batch:
    """Ones are valid as indices, lengths and masks alike; positive floats survive a root or a logarithm."""
    timed = report.speed.shapes if report.speed else {}
    usual = {axis: size for axis, (_, size, _) in report.ranges.items()} | {BATCH: 1}
    random = np.random.default_rng(0)
    batch = {}
    for spec in specs:
        default = [usual.get(a, _DEFAULT_LENGTH) if isinstance(a, str) else a for a in spec.shape]
        shape = timed.get(spec.name, default)
        if not fits(shape, spec) or min(shape, default=1) < 1:  # the report is not this file's
            shape = default
        values = random.uniform(0.1, 1, shape) if np.dtype(spec.dtype).kind == "f" else np.ones(shape)
        batch[spec.name] = values.astype(spec.dtype)
    return batch


def _resized(batch: Batch, specs: list[TensorSpec], size: int) -> Batch:
    """The first `size` samples, repeated if there are fewer."""
    axes = {spec.name: spec.shape.index(BATCH) for spec in specs if BATCH in spec.shape}
    sample_bytes = sum(batch[name].nbytes // batch[name].shape[axis] for name, axis in axes.items())
    if size * sample_bytes > _MAX_INPUT_BYTES:
        raise InputError(
            f"--batch {size} is too large: its inputs alone would take over {_MAX_INPUT_BYTES >> 30} GiB."
        )
    return batch | {
        name: batch[name].take(np.arange(size) % batch[name].shape[axis], axis) for name, axis in axes.items()
    }
