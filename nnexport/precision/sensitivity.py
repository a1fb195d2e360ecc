"""Sensitivity: predict how much of the drift budget each form of each weight would spend.

Running the model once for each layer and form would take minutes. Instead, one backward pass of a random
projection of the outputs gives every layer's gradient g. A local error d moves that projection by g . d,
and the projection is drawn so that the expected square of this is the share of the budget that d costs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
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
from nnexport.precision.forms import STATIC, Form, QParams, QuantizedWeight
from nnexport.precision.joining import is_joined
from nnexport.precision.plan import Plan
from nnexport.precision.weights import Weight
from nnexport.tensors import Batch
from nnexport.verdict.budget import Budget

Sensitivity = dict[tuple[Weight, Form], float]

# Errors also act through argmax and the like, so a local error always counts a little.
_WITHOUT_GRADIENT = 1e-4
_ROWS = 48  # of a linear layer, for each batch: about this many at random, and as many that weigh most
_MASK = -1e9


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
    """For the nodes of these names."""
    recorder = _Recorder(graph.module, wanted)
    with torch.enable_grad():
        outputs = recorder.run(*(torch.tensor(batch[spec.name]) for spec in graph.inputs))
        gradients = _gradients(outputs, batch, budget, recorder.seen, random)
    return {name: Traced(args, y.detach(), gradients[name]) for name, (args, y) in recorder.seen.items()}


def predict_sensitivity(
    graph: Graph,
    exported: Exported,
    candidates: Mapping[Weight, Candidates],
    activations: Mapping[str, QParams],
    batches: Iterable[Batch],
    budget: Budget,
) -> Sensitivity:
    plain = (weight for weight in candidates if not weight.recurrent)
    uses = {origin(node): (weight, node) for weight in plain for node in (*weight.nodes, *weight.lookups)}
    static = Plan({w.name: own[STATIC] for w, own in candidates.items() if STATIC in own}, dict(activations))
    totals: Sensitivity = defaultdict(float)
    random = torch.Generator().manual_seed(0)
    count = 0
    for batch in batches:
        count += 1
        for name, (args, y, gradient) in traced_with_gradients(graph, uses, batch, budget, random).items():
            (weight, node), factor = uses[name], torch.ones(())
            if node.op_type == "Linear" and gradient is not None and gradient.any():
                rows, factor = _telling_rows(gradient, random)
                x, y, gradient = (z.detach().reshape(-1, z.shape[-1])[rows] for z in (args[0], y, gradient))
                args = (x, *args[1:])
            for form, quantized in candidates[weight].items():
                with torch.no_grad():
                    error = _simulate(node, args, quantized, static, exported) - y
                share = _WITHOUT_GRADIENT * error.square().sum() / y.square().sum().clamp(min=1e-30)
                if gradient is not None:
                    moved = (gradient * error).sum(1 if node.op_type.startswith("Conv") else -1)
                    share += (factor * moved.square()).sum()
                totals[weight, form] += float(share.nan_to_num(1e30))
    in_loops = {weight: found for weight, found in candidates.items() if weight.recurrent}
    return {key: total / count for key, total in totals.items()} | rough_sensitivity(in_loops, budget)


def _telling_rows(gradient: torch.Tensor, random: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows drawn by the size of their gradient, with the factors that keep a sum over them unbiased."""
    size = gradient.reshape(-1, gradient.shape[-1]).double().nan_to_num(0, 0, 0).square().sum(1)
    chance = (_ROWS * size / size.sum()).clamp(min=_ROWS / len(size), max=1) * (size > 0)
    rows = (torch.rand(len(size), generator=random) < chance).nonzero()[:, 0]
    return rows, (1 / chance[rows]).float()


def rough_sensitivity(candidates: Mapping[Weight, Candidates], budget: Budget) -> Sensitivity:
    """From each weight's rounding alone. It only orders the search, which measures."""
    return {
        (weight, form): _from_rounding(weight, quantized, budget)
        for weight, found in candidates.items()
        for form, quantized in found.items()
    }


def _from_rounding(weight: Weight, quantized: QuantizedWeight, budget: Budget) -> float:
    smoothing = 1 if quantized.smoothing is None else quantized.smoothing
    error = quantized.values * quantized.row_scale() / smoothing - weight.array
    relative = np.linalg.norm(error) / max(float(np.linalg.norm(weight.array)), 1e-30)
    return float(relative / max(budget.max_drift, 1e-9)) ** 2 * (2 if quantized.form.integer else 1)


def _gradients(
    outputs: Iterable[torch.Tensor],
    batch: Batch,
    budget: Budget,
    seen: Mapping[str, tuple[tuple, torch.Tensor]],
    random: torch.Generator,
) -> dict[str, torch.Tensor | None]:
    named = zip(budget.tasks, outputs, strict=True)
    moving = {name: y.nan_to_num(0, 0, _MASK) for name, y in named if y.requires_grad and y.numel()}
    probes = _probes({name: y.detach().numpy() for name, y in moving.items()}, batch, budget, random)
    terms = [
        (moving[name] * torch.from_numpy(np.asarray(weights, np.float32))).sum() for name, weights in probes
    ]
    if not terms or not seen:
        return dict.fromkeys(seen)
    results = [result for _, result in seen.values()]
    return dict(
        zip(seen, torch.autograd.grad(torch.stack(terms).sum(), results, allow_unused=True), strict=True)
    )


def _probes(
    outputs: Batch, batch: Batch, budget: Budget, random: torch.Generator
) -> Iterator[tuple[str, Any]]:
    """Random weights for the outputs' errors, in units of the budget, as the outputs' tasks give them.

    The worst part decides the verdict, so for each limit the reading that weighs errors most stands for all.
    """

    def noise(y: np.ndarray) -> np.ndarray:
        return torch.randn(y.shape, generator=random).numpy()

    units = {"error": max(budget.max_drift, 1e-9), "KL": max(budget.max_kl or 0, 1e-18) ** 0.5}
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
                yield name, max(weights, key=np.linalg.norm) / units[limit]
    for task in (x for x in budget.answering if x.derives and outputs.keys() >= set(x.purpose.outputs)):
        own = task.probes(outputs, {name: noise(outputs[name]) for name in task.purpose.outputs})
        yield from ((name, weights / units["error"]) for name, weights in own.items())


def _simulate(
    node: ir.Node,
    args: tuple,
    weight: QuantizedWeight,
    static: Plan,
    exported: Exported,
) -> torch.Tensor:
    """What the node would give with `weight`, from the arguments of its torch original.

    In the plan `static`, every layer that can has a fixed range.
    """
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
        x = static.activations[str(source(node).name)].fake_quantize(x)
    y = torch.ops.aten.convolution(x, values * scale / smoothing, bias, *args[3:])
    if weight.form.clips and not is_joined(node, static):
        result, clip = regions.result_of(node)
        rounded = (qparams := static.activations[str(result.name)]).fake_quantize(y)
        clip = (qparams.low, None) if qparams.floored else clip
        y = rounded if clip is None else y + rounded.clamp(*clip) - y.clamp(*clip)
    return y * _channel_scale(node.outputs[0], exported)


def _channel_scale(value: ir.Value, exported: Exported) -> torch.Tensor | float:
    """Equalization changed the ONNX model and not the torch graph; this is the factor between them."""
    encoding = exported.encodings.get(str(value.name))
    if encoding is None or value.shape is None:
        return 1.0
    return torch.tensor(encoding.scale).reshape(-1, *[1] * (len(value.shape) - 2))
