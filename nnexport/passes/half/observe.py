"""Watch a model's values: how large they get, and where fp16 loses them."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from nnexport.drift.instrument import SEEN, instrumented
from nnexport.drift.metrics import Tally
from nnexport.export.editing import array
from nnexport.passes.half.convert import floats, to_half
from nnexport.runtimes.scratch import Scratch
from nnexport.runtimes.simulation import Simulator
from nnexport.tensors import Batch

_BLAME = 0.5  # the share of a node's harm that goes to the nodes whose rounded results it reads


def largest_values(
    model: ir.Model, nodes: Sequence[ir.Node], batches: Iterable[Batch], scratch: Scratch
) -> dict[str, float]:
    """The greatest finite magnitude of each value that would become fp16 with `nodes`."""
    constants = {str(value.name): array(value) for node in nodes for value in floats(node)}
    largest = {name: 0.0 if known is None else _magnitude(known) for name, known in constants.items()}
    varying = [name for name, known in constants.items() if known is None]
    run = scratch.open(instrumented(model, varying, cut=False))
    for batch in batches:
        seen = run(batch)
        largest.update((name, max(largest[name], _magnitude(seen[name + SEEN]))) for name in varying)
    return largest


def _magnitude(x: np.ndarray) -> float:
    """Infinity, as in a mask, is the same in fp16."""
    size = max(x.max(initial=0), -x.min(initial=0))
    return float(size if np.isfinite(size) else np.abs(x[np.isfinite(x)]).max(initial=0))


def ranked_by_harm(
    model: ir.Model, half: Sequence[ir.Node], batches: Iterable[Batch], simulator: Simulator
) -> list[ir.Node]:
    """A node's harm is the error that its result has beyond that of its inputs.

    Where large values cancel, the error shows at the subtraction but was made before it, so harm also
    flows backwards.
    """
    errors = _errors(model, half, batches, simulator)

    def worst(values: Iterable[ir.Value | None]) -> float:
        return max((errors.get(str(value.name), 0.0) for value in values if value is not None), default=0.0)

    harms: dict[ir.Node, float] = {}
    for node in reversed(model.graph):
        later = (harms.get(user, 0.0) for value in node.outputs for user in value.consumers())
        harms[node] = max(worst(node.outputs) - worst(node.inputs), _BLAME * max(later, default=0.0))
    return sorted(half, key=lambda node: -harms[node])


def _errors(
    model: ir.Model, half: Sequence[ir.Node], batches: Iterable[Batch], simulator: Simulator
) -> dict[str, float]:
    names = [
        str(y.name) for node in model.graph for y in node.outputs if y.dtype == ir.DataType.FLOAT and y.name
    ]
    rounded = to_half(model, half)
    present = ir.convenience.create_value_mapping(rounded.graph)
    tallies = {name: Tally() for name in names if name in present}
    runs = [simulator.open(instrumented(each, tallies, cut=False)) for each in (model, rounded)]
    for batch in batches:
        exact, actual = (run(batch) for run in runs)
        for name, tally in tallies.items():
            tally.add(exact[name + SEEN], actual[name + SEEN])
    return {name: tally.error if tally.error < 1 else 1.0 for name, tally in tallies.items()}  # NaN too
