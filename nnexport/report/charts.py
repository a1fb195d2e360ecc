"""The geometry of the page's plots: SVG paths in a 1000 x 100 box, which the page stretches to fit."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nnexport.formatting import figure
from nnexport.results.records import Histogram, TradeOff
from nnexport.verdict.rule import severity

_WIDTH, _HEIGHT = 1000, 100
_MOST_MARKS = 1000  # more would not show; neighbours then share a mark, and the worst of them sets it
_MOST_OVER = 3
_MOST_DOTS = 32

Figures = Sequence[float | None]


@dataclass
class Chart:
    """`top` is the value at the upper edge; the lower edge is zero."""

    top: float
    first: str
    last: str
    bars: str = ""
    line: str = ""
    area: str = ""
    not_finite: str = ""  # full-height bars where a figure is NaN
    limit: str = ""
    dots: str = ""
    marked: str = ""  # those of the bars that the page recommends


def bar_chart(figures: Figures, first: str, last: str, marked: Collection[int] = ()) -> Chart:
    values = _thinned(figures)
    top = _round_top(values)
    finite = [value if value < math.inf else 0 for value in values]
    own = _thinned([x if n in marked and severity(x) < math.inf else 0 for n, x in enumerate(figures)])
    return Chart(
        top, first, last, bars=_bars(finite, top), marked=_bars(own, top), not_finite=_not_finite(values)
    )


def above_bar(chart: Chart, figures: Figures, index: int) -> str:
    """The style that puts a label on top of one bar."""
    return _position((index + 0.5) / len(figures), severity(figures[index]), chart.top)


def line_chart(figures: Figures, first: str, last: str, *, over_bars: bool = False) -> Chart:
    """The line runs from the first label to the last, or `over_bars` through their centres."""
    values = _thinned(figures)
    top, inset = _round_top(values), 0.5 if over_bars or len(values) == 1 else 0
    slot = _WIDTH / (len(values) - 1 + 2 * inset)
    points = [
        f"{(index + inset) * slot:.1f},{_y(value, top):.1f}"
        for index, value in enumerate(values)
        if value < math.inf
    ]
    line = "M" + "L".join([points[0], *points]) if points else ""  # repeated, so that a lone point shows
    dots = "".join(f"M{point}h0" for point in points) if len(values) <= _MOST_DOTS and not over_bars else ""
    return Chart(top, first, last, line=line, dots=dots, not_finite=_not_finite(values))


def histogram_chart(histogram: Histogram) -> Chart:
    """Heights are square roots of counts, so that clipped tails show beside the peak."""
    reference, result = ([math.sqrt(n) for n in bins] for bins in (histogram.reference, histogram.result))
    top = max([1.0, *reference, *result])
    ends = figure(histogram.low), figure(histogram.high)
    return Chart(top, *ends, area=_outline(reference, top), line=_outline(result, top))


def trade_off_chart(trials: Sequence[TradeOff], first: str, last: str) -> Chart:
    """Float is at the left, and the most rounded mix at the right. Far too much drift is on the top edge."""
    top = min(_round_top([1, *(severity(trial.budget_used) for trial in trials)]), _MOST_OVER)
    points = (
        f"{_WIDTH * _across(trials, trial):.1f},{_y(min(severity(trial.budget_used), top), top):.1f}"
        for trial in trials
        if trial.chosen or not trial.measured
    )
    return Chart(top, first, last, line="M" + "L".join(points), limit=f"M0,{_y(1, top):.1f}H{_WIDTH}")


def at_trial(chart: Chart, trials: Sequence[TradeOff], trial: TradeOff) -> str:
    """The style that puts a dot on one mix."""
    return _position(_across(trials, trial), severity(trial.budget_used), chart.top)


def _across(trials: Sequence[TradeOff], trial: TradeOff) -> float:
    return trial.time_saved / (max(x.time_saved for x in trials) or 1)


def _position(across: float, value: float, top: float) -> str:
    return f"left: {100 * across:.1f}%; top: {_y(min(value, top), top):.1f}%"


def _thinned(figures: Figures) -> list[float]:
    values = [severity(value) for value in figures]
    step = math.ceil(len(values) / _MOST_MARKS)
    return [max(values[start : start + step]) for start in range(0, len(values), step)]


def _round_top(values: Sequence[float]) -> float:
    highest = max((value for value in values if 1e-30 < value < math.inf), default=1.0)
    power = 10.0 ** math.floor(math.log10(highest))
    return next((step * power for step in (1, 2, 3, 4, 6, 8) if step * power >= highest), 10 * power)


def _y(value: float, top: float) -> float:
    return _HEIGHT * (1 - value / top)


def _bars(values: Sequence[float], top: float) -> str:
    slot = _WIDTH / len(values)
    width = min(0.7 * slot, 40)
    return "".join(
        f"M{(index + 0.5) * slot - width / 2:.1f},{_HEIGHT}V{_y(value, top):.1f}h{width:.1f}V{_HEIGHT}Z"
        for index, value in enumerate(values)
        if value > 0
    )


def _not_finite(values: Sequence[float]) -> str:
    return _bars([float(value == math.inf) for value in values], 1)


def _outline(values: Sequence[float], top: float) -> str:
    steps = "".join(
        f"V{_y(value, top):.1f}H{(index + 1) * _WIDTH / len(values):.1f}"
        for index, value in enumerate(values)
    )
    return f"M0,{_HEIGHT}{steps}V{_HEIGHT}"
