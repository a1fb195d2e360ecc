"""Sensitivity: predict how much of the drift budget each form of each weight would spend.

Running the model once for each layer and form would take minutes. Instead, one backward pass of a random
projection of the outputs gives every layer's gradient g. A local error d moves that projection by g . d,
and the projection is drawn so that the expected square of this is the share of the budget that d costs.
The error and the KL each have a projection of their own, so that the prediction serves for any limits.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import fx

from nnexport.export.editing import source
from nnexport.export.exporter import Exported, origin
from nnexport.graph.graph import Graph
from nnexport.precision import regions
from nnexport.precision.candidates import Candidates
from nnexport.precision.forms import Form, QParams, QuantizedWeight
from nnexport.precision.weights import Weight
from nnexport.tensors import Batch
from nnexport.verdict.budget import Budget

Sensitivity = dict[tuple[Weight, Form], float]

# Errors also act through argmax and the like, so a local error always counts a little.
_WITHOUT_GRADIENT = 1e-4
_ROWS = 48  # of a linear layer, for each batch: about this many at random, and as many that weigh most
_MASK = -1e9
_LIMITS = ("error", "KL")


class Shares(NamedTuple):
    """What one form of a weight would spend of a limit of 1."""

    error: float  # of the error's square
    kl: float = 0.0
    local: float = 0.0  # of any budget

    def of(self, budget: Budget) -> float:
        error, kl = _units(budget)
        return self.error / error**2 + self.kl / kl**2 + self.local


def _units(budget: Budget) -> tuple[float, float]:
    return max(budget.max_drift, 1e-9), max(budget.max_kl or 0, 1e-18) ** 0.5


class _Recorder(fx.Interpreter):
    """Runs the graph, and keeps the arguments and the result of the wanted nodes."""

    def __init__(self, module: fx.GraphModule, wanted: Iterable[str]) -> None:
        super().__init__(module)
        self.wanted = set(wanted)
        self.seen: dict[str, tuple[tuple, torch.Tensor]] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.name in self.wanted:
            result = result if result.requires_grad else result.detach().requires_grad_()
            self.seen[node.name] = (self.fetch_args_kwargs_from_env(node)[0], result)
        return result


class Traced(NamedTuple):
    args: tuple
    result: torch.Tensor
    gradient: torch.Tensor | None  # of the random projection; None if no output depends on the node


def traced_with_gradients(
    graph: Graph, wanted: Iterable[str], batch: Batch, budget: Budget, random: torch.Generator
) -> dict[str, Traced]:
    """For the nodes of these names. The projection is in units of the budget."""
    recorder = _Recorder(graph.module, wanted)
    projections = _projections(recorder, graph, batch, budget, random)
    with torch.enable_grad():
        terms = [x / unit for x, unit in zip(projections, _units(budget), strict=True)]
        gradients = _gradients(terms[0] + terms[1], recorder)
    return {name: Traced(args, y.detach(), gradients[name]) for name, (args, y) in recorder.seen.items()}


def predict_shares(
    graph: Graph,
    exported: Exported,
    candidates: Mapping[Weight, Candidates],
    activations: Mapping[str, QParams],
    joined: Container[ir.Node],
    batches: Iterable[Batch],
    budget: Budget,
) -> dict[tuple[Weight, Form], Shares]:
    """Of the `budget`, only the tasks count. The results of `joined` convolutions are not rounded."""
    uses = {origin(x): (w, x) for w, own in candidates.items() if own for x in (*w.nodes, *w.lookups)}
    totals = {(weight, form): np.zeros(3) for weight, own in candidates.items() for form in own}
    random = torch.Generator().manual_seed(0)
    count = 0
    for batch in batches:
        count += 1
        recorder = _Recorder(graph.module, uses)
        error, kl = _projections(recorder, graph, batch, budget, random)
        by_limit = _gradients(error, recorder, again=kl.requires_grad), _gradients(kl, recorder)
        for name, (args, y) in recorder.seen.items():
            (weight, node), gradients = uses[name], [own[name] for own in by_limit]
            spent = _spending(node, args, y.detach(), gradients, random)
            for form, quantized in candidates[weight].items():
                totals[weight, form] += spent(
                    partial(_simulate, node, quantized, activations, node in joined, exported)
                )
        del recorder, by_limit
    return {key: Shares(*(total / max(count, 1)).tolist()) for key, total in totals.items()}


def _spending(
    node: ir.Node, args: tuple, y: torch.Tensor, gradients: list[torch.Tensor | None], random: torch.Generator
) -> Callable[[Callable[[tuple], torch.Tensor]], list[float]]:
    """A function that gives the `Shares` of a stand-in for the node, which takes the node's arguments."""
    factor, moving = torch.ones(()), [x for x in gradients if x is not None and x.any()]
    if node.op_type == "Linear" and moving:
        rows, factor = _telling_rows(moving, random)

        def picked(z: torch.Tensor) -> torch.Tensor:
            return z.detach().reshape(-1, z.shape[-1])[rows]

        args, y = (picked(args[0]), *args[1:]), picked(y)
        gradients = [None if x is None else picked(x) for x in gradients]
    features = 1 if node.op_type.startswith("Conv") else -1

    @torch.no_grad()
    def spent(stand_in: Callable[[tuple], torch.Tensor]) -> list[float]:
        error = stand_in(args) - y
        moved = (torch.zeros(()) if x is None else (x * error).sum(features) for x in gradients)
        local = _WITHOUT_GRADIENT * error.square().sum() / y.square().sum().clamp(min=1e-30)
        return [float(x.nan_to_num(1e30)) for x in (*((factor * x.square()).sum() for x in moved), local)]

    return spent


def _telling_rows(
    gradients: Sequence[torch.Tensor], random: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows drawn by the size of their gradients, with the factors that keep a sum over them unbiased."""
    sizes = (x.reshape(-1, x.shape[-1]).double().nan_to_num(0, 0, 0).square().sum(1) for x in gradients)
    size = torch.stack([x / x.sum().clamp(min=1e-300) for x in sizes]).mean(0)
    chance = (_ROWS * size).clamp(min=_ROWS / len(size), max=1) * (size > 0)
    rows = (torch.rand(len(size), generator=random) < chance).nonzero()[:, 0]
    return rows, (1 / chance[rows]).float()


def rough_shares(candidates: Mapping[Weight, Candidates]) -> dict[tuple[Weight, Form], Shares]:
    """From each weight's rounding alone. It only orders the search, which measures."""
    return {
        (weight, form): Shares(_from_rounding(weight, quantized))
        for weight, found in candidates.items()
        for form, quantized in found.items()
    }


def _from_rounding(weight: Weight, quantized: QuantizedWeight) -> float:
    smoothing = 1 if quantized.smoothing is None else quantized.smoothing
    error = quantized.values * quantized.row_scale() / smoothing - weight.array
    relative = np.linalg.norm(error) / max(float(np.linalg.norm(weight.array)), 1e-30)
    return float(relative) ** 2 * (2 if quantized.form.integer else 1)


@torch.enable_grad()
def _projections(
    recorder: _Recorder, graph: Graph, batch: Batch, budget: Budget, random: torch.Generator
) -> list[torch.Tensor]:
    """Runs the graph. One number for each of `_LIMITS`, which has no gradient if no output has that limit."""
    outputs = recorder.run(*(torch.tensor(batch[spec.name]) for spec in graph.inputs))
    named = zip(budget.tasks, outputs, strict=True)
    moving = {name: y.nan_to_num(0, 0, _MASK) for name, y in named if y.requires_grad and y.numel()}
    sums = dict.fromkeys(_LIMITS, torch.zeros(()))
    for limit, name, weights in _probes(
        {name: y.detach().numpy() for name, y in moving.items()}, batch, budget, random
    ):
        sums[limit] = sums[limit] + (moving[name] * torch.from_numpy(np.asarray(weights, np.float32))).sum()
    return list(sums.values())


def _gradients(
    projection: torch.Tensor, recorder: _Recorder, again: bool = False
) -> dict[str, torch.Tensor | None]:
    """At each recorded node. With `again`, another backward pass may follow."""
    if not projection.requires_grad or not (results := [result for _, result in recorder.seen.values()]):
        return dict.fromkeys(recorder.seen)
    gradients = torch.autograd.grad(projection, results, retain_graph=again, allow_unused=True)
    return dict(zip(recorder.seen, gradients, strict=True))


def _probes(
    outputs: Batch, batch: Batch, budget: Budget, random: torch.Generator
) -> Iterator[tuple[str, str, Any]]:
    """Random weights for the outputs' errors, as their tasks give them, each with its limit and its output.

    The worst part decides the verdict, so for each limit the reading that weighs errors most stands for all.
    """

    def noise(y: np.ndarray) -> np.ndarray:
        return torch.randn(y.shape, generator=random).numpy()

    for name, y in outputs.items():
        readings, dims = budget.readings(budget.tasks[name], name), budget.shapes.get(name, ())
        for limit in dict.fromkeys(x.limit for x in readings):
            drawn = noise(y)
            found = (
                x.probe(y, dims, batch, drawn)
                for x in readings
                if x.limit == limit and (x.axis or 0) < max(y.ndim, 1)
            )
            if weights := [x for x in found if x is not None]:
                yield limit, name, max(weights, key=np.linalg.norm)
    for task in (x for x in budget.answering if x.derives and outputs.keys() >= set(x.purpose.outputs)):
        own = task.probes(outputs, {name: noise(outputs[name]) for name in task.purpose.outputs})
        yield from (("error", name, weights) for name, weights in own.items())


def _simulate(
    node: ir.Node,
    weight: QuantizedWeight,
    activations: Mapping[str, QParams],
    is_joined: bool,
    exported: Exported,
    args: tuple,
) -> torch.Tensor:
    """What the node would give with `weight`, from the arguments of its torch original."""
    values, scale = torch.from_numpy(weight.values), torch.from_numpy(weight.row_scale())
    smoothing = 1 if weight.smoothing is None else torch.from_numpy(weight.smoothing)
    if node.op_type == "Gather":
        return values[args[1]] * scale[args[1]] / smoothing
    offset = weight.bias(node)
    bias = torch.zeros(len(values)) if offset is None else torch.tensor(offset)
    x = args[0] / _channel_scale(source(node), exported)
    if node.op_type == "Linear":
        x = (x if weight.shift is None else x - torch.from_numpy(weight.shift)) / smoothing
        return F.linear(weight.form.round_input(x, weight), values * scale, bias)
    if weight.shift is not None:  # an 8-bit picture, which rounding leaves as it is
        bias = bias - (values * scale / smoothing * torch.from_numpy(weight.shift)).flatten(1).sum(1)
    elif weight.form.clips:
        x = activations[str(source(node).name)].fake_quantize(x)
    y = torch.ops.aten.convolution(x, values * scale / smoothing, bias, *args[3:])
    if weight.form.clips and not is_joined:
        result, clip = regions.result_of(node)
        rounded = (qparams := activations[str(result.name)]).fake_quantize(y)
        clip = (qparams.low, None) if qparams.floored else clip
        y = rounded if clip is None else y + rounded.clamp(*clip) - y.clamp(*clip)
    return y * _channel_scale(node.outputs[0], exported)


def _channel_scale(value: ir.Value, exported: Exported) -> torch.Tensor | float:
    """Equalization changed the ONNX model and not the torch graph; this is the factor between them."""
    encoding = exported.encodings.get(str(value.name))
    if encoding is None or value.shape is None:
        return 1.0
    return torch.tensor(encoding.scale).reshape(-1, *[1] * (len(value.shape) - 2))
