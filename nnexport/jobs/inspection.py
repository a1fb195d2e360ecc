"""`nnexport inspect`: what a model is made of and what the passes would do. It writes nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from nnexport.graph.cost import operation_bytes, operation_flops
from nnexport.graph.graph import Graph, layers_of
from nnexport.graph.layers import Call
from nnexport.graph.original import Original
from nnexport.graph.recurrent.scan import SCAN
from nnexport.graph.recurrent.standard import RECURRENCE
from nnexport.graph.reference import checked_original
from nnexport.loading.data.samples import load_samples
from nnexport.loading.model import describe, load_model
from nnexport.optional import lost_stages, tolerating
from nnexport.prepare import rewrite
from nnexport.progress import announce
from nnexport.report.inspection import Cost, Inspection, LayerCost
from nnexport.results.records import Settings
from nnexport.tensors import Batch
from nnexport.torch_private import watching_operations
from nnexport.workspace import ordinary_torch

aten = torch.ops.aten

# Where each operation that int8 can replace has its weight. A scan has them in a list.
_WEIGHT_ARGUMENT = {
    aten.linear.default: 1,
    aten.convolution.default: 1,
    aten.embedding.default: 0,
    RECURRENCE: 1,
    SCAN: 3,
}


@ordinary_torch()
@tolerating()
def inspect(model: Any, *, input: Sequence[str] = (), **loading: Any) -> Inspection:
    """The counts are those of the untouched model on one made-up sample. `loading` goes to `load_model`."""
    announce("Loading the model")
    source = load_model(model, **loading)
    samples = load_samples(source, None, input)
    original = checked_original(source, samples)
    rewritten = rewrite(original, samples, Settings())
    announce("Counting each layer's work")
    layers = layer_costs(original, rewritten.graph.sample)
    return Inspection(
        model=source.name,
        shapes={name: list(x.shape) for name, x in rewritten.graph.sample.items()},
        layers=layers,
        total=Cost(**{field: sum(getattr(layer, field) for layer in layers) for field in Cost.model_fields}),
        passes=rewritten.passes,
        int8_candidates=_int8_candidates(rewritten.graph),
        notes=source.notes + samples.notes + lost_stages(),
    )


def layer_costs(original: Original, sample: Batch) -> list[LayerCost]:
    """In the order of their first calls. A container that does nothing itself is left out."""
    layers = _count_parameters(original.module)
    started = _count_work(original, sample, layers)
    place, places = 0, {}
    for name in layers:  # a module that is never called stays behind the one defined before it
        place = places[name] = started.get(name, place)
    containers = {name.rpartition(".")[0] for name in layers if name}
    return [
        layer
        for layer in sorted(layers.values(), key=lambda layer: places[layer.name])
        if layer.parameters or layer.tied_to or layer.bytes or (layer.calls and layer.name not in containers)
    ]


def _count_parameters(model: nn.Module) -> dict[str, LayerCost]:
    layers: dict[str, LayerCost] = {}
    holders: dict[tuple[int, int], str] = {}  # by memory, since two Parameter objects may share it
    for path, module in model.named_modules():
        name, kind = describe(module, path)
        layer = layers.setdefault(name, LayerCost(name=name, type=kind))
        for parameter in module.parameters(recurse=False):
            is_dense = parameter.layout == torch.strided
            memory = parameter.data_ptr() if is_dense else id(parameter), parameter.numel()
            if memory not in holders:
                holders[memory] = name
                layer.parameters += parameter.numel()
            elif holders[memory] not in (name, *layer.tied_to):
                layer.tied_to.append(holders[memory])
    return layers


def _count_work(original: Original, sample: Batch, layers: dict[str, LayerCost]) -> dict[str, int]:
    """Run the model, and book each kernel to the innermost running module. Returns who started when."""
    running: list[LayerCost] = []
    started: dict[str, int] = {}

    def on_module(call: Call, side: str, values: list[torch.Tensor]) -> None:
        layer = layers[call.name]
        if side == "in":
            started.setdefault(call.name, len(started))
            layer.calls += 1
            running.append(layer)
        else:
            running.pop()
        if call.number == 0:
            setattr(layer, f"{side}puts", [list(x.shape) for x in values])

    def on_operation(*operation: Any) -> None:
        if running:
            running[-1].flops += operation_flops(*operation)
            running[-1].bytes += operation_bytes(*operation)

    with original.watched(on_module), watching_operations(on_operation):
        original.call(sample)
    return started


def _int8_candidates(graph: Graph) -> list[str]:
    def has_weight(node: Any) -> bool:
        found = node.args[_WEIGHT_ARGUMENT[node.target]]
        return any(arg.op == "get_attr" for arg in (found if isinstance(found, list) else [found]))

    return layers_of(*filter(has_weight, graph.nodes(*_WEIGHT_ARGUMENT)))
