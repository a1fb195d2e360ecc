"""Predict how much of the drift budget each choice would spend.

Running the model once for each layer and choice would take minutes. Instead, one backward pass of a random
projection of the outputs gives every layer's gradient g. A local error d moves that projection by g . d,
and the projection is drawn so that the expected square of this is the share of the budget that d costs.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import fx

from nnexport.drift.outputs import Scores
from nnexport.export.editing import array, operand, source
from nnexport.export.exporter import Exported, origin
from nnexport.graph.graph import Graph
from nnexport.passes.quantize.sites import Site
from nnexport.report.records import Settings
from nnexport.targets import regions
from nnexport.targets.plan import Choice, Grid, Kind
from nnexport.tensors import Batch

Harms = dict[tuple[Site, Kind], float]

# Errors also act through argmax and the like, so a local error always counts a little.
_WITHOUT_GRADIENT = 1e-4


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


def predict_harms(
    graph: Graph,
    exported: Exported,
    choices: Mapping[Site, Mapping[Kind, Choice]],
    grids: Mapping[str, Grid],
    batches: Iterable[Batch],
    scores: Mapping[str, Scores],
    settings: Settings,
) -> Harms:
    uses = {origin(node): (site, node) for site in choices for node in (*site.nodes, *site.lookups)}
    harms: Harms = defaultdict(float)
    random = torch.Generator().manual_seed(0)
    count = 0
    for batch in batches:
        count += 1
        recorder = _Recorder(graph.module, uses)
        with torch.enable_grad():
            outputs = recorder.run(*(torch.tensor(batch[spec.name]) for spec in graph.inputs))
            gradients = _gradients(outputs, scores.values(), settings, recorder.seen, random)
        for name, (args, result) in recorder.seen.items():
            (site, node), y, gradient = uses[name], result.detach(), gradients.pop(name)
            for kind, choice in choices[site].items():
                with torch.no_grad():
                    error = _simulate(node, args, choice, grids, exported) - y
                harm = _WITHOUT_GRADIENT * error.square().sum() / y.square().sum().clamp(min=1e-30)
                if gradient is not None:
                    harm += (
                        (gradient * error).sum(1 if node.op_type.startswith("Conv") else -1).square().sum()
                    )
                harms[site, kind] += float(harm.nan_to_num(1e30))
    return {key: total / count for key, total in harms.items()}


def _gradients(
    outputs: Iterable[torch.Tensor],
    scores: Iterable[Scores],
    settings: Settings,
    seen: Mapping[str, tuple[tuple, torch.Tensor]],
    random: torch.Generator,
) -> dict[str, torch.Tensor | None]:
    terms = []
    for y, kind in zip(outputs, scores, strict=True):
        if not y.requires_grad:
            continue
        y = y.nan_to_num(0, 0, 0)
        size = y.detach().norm().clamp(min=1e-30) * max(settings.max_drift, 1e-9)
        terms.append((y * torch.randn(y.shape, generator=random)).sum() / size)
        if kind.axis is not None and settings.max_kl is not None:
            # To second order, KL is half the variance of the change in log-probability.
            log_p = (y.clamp(min=1e-30).log() if kind.probabilities else y).log_softmax(kind.axis)
            noise = torch.randn(y.shape, generator=random) * (log_p.detach() / 2).exp()
            rows = y.numel() / y.shape[kind.axis]
            terms.append((log_p * noise).sum() / (2 * rows * max(settings.max_kl, 1e-18)) ** 0.5)
    if not terms or not seen:
        return dict.fromkeys(seen)
    results = [result for _, result in seen.values()]
    return dict(
        zip(seen, torch.autograd.grad(torch.stack(terms).sum(), results, allow_unused=True), strict=True)
    )


def _simulate(
    node: ir.Node, args: tuple, choice: Choice, grids: Mapping[str, Grid], exported: Exported
) -> torch.Tensor:
    """What the node would give under `choice`, from the arguments of its torch original."""
    values, scale = torch.from_numpy(choice.values), torch.from_numpy(choice.row_scale())
    smoothing = 1 if choice.smoothing is None else torch.from_numpy(choice.smoothing)
    if node.op_type == "Gather":
        return values[args[1]] * scale[args[1]] / smoothing
    offset = choice.bias(array(operand(node, 2)))
    bias = None if offset is None else torch.tensor(offset)
    x = args[0] / _channel_scale(source(node), exported)
    if node.op_type == "Linear":
        x = (x if choice.shift is None else x - torch.from_numpy(choice.shift)) / smoothing
        return F.linear(_rounded_rows(x, choice), values * scale, bias)
    if choice.kind == "static":
        x = _on_grid(x, grids[str(source(node).name)])
    y = torch.ops.aten.convolution(x, values * scale, bias, *args[3:])
    if choice.kind == "static":
        result, clip = regions.result_of(node)
        rounded = _on_grid(y, grids[str(result.name)])
        y = rounded if clip is None else y + rounded - y.clamp(*clip)
    return y * _channel_scale(node.outputs[0], exported)


def _channel_scale(value: ir.Value, exported: Exported) -> torch.Tensor | float:
    """Equalization changed the ONNX model and not the torch graph; this is the factor between them."""
    encoding = exported.encodings.get(str(value.name))
    if encoding is None or value.shape is None:
        return 1.0
    return torch.tensor(encoding.scale).reshape(-1, *[1] * (len(value.shape) - 2))


def _rounded_rows(x: torch.Tensor, choice: Choice) -> torch.Tensor:
    assert choice.grid is not None
    if choice.kind == "static":
        return _on_grid(x, choice.grid)
    if choice.kind == "dynamic":
        zero = choice.grid.zero
        step = torch.maximum(x.amax(-1, keepdim=True) / (255 - zero), x.amin(-1, keepdim=True) / -zero)
        return _stepped(x, step)
    if choice.kind == "blockwise":
        blocks = x.split(choice.block, -1)
        return torch.cat([_stepped(block, block.abs().amax(-1, keepdim=True) / 127) for block in blocks], -1)
    return x


def _stepped(x: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    return (x / step.clamp(min=1e-30)).round() * step


def _on_grid(x: torch.Tensor, grid: Grid) -> torch.Tensor:
    low, high = grid.limits
    return (x / grid.step).round().clamp(low - grid.zero, high - grid.zero) * grid.step
