"""Choose each weight's form: the fastest by the cost model, given up only as far as the budget demands."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, takewhile

import onnx_ir as ir

from nnexport.cache import Cache
from nnexport.export.exporter import Exported
from nnexport.precision.analysis import Analysis
from nnexport.precision.costs import Forms
from nnexport.precision.forms import Form
from nnexport.precision.measurements import Contender
from nnexport.precision.plan import Kernels, Plan
from nnexport.precision.search import Fallback, Option, fallbacks, fewest_steps
from nnexport.precision.sensitivity import Sensitivity
from nnexport.precision.speed import Speeds, bytes_saved
from nnexport.precision.trade_off import Stop, trade_off
from nnexport.precision.validation import Spent, Validation
from nnexport.precision.weights import Weight
from nnexport.results.records import Search
from nnexport.runtimes.scratch import Scratch
from nnexport.verdict.budget import Budget

_SIZE_WORTH = 0.1  # storing every weight in int8 is worth this share of the float layers' time
# A fallback is taken even within the budget if 1% more time spares this many percent of the squared error,
# which counts as at least this share of the budget.
_ALWAYS_WORTH, _LEAST_DRIFT = 12, 0.5

Options = dict[Weight, list[Option[Form | None]]]


@dataclass
class Mix:
    analysis: Analysis
    kernels: Kernels
    speeds: Speeds
    budget: Budget
    cache: Cache  # for what is measured of the files that these kernels make
    forms: Forms = field(default_factory=dict)
    search: Search | None = None
    taken: int | None = None  # the stop at which the latest search ended
    refused: list[tuple[Forms, Spent]] = field(default_factory=list)  # mixes that were over the budget

    @property
    def exported(self) -> Exported:
        return self.analysis.model.exported

    def plan(self, forms: Forms) -> Plan:
        weights = {w.name: self.analysis.candidates[w][form] for w, form in forms.items() if form}
        return Plan(weights, self.analysis.activations)

    def lowered(self, forms: Forms) -> ir.Model:
        return self.kernels.lower(self.exported, self.plan(forms))

    def place(self, forms: Forms) -> Cache:
        """Where the cache keeps what is measured of this mix."""
        return self.cache.at({weight.name: form.name for weight, form in forms.items() if form})

    def contender(self, forms: Forms, scratch: Scratch) -> Contender:
        return Contender(lambda: scratch.open(self.lowered(forms)), self.place(forms))

    def choose(self, validation: Validation | None) -> None:
        """Without a `validation`, the fastest forms. A second call ends at a more exact mix."""
        self.forms, self.search = self.speeds.fastest(), None
        if validation is None or not any(self.forms.values()):
            return
        stops, always = self._path()
        first = min(max(always, 0 if self.taken is None else self.taken + 1), len(stops) - 1)
        trials: dict[int, Spent] = {}

        def fits(count: int) -> bool:
            forms = stops[first + count].forms
            found = validation.holds(self.contender(forms, validation.scratch))
            trials[first + count] = validation.latest
            self.refused += [] if found else [(forms, validation.latest)]
            return found

        self.taken = first + (0 if fits(0) else fewest_steps(len(stops) - 1 - first, fits))
        self.forms = stops[self.taken].forms
        self.search = trade_off(stops, self.taken, trials, self._sensitivity, self.speeds.costs, self.budget)

    def afresh(self, budget: Budget) -> "Mix":
        """As it would be before the search, had the run been given this budget."""
        return replace(self, budget=budget, forms={}, search=None, taken=None, refused=[])

    def _path(self) -> tuple[list[Stop], int]:
        """The mixes from the fastest to float, and the first of them that is not needlessly inexact."""
        costs, forms = self.speeds.costs, self.speeds.fastest()
        steps, whole = self._steps(), costs.time(forms)
        mixes = list(accumulate(steps, lambda mix, step: mix | {step.weight: step.form}, initial=forms))
        worth = (
            step.efficiency * whole >= _ALWAYS_WORTH * max(self._drift(before), _LEAST_DRIFT)
            for step, before in zip(steps, mixes, strict=False)
        )
        always = sum(takewhile(bool, worth)) if self.kernels.timed else 0
        stops: dict[int, Stop] = {}
        least = float("inf")
        for count, forms in reversed(list(enumerate(map(self.speeds.settled, mixes)))):
            if (time := costs.time(forms)) <= least:  # or a more exact mix is faster, having fewer borders
                stops[count], least = Stop(forms, time, self._drift(forms)), time
        return list(reversed(stops.values())), sum(count < always for count in stops)

    def _drift(self, forms: Forms) -> float:
        return sum(self._sensitivity.get((weight, form), 0) for weight, form in forms.items() if form)

    def _steps(self) -> list[Fallback[Weight, Form | None]]:
        """A convolution that goes to float makes it cheaper for its neighbours to follow."""
        costs, forms = self.speeds.costs, self.speeds.fastest()
        in_float = sum(costs.layer_time(weight, None) for weight in forms)
        byte = _SIZE_WORTH * max(in_float, 1) / sum(3 * weight.array.size for weight in forms)

        def options(weight: Weight) -> list[Option[Form | None]]:
            rounded: list[Option[Form | None]] = [
                Option(form, costs.time_with(forms, weight, form), self._sensitivity.get((weight, form), 0))
                for form in self.speeds.forms[weight]
            ]
            plain = costs.time_with(forms, weight, None) + byte * max(bytes_saved(weight), 0)
            return [*rounded, Option(None, plain, 0.0)]

        def repriced(step: Fallback[Weight, Form | None]) -> Options:
            forms[step.weight] = step.form
            return {weight: options(weight) for weight in costs.neighbours(step.weight)}

        return fallbacks({weight: options(weight) for weight in forms}, repriced)

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        return self.analysis.sensitivity(self.budget)
