"""From a result's ONNX file and profile to an engine: built here, by trtexec, or by ONNX Runtime.

Engines are strongly typed, and built in a way that TensorRT 10, 11 and -RTX share.
"""

import hashlib
import os
import shlex
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nnexport.errors import InputError
from nnexport.progress import FallbackWarning
from nnexport.results.folder import ENGINE_FILE, MODEL_FILE
from nnexport.results.records import Gpu
from nnexport.results.staging import flush, staging_folder
from nnexport.runtimes import tensorrt as nvidia
from nnexport.runtimes.contract import Guarded
from nnexport.runtimes.onnxruntime import VERSION, checked_providers
from nnexport.tensors import Range, TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

RESPELL = "Spell it with other operations, or use --target cpu."
_CORNERS = ("min", "opt", "max")
# TensorRT has these, most of them as plugins, and TensorRT-RTX lacks them or some of their forms.
_NOT_IN_RTX = ("DeformConv", "NonMaxSuppression", "NonZero", "RoiAlign", "ScatterElements")


class MissingPlugin(InputError):
    """TensorRT-RTX cannot build a file that TensorRT can."""


def describe(node_name: str, op_type: str) -> str:
    """A node in the user's terms. Its name starts with the path of its module."""
    layer = node_name.rpartition("/")[0]
    return f"{op_type} in layer '{layer}'" if layer else f"{op_type} in the model's forward"


def is_misread(node: "ir.Node") -> bool:
    """Most parsers know only the names from before opset 20, and sample the nearest pixel for any other."""
    return node.op_type == "GridSample" and node.attributes.get_string("mode") in ("linear", "cubic")


def value_name(input_name: str, index: int) -> str:
    """In a profile: an element of an input whose values set a size."""
    return f"{input_name}[{index}]"


def build_engine(
    library: nvidia.Library, onnx_file: Path, inputs: Sequence[TensorSpec], profile: Mapping[str, Range]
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
            if library.name == nvidia.RTX and (node := _lacking(onnx_file, error.node_operator())):
                raise MissingPlugin(f"{library} has no {node}. Build the engine with TensorRT, on a GPU.")
        raise InputError(f"{library} cannot read {what}: {why}.\n{RESPELL}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # it would round what the budget has kept in fp32
    if library.name == nvidia.RTX and nvidia.gpu_name():  # its default leaves out some GPUs, such as the T4
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    if profile:
        ranges = builder.create_optimization_profile()
        for spec in inputs:
            if corners := _corners(spec, profile):
                is_size = value_name(spec.name, 0) in profile
                (ranges.set_shape_input if is_size else ranges.set_shape)(spec.name, *corners)
        config.add_optimization_profile(ranges)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        sizes = " ".join(f"{name}={':'.join(map(str, sizes))}" for name, sizes in profile.items())
        remedy = f"Try another --shape-range than {sizes}" if profile else "Try another --precision"
        raise InputError(
            f"{library} cannot build the engine: {library.first_error()}.\n{remedy}, or --target cpu."
        )
    return memoryview(engine)


def engine_obstacle() -> str | None:
    """Why this machine cannot run an engine."""
    if nvidia.gpu_name() is None:
        return "no GPU was found through cuda-bindings"
    return None if nvidia.usable_libraries() else nvidia.missing_library()


def open_engine(folder: Path, gpu: Gpu | None) -> Guarded:
    return Guarded(_engine(folder, gpu), folder / MODEL_FILE, checks_indices=False)


def _engine(folder: Path, gpu: Gpu | None) -> nvidia.EngineRunner:
    """The folder's engine, whatever built it. If none loads here, one is built and kept."""
    file, libraries = folder / MODEL_FILE, nvidia.usable_libraries()
    graph, profile = _graph(file), gpu.profile if gpu else {}
    cause = f"{folder} has no engine"
    for library in libraries if (folder / ENGINE_FILE).is_file() else ():
        try:
            return nvidia.EngineRunner(library, (folder / ENGINE_FILE).read_bytes(), graph)
        except InputError:
            built = f", built by {gpu.engine.library} {gpu.engine.version}," if gpu and gpu.engine else ""
            cause = f"{folder / ENGINE_FILE}{built} does not load here ({library.first_error()})"
    library = libraries[0]
    kept = _cache(file, profile, library, nvidia.gpu_name()) / ENGINE_FILE
    with suppress(OSError, InputError):
        return nvidia.EngineRunner(library, kept.read_bytes(), graph)
    _refuse_misread(graph)
    message = f"{cause}, so {library} builds one, once. `nnexport drift` measures it."
    warnings.warn(message, FallbackWarning, stacklevel=5)
    engine = build_engine(library, file, [nvidia.spec_of(value) for value in graph.inputs], profile)
    try:
        with staging_folder(kept) as staging:
            (staging / ENGINE_FILE).write_bytes(engine)
            flush(staging / ENGINE_FILE)
            (staging / ENGINE_FILE).replace(kept)
    except (OSError, InputError):
        message = f"The engine cannot be kept in {kept.parent}. Set XDG_CACHE_HOME to a writable folder."
        warnings.warn(message, FallbackWarning, stacklevel=5)
    return nvidia.EngineRunner(library, engine, graph)


def provider_options(
    provider: str | None, file: Path, inputs: Sequence[TensorSpec], gpu: Gpu | None
) -> dict[str, str]:
    """For ONNX Runtime's TensorRT provider, which would otherwise build again at each start and new shape.

    `trt_fp16_enable` and `trt_int8_enable` are left off: with either, TensorRT chooses the precisions itself.
    """
    if provider != "tensorrt":
        return {}
    checked_providers(provider)
    _refuse_misread(_graph(file))
    profile = gpu.profile if gpu else {}
    listed = _listed(inputs, profile, quote=False) if profile else {}
    options = {f"trt_profile_{corner}_shapes": shapes for corner, shapes in listed.items()}
    with suppress(OSError):
        (cache := _cache(file, profile, VERSION, nvidia.gpu_name())).mkdir(parents=True, exist_ok=True)
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(cache)}
    return options


def trtexec_line(inputs: Sequence[TensorSpec], profile: Mapping[str, Range]) -> str:
    """The same build as a command for the folder. TensorRT 10 needs --stronglyTyped; 11 accepts it."""
    words = ["trtexec", f"--onnx={MODEL_FILE}", f"--saveEngine={ENGINE_FILE}", "--stronglyTyped", "--noTF32"]
    words += (f"--{corner}Shapes={shapes}" for corner, shapes in _listed(inputs, profile, quote=True).items())
    return shlex.join(words)


def _graph(file: Path) -> "ir.Graph":
    import onnx_ir as ir  # an install for serving on a CPU does without it

    return ir.load(file).graph


def _lacking(file: Path, refused: str) -> str | None:
    """A node that only TensorRT-RTX refuses. For a scatter with a reduction, its error names no operator."""
    for node in _graph(file).all_nodes():
        reduces = node.attributes.get_string("reduction", "none") != "none"
        if node.op_type in _NOT_IN_RTX and (node.op_type == refused or (reduces and not refused)):
            return describe(str(node.name), node.op_type)
    return None


def _refuse_misread(graph: "ir.Graph") -> None:
    for node in filter(is_misread, graph.all_nodes()):
        raise InputError(
            f"TensorRT would sample the nearest pixel for {describe(str(node.name), node.op_type)}. "
            "Run `nnexport optimize` again, with --target tensorrt."
        )


def _cache(file: Path, *builder: object) -> Path:
    """A folder for this file's contents. ONNX Runtime's own key sees only names, not weights."""
    digest = hashlib.sha256(" ".join(map(str, builder)).encode())
    for part in filter(Path.exists, (file, file.with_name(f"{file.name}.data"))):
        with part.open("rb") as opened:
            digest.update(hashlib.file_digest(opened, "sha256").digest())
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "nnexport", digest.hexdigest()[:32])


def _listed(inputs: Sequence[TensorSpec], profile: Mapping[str, Range], *, quote: bool) -> dict[str, str]:
    """Each corner as `x:1x3,y:1`. trtexec has quotes of its own, for a name with a colon."""
    dynamic = {
        f"'{spec.name}'" if quote and ":" in spec.name else spec.name: corners
        for spec in inputs
        if (corners := _corners(spec, profile))
    }
    return {
        corner: ",".join(f"{name}:{'x'.join(map(str, sizes[n]))}" for name, sizes in dynamic.items())
        for n, corner in enumerate(_CORNERS if dynamic else ())
    }


def _corners(spec: TensorSpec, profile: Mapping[str, Range]) -> list[tuple[int, ...]]:
    """An input's least, usual and greatest shape, or values if they set a size. Empty if nothing varies."""
    sizes = list(spec.shape)
    if value_name(spec.name, 0) in profile:
        sizes = [value_name(spec.name, n) for n in range(int(sizes[0]) if sizes else 1)]
    if all(isinstance(size, int) for size in sizes):
        return []
    return [tuple(size if isinstance(size, int) else profile[size][n] for size in sizes) for n in range(3)]
