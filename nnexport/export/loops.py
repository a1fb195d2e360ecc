"""Translate our recurrent operators to ONNX's LSTM, GRU, RNN and Scan."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript import opset20 as op
from torch.export import Dim, ExportedProgram

from nnexport.export.editing import clean_up
from nnexport.graph.loops import traced_size
from nnexport.graph.recurrent.scan import SCAN, decode
from nnexport.graph.recurrent.standard import DIRECTIONS


def recurrence(
    x: Any,
    input_weight: Any,
    state_weight: Any,
    bias: Any,
    lengths: Any,
    initial: Sequence[Any],
    cell: str,
    direction: str,
) -> Any:
    lengths = None if lengths is None else op.Cast(lengths, to=ir.DataType.INT32)
    inputs = (x, input_weight, state_weight, bias, lengths, *initial)
    settings = {"direction": direction, "hidden_size": state_weight.shape[-1]}
    if cell == "lstm":
        return op.LSTM(*inputs, **settings)
    if cell.startswith("gru"):
        return op.GRU(*inputs, linear_before_reset=int(cell == "gru"), **settings)
    activation = "Tanh" if cell == "rnn_tanh" else "Relu"
    return op.RNN(*inputs, activations=[activation] * len(DIRECTIONS[direction]), **settings)


def scans(program: ExportedProgram, to_onnx: Callable[[ExportedProgram], ir.Model]) -> dict[Any, Callable]:
    """The translation of `program`'s scans. Each step is exported by itself first, with `to_onnx`."""
    bodies: dict[tuple, ir.Model] = {}
    for node in program.graph.find_nodes(op="call_function", target=SCAN):
        step, initial, sequences, shared, _ = torch.fx.node.map_arg(node.args, lambda x: x.meta["val"])
        if (key := _key(step, initial, sequences, shared)) not in bodies:
            bodies[key] = to_onnx(_step_program(step, initial, sequences, shared))
            clean_up(bodies[key])
            common.LiftSubgraphInitializersToMainGraphPass()(bodies[key])
    numbers = itertools.count()

    def scan(
        step: str, initial: Sequence[Any], sequences: Sequence[Any], shared: Sequence[Any], reverse: bool
    ) -> Any:
        body = _subgraph(bodies[_key(step, initial, sequences, shared)], shared, f"step{next(numbers)}.")
        node = op.Scan(
            *initial,
            *sequences,
            body=body,  # type: ignore[arg-type]
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(reverse)] * len(sequences),
            scan_output_directions=[int(reverse)] * (len(body.outputs) - len(initial)) or None,
        ).producer()
        node.resize_outputs(len(body.outputs))
        return list(node.outputs)

    return {SCAN: scan}


def _key(step: str, *operands: Sequence[Any]) -> tuple:
    """Equal for a torch node and for its ONNX operands."""
    tensors = list(itertools.chain(*operands))
    return step, *(tuple(n if isinstance(n, int) else None for n in x.shape) for x in tensors)


def _step_program(step: str, initial: Any, sequences: Any, shared: Any) -> ExportedProgram:
    operands = [(x, x.shape[skip:]) for xs, skip in ((initial, 0), (sequences, 1), (shared, 0)) for x in xs]
    inputs = tuple(torch.zeros([traced_size(n) for n in sizes], dtype=x.dtype) for x, sizes in operands)
    dynamic = [{k: Dim.AUTO for k, n in enumerate(sizes) if not isinstance(n, int)} for _, sizes in operands]
    return torch.export.export(decode(step), inputs, dynamic_shapes=dynamic)


def _subgraph(model: ir.Model, shared: Sequence[ir.Value], prefix: str) -> ir.Graph:
    """A copy of the step that reads `shared` from the graph around it, and shares no name with that."""
    model = model.clone()
    common.OutputFixPass()(model)
    body = model.graph
    for value in reversed(shared):
        body.inputs.pop().replace_all_uses_with(value)
    values = [*body.inputs, *body.initializers.values()]
    for node in ir.traversal.RecursiveGraphIterator(body):
        node.metadata_props.clear()
        node.name = f"{prefix}{node.name}"
        values += node.outputs
    for value in values:
        value.name = f"{prefix}{value.name}"
        if value.shape is not None:  # the step's symbols mean other sizes outside it
            value.shape = ir.Shape([n if isinstance(n, int) else None for n in value.shape])
    body.name = prefix.rstrip(".")
    body.metadata_props.clear()
    return body
