"""What the reports and the outputs say of the models in a comparison, and where their rows are not alike."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from nnexport.compare.closeness import alike, difference
from nnexport.formatting import figure
from nnexport.loading.messages import listed
from nnexport.results.folder import changed_files
from nnexport.results.records import Report
from nnexport.runtimes.entrants import Entrant
from nnexport.tasks import TASKS
from nnexport.tasks.classify import Classify
from nnexport.tensors import Batch

_UNRELATED = 0.5  # a difference that rounding seldom reaches; unrelated outputs differ by 1.4 or more


def drifts(entrants: Sequence[Entrant]) -> list[float | None]:
    """Each report's largest error of a whole output, among the float outputs that all the reports have.

    The part that decided a verdict would not do, since its measure depends on the task and the budget.
    """
    errors = [
        {y.name: y.error for y in x.report.outputs if y.mismatch is None and y.error is not None}
        if x.report
        else {}
        for x in entrants
    ]
    common = {name for own in errors for name in own if all(name in other for other in errors if other)}
    return [max((own[name] for name in common or own if name in own), default=None) for own in errors]


def agreement(report: Report) -> tuple[str, float] | tuple[None, None]:
    """Its measure and its value. A report from before there were tasks may have the share of equal labels."""
    if found := report.agreement:
        return f"{found.task}: {found.metric}", found.value
    shares = [y.top1_agreement for y in report.outputs if y.top1_agreement is not None]
    is_old = report.tasks is None and shares
    return (f"{Classify.name}: {Classify.metric}", min(shares)) if is_old else (None, None)


def differences(lead: Entrant, expected: Batch, other: Entrant, actual: Batch) -> dict[str, float]:
    """For `other`'s outputs, matched one to one with the lead's: by name, and then the nearest of a shape.

    One without a match differs infinitely, unless it only comes on top of all that the lead has.
    """
    fills = [value for x in (lead, other) if x.report for value in _padding_fills(x.report)]

    def apart(a: np.ndarray, b: np.ndarray) -> float:
        a, b = a.ravel(), b.ravel()
        real = ~(np.isin(a, fills) | np.isin(b, fills))
        return difference(a[real], b[real].astype(a.dtype))

    theirs, own, found = _arrays(expected), _arrays(actual), {}
    pairs = [
        (key != name, apart(x, y), key, name)
        for key, x in theirs.items()
        for name, y in own.items()
        if alike(x, y)
    ]
    for _, amount, key, name in sorted(pairs):
        if key in theirs and name not in found:
            found[name] = amount
            del theirs[key]
    return {name: found.get(name, math.inf) for name in own if name in found or theirs}


def unrelated(apart: dict[str, float]) -> list[str]:
    """The outputs that differ by more than rounding explains."""
    return [name for name, amount in apart.items() if amount > _UNRELATED]


def on_outputs(lead: Entrant, other: Entrant, apart: dict[str, float]) -> Iterator[str]:
    """Warnings that `other` may be another model than the lead, or does another amount of work."""
    hashes = [x.report.origin.weights_sha256 for x in (lead, other) if x.report and x.report.origin]
    theirs, own = ([y.name for y in x.runner.outputs] for x in (lead, other))
    if len(set(hashes)) > 1:
        yield f"{other} was made from other weights than {lead}, so each drifts from its own original."
    elif not apart:
        yield f"{other} gives no array of numbers to compare with {lead}'s. They may not be the same model."
    elif far := unrelated(apart):
        most = max(apart.values())
        amount = f"by {figure(most)} of their deviation" if math.isfinite(most) else "in shape or by NaN"
        yield (
            f"The outputs of {other} ({listed(far)}) differ from {lead}'s {amount}: it is another model, or "
            "one drifts far."
        )
    if apart and len(own) != len(theirs):
        yield f"{other} computes {listed(own)}, and {lead} computes {listed(theirs)}."


def on_reports(entrants: Sequence[Entrant], synthetic: bool) -> Iterator[str]:
    """Warnings on the figures that come from reports, and on made-up inputs."""
    reports = {str(x): x.report for x in entrants if x.report}
    for entrant in entrants:
        if (report := entrant.report) and (changed := changed_files(entrant.path, report)):
            yield f"{entrant}: {changed[0]} has changed since its drift was measured."
    for name, report in reports.items():
        if not report.ok:
            yield f"{name} failed its checks. {' '.join(report.problems[:1])}".strip()
        if report.data.synthetic:
            yield f"The drift of {name} is from synthetic samples, and says little about real ones."
    real = {name: report for name, report in reports.items() if not report.data.synthetic}
    samples = {x.origin.samples_sha256 if x.origin else name for name, x in real.items()}
    if len(samples) > 1:
        are = "are" if all(x.origin for x in real.values()) else "may be"
        yield (
            f"The figures for drift and agreement {are} from different samples. `nnexport drift` measures "
            "each result on the same ones."
        )
    if len({agreement(x)[0] for x in reports.values()} - {None}) > 1:
        yield "Agreement is in different measures, since the results were made for different tasks."
    if synthetic and (guarded := [name for name, x in reports.items() if x.data.float_branch is not None]):
        yield f"Made-up inputs may take the slower float branch of {listed(guarded)}. Give --data."


def _arrays(outputs: Batch) -> Batch:
    """Another tool's file may also return lists, maps or text."""
    return {name: y for name, y in outputs.items() if isinstance(y, np.ndarray) and y.dtype.kind in "biuf"}


def _padding_fills(report: Report) -> list[float]:
    """What a result gives at padded positions, in place of the original's values."""
    fills = (TASKS[x.task].padding_fill for x in report.tasks or () if x.task in TASKS)
    return [x for x in fills if x is not None] + [0.0] * report.settings.zero_padding
