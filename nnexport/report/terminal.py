"""The summary that ends a run, on one screen however many layers there are, and the table of `bench`.

Everything is printed as `Text`, never as markup, because names come from the user's model.
"""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from nnexport import formatting
from nnexport.formatting import plain
from nnexport.report import wording
from nnexport.report.advice import worst_layers
from nnexport.results.folder import ENGINE_FILE, MODEL_FILE, PAGE_FILE
from nnexport.results.records import Benchmark, Report
from nnexport.verdict import rule

_SCREEN_LINES = 23  # and one for the prompt
_GUTTER = len("Problem ")
_LISTED = 3  # inputs, outputs or problems that get a line each
_CALLS_FOR_P99 = 100

Section = tuple[str, str, Sequence[RenderableType]]  # heading, its style, rows


def print_summary(console: Console, report: Report, path: str | Path | None = None) -> None:
    """`path` is the folder that the report was written to, if any."""
    footer = list(_footer(report, path))
    for layer_count in (5, 4, 3, 2):  # warnings and reasons are never cut, so the list of layers gives way
        body = _grid(_sections(report, layer_count, console.width - _GUTTER))
        lines = console.render_lines(body, pad=False)
        if 1 + len(lines) + sum(-(-line.cell_len // console.width) for line in footer) <= _SCREEN_LINES:
            break
    console.print(_verdict(report))
    for segments in lines:
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)
    for line in footer:
        console.print(line, soft_wrap=True)  # flags and paths are copied, so no newline goes inside them


def print_benchmark(console: Console, benchmark: Benchmark) -> None:
    console.print(plain(f"{benchmark.model} on {benchmark.provider} ({benchmark.machine.cpu})", "bold"))
    source = "synthetic inputs" if benchmark.synthetic else "your data"
    console.print(plain(f"{source}, the first shaped {wording.shapes(benchmark.timings[0].shapes)}", "dim"))
    table = Table(box=None, pad_edge=False)
    for heading in ("batch", "threads", "p50", "p90", "p99", "samples/s", "calls"):
        table.add_column(heading, justify="right")
    for timing in benchmark.timings:
        percentiles = map(formatting.duration, (timing.p50_ms, timing.p90_ms, timing.p99_ms))
        rate = formatting.rate(timing.samples_per_second)
        table.add_row(str(timing.batch), str(timing.threads), *percentiles, rate, f"{timing.calls:,}")
    console.print(table)
    if any(timing.calls < _CALLS_FOR_P99 for timing in benchmark.timings):
        console.print(plain(f"With under {_CALLS_FOR_P99} calls, p99 is rough. Raise --seconds.", "dim"))


def _line(text: str, style: str = "") -> Text:
    """Even a newline in a name stays visible. What is too long is wrapped."""
    return Text(formatting.visible(text), style=style)


def _verdict(report: Report) -> Text:
    word = wording.verdict(report)
    style = "bold " + {"OK": "green", "FAILED": "red"}.get(word, "yellow")
    name = plain(_tail(Path(report.model).name or report.model, 28), "bold")
    line = Text.assemble((f"{word} ".ljust(_GUTTER), style), name)
    line.append(f": {report.precision} for {report.settings.target}")
    if report.needs and report.gpu is None:
        line.append(f", ONNX Runtime {report.needs.onnxruntime} or later")
    if labels := wording.labels(report):
        line.append(f" ({', '.join(labels)})", "yellow")
    return line


def _grid(sections: Sequence[Section]) -> Table:
    grid = Table.grid(Column(width=_GUTTER), Column(ratio=1, overflow="fold"), expand=True)
    for heading, style, rows in sections:
        for index, row in enumerate(rows):
            grid.add_row(Text("" if index else heading, style=f"bold {style}"), row)
    return grid


def _sections(report: Report, layer_count: int, width: int) -> list[Section]:
    answers = wording.answers(report) + [wording.agreement(report, x) for x in wording.agreements(report)]
    return [
        ("Answers", "", [*map(plain, answers), *(plain(text, "dim") for text in wording.no_task(report))]),
        ("Problem", "red", _capped([plain(text) for text in report.problems], "problem")),
        ("Doubt", "yellow", _capped([plain(text) for text in report.doubts], "doubt")),
        ("Task", "", _task(report)),
        ("Speed", "", [*_speed(report), *(plain(text, "dim") for text in wording.float_branch(report))]),
        ("Faster", "cyan", [plain(text) for text in wording.faster(report)]),
        ("Decode", "", [plain(text) for text in wording.generation(report)]),
        ("Size", "", _size(report)),
        ("Inputs", "", _inputs(report)),
        ("Engine", "", [plain(text) for text in (wording.engine(report), wording.profile(report)) if text]),
        ("Drift", "", _drift(report)),
        ("Layers", "", _layers(report, layer_count, width)),
        ("Passes", "", _passes(report)),
        ("Cache", "", [plain(text) for text in wording.reused(report)]),
        *(("Warning", "yellow", [plain(text)]) for text in report.warnings),
        *(("Note", "", [plain(text)]) for text in report.notes),
    ]


def _capped(rows: list[Text], noun: str) -> list[Text]:
    if len(rows) <= _LISTED + 1:
        return rows
    return [*rows[:_LISTED], Text(f"and {formatting.count(len(rows) - _LISTED, f'more {noun}')}", "dim")]


def _task(report: Report) -> list[Text]:
    if (score := report.task) is None:
        return []
    basis = f" on {formatting.count(score.samples, 'held-out sample')}"
    return [
        plain(rule.task_change(score)).append(basis, "dim"),
        plain(wording.task_evidence(score), "dim"),
    ]


def _speed(report: Report) -> list[Text]:
    arithmetic = [plain(text) for text in wording.arithmetic(report)]
    if (speed := report.speed) is None:
        return [Text("not measured", "dim")] * bool(report.gpu) + arithmetic
    line = _line(wording.speed_headline(report, speed))
    line.stylize("green" if speed.speedup >= 1 else "yellow")
    line.append(f": fp32 {formatting.duration(speed.fp32_ms)} -> {formatting.duration(speed.result_ms)}")
    line.append(formatting.visible(f", {wording.speed_setting(report, speed)}"), "dim")
    return [line, *(plain(text, "dim") for text in wording.speed_spread(speed)), *arithmetic]


def _size(report: Report) -> list[Text]:
    if (size := report.size) is None:
        return []
    before, after = formatting.file_size(size.fp32_bytes), formatting.file_size(size.result_bytes)
    return [
        Text(f"{wording.size_gain(size)}: fp32 {before} -> {after}"),
        *map(Text, wording.engine_size(report)),
    ]


def _inputs(report: Report) -> list[Text]:
    rows = [
        _line(str(entry.spec)).append_text(_line(f"  {wording.fixed_axes(entry)}", "dim"))
        for entry in report.inputs
    ]
    return _capped(rows, "input") + [plain(text, "yellow") for text in wording.size_range(report)]


def _drift(report: Report) -> list[Text]:
    """For each output the one figure that decides, and for the worst of them where it was found."""
    outputs = wording.worst_outputs(report)
    rows = [
        _line(
            f"{_tail(output.name, 22)}: {wording.of_budget(wording.worst_part(report, output))}",
            "red" if wording.budget_used(report, output) > 1 else "",
        )
        for output in outputs
    ]
    worst, others = rows[:1], _capped(rows, "output")[1:]
    return [*worst, *(_line(wording.basis(report, output), "dim") for output in outputs[:1]), *others]


def _layers(report: Report, layer_count: int, width: int) -> list[Text]:
    worst = [layer for layer in worst_layers(report, layer_count) if layer.local_error != 0]
    if not worst:
        measured = sum(layer.status == "measured" for layer in report.layers)
        if not measured:
            return [Text(f"none of {len(report.layers):,} could be measured")]
        return [Text(f"{measured:,} of {len(report.layers):,} measured; none adds any error")]
    absorbed = wording.absorbed_layers(report)
    room = max(width - 27, 12)
    titles = [_tail(wording.title(layer, absorbed.get(layer.label, [])), room) for layer in worst]
    heading = f"the worst of {len(report.layers):,}"
    if unmeasured := sum(layer.status == "unmeasured" for layer in report.layers):
        heading += f" ({unmeasured:,} unmeasured)"
    room = min(room, max(len(text) for text in (heading, *titles)))

    def row(name: str, precision: str, local: str, total: str, style: str = "") -> Text:
        line = _line(name, style)
        line.truncate(room, overflow="ellipsis", pad=True)
        return line.append(f"  {precision:4} {local:>8} {total:>11}")

    return [row(heading, "", "adds", "accumulated", "dim")] + [
        row(text, layer.precision, formatting.figure(layer.local_error), formatting.figure(layer.error))
        for text, layer in zip(titles, worst, strict=True)
    ]


def _passes(report: Report) -> list[Text]:
    rows = []
    for name, tally in wording.pass_tallies(report).items():
        line = _line(f"{name}: {tally}")
        for reason, _ in tally.refusals.most_common(1):
            line.append_text(_line(f" ({'e.g. ' if len(tally.refusals) > 1 else ''}{reason})", "dim"))
        rows.append(line)
    return rows


def _footer(report: Report, path: str | Path | None) -> Iterator[Text]:
    faster = wording.faster_change(report)
    said = faster and (wording.suggestion(faster), faster.flags)  # in the line "Faster"
    urgent = [*report.advice[:1], *(x for x in report.advice[1:] if x.text in wording.few_samples(report))]
    for advice in (x for x in urgent if (x.text, x.flags) != said):
        yield Text.assemble(("Next".ljust(_GUTTER), "bold"), plain(advice.text))
        if advice.flags:
            yield Text(" " * _GUTTER + formatting.visible(wording.arguments(report, advice.flags)), "cyan")
    if wording.verdict(report) == "SIMULATED":
        yield Text.assemble(("Check".ljust(_GUTTER), "bold"), "No engine ran. On the GPU that will serve it:")
        yield Text(" " * _GUTTER + formatting.visible(wording.gpu_check(report, path)), "cyan")
    if report.gpu and report.gpu.trtexec and path is not None and Path(path, MODEL_FILE).exists():
        line = formatting.visible(_from_outside(report.gpu.trtexec, path))
        yield Text.assemble(("Build".ljust(_GUTTER), "bold"), (line, "cyan"))
    if path is not None:
        yield Text.assemble(("Report".ljust(_GUTTER), "bold"), plain(str(Path(path, PAGE_FILE))))


def _from_outside(command: str, folder: str | Path) -> str:
    """A command that is stored to run inside the result folder, with the folder's path before its files."""
    flags = (word.partition("=") for word in shlex.split(command))
    files = (MODEL_FILE, ENGINE_FILE)
    return shlex.join(f"{flag}{sign}{Path(folder, x) if x in files else x}" for flag, sign, x in flags)


def _tail(name: str, room: int) -> str:
    """A long module path is cut at the front, since its end is what tells it from its neighbours."""
    name = formatting.visible(name)
    return name if len(name) <= room else "..." + name[3 - room :]
