"""`nnexport bench DIR`: latency percentiles and throughput over batch sizes and threads."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnexport.formatting import count
from nnexport.progress import Progress, announce, announcing_to
from nnexport.results.folder import read_report
from nnexport.results.machine import describe_machine
from nnexport.results.records import Benchmark, Timing
from nnexport.runtimes.entrants import open_entrant
from nnexport.runtimes.session import refuse_decoder
from nnexport.runtimes.shared_inputs import SharedInputs
from nnexport.runtimes.timing import checked_threads, default_threads, latencies
from nnexport.tensors import Batch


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
    refuse_decoder(folder, read_report(folder))
    timings = []
    with announcing_to(progress):
        for thread_count in thread_counts(threads):
            result = open_entrant(folder, threads=thread_count, provider=provider)
            inputs = SharedInputs([result], data)
            for size in inputs.batch_sizes(batches):
                (batch,) = inputs.batches(size)
                announce(f"Timing batch {size} on {count(thread_count, 'thread')}")
                result.answer(batch)  # fails with a clear message, unlike the timed calls
                times = latencies(result.timed(batch), seconds=seconds)
                timings.append(timing_of(times, batch, size, thread_count))
    return Benchmark(
        model=str(folder),
        provider=result.provider,
        synthetic=data is None,
        machine=describe_machine(),
        timings=timings,
    )


def thread_counts(asked: Sequence[int]) -> list[int]:
    return list(dict.fromkeys(map(checked_threads, asked))) or [default_threads()]


def timing_of(seconds: np.ndarray, batch: Batch, size: int, threads: int) -> Timing:
    """`seconds` are those of each call."""
    times_ms = 1000 * seconds
    p50, p90, p99 = np.percentile(times_ms, [50, 90, 99])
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
