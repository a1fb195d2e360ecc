"""What to try next, worked out from a report's figures, as flags to paste."""

import glob
from collections.abc import Iterator

from nnexport.report import wording
from nnexport.report.offers import worth_keeping
from nnexport.results.records import Advice, Layer, Report, Speed
from nnexport.verdict import rule

_NEAR_BUDGET = 0.8
_FASTER_WITH_AMX = {"cpu": "openvino"}
ROUNDING = 1e-5  # float32 noise: no layer is to blame for less


def worst_layers(report: Report, n: int) -> list[Layer]:
    """The measured layers that add most error. One whose figure is not finite is the worst."""
    measured = (layer for layer in report.layers if layer.status == "measured")
    return sorted(measured, key=lambda layer: -rule.severity(layer.local_error))[:n]


def advise(report: Report) -> list[Advice]:
    """Most urgent first. Flags are added to the command that made the report."""
    steps = _on_failure, _on_made_up_data, _on_speed, _on_few_samples, _on_margin, _on_target
    return [advice for step in steps for advice in step(report)]


def _on_failure(report: Report) -> Iterator[Advice]:
    is_lossy = _loss_used(report) > 1
    if not (is_lossy or any(wording.budget_used(report, output) > 1 for output in report.outputs)):
        return
    if flags := _keep_float_flags(report):
        what = "The task's loss" if is_lossy else "Drift"
        yield Advice(text=f"{what} is over the budget. Keep the worst layers in float.", flags=flags)
    if any(entry.name == "prune" and entry.applied for entry in report.passes):
        yield Advice(text="Or leave out pruning, or give it more samples.")
    if report.precision != "fp32":
        yield Advice(text="Or apply the exact rewrites only.", flags=["--precision", "fp32"])
    elif flags := _skip_flags(report):
        yield Advice(text="The worst layer was rewritten. Try without that pass.", flags=flags)


def _on_margin(report: Report) -> Iterator[Advice]:
    """By the figures themselves, since the upper end of an interval is near the limit by design."""
    parts = (part for output in report.outputs for part in wording.judged_parts(report, output))
    drift, loss = max(map(rule.limit_used, parts), default=0.0), _loss_used(report)
    if max(drift, loss) < _NEAR_BUDGET or any(_on_failure(report)):
        return
    if flags := _keep_float_flags(report):
        what = "The task's loss" if loss > drift else "Drift"
        yield Advice(text=f"{what} is close to the budget. Keep the worst layers in float.", flags=flags)


def _loss_used(report: Report) -> float:
    """The share of --max-loss. Without labels, the loss is the share of the answers that changed."""
    if (limit := report.settings.max_loss) is None:
        return 0.0
    if report.task:
        return rule.share_of(report.task.loss, limit)
    return rule.share_of(100 * (1 - report.agreement.value), limit) if report.agreement else 0.0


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


def _on_made_up_data(report: Report) -> Iterator[Advice]:
    if report.data.synthetic and (report.ok or report.precision != "fp32"):  # samples cannot mend fp32
        found, text = report.suggestion, "Calibrate and measure on real inputs."
        text = wording.suggestion(found) if found and found.cause == "samples" else text
        yield Advice(text=text, flags=["--data", "samples.npz"])


def _on_few_samples(report: Report) -> Iterator[Advice]:
    if report.ok or report.precision != "fp32":
        yield from (Advice(text=text) for text in wording.few_samples(report))


def _on_speed(report: Report) -> Iterator[Advice]:
    """The change that gains most comes first."""
    if not report.ok:
        return
    found, changes = wording.faster_change(report), list[tuple[float, Advice]]()
    if found and not (found.cause == "samples" and report.data.synthetic):
        changes.append((found.speedup, Advice(text=wording.suggestion(found), flags=found.flags)))
    if report.speed and wording.is_slower(report):
        changes.append((1 / report.speed.speedup, _against_a_slowdown(report, report.speed)))
    yield from (advice for _, advice in sorted(changes, key=lambda change: -change[0]))
    if wording.gains_little(report) and report.settings.precision != "fp32" and report.settings.keep_float:
        yield Advice(text="It gains little or no speed. Try keeping fewer layers in float.")


def _against_a_slowdown(report: Report, speed: Speed) -> Advice:
    gain = f"{1 / speed.speedup:.1f}x as fast"
    if speed.noisy and (speed.high or 0) >= 1:
        return Advice(text="The machine was busy, and some rounds were faster. Time it again on a quiet one.")
    if report.precision != "fp32":
        text = f"If speed matters more than size, do not round: fp32 is about {gain} here."
        return Advice(text=text, flags=["--precision", "fp32"])
    dynamic = (x for x in report.inputs if x.name in speed.shapes and list(x.shape) != speed.shapes[x.name])
    fixed = [x.spec._replace(shape=tuple(speed.shapes[x.name])) for x in dynamic]
    text = f"The stock export, whose sizes are fixed, is {gain}."
    text += " If you serve one size only, fix it too." * bool(fixed)
    return Advice(text=text, flags=[word for spec in fixed for word in ("--input", str(spec))])


def _on_target(report: Report) -> Iterator[Advice]:
    settings = report.settings
    other = _FASTER_WITH_AMX.get(settings.target)
    if other and report.ok and report.machine.amx and settings.precision == "int8" and not settings.generate:
        text = f"This CPU has AMX, on which another target is often faster. It needs the {other} extra."
        yield Advice(text=text, flags=["--target", other])
