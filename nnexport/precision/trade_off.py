"""What the search saw of speed against drift, for the report."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnexport.compare.metrics import finite
from nnexport.precision.costs import Costs, Forms
from nnexport.precision.forms import Form
from nnexport.precision.sensitivity import Sensitivity
from nnexport.precision.validation import Spent
from nnexport.precision.weights import Weight
from nnexport.results.records import Choice, Search, TradeOff
from nnexport.verdict.budget import Budget
from nnexport.verdict.rule import limit_used

_MOST_ESTIMATES = 40
_ROOM = (
    1.3  # the verdict sees other samples than the search did, and a worst part scatters by about this much
)


class Stop(NamedTuple):
    """A mix on the search's path from the fastest to float, with its predicted time and drift."""

    forms: Forms
    time: float
    drift: float


def trade_off(
    stops: Sequence[Stop],
    taken: int,
    trials: Mapping[int, Spent],
    sensitivity: Sensitivity,
    costs: Costs,
    budget: Budget,
) -> Search | None:
    """`trials` are what was measured at some of the stops. None if none of those has any drift."""
    measured = {count: trial.worst for count, trial in trials.items()}
    scales = [(stops[n].drift, x) for n, x in sorted(measured.items()) if x and stops[n].drift and n <= taken]
    if not scales:
        return None
    chosen, (drift, figure) = stops[taken], scales[-1]  # estimates start from the nearest measurement
    power = 1 if figure.metric == "KL" else 0.5  # sensitivities add up as squared errors do

    def trial(count: int) -> TradeOff:
        known, own = measured.get(count), stops[count]
        used = limit_used(known) if known else limit_used(figure) * (own.drift / drift) ** power
        share = round((stops[-1].time - own.time) / (stops[-1].time - chosen.time or stops[-1].time or 1), 4)
        return TradeOff(
            time_saved=share,
            budget_used=finite(used),
            measured=bool(known),
            chosen=count == taken,
            time=round(own.time / chosen.time, 4) if chosen.time else None,
            limits=_limits(trials[count], budget) if known else {},
        )

    def added(weight: Weight, form: Form) -> float:
        """With the conversions that a float layer needs among integer ones."""
        return max(
            costs.time_with(chosen.forms, weight, None) - costs.time_with(chosen.forms, weight, form), 0
        )

    counts = {taken, *measured, *np.linspace(0, len(stops) - 1, _MOST_ESTIMATES).round().astype(int).tolist()}
    rounded = {weight: form for weight, form in chosen.forms.items() if form}
    saved = {w: max(costs.layer_time(w, None) - costs.layer_time(w, form), 0) for w, form in rounded.items()}
    choices = [
        Choice(
            layers=weight.layers,
            drift_share=sensitivity.get((weight, form), 0) / (chosen.drift or 1),
            time_share=saved[weight] / (sum(saved.values()) or 1),
            time_added=added(weight, form) / chosen.time if chosen.time else None,
        )
        for weight, form in rounded.items()
    ]
    return Search(choices=choices, trials=[trial(count) for count in sorted(counts)])


def _limits(spent: Spent, budget: Budget) -> dict[str, float]:
    """Empty if no budget would let the mix through."""
    factors = {name: max(need, spent.over.get(name, 0)) for name, need in spent.needs.items()}
    if "max_loss" in factors:  # `over` only says that it broke this one
        factors["max_loss"] = spent.needs["max_loss"]
    limits = {name: _ROOM * factor * getattr(budget, name) for name, factor in factors.items()}
    if not all(map(math.isfinite, limits.values())):
        return {}
    return {name: _rounded_up(limit) for name, limit in limits.items() if limit > 0}


def _rounded_up(limit: float) -> float:
    """To two digits."""
    step = 10.0 ** (math.floor(math.log10(limit)) - 1)
    return float(f"{math.ceil(limit / step) * step:.2g}")
