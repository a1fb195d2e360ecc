"""The geometry of the page's plots: SVG paths in a 1000 x 100 box, which the page stretches to fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnexport.formatting import duration, figure
from nnexport.results.records import Histogram, Speed, TradeOff
from nnexport.verdict.rule import severity

_WIDTH, _HEIGHT = 1000, 100
_MOST_MARKS = 1000  # more would not show; neighbours then share a mark, and the worst of them sets it
_MOST_OVER = 3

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
    chosen: str = ""


def bar_chart(figures: Figures, first: str, last: str) -> Chart:
    values = _thinned(figures)
    top = _round_top(values)
    finite = [value if value < math.inf else 0 for value in values]
    return Chart(top, first, last, bars=_bars(finite, top), not_finite=_not_finite(values))


def line_chart(figures: Figures, first: str, last: str) -> Chart:
    values = _thinned(figures)
    top = _round_top(values)
    slot = _WIDTH / len(values)
    points = [
        f"{(index + 0.5) * slot:.1f},{_y(value, top):.1f}"
        for index, value in enumerate(values)
        if value < math.inf
    ]
    line = "M" + "L".join([points[0], *points]) if points else ""  # repeated, so that a lone point shows
    return Chart(top, first, last, line=line, not_finite=_not_finite(values))


def histogram_chart(histogram: Histogram) -> Chart:
    """Heights are square roots of counts, so that clipped tails show beside the peak."""
    reference, result = ([math.sqrt(n) for n in bins] for bins in (histogram.reference, histogram.result))
    top = max([1.0, *reference, *result])
    ends = figure(histogram.low), figure(histogram.high)
    return Chart(top, *ends, area=_outline(reference, top), line=_outline(result, top))


def trade_off_chart(trials: Sequence[TradeOff], speed: Speed | None) -> Chart:
    """Float is at the left, and the fastest mix at the right. Far too much drift lies on the top edge."""
    top = min(_round_top([1, *(severity(trial.budget_used) for trial in trials)]), _MOST_OVER)
    most = max(trial.time_saved for trial in trials) or 1

    def point(trial: TradeOff) -> str:
        return f"{_WIDTH * trial.time_saved / most:.1f},{_y(min(severity(trial.budget_used), top), top):.1f}"

    ends = "float", "fastest"
    if speed and (saved := speed.fp32_ms - speed.result_ms) > 0 and speed.fp32_ms > most * saved:
        ends = f"float: {duration(speed.fp32_ms)}", f"fastest: about {duration(speed.fp32_ms - most * saved)}"
    return Chart(
        top,
        *ends,
        line="M" + "L".join(point(trial) for trial in trials if trial.chosen or not trial.measured),
        limit=f"M0,{_y(1, top):.1f}H{_WIDTH}",
        dots="".join(f"M{point(trial)}h0" for trial in trials if trial.measured),
        chosen="".join(f"M{point(trial)}h0" for trial in trials if trial.chosen),
    )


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
