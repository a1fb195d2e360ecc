"""What passes between the choice of precisions and a target."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import WEIGHTED
from nnexport.export.exporter import Exported
from nnexport.graph.layers import Call
from nnexport.precision.forms import Form, QParams, QuantizedWeight
from nnexport.precision.validation import Validation
from nnexport.results.records import Arithmetic, Layer, Pass, Precision, Search
from nnexport.runtimes.scratch import Stopwatch


@dataclass
class Plan:
    """How each weight runs. An empty plan is the float model."""

    weights: dict[str, QuantizedWeight] = field(default_factory=dict)  # by name; absent means float
    activations: dict[str, QParams] = field(default_factory=dict)  # the values around convolutions, by name
    bf16: bool = False  # what is not int8 computes in bf16

    def weight_of(self, node: ir.Node) -> QuantizedWeight | None:
        """Of a linear layer or a convolution; None for float, and for any other node."""
        weight = node.inputs[1] if node.op_type in WEIGHTED else None
        return None if weight is None else self.weights.get(str(weight.name))

    def form_of(self, node: ir.Node) -> Form | None:
        return weight.form if (weight := self.weight_of(node)) else None


class Counts(NamedTuple):
    """What a kernel's time is made of; or, as rates, the time for one of each."""

    calls: float = 0
    products: float = 0
    weights: float = 0  # that it fetches
    values: float = 0  # that it reads and writes

    def at(self, rates: "Counts") -> float:
        return sum(count * rate for count, rate in zip(self, rates, strict=True))


Work = tuple[str, Counts]  # with the name of the kernel that does it
Rates = Mapping[str, Counts]


@dataclass(frozen=True)
class Kernels:
    """What the quantizer needs to know of a target."""

    lower: Callable[[Exported, Plan], ir.Model]  # gives a model that the target's scratch folder opens
    forms: tuple[Form, ...]  # from the fastest to the most exact
    neighbours: Callable[[ir.Node], np.ndarray]  # pairs of weight columns whose sum its kernels limit
    signed: bool  # activations are symmetric int8, not uint8 with a zero point
    timed: bool  # timings on this machine say something about the target
    tests_rows: bool = False  # its static linear layers rescale each row that their range would clip
    keeps_pixels: bool = False  # its convolutions can read an 8-bit picture's own integers
    joins_addends: bool = False  # it runs two summed pointwise convolutions as one
    rates: Rates | None = None  # for the cost model; without them, each form takes its nominal time
    transposed: bool = False  # it runs transposed convolutions in int8 too
    recurrences: bool = True  # it has forms for the layers inside a loop
    needs_data: bool = False  # without calibration it rounds nothing
    fp16: bool = False  # what lies between its int8 layers is faster in fp16
    # Given a choice, returns it with the rest in bf16 if that is faster and inside the budget.
    bf16: Callable[["Precisions", Validation, Stopwatch], "Precisions"] | None = None
    suits: Callable[[ir.Node, Form], bool] = lambda *_: True  # whether that layer may take that form


class LayerPrecision(NamedTuple):
    """How one layer runs, and why. The names are those of the report's fields."""

    precision: Precision
    lowering: str | None
    precision_reason: str


class Fp16Model(NamedTuple):
    model: ir.Model  # in standard ONNX, with its layer map
    origins: set[str]  # the nodes of the torch graph that are wholly in fp16
    masking: set[str]  # those of them that read a mask, which has to be raised into fp16's range


@dataclass(frozen=True)
class Precisions:
    """What was chosen: for the target to build, and for the report to tell."""

    exported: Exported  # in float; for int8, with its channels equalized
    plan: Plan = field(default_factory=Plan)
    fp16: Fp16Model | None = None  # it stands in for the two above
    precision: Precision = "fp32"
    calibrated: bool = False
    layers: Mapping[Call, LayerPrecision] = field(default_factory=dict)  # those that are absent are fp32
    passes: list[Pass] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    search: Search | None = None
    arithmetic: Arithmetic | None = None


def with_precisions(layers: Iterable[Layer], chosen: Mapping[Call, LayerPrecision]) -> list[Layer]:
    found = ((layer, chosen.get(Call(layer.name, layer.call))) for layer in layers)
    return [layer.model_copy(update=how._asdict()) if how else layer for layer, how in found]
