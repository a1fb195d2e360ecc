"""`report.html`: one page that needs no network.

Everything is rendered here, through Jinja's autoescape. The page's script only hides and reorders
rows and never builds markup, so a module's name stays text.
"""

import math
import shlex
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from nnexport import formatting
from nnexport.report import charts, wording
from nnexport.report.advice import worst_layers
from nnexport.report.offers import offers, saved_ms
from nnexport.report.outline import outline
from nnexport.results.folder import PAGE_FILE, store_report
from nnexport.results.records import Layer, Report
from nnexport.verdict import rule

_WORST_SHOWN = 3
_RECURRENT_SHOWN = 12


def render(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("nnexport.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    measured = [layer for layer in report.layers if layer.status == "measured"]
    recurrent = [layer for layer in measured if layer.step_error]
    return environment.get_template("report.html").render(
        report=report,
        measured=measured,
        rows=outline(report.layers),
        absorbed=wording.absorbed_layers(report),
        worst=_detailed_layers(report),
        recurrent=sorted(recurrent, key=lambda layer: -rule.severity(layer.error))[:_RECURRENT_SHOWN],
        recurrent_count=len(recurrent),
        largest_local=max(filter(math.isfinite, (layer.local_error or 0 for layer in measured)), default=0),
        offers=offers(report),
        choices=report.search.choices if report.search else [],
        saved_ms=saved_ms(report),
        words=wording,
        rule=rule,
        formatting=formatting,
        charts=charts,
        shell=shlex.join,
    )


def _detailed_layers(report: Report) -> list[Layer]:
    """The worst few, and any other whose histogram or channels were measured."""
    return [
        layer
        for rank, layer in enumerate(worst_layers(report, len(report.layers)))
        if layer.local_error != 0 and (layer.histogram or layer.channel_error or rank < _WORST_SHOWN)
    ]


def _shown(value: object) -> object:
    return formatting.visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def write_report(folder: str | Path, report: Report) -> None:
    """`report.json` and the page."""
    store_report(folder, report)
    Path(folder, PAGE_FILE).write_text(render(report), encoding="utf-8")
