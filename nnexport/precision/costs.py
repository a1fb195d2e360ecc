"""A fixed model of the time that a call takes, so that no choice of forms depends on this machine.

Each kernel's time is linear in four counts: its calls, its multiplications, the weights that it fetches, and
the values that it reads and writes. A target brings the rates, which `tools/fit_costs.py` measures.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache

import onnx_ir as ir

from nnexport.export.editing import RECURRENT, source
from nnexport.export.exporter import Exported, origin
from nnexport.graph.cost import Load
from nnexport.graph.graph import Graph
from nnexport.precision.borders import Junction, junctions
from nnexport.precision.forms import STATIC, Form
from nnexport.precision.plan import Counts, Rates, Work
from nnexport.precision.weights import Weight
from nnexport.tensors import Batch

Forms = dict[Weight, Form | None]  # None is float

# Where a target has no rates, a form takes its nominal share of these, which are counted in multiplications.
_NOMINAL = {"linear": Counts(products=1, weights=4), "convolution": Counts(products=1, weights=4, values=150)}
_WIDE_GROUP = 32  # channels, from which a group runs much like a convolution of its own
_NOTHING = Load(0, 0)


class Costs:
    """At `sample`, where the graph has these `loads`. Times are in the rates' unit, so only ratios count."""

    def __init__(
        self,
        graph: Graph,
        exported: Exported,
        weights: Sequence[Weight],
        sample: Batch,
        loads: Mapping[str, Load],
        rates: Rates | None,
    ) -> None:
        self._rates, self._sample, self._loads = rates, sample, loads
        self._grows = bool(graph.free_axes())
        self._loops = {
            x: node for node in exported.model.graph if node.op_type == "Scan" for x in _body(node)
        }
        self._weights = {node: weight for weight in weights for node in weight.nodes}
        convolutions = [node for node in self._weights if node.op_type == "Conv"]
        self._around = list(junctions(exported.model.graph, convolutions, self._size)) if rates else []
        counted = {origin(self._loops.get(node, node)) for node in self._weights}
        counted |= {origin(node) for part in self._around for node in part.nodes}
        rest = [load for name, load in self._loads.items() if name not in counted and load.moves]
        self._rest = Counts(len(rest), sum(x.products for x in rest), 0, sum(x.values for x in rest))
        self.layer_time, self._part_time = cache(self._layer_time), cache(self._time_around)

    def time(self, forms: Forms) -> float:
        """Of the whole model."""
        layers = sum(self.layer_time(weight, form) for weight, form in forms.items())
        return self._priced([("other", self._rest)]) + layers + self._borders(self._around, forms)

    def time_with(self, forms: Forms, weight: Weight, form: Form | None) -> float:
        """Of one weight's layers in `form`, and of the conversions beside them if the rest has `forms`."""
        near = self._near(weight)
        return self.layer_time(weight, form) + (self._borders(near, forms | {weight: form}) if near else 0)

    def scales(self, weight: Weight, form: Form) -> bool:
        """Whether `form` keeps up with float on a large batch, where only the time for each row counts."""
        per_row = [(kind, x._replace(calls=0, weights=0)) for kind, x in self._layer_work(weight)]
        own, plain = (self._priced((_kernel(kind, y), x) for kind, x in per_row) for y in (form, None))
        return own <= plain or not self._grows

    def neighbours(self, weight: Weight) -> set[Weight]:
        """The convolutions whose conversions depend on this weight's form."""
        return {self._weights[node] for part in self._near(weight) for node in part.convolutions} - {weight}

    def share(self, weights: Iterable[Weight]) -> float:
        """Of all the model's multiplications."""
        own = sum(self._products(node) for weight in weights for node in weight.nodes)
        return min(own / max(sum(load.products for load in self._loads.values()), 1), 1.0)

    def work(self, forms: Forms) -> Iterator[Work]:
        """All that `time` adds up."""
        yield "other", self._rest
        for weight, form in forms.items():
            yield from ((_kernel(kind, form), counts) for kind, counts in self._layer_work(weight))
        for part in self._around:
            yield from part.work(self._integer(part, forms))

    def _layer_time(self, weight: Weight, form: Form | None) -> float:
        work = self._layer_work(weight)
        if self._rates:
            return self._priced((_kernel(kind, form), counts) for kind, counts in work)
        rates = _NOMINAL["convolution" if weight.op == "Conv" else "linear"]
        return (form.nominal_time if form else 1) * sum(counts.at(rates) for _, counts in work)

    def _layer_work(self, weight: Weight) -> Iterator[tuple[str, Counts]]:
        for node in weight.nodes:
            size, products = weight.array.size, self._products(node)
            steps = self._loads.get(origin(self._loops.get(node, node)), _NOTHING).steps
            if node.op_type in RECURRENT:  # one product for all inputs, and one for the state in each step
                (sides, gates, inputs), state = weight.array.shape, weight.state_array.size
                rows = products / (size + state)
                yield "linear", Counts(sides, rows * size, size, rows * sides * (gates + inputs))
                yield "recurrence", Counts(steps * sides, rows * state, steps * state, rows * sides * gates)
            elif node.op_type == "Linear":
                yield (
                    "linear",
                    Counts(steps, products, steps * size, products / size * sum(weight.array.shape)),
                )
            else:
                values = self._size(source(node)) + self._size(node.outputs[0])
                yield _kind_of_convolution(weight), Counts(1, products, size, values)

    def _products(self, node: ir.Node) -> float:
        """The layers in a loop's step share its multiplications by their sizes."""
        if (loop := self._loops.get(node)) is None:
            return self._loads.get(origin(node), _NOTHING).products
        sizes = {x: self._weights[x].array.size for x in _body(loop) if x in self._weights}
        return self._loads.get(origin(loop), _NOTHING).products * sizes[node] / sum(sizes.values())

    def _size(self, value: ir.Value) -> int:
        if (maker := value.producer()) is not None:
            return self._loads.get(origin(maker), _NOTHING).values
        return self._sample[str(value.name)].size if value.name in self._sample else 0

    def _near(self, weight: Weight) -> list[Junction]:
        return [part for part in self._around if not part.convolutions.isdisjoint(weight.nodes)]

    def _borders(self, parts: Iterable[Junction], forms: Forms) -> float:
        return sum(self._part_time(part, self._integer(part, forms)) for part in parts)

    def _integer(self, part: Junction, forms: Forms) -> frozenset[ir.Node]:
        return frozenset(x for x in part.convolutions if forms.get(self._weights[x]) is STATIC)

    def _time_around(self, part: Junction, integer: frozenset[ir.Node]) -> float:
        return self._priced(part.work(integer))

    def _priced(self, work: Iterable[Work]) -> float:
        return sum(counts.at(self._rates[kernel]) for kernel, counts in work) if self._rates else 0.0


def _kernel(kind: str, form: Form | None) -> str:
    return f"{form.name if form and form.integer else 'float'} {kind}"


def _kind_of_convolution(weight: Weight) -> str:
    """Runtimes have their best kernels for pictures, with whole blocks of channels or one channel a group."""
    outputs, inputs, *window = weight.array.shape
    if len(window) != 2:
        return "depthwise 1d convolution" if inputs == 1 and weight.groups > 1 else "1d convolution"
    if weight.groups == 1 or inputs >= _WIDE_GROUP:
        return "first convolution" if inputs <= 3 else "convolution"
    return "depthwise convolution" if inputs == 1 and outputs == weight.groups else "grouped convolution"


def _body(loop: ir.Node) -> ir.Graph:
    return loop.attributes["body"].as_graph()
