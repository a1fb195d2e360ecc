"""Time each weight's forms on the target, and keep a form only if it is faster than every more exact one."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import DOMAIN
from nnexport.export.exporter import OPSET, Exported, origin
from nnexport.graph.cost import flops, sample_ratio
from nnexport.graph.graph import Graph
from nnexport.precision.calibrate import Calibration
from nnexport.precision.candidates import candidates
from nnexport.precision.forms import DYNAMIC, STATIC, WEIGHT_ONLY, Form
from nnexport.precision.plan import Kernels, Plan
from nnexport.precision.weights import Weight
from nnexport.progress import counted
from nnexport.runtimes.scratch import Stopwatch
from nnexport.runtimes.timing import undisturbed

_CLEAR = 1.1  # a smaller ratio of two timings is taken for noise
_FEW_ROWS, _MORE_ROWS, _MOST_ROWS = 8, 32, 512
_SURE_SECONDS = 2e-3  # layers that spare this much when timed alone cannot lose it all inside the model
_CONVERSION = 300  # multiplications that take as long as turning one result into float and back
_NODE_BYTES = 200  # what the nodes that expand a weight add to the file

Forms = dict[Weight, Form | None]  # None is float


@dataclass
class Speeds:
    """The forms that are still considered for each weight, with their time as a share of float's."""

    graph: Graph
    exported: Exported
    kernels: Kernels
    stopwatch: Stopwatch
    times: dict[Weight, dict[Form, float]] = field(default_factory=dict)
    reasons: dict[Weight, str] = field(default_factory=dict)  # why timing ruled out a weight's faster forms
    _float_seconds: dict[Weight, float] = field(default_factory=dict)  # of the layers that were timed alone
    _measured: bool = False
    _confirmed: list[Forms] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._scale = sample_ratio(self.graph, self.stopwatch.sample)
        self._flops = {node.name: flops(node) for node in self.graph.nodes()}

    def assume(self, forms: Mapping[Weight, Sequence[Form]]) -> None:
        """Start from the nominal times of these forms."""
        self.times = {w: {form: form.nominal_time for form in found} for w, found in forms.items()}

    def keep_only(self, forms: Mapping[Weight, Container[Form]]) -> None:
        """Calibration may have ruled some out."""
        self.times = {w: {f: x for f, x in times.items() if f in forms[w]} for w, times in self.times.items()}

    def rows(self, weight: Weight) -> int:
        """How many times the timed call uses each of the weight's elements.

        A convolution in float among integer ones has its values converted too, which counts as further uses.
        """
        work = sum(self._flops.get(origin(node), 0) for node in weight.nodes) * self._scale
        work *= 1 + _CONVERSION / weight.array[0].size if weight.op == "Conv" else 1
        return max(1, round(work / (2 * weight.array.size)))

    def measure(self) -> None:
        """Time linear layers and recurrences. Layers of one shape share a measurement.

        Convolutions are left to `confirm`, since their cost depends on their neighbours' memory layout.
        """
        alike: dict[tuple, list[Weight]] = defaultdict(list)
        for weight, times in self.times.items():
            if (weight.recurrent or weight.op == "Linear") and any(form.integer for form in times):
                rows = self.rows(weight) // len(weight.nodes) or 1
                alike[weight.op, weight.recurrent, rows, weight.array.shape, *times].append(weight)
        for weights in counted(list(alike.values()), "Timing the integer kernels"):
            shares = self._time_in_model(weights) if weights[0].recurrent else self._time_alone(weights)
            for weight in weights:
                self.times[weight] = _worthwhile(list(self.times[weight]), shares)
                if not any(form.integer for form in self.times[weight]):
                    self.reasons[weight] = (
                        "integer arithmetic is no faster for a layer of this size on this CPU"
                    )
        for weight, times in self.times.items():
            if list(times) == [WEIGHT_ONLY] and bytes_saved(weight) <= 0:
                self.times[weight], self.reasons[weight] = {}, "it is too small to gain from int8"
        self._measured = True

    def confirm(self, forms: Forms, plan: Callable[[Forms], Plan]) -> bool:
        """Whether the whole model is faster for its integer arithmetic. If not, some forms are ruled out."""
        if not self._measured or forms in self._confirmed:
            return True
        integer = {weight: form for weight, form in forms.items() if form and form.integer}
        convolutions = [weight for weight in integer if weight.op.startswith("Conv")]
        others = [weight for weight in integer if weight not in convolutions]
        spared = sum(self._float_seconds.get(w, 0) * (1 - self.times[w][integer[w]]) for w in others)
        if convolutions:  # other layers that also compute in integers are in float on both sides
            without = forms | dict.fromkeys(others)
            if not self._faster(plan(without | dict.fromkeys(convolutions)), plan(without)):
                return self._rule_out(
                    convolutions, "integer convolutions made this model no faster on this CPU"
                )
        elif (
            others
            and spared < _SURE_SECONDS
            and not self._faster(plan(forms | dict.fromkeys(others)), plan(forms))
        ):
            return self._rule_out(others, "integer arithmetic made this model no faster on this CPU")
        self._confirmed.append(forms)
        return True

    def _faster(self, baseline: Plan, other: Plan) -> bool:
        models = (self.kernels.lower(self.exported, plan) for plan in (baseline, other))
        return self.stopwatch.speedup(*models) > 1

    def _rule_out(self, weights: list[Weight], reason: str) -> bool:
        kinds = {weight.op for weight in weights}
        for weight, times in self.times.items():
            if weight.op in kinds and any(form.integer for form in times):
                self.times[weight] = {
                    f: x for f, x in times.items() if not f.integer and bytes_saved(weight) > 0
                }
                self.reasons[weight] = reason
        return False

    def _time_in_model(self, weights: list[Weight]) -> dict[Form, float]:
        """A step's cost is mostly overhead around its product, so a recurrence is timed with all the rest."""
        forms = [form for form in self.times[weights[0]] if form.integer]
        rounded = {w.name: candidates(w, forms, Calibration(), self.kernels) for w in weights}
        plans = [Plan(), *(Plan({name: found[form] for name, found in rounded.items()}) for form in forms)]
        plain, *others = self.stopwatch.seconds(self.kernels.lower(self.exported, plan) for plan in plans)
        return {form: seconds / plain for form, seconds in zip(forms, others, strict=True)}

    def _time_alone(self, weights: list[Weight]) -> dict[Form, float]:
        """A form must win at the sample's own size. With few rows, a larger batch has an equal say."""
        first, forms = weights[0], [form for form in self.times[weights[0]] if form.integer]
        rounded = candidates(first, forms, Calibration(), self.kernels)
        alone, plans = lone_linear(first.array), [Plan(), *(Plan({"weight": rounded[x]}) for x in forms)]
        runs = [self.stopwatch.scratch.open(self.kernels.lower(alone, plan)) for plan in plans]
        rows = min(self.rows(first) // len(first.nodes) or 1, _MOST_ROWS)
        seconds = []
        for count in (rows, _MORE_ROWS) if rows < _FEW_ROWS else (rows,):
            x = {"x": np.random.default_rng(0).standard_normal((count, first.array.shape[1]), np.float32)}
            seconds.append(undisturbed([partial(run, x) for run in runs], seconds=0.1))
        self._float_seconds |= dict.fromkeys(weights, seconds[0][0])
        shares = np.array([found[1:] / found[0] for found in seconds]).T
        # Rounded, so that noise seldom changes a choice.
        steps = 2 * np.round(np.log(shares).mean(1) / math.log(_CLEAR) / 2)
        return {form: float(_CLEAR ** steps[n]) for n, form in enumerate(forms) if shares[n, 0] < 1}


def _worthwhile(forms: Sequence[Form], shares: Mapping[Form, float]) -> dict[Form, float]:
    """`forms` run from the fastest to the most exact. One stays if it clearly beats every more exact one."""
    kept = {form: 1.0 for form in forms if not form.integer}
    if STATIC in shares and DYNAMIC in shares:  # it is the same kernel, with more work around it
        shares = {**shares, DYNAMIC: max(shares[DYNAMIC], shares[STATIC] * _CLEAR**2)}
    for form in reversed(forms):
        if form in shares and shares[form] * _CLEAR < min([1.0, *kept.values()]):
            kept[form] = shares[form]
    return kept


def bytes_saved(weight: Weight) -> int:
    return WEIGHT_ONLY.weight_format.bytes_saved(weight.array) - _NODE_BYTES


def lone_linear(weight: np.ndarray) -> Exported:
    """A model from `x` to `y`, whose one weight is called "weight"."""
    outputs, inputs = weight.shape
    x = ir.val("x", ir.DataType.FLOAT, ["rows", inputs])
    matrix = ir.val("weight", const_value=ir.tensor(weight))
    y = ir.val("y", ir.DataType.FLOAT, ["rows", outputs])
    node = ir.node("Linear", [x, matrix], domain=DOMAIN, outputs=[y], name="linear")
    graph = ir.Graph([x], [y], nodes=[node], initializers=[matrix], opset_imports={"": OPSET}, name="timing")
    return Exported(ir.Model(graph, ir_version=10), {}, {}, {})
