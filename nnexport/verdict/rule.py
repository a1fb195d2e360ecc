"""When a figure passes, and the words for one that does not. The report asks here too."""

import math
import sys

from nnexport.compare.bounds import WHOLE
from nnexport.formatting import figure, share
from nnexport.results.records import Figure, TaskScore
from nnexport.tasks import METRICS


def is_within(item: Figure) -> bool:
    """The rule of the verdict: the upper end of the interval is within the limit."""
    return bound_used(item) <= 1


def is_over(item: Figure) -> bool:
    """The whole interval is over the limit. A figure that is neither within nor over is in doubt."""
    return item.value is None or item.low > item.limit


def urgency(item: Figure) -> tuple[bool, float]:
    """A sort key by which the part that decides the verdict is the greatest.

    That is the one whose interval ends highest, unless another is over its limit by its very value.
    """
    return limit_used(item) > 1, limit_used(item) if item.high is None else bound_used(item)


def bound_used(item: Figure) -> float:
    return share_of(item.high, item.limit)


def limit_used(item: Figure) -> float:
    return share_of(item.value, item.limit)


def share_of(value: float | None, limit: float) -> float:
    size = severity(value)
    return size if size == math.inf else size / max(limit, sys.float_info.min)


def severity(error: float | None) -> float:
    """A sort key in which a figure that is not finite is the worst."""
    return math.inf if error is None or math.isnan(error) else error


def amount(item: Figure, value: float | None) -> str:
    return share(value) if item.metric == "mismatch" and value is not None else figure(value)


def place(item: Figure) -> str:
    """Such as " in channel 3 of axis 1"; nothing for the whole output."""
    is_scale = item.part.startswith(("the standard deviation", "what the model", "the gap"))
    return "" if item.part == WHOLE else f" {'relative to' if is_scale else 'in'} {item.part}"


def part_drift(item: Figure) -> str:
    """Such as "error 0.12 in channel 3 of axis 1"."""
    return f"{item.metric} {amount(item, item.value)}{place(item)}"


def interval_text(item: Figure) -> str:
    if item.high is None:
        return "no interval"
    return f"95%: {amount(item, item.low)} to {amount(item, item.high)}"


def task_change(score: TaskScore) -> str:
    """Such as "accuracy 91.3% -> 90.8%"."""
    unit = "%" if METRICS.get(score.metric, "loss") != "loss" else ""
    before, after = (
        figure(x) if x is None or abs(x) >= 1000 else f"{x:.1f}%" if unit else f"{x:.4g}"
        for x in (score.reference, score.result)
    )
    return f"{score.metric} {before} -> {after}"
