"""A checkpoint may lack a weight, such as one for training alone, if the captured graph does not read it."""

from collections.abc import Iterable

import torch

from nnexport.errors import InputError
from nnexport.graph.capture import plain_capture
from nnexport.graph.decompositions import DECOMPOSITIONS
from nnexport.graph.original import Original
from nnexport.loading.messages import listed
from nnexport.loading.model.source import MissingWeights
from nnexport.tensors import Batch, TensorSpec


def refuse_if_read(missing: MissingWeights, original: Original, sample: Batch) -> None:
    """A run would not do: the graph also holds what other values select, such as both sides of torch.cond."""
    tensors = original.module.state_dict()
    try:
        read = _storages(_read_tensors(original, sample))
    except Exception:  # without a graph, nothing shows that a weight is unread
        read = _storages(tensors.values())
    # One that is no longer there was a part of another, as a normalized weight's scale is.
    if needed := [key for key in missing.keys if key not in tensors or _storages([tensors[key]]) & read]:
        raise InputError(f"{missing.problem} {listed(needed, 4)}, which the model reads. {missing.remedy}")


def _read_tensors(original: Original, sample: Batch) -> list[torch.Tensor]:
    specs = [TensorSpec(name, x.shape, x.dtype.name) for name, x in sample.items()]
    program = plain_capture(original, sample, specs, DECOMPOSITIONS)
    program.graph.eliminate_dead_code()
    used = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    stored = program.state_dict | program.constants
    return [stored[x.target] for x in program.graph_signature.input_specs if x.target and x.arg.name in used]


def _storages(values: Iterable[object]) -> set[int]:
    """Memory tells a weight, since it may be read under another name."""
    dense = (x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return {x.untyped_storage().data_ptr() for x in dense}
