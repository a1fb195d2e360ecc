"""What depends on the encoder's inputs alone runs once, so it goes into a file of its own."""

from pathlib import Path

import onnx_ir as ir

from nnexport.export.editing import remove_unused
from nnexport.generation.lowering import descendants
from nnexport.results.folder import ENCODER_FILE, MODEL_FILE
from nnexport.runtimes.decoder import TARGET, Names
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.scratch import save_apart
from nnexport.tensors import Batch


def save_in_two(model: ir.Model, folder: Path, sample: Batch) -> None:
    """Both files read their weights from one data file, so a table that they share is stored once."""
    model = model.clone()
    ours, others = _inputs(model)
    step = descendants(model.graph, ours)
    for x in others:  # all that the decoder gets is an output of the encoder
        passed = ir.Value(name=f"encoder.{x.name}", type=x.type, shape=x.shape)
        for node, index in [use for use in x.uses() if use.node in step]:
            node.replace_input_with(index, passed)
        model.graph.insert_before(
            model.graph[0], ir.node("Identity", [x], outputs=[passed], name=passed.name)
        )
    made = (y for node in descendants(model.graph, others) - step for y in node.outputs)
    names = sorted(str(y.name) for y in made if step.intersection(y.consumers()))
    save_apart(model, folder / MODEL_FILE)

    encoder, decoder = (ir.load(folder / MODEL_FILE) for _ in range(2))
    values = ir.convenience.create_value_mapping(encoder.graph)
    encoder.metadata_props.clear()
    _cut(encoder, _inputs(encoder)[1], [values[name] for name in names], folder / ENCODER_FILE)
    # The nodes that a lowering adds declare no type, and an input or an output needs one.
    examples = OrtRunner(folder / ENCODER_FILE, threads=1)({str(x.name): sample[str(x.name)] for x in others})
    inputs, read = _inputs(decoder)[0], ir.convenience.create_value_mapping(decoder.graph)
    for name, example in examples.items():
        value = values[name]
        value.dtype = ir.DataType.from_numpy(example.dtype)
        value.shape = value.shape or ir.Shape([None] * example.ndim)
        inputs.append(ir.Value(name=name, type=value.type, shape=value.shape))
        read[name].replace_all_uses_with(inputs[-1])
    ir.save(encoder, folder / ENCODER_FILE)
    _cut(decoder, inputs, list(decoder.graph.outputs), folder / MODEL_FILE)


def _inputs(model: ir.Model) -> tuple[list[ir.Value], list[ir.Value]]:
    """Those of the decoding loop, and the encoder's."""
    ours = [x for x in model.graph.inputs if Names(TARGET).is_ours(str(x.name))]
    return ours, [x for x in model.graph.inputs if x not in ours]


def _cut(model: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value], file: Path) -> None:
    for held, wanted in ((model.graph.inputs, inputs), (model.graph.outputs, outputs)):
        held.clear()
        held.extend(wanted)
    remove_unused(model)
    ir.save(model, file)


def joined(folder: Path) -> ir.Model:
    """The two files as one model again."""
    model, encoder = ir.load(folder / MODEL_FILE), ir.load(folder / ENCODER_FILE).graph
    graph, own = model.graph, ir.convenience.create_value_mapping(model.graph)
    nodes, inputs, results = list(encoder), list(encoder.inputs), list(encoder.outputs)
    weights = list(encoder.initializers.values())
    for part in (encoder.inputs, encoder.outputs, encoder.initializers):
        part.clear()
    encoder.remove(nodes)
    for value in results:
        own[str(value.name)].replace_all_uses_with(value)
        graph.inputs.remove(own[str(value.name)])
    graph.inputs.extend(inputs)
    for value in (*weights, *(y for node in nodes for y in node.outputs)):
        if value.name in own and value not in results:  # a constant that both need
            value.name = f"encoder.{value.name}"
    for value in weights:
        graph.register_initializer(value)
    for node in nodes:
        node.name = f"encoder.{node.name}"
    graph.insert_before(graph[0], nodes)
    return model
