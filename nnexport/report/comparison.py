"""The table of `nnexport bench A B C`."""

import math
from collections.abc import Callable, Iterator
from itertools import product

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nnexport import formatting
from nnexport.formatting import duration, figure, file_size, plain
from nnexport.report import wording
from nnexport.results.records import BenchedModel, Benchmark, Timing

_UNLIMITED = 10_000  # columns, in which to measure the table


def print_comparison(console: Console, benchmark: Benchmark) -> None:
    providers = list(dict.fromkeys(row.provider for row in benchmark.models))
    title = f"{formatting.count(len(benchmark.models), 'model')} on {' and '.join(providers)}"
    if len(threads := {x.threads for x in benchmark.timings}) == 1:
        title += f", {formatting.count(min(threads), 'thread')}"
    console.print(plain(f"{title} ({benchmark.machine.cpu})", "bold"))
    source = "synthetic inputs" if benchmark.synthetic else "your data"
    console.print(plain(f"{source}, the first shaped {wording.shapes(benchmark.timings[0].shapes)}", "dim"))
    names = [row.model for row in benchmark.models]
    numbers = [f"[{n}]" for n in range(1, len(names) + 1)]
    for labels, gap in product((names, numbers), (2, 1)):
        table = _table(benchmark, labels, gap)
        width = console.measure(table, options=console.options.update_width(_UNLIMITED)).maximum
        if width <= console.width:
            break
    for number, name in zip(numbers, names, strict=True) if labels is numbers else ():
        console.print(plain(f"{number} {name}"), soft_wrap=True)
    # A figure is never cut to make the table fit.
    for segments in console.render_lines(table, console.options.update_width(width), pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)
    for text in _legend(benchmark):
        console.print(plain(text, "dim"))
    for heading, style, texts in (("Warning", "yellow", benchmark.warnings), ("Note", "", benchmark.notes)):
        for text in texts:
            console.print(Text.assemble((f"{heading}: ", f"bold {style}"), plain(text)))


def _table(benchmark: Benchmark, labels: list[str], gap: int) -> Table:
    rows, columns = benchmark.models, _columns(benchmark)
    table = Table("", box=None, pad_edge=False, padding=(0, 0, 0, gap))
    for heading in columns:
        table.add_column(heading, justify="right")
    for timings in zip(*(row.timings for row in rows), strict=True):
        for label, row, timing in zip(labels, rows, timings, strict=True):
            name = plain(label, "red" if row.ok is False else "")
            table.add_row(name, *(plain(cell(row, timing)) for cell in columns.values()))
    return table


def _columns(benchmark: Benchmark) -> dict[str, Callable[[BenchedModel, Timing], str]]:
    """Those that say something of these models."""
    rows, generates = benchmark.models, _generates(benchmark)
    columns: dict[str, Callable[[BenchedModel, Timing], str]] = {}
    if len({row.provider for row in rows}) > 1:
        columns["runs on"] = lambda row, _: row.provider
    columns["batch"] = lambda _, x: str(x.batch)
    if len({x.threads for x in benchmark.timings}) > 1:
        columns["threads"] = lambda _, x: str(x.threads)
    if generates:
        columns["first\ntoken"] = lambda _, x: _known(duration, x.first_token_ms)
    columns["p50\nstep" if generates else "p50"] = lambda _, x: duration(x.p50_ms)
    columns["tokens\n/s" if generates else "samples\n/s"] = lambda _, x: formatting.rate(x.samples_per_second)
    if rows[1:]:
        columns["speed"] = lambda _, x: _known("{:.2f}x".format, x.speedup)
    columns["size"] = lambda row, _: file_size(row.size_bytes)
    columns["peak\nmemory"] = lambda _, x: _known(file_size, x.peak_memory_bytes)
    columns["first\nanswer"] = lambda _, x: _known(duration, x.first_answer_ms)
    if any(row.ok is not None for row in rows):
        columns["drift"] = lambda row, _: _known(figure, row.drift)
        columns["agreement"] = lambda row, _: _agreement(row, named=len(_measures(benchmark)) > 1)
    return columns


def _known(show: Callable[[float], str], value: float | None) -> str:
    return "-" if value is None else show(value)


def _generates(benchmark: Benchmark) -> bool:
    return benchmark.timings[0].first_token_ms is not None


def _agreement(row: BenchedModel, named: bool) -> str:
    task = f" {row.agreement_measure.partition(':')[0]}" if named and row.agreement_measure else ""
    return _known(formatting.share, row.agreement) + task


def _measures(benchmark: Benchmark) -> list[str]:
    return list(dict.fromkeys(filter(None, (row.agreement_measure for row in benchmark.models))))


def _legend(benchmark: Benchmark) -> Iterator[str]:
    yield "Peak memory and the first answer are those of a fresh process, Python included."
    if any(row.ok is not None for row in benchmark.models):
        measures = "; ".join(_measures(benchmark)).replace("_", " ")
        agreement = f" and agreement ({measures}) are" if measures else " is"
        yield f"Drift (a whole output's error){agreement} from each result's report."
    for row in benchmark.models:
        if row.difference is not None:
            amount = f"by {figure(row.difference)}" if math.isfinite(row.difference) else "altogether"
            subject = f"{row.model} has no report. On these inputs, it"
            subject = subject if row.ok is None else f"On these inputs, {row.model}"
            yield f"{subject} differs from {benchmark.reference} {amount}."
