"""Build a strongly typed engine, here or with trtexec, in a way that TensorRT 10, 11 and -RTX share."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnexport.errors import InputError
from nnexport.report.folder import ENGINE_FILE, MODEL_FILE
from nnexport.report.records import Range
from nnexport.runtimes.tensorrt import Library
from nnexport.targets.tensorrt.rules import describe
from nnexport.tensors import TensorSpec


def build_engine(
    library: Library, onnx_file: Path, inputs: Sequence[TensorSpec], profile: Mapping[str, Range]
) -> memoryview:
    """The serialized engine. Its precisions are those of the file, whatever would be faster."""
    trt = library.module
    library.errors.clear()
    builder = trt.Builder(library.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse_from_file(str(onnx_file)):  # by its path, so that external weights are found
        what, why = "the model", library.first_error()
        if parser.num_errors:
            error = parser.get_error(0)
            what = describe(error.node_name(), error.node_operator()) if error.node_operator() else what
            why = " ".join(error.desc().split())[:300].rstrip(".")
        raise InputError(
            f"{library} cannot read {what}: {why}.\nSpell it with other operations, or use --target cpu."
        )

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # it would round what the budget has kept in fp32
    if profile:
        ranges = builder.create_optimization_profile()
        for spec in inputs:
            if shapes := _corners(spec.shape, profile):
                ranges.set_shape(spec.name, *shapes)
        config.add_optimization_profile(ranges)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        sizes = " ".join(f"{name}={':'.join(map(str, sizes))}" for name, sizes in profile.items())
        remedy = f"Try another --shape-range than {sizes}" if profile else "Try another --precision"
        raise InputError(
            f"{library} cannot build the engine: {library.first_error()}.\n{remedy}, or --target cpu."
        )
    return memoryview(engine)


def trtexec_line(inputs: Sequence[TensorSpec], profile: Mapping[str, Range]) -> str:
    """The same build as a command for the folder. TensorRT 10 needs --stronglyTyped; 11 accepts it."""
    words = ["trtexec", f"--onnx={MODEL_FILE}", f"--saveEngine={ENGINE_FILE}", "--stronglyTyped", "--noTF32"]
    dynamic = {_quoted(entry.name): shapes for entry in inputs if (shapes := _corners(entry.shape, profile))}
    for n, flag in enumerate(("minShapes", "optShapes", "maxShapes") if dynamic else ()):
        listed = (f"{name}:{'x'.join(map(str, shapes[n]))}" for name, shapes in dynamic.items())
        words.append(f"--{flag}={','.join(listed)}")
    return shlex.join(words)


def _quoted(name: str) -> str:
    """trtexec has quotes of its own, inside the shell's, for a name with a colon."""
    return f"'{name}'" if ":" in name else name


def _corners(shape: Sequence[int | str], profile: Mapping[str, Range]) -> list[tuple[int, ...]]:
    """The least, the usual and the greatest shape of an input; empty if it has no dynamic axis."""
    if all(isinstance(size, int) for size in shape):
        return []
    return [tuple(size if isinstance(size, int) else profile[size][n] for size in shape) for n in range(3)]
