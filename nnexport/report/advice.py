"""What to try next, worked out from a report's figures, as flags to paste."""

import glob
from collections.abc import Iterator

from nnexport import formatting
from nnexport.report import wording
from nnexport.report.offers import worth_keeping
from nnexport.results.records import Advice, Layer, Report
from nnexport.verdict import rule

_FEW_SAMPLES = 16  # below this, drift moves a lot with the choice of samples
_NEAR_BUDGET = 0.8
_FASTER_WITH_AMX = {"cpu": "openvino"}
_SMALL_GAIN = 1.1
ROUNDING = 1e-5  # float32 noise: no layer is to blame for less


def worst_layers(report: Report, n: int) -> list[Layer]:
    """The measured layers that add most error. One whose figure is not finite is the worst."""
    measured = (layer for layer in report.layers if layer.status == "measured")
    return sorted(measured, key=lambda layer: -rule.severity(layer.local_error))[:n]


def advise(report: Report) -> list[Advice]:
    """Most urgent first. Flags are added to the command that made the report."""
    return [*_on_drift(report), *_on_data(report), *_on_speed(report), *_on_target(report)]


def _on_drift(report: Report) -> Iterator[Advice]:
    limit = report.settings.max_loss
    loss = rule.share_of(report.task.loss, limit) if report.task and limit is not None else 0.0
    used = max([loss, *(wording.budget_used(report, output) for output in report.outputs)])
    worst = (rule.limit_used(wording.worst_part(report, output)) for output in report.outputs)
    if used <= 1 and max([loss, *worst]) < _NEAR_BUDGET:  # the upper bound is near the limit by design
        return
    if flags := _keep_float_flags(report):
        state = "over" if used > 1 else "close to"
        yield Advice(text=f"Drift is {state} the budget. Keep the worst layers in float.", flags=flags)
    if used <= 1:
        return
    if any(entry.name == "prune" and entry.applied for entry in report.passes):
        yield Advice(text="Or leave out pruning, or give it more samples.")
    if report.precision != "fp32":
        yield Advice(text="Or apply the exact rewrites only.", flags=["--precision", "fp32"])
    elif flags := _skip_flags(report):
        yield Advice(text="The worst layer was rewritten. Try without that pass.", flags=flags)


def _keep_float_flags(report: Report) -> list[str]:
    """The three layers that gain most or, without estimates, those that add nearly as much as the worst."""
    names = [layer.name for layer in worth_keeping(report)] or _adding_most_error(report)
    return [flag for name in names[:3] for flag in ("--keep-float", glob.escape(name))]


def _adding_most_error(report: Report) -> list[str]:
    lowered = [
        layer
        for layer in worst_layers(report, len(report.layers))
        if layer.name and layer.precision != "fp32" and rule.severity(layer.local_error) > ROUNDING
    ]
    if not lowered:
        return []
    floor = rule.severity(lowered[0].local_error) / 4
    return list(dict.fromkeys(x.name for x in lowered if rule.severity(x.local_error) >= floor))


def _skip_flags(report: Report) -> list[str]:
    worst = {layer.name for layer in worst_layers(report, 1)}
    names = dict.fromkeys(p.name for p in report.passes if p.applied and worst.intersection(p.layers))
    return [flag for name in names if name != "prune" for flag in ("--skip", name)]


def _on_data(report: Report) -> Iterator[Advice]:
    if not report.ok and report.precision == "fp32":  # other samples cannot mend that
        return
    if report.data.synthetic:
        yield Advice(text="Calibrate and measure on real inputs.", flags=["--data", "samples.npz"])
    elif report.data.held_out < _FEW_SAMPLES:
        judged = formatting.count(report.data.held_out, "sample")
        yield Advice(text=f"Drift was judged on only {judged}. Give a hundred or more.")


def _on_speed(report: Report) -> Iterator[Advice]:
    if report.suggestion and report.ok:
        yield Advice(text=wording.suggestion(report.suggestion), flags=report.suggestion.flags)
    slow = report.speed is not None and report.speed.speedup < _SMALL_GAIN
    if slow and report.ok and report.settings.precision != "fp32" and report.settings.keep_float:
        yield Advice(text="It gains little or no speed. Try keeping fewer layers in float.")


def _on_target(report: Report) -> Iterator[Advice]:
    settings = report.settings
    other = _FASTER_WITH_AMX.get(settings.target)
    if other and report.ok and report.machine.amx and settings.precision == "int8" and not settings.generate:
        text = f"This CPU has AMX, on which another target is often faster. It needs the {other} extra."
        yield Advice(text=text, flags=["--target", other])
