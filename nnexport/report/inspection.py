"""What `nnexport inspect` reports, and its table."""

from collections import defaultdict
from collections.abc import Sequence

from pydantic import Field, computed_field
from rich.console import Console
from rich.table import Column, Table

from nnexport import formatting
from nnexport.formatting import plain
from nnexport.report import wording
from nnexport.results.records import Pass, Record

_NAMED = 6  # layers that a line names; --json has them all


class Cost(Record):
    parameters: int = 0  # a tied one counts for the first layer that holds it
    flops: int = 0
    bytes: int = 0  # read and written

    @computed_field  # type: ignore[prop-decorator]
    @property
    def intensity(self) -> float | None:
        """FLOPs for each byte."""
        return self.flops / self.bytes if self.bytes else None


class LayerCost(Cost):
    """One module's own work over all its calls, without that of the modules that it calls."""

    name: str
    type: str
    calls: int = 0
    inputs: list[list[int]] = Field(default_factory=list)  # the shapes of the first call
    outputs: list[list[int]] = Field(default_factory=list)
    tied_to: list[str] = Field(default_factory=list)


class Inspection(Record):
    model: str
    shapes: dict[str, list[int]]  # the inputs that the counts are for
    layers: list[LayerCost]
    total: Cost
    passes: list[Pass]
    int8_candidates: list[str]
    notes: list[str] = Field(default_factory=list)


def print_inspection(console: Console, inspection: Inspection) -> None:
    console.print(plain(f"{inspection.model} on {wording.shapes(inspection.shapes)}", "bold"))
    console.print(_table(inspection, console.width))
    for layer in inspection.layers:
        if layer.tied_to:
            console.print(
                plain(f"{_listed([layer.name])} is tied to {_listed(layer.tied_to)}: counted once.")
            )
    console.print(plain("\nWhat the passes would do", "bold"))
    alike: dict[tuple[str, bool, str], list[list[str]]] = defaultdict(list)
    for outcome in inspection.passes:
        alike[outcome.name, outcome.applied, outcome.reason].append(outcome.layers)
    for (name, applied, reason), groups in alike.items():
        times = f" {len(groups)} times" if len(groups) > 1 else ""
        verb, style = (f"applies{times}", "green") if applied else (f"refuses{times}", "yellow")
        names = [layer for group in groups for layer in group]
        _print_pass(console, f"{name} {verb}", style, reason, names)
    if not alike:
        console.print(plain("No exact rewrite applies."))
    if names := inspection.int8_candidates:
        reason = f"{formatting.count(len(names), 'layer')}, as far as drift and speed allow"
        _print_pass(console, "quantize tries", "green", reason, names)
    for note in inspection.notes:
        console.print(plain(note, "dim"))


def _print_pass(console: Console, heading: str, style: str, reason: str, names: Sequence[str]) -> None:
    console.print(plain(heading, style) + plain(f": {reason}"))
    console.print(plain(f"  {_listed(names)}", "dim"))


def _table(inspection: Inspection, width: int) -> Table:
    """A narrow terminal gets no input shapes, and only the ends of long names."""
    with_inputs = width >= 130
    room = max(width - (90 if with_inputs else 52), 16)
    words = ["layer", "type", *["input"] * with_inputs, "output"]
    table = Table(
        *(Column(word, overflow="fold") for word in words),
        *(Column(word, justify="right", no_wrap=True) for word in ("params", "FLOPs", "bytes", "FLOP/B")),
        box=None,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    for layer in inspection.layers:
        name = layer.name if len(layer.name) <= room else "…" + layer.name[1 - room :]
        kind = layer.type[: None if with_inputs else 12] + (f" x{layer.calls}" if layer.calls > 1 else "")
        output = _shapes(layer.outputs) if layer.calls else "not called"
        cells = [name or "(model)", kind, *[_shapes(layer.inputs)] * with_inputs, output]
        table.add_row(*(plain(formatting.visible(cell)) for cell in cells), *_figures(layer))
    table.add_row("total", *[""] * (len(words) - 1), *_figures(inspection.total), style="bold")
    return table


def _figures(cost: Cost) -> list[str]:
    intensity = f"{cost.intensity:,.1f}" if cost.intensity else "-"
    return [_rounded(cost.parameters), _rounded(cost.flops), formatting.file_size(cost.bytes), intensity]


def _rounded(number: int) -> str:
    for power, prefix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if number >= 0.9995 * 10**power:
            return f"{number / 10**power:.3g}{prefix}"
    return str(number) if number else "-"


def _shapes(shapes: list[list[int]]) -> str:
    return " ".join(",".join(map(str, shape)) or "()" for shape in shapes[:2]) + " ..." * (len(shapes) > 2)


def _listed(names: Sequence[str]) -> str:
    names = [formatting.visible(name) or "(model)" for name in dict.fromkeys(names)]
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
