"""What the search saw of speed against drift, for the report."""

from collections.abc import Mapping, Sequence

import numpy as np

from nnexport.compare.metrics import finite
from nnexport.precision.forms import Form
from nnexport.precision.search import Fallback, Option
from nnexport.precision.weights import Weight
from nnexport.results.records import Choice, Figure, Search, TradeOff
from nnexport.verdict.rule import limit_used

_MOST_ESTIMATES = 40


def trade_off(
    options: Mapping[Weight, Sequence[Option[Form | None]]],
    steps: Sequence[Fallback[Weight, Form | None]],
    taken: int,
    measured: Mapping[int, Figure | None],
) -> Search | None:
    """`measured` has the worst figure after some numbers of steps. None if no weight is rounded."""
    now = {weight: own[0] for weight, own in options.items()}
    # Float's own cost includes its size on disk, which is no time.
    in_float = {w: next(x for x in own if not (x.form and x.form.integer)).cost for w, own in options.items()}
    path, chosen = [], now
    for count in range(len(steps) + 1):
        saved = {weight: max(in_float[weight] - option.cost, 0) for weight, option in now.items()}
        path.append((sum(saved.values()), sum(option.drift for option in now.values())))
        if count == taken:
            chosen, saved_then = dict(now), saved
        for weight, form, _ in steps[count : count + 1]:
            now[weight] = next(option for option in options[weight] if option.form is form)
    (time, drift), figure = path[taken], measured.get(taken)
    if figure is None or not drift:
        return None
    power = 1 if figure.metric == "KL" else 0.5  # sensitivities add up as squared errors do

    def trial(count: int) -> TradeOff:
        known, (own_time, own_drift) = measured.get(count), path[count]
        used = limit_used(known) if known else limit_used(figure) * (own_drift / drift) ** power
        share = round(own_time / (time or 1), 4)
        return TradeOff(
            time_saved=share, budget_used=finite(used), measured=bool(known), chosen=count == taken
        )

    counts = {*measured, *np.linspace(0, len(steps), _MOST_ESTIMATES).round().astype(int).tolist()}
    choices = [
        Choice(layers=weight.layers, drift_share=x.drift / drift, time_share=saved_then[weight] / (time or 1))
        for weight, x in chosen.items()
        if x.form
    ]
    return Search(choices=choices, trials=[trial(count) for count in sorted(counts)])
