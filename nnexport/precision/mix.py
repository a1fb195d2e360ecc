"""Choose each weight's form: the fastest on this machine, given up only as far as the budget demands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from nnexport.export.exporter import Exported, origin
from nnexport.graph.cost import flops, sample_ratio
from nnexport.graph.graph import Graph
from nnexport.optional import optional
from nnexport.precision.candidates import Candidates
from nnexport.precision.forms import STATIC, WEIGHT_ONLY, Form, QParams
from nnexport.precision.plan import Kernels, Plan
from nnexport.precision.search import Option, fallbacks, fewest_steps
from nnexport.precision.sensitivity import Sensitivity, predict_sensitivity, rough_sensitivity
from nnexport.precision.speed import time_linears
from nnexport.precision.trade_off import trade_off
from nnexport.precision.validation import Validation
from nnexport.precision.weights import Weight
from nnexport.progress import announce
from nnexport.results.records import Figure, Search
from nnexport.runtimes.scratch import Stopwatch

_SIZE_WORTH = 0.1  # storing every weight in int8 is worth this share of the float model's time
_NODE_BYTES = 200  # what the nodes that expand a weight add to the file
_ROWS_TO_FETCH = 4  # fetching a weight from memory takes about as long as using it for this many rows
_SENSITIVITY_BATCHES = 8
# A fallback is taken even within the budget if 1% more time spares this many percent of the budget.
_ALWAYS_WORTH = 30

Forms = dict[Weight, Form | None]  # None is float


@dataclass
class Mix:
    graph: Graph
    exported: Exported
    kernels: Kernels
    candidates: Mapping[Weight, Candidates]
    activations: dict[str, QParams]
    validation: Validation
    stopwatch: Stopwatch
    # The forms that are still considered, each with its time as a share of float's.
    times: dict[Weight, dict[Form, float]] = field(init=False)
    forms: Forms = field(default_factory=dict)
    reasons: dict[Weight, str] = field(default_factory=dict)  # why timing ruled out a weight's faster forms
    search: Search | None = None

    def __post_init__(self) -> None:
        self.times = {w: {form: form.nominal_time for form in found} for w, found in self.candidates.items()}
        self._scale = sample_ratio(self.graph, self.stopwatch.sample)
        self._flops = {node.name: flops(node) for node in self.graph.nodes()}

    def plan(self, forms: Forms) -> Plan:
        return Plan({w.name: self.candidates[w][form] for w, form in forms.items() if form}, self.activations)

    def choose(self, *, timed: bool, budgeted: bool) -> None:
        select: Callable[[], Forms] = self._inside_budget if budgeted else self._all_fastest
        if timed:
            announce("Timing the integer kernels")
            with optional("the timing of integer kernels"):
                self._time_kernels()
        self.forms = select()
        fell_back = any(self.fell_back(weight) for weight in self.forms if weight.op == "Conv")
        if timed and fell_back and not self._convolutions_pay(self.forms):
            self.forms = select()
        if timed and not self._arithmetic_pays():
            self.forms = select()

    def fell_back(self, weight: Weight) -> bool:
        """Whether the budget made this weight give up its fastest form."""
        return self.forms[weight] != self._fastest(weight)

    def _time_kernels(self) -> None:
        loops = [weight for weight in self.candidates if weight.recurrent]
        for weight in loops:  # a step's cost is mostly overhead around its product, so the whole is timed
            speedups = {f: self._speedup({}, {weight: f}) for f in self.candidates[weight] if f.integer}
            self.times[weight] = {WEIGHT_ONLY: 1.0} | {f: 1 / x for f, x in speedups.items() if x > 1}
        linears = {w: found for w, found in self.candidates.items() if w.op == "Linear" and not w.recurrent}
        rows = {weight: self._rows(weight) // len(weight.nodes) or 1 for weight in linears}
        self.times.update(time_linears(linears, rows, self.kernels, self.stopwatch.scratch))
        for weight in (*linears, *loops):
            if list(self.times[weight]) == [WEIGHT_ONLY]:
                self.reasons[weight] = "integer arithmetic is no faster for a layer of this size on this CPU"
        for weight, times in self.times.items():  # on a tiny weight, int8 would not even save space
            if list(times) == [WEIGHT_ONLY] and _bytes_saved(weight) <= 0:
                self.times[weight], self.reasons[weight] = {}, "it is too small to gain from int8"
        self._convolutions_pay(self._all_fastest())

    def _speedup(self, baseline: Forms, other: Forms) -> float:
        models = (self.kernels.lower(self.exported, self.plan(forms)) for forms in (baseline, other))
        with optional("the timing of integer kernels"):
            return self.stopwatch.speedup(*models) or 1.0
        return 1.0

    def _convolutions_pay(self, forms: Forms) -> bool:
        """Convolutions are timed together, since their cost depends on their neighbours' memory layout."""
        static = [weight for weight, form in forms.items() if weight.op == "Conv" and form is STATIC]
        return not static or self._pay(
            forms, static, "integer convolutions made this model slower on this CPU"
        )

    def _arithmetic_pays(self) -> bool:
        """Linear layers were timed alone; this makes sure of the whole."""
        integer = [weight for weight, form in self.forms.items() if form and form.integer]
        if all(weight.op == "Conv" for weight in integer):
            return True
        return self._pay(self.forms, integer, "integer arithmetic made this model slower on this CPU")

    def _pay(self, forms: Forms, weights: list[Weight], reason: str) -> bool:
        """If the model is faster with `weights` in float, layers of their kind lose their integer forms."""
        if self._speedup(forms | dict.fromkeys(weights), forms) >= 1:
            return True
        for weight in self.times:
            if any(weight.op == other.op for other in weights):
                self.times[weight] = {WEIGHT_ONLY: 1.0} if _bytes_saved(weight) > 0 else {}
                self.reasons[weight] = reason
        return False

    def _fastest(self, weight: Weight) -> Form | None:
        return min(self.times[weight], key=self.times[weight].__getitem__, default=None)

    def _all_fastest(self) -> Forms:
        return {weight: self._fastest(weight) for weight in self.times}

    def _inside_budget(self) -> Forms:
        start, self.search = self._all_fastest(), None
        if not any(start.values()):
            return start
        announce("Searching for the fastest mix inside the budget")
        options = self._options()
        steps = fallbacks(options)
        whole = sum(own[0].cost for own in options.values())
        always = sum(step.efficiency * whole >= _ALWAYS_WORTH for step in steps) if self.kernels.timed else 0

        def after(count: int) -> Forms:
            return start | {step.weight: step.form for step in steps[: always + count]}

        def fits(count: int) -> bool:
            found = self.validation.fits(self.kernels.lower(self.exported, self.plan(after(count))))
            measured[always + count] = self.validation.used
            return found

        measured: dict[int, Figure | None] = {}
        count = 0 if fits(0) else fewest_steps(len(steps) - always, fits)
        self.search = trade_off(options, steps, always + count, measured)
        return after(count)

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        left = {w: {form: self.candidates[w][form] for form in times} for w, times in self.times.items()}
        samples, budget = self.validation.samples, self.validation.budget
        batches = samples.first(_SENSITIVITY_BATCHES * samples.batch_size)
        with optional("the prediction of each layer's sensitivity"):
            return predict_sensitivity(self.graph, self.exported, left, self.activations, batches, budget)
        return rough_sensitivity(left, budget)

    def _options(self) -> dict[Weight, list[Option[Form | None]]]:
        time = {w: w.array.size * (self._rows(w) + _ROWS_TO_FETCH) * bool(w.nodes) for w in self.times}
        byte = _SIZE_WORTH * max(sum(time.values()), 1) / sum(3 * w.array.size for w in self.times)
        options: dict[Weight, list[Option[Form | None]]] = {}
        for weight, times in self.times.items():
            options[weight] = [
                Option(form, times[form] * time[weight], self._sensitivity.get((weight, form), 0))
                for form in sorted(times, key=times.__getitem__)
            ]
            options[weight].append(Option(None, time[weight] + byte * max(_bytes_saved(weight), 0), 0.0))
        return options

    def _rows(self, weight: Weight) -> int:
        """How many times the timed call uses each of the weight's elements."""
        work = sum(self._flops.get(origin(node), 0) for node in weight.nodes) * self._scale
        return max(1, round(work / (2 * weight.array.size)))


def _bytes_saved(weight: Weight) -> int:
    return WEIGHT_ONLY.weight_format.bytes_saved(weight.array) - _NODE_BYTES
