"""The table of `nnexport bench`."""

from rich.console import Console
from rich.table import Table

from nnexport import formatting
from nnexport.formatting import plain
from nnexport.report import wording
from nnexport.results.records import Benchmark

_CALLS_FOR_P99 = 100


def print_benchmark(console: Console, benchmark: Benchmark) -> None:
    console.print(plain(f"{benchmark.model} on {benchmark.provider} ({benchmark.machine.cpu})", "bold"))
    source = "synthetic inputs" if benchmark.synthetic else "your data"
    console.print(plain(f"{source}, the first shaped {wording.shapes(benchmark.timings[0].shapes)}", "dim"))
    table = Table(box=None, pad_edge=False)
    for heading in ("batch", "threads", "p50", "p90", "p99", "samples/s", "calls"):
        table.add_column(heading, justify="right")
    for timing in benchmark.timings:
        percentiles = map(formatting.duration, (timing.p50_ms, timing.p90_ms, timing.p99_ms))
        rate = f"{timing.samples_per_second:,.{1 if timing.samples_per_second >= 10 else 3}f}"
        table.add_row(str(timing.batch), str(timing.threads), *percentiles, rate, f"{timing.calls:,}")
    console.print(table)
    if any(timing.calls < _CALLS_FOR_P99 for timing in benchmark.timings):
        console.print(plain(f"With under {_CALLS_FOR_P99} calls, p99 is rough. Raise --seconds.", "dim"))
