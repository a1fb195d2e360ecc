"""`report.html`: one page that needs no network.

Everything is rendered here, through Jinja's autoescape. The page's script only hides and reorders
rows and never builds markup, so a module's name stays text.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from nnexport import formatting
from nnexport.report import charts, wording
from nnexport.report.advice import ROUNDING, worst_layers
from nnexport.report.mixes import measured_mixes
from nnexport.report.offers import added_times, offers, worth_keeping
from nnexport.results.folder import PAGE_FILE, store_report
from nnexport.results.records import Layer, Report
from nnexport.verdict import rule

_WORST_SHOWN, _OFFERED = 3, 6
_RECURRENT_SHOWN = 12


def render(report: Report, result: str | Path | None = None) -> str:
    """`result` is the folder in which the model will lie."""
    environment = Environment(
        loader=PackageLoader("nnexport.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["breakable"] = _breakable
    measured = [layer for layer in report.layers if layer.status == "measured"]
    recurrent = [layer for layer in measured if layer.step_error]
    offered = worth_keeping(report)[:_OFFERED]
    return environment.get_template("report.html").render(
        report=report,
        result=result,
        measured=measured,
        rows=outline(report.layers),
        absorbed=wording.absorbed_layers(report),
        offered=offered,
        marked=[measured.index(layer) for layer in offered],
        worst=[layer for layer in _detailed_layers(report) if layer not in offered],
        recurrent=sorted(recurrent, key=lambda layer: -rule.severity(layer.error))[:_RECURRENT_SHOWN],
        recurrent_count=len(recurrent),
        largest_local=max(filter(math.isfinite, (layer.local_error or 0 for layer in measured)), default=0),
        offers=offers(report),
        choices=report.search.choices if report.search else [],
        added_times=added_times(report),
        mixes=measured_mixes(report) if report.speed else [],
        words=wording,
        rule=rule,
        formatting=formatting,
        charts=charts,
        command_with=partial(_command_with, report),
        kept=json.dumps(report.settings.keep_float, ensure_ascii=False)[1:-1],
    )


def _command_with(report: Report, flags: Sequence[str]) -> str:
    """The command that made the report, with new values for these flags. In Python, only the new ones."""
    words, given = [], iter([] if report.from_python else report.command or [])
    for word in given:
        if word in flags[::2]:
            next(given, None)
        else:
            words.append(word)
    return wording.arguments(report, [*words, *flags])


def _detailed_layers(report: Report) -> list[Layer]:
    """The worst few, and any other whose histogram or channels were measured."""
    return [
        layer
        for rank, layer in enumerate(worst_layers(report, len(report.layers)))
        if rule.severity(layer.local_error) > ROUNDING
        and (layer.histogram or layer.channel_error or rank < _WORST_SHOWN)
    ]


@dataclass
class Row:
    name: str
    depth: int
    layer: Layer | None = None  # None: a module that holds layers but was not itself called
    order: int | None = None  # the layer's place in the report
    inside: int = 0  # layers below this row
    worst_inside: float = 0.0


def outline(layers: Sequence[Layer]) -> list[Row]:
    """The layers as an outline that folds by module, in the order of execution.

    A report lists a container after its children, and never lists one that is not called, such as a
    ModuleList. The outline puts a row for either above its children.
    """
    rows: list[Row] = []
    open_rows: list[Row] = []  # one for each leading part of the latest layer's path
    for order, layer in enumerate(layers):
        parts = layer.name.split(".")
        for depth in range(len(parts)):
            path = ".".join(parts[: depth + 1])
            if depth >= len(open_rows) or open_rows[depth].name != path:
                rows.append(Row(path, depth))
                open_rows[depth:] = rows[-1:]
        *open_rows, row = open_rows[: len(parts)]  # its call has ended, so a later call gets a new row
        row.layer, row.order = layer, order
        for parent in open_rows:
            parent.inside += 1
            if layer.status == "measured":
                parent.worst_inside = max(parent.worst_inside, rule.severity(layer.local_error))
    return rows


def _shown(value: object) -> object:
    return formatting.visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _breakable(name: str) -> Markup:
    """A long path may wrap after each of its dots, but a number may not."""
    return Markup("<wbr>").join(re.split(r"(?<=\D\.)|(?<=\.)(?=\D)", formatting.visible(name)))


def write_report(folder: str | Path, report: Report, result: str | Path | None = None) -> None:
    """`report.json` and the page. `result` is the model's folder, as the user named it."""
    store_report(folder, report)
    Path(folder, PAGE_FILE).write_text(render(report, result), encoding="utf-8")
