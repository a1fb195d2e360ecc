"""Choose each weight's form: the fastest on this machine, given up only as far as the budget demands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from nnexport.export.exporter import Exported
from nnexport.graph.graph import Graph
from nnexport.loading.data.split import Part
from nnexport.optional import optional
from nnexport.precision.candidates import Candidates
from nnexport.precision.forms import Form, QParams
from nnexport.precision.plan import Kernels, Plan
from nnexport.precision.search import Option, fallbacks, fewest_steps
from nnexport.precision.sensitivity import Sensitivity, predict_sensitivity, rough_sensitivity
from nnexport.precision.speed import Forms, Speeds, bytes_saved
from nnexport.precision.trade_off import trade_off
from nnexport.precision.validation import Validation
from nnexport.precision.weights import Weight
from nnexport.progress import announce
from nnexport.results.records import Figure, Search
from nnexport.verdict.budget import Budget

_SIZE_WORTH = 0.1  # storing every weight in int8 is worth this share of the float model's time
_ROWS_TO_FETCH = 4  # fetching a weight from memory takes about as long as using it for this many rows
# A fallback is taken even within the budget if 1% more time spares this many percent of the budget.
_ALWAYS_WORTH = 30
WORTH_SAYING = 1.1  # a gain in speed


@dataclass
class Mix:
    graph: Graph
    exported: Exported
    kernels: Kernels
    candidates: Mapping[Weight, Candidates]
    activations: dict[str, QParams]
    speeds: Speeds
    samples: Part  # on which sensitivity is predicted
    budget: Budget
    forms: Forms = field(default_factory=dict)
    search: Search | None = None
    taken: int | None = None  # steps towards float, in the latest search

    @property
    def times(self) -> dict[Weight, dict[Form, float]]:
        return self.speeds.times

    def plan(self, forms: Forms) -> Plan:
        return Plan({w.name: self.candidates[w][form] for w, form in forms.items() if form}, self.activations)

    def choose(self, validation: Validation | None) -> None:
        """Without a `validation`, the fastest forms. A second call ends at a more exact mix."""
        fewest = 0 if self.taken is None else self.taken + 1
        while True:
            # If integers are no faster even where every layer has them, the search need not try them.
            if self.speeds.confirm(fastest := self._all_fastest(), self.plan):
                self.forms = self._inside_budget(validation, fewest) if validation else fastest
                if self.speeds.confirm(self.forms, self.plan):
                    return
            fewest = 0  # forms were ruled out, so the steps are others

    def faster_within(self, validation: Validation) -> tuple[Forms, float] | None:
        """A mix that the latest search had to give up, and that another budget allows; with an estimate of
        how many times as fast it is. Only a few are tried, and only where they would gain much.
        """
        if not self.taken:
            return None
        options = self._options()
        steps = fallbacks(options)

        def cost(forms: Forms) -> float:
            return sum(x.cost for weight, own in options.items() for x in own if x.form is forms[weight])

        for count in sorted({0, self.taken // 4, self.taken // 2}):
            forms = self._all_fastest() | {step.weight: step.form for step in steps[:count]}
            if (gain := cost(self.forms) / max(cost(forms), 1e-30)) < WORTH_SAYING:
                return None
            if validation.fits(self.kernels.lower(self.exported, self.plan(forms))):
                return forms, gain
        return None

    def fell_back(self, weight: Weight) -> bool:
        """Whether the budget made this weight give up its fastest form."""
        return self.forms[weight] != self._fastest(weight)

    def _fastest(self, weight: Weight) -> Form | None:
        return min(self.times[weight], key=self.times[weight].__getitem__, default=None)

    def _all_fastest(self) -> Forms:
        return {weight: self._fastest(weight) for weight in self.times}

    def _inside_budget(self, validation: Validation, fewest: int) -> Forms:
        start, self.search = self._all_fastest(), None
        if not any(start.values()):
            return start
        announce("Searching for the fastest mix inside the budget")
        options = self._options()
        steps = fallbacks(options)
        whole = sum(own[0].cost for own in options.values())
        always = sum(step.efficiency * whole >= _ALWAYS_WORTH for step in steps) if self.kernels.timed else 0
        always = min(max(always, fewest), len(steps))

        def after(count: int) -> Forms:
            return start | {step.weight: step.form for step in steps[: always + count]}

        def fits(count: int) -> bool:
            found = validation.fits(self.kernels.lower(self.exported, self.plan(after(count))))
            measured[always + count] = validation.used
            return found

        measured: dict[int, Figure | None] = {}
        count = 0 if fits(0) else fewest_steps(len(steps) - always, fits)
        self.taken = always + count
        self.search = trade_off(options, steps, self.taken, measured)
        return after(count)

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        left = {w: {form: self.candidates[w][form] for form in times} for w, times in self.times.items()}
        with optional("the prediction of each layer's sensitivity"):
            return predict_sensitivity(
                self.graph, self.exported, left, self.activations, self.samples, self.budget
            )
        return rough_sensitivity(left, self.budget)

    def _options(self) -> dict[Weight, list[Option[Form | None]]]:
        time = {w: w.array.size * (self.speeds.rows(w) + _ROWS_TO_FETCH) * bool(w.nodes) for w in self.times}
        byte = _SIZE_WORTH * max(sum(time.values()), 1) / sum(3 * w.array.size for w in self.times)
        options: dict[Weight, list[Option[Form | None]]] = {}
        for weight, times in self.times.items():
            options[weight] = [
                Option(form, times[form] * time[weight], self._sensitivity.get((weight, form), 0))
                for form in sorted(times, key=times.__getitem__)
            ]
            options[weight].append(Option(None, time[weight] + byte * max(bytes_saved(weight), 0), 0.0))
        return options
