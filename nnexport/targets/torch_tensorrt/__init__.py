"""Build with Torch-TensorRT's dynamo compiler. The folder also gets the same model as standard ONNX."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from nnexport.errors import InputError, first_line
from nnexport.export.exporter import Exported
from nnexport.graph import axes
from nnexport.graph.graph import Graph, layers_of
from nnexport.loading.data.samples import Samples
from nnexport.loading.messages import needs_trust
from nnexport.precision.plan import Precisions
from nnexport.progress import announce
from nnexport.results.folder import PROGRAM_FILE
from nnexport.results.records import Engine, Gpu
from nnexport.runtimes.scratch import Stopwatch
from nnexport.targets.target import Built, Profile, Shipped
from nnexport.targets.tensorrt.gpu import GpuTarget
from nnexport.targets.torch_tensorrt.program import export_program
from nnexport.tensors import Batch, Runner

_INSTALL = "pip install 'nnexport[torch-tensorrt]'"
_OTHER_TARGET = "Use --target tensorrt"


class TorchTensorRT(GpuTarget):
    def check_available(self) -> None:
        if self.settings.precision == "int8":
            raise InputError(
                f"--target torch-tensorrt compiles in fp32 or fp16. {_OTHER_TARGET} for int8, "
                f"or add --precision fp16, which needs a GPU and: {_INSTALL}"
            )
        if missing := obstacle():
            raise InputError(
                f"--target torch-tensorrt cannot run here: {missing}. With an NVIDIA GPU: {_INSTALL}\n"
                "--target tensorrt works without that package and without a GPU."
            )

    def profile(self, graph: Graph, exported: Exported, samples: Samples) -> Profile:
        for node in graph.nodes():
            if getattr(node.target, "namespace", None) == "nnexport":
                layer = next(filter(None, layers_of(node)), "the model's forward")
                raise InputError(
                    f"Torch-TensorRT has no converter for the packed recurrence in {layer}. "
                    f"{_OTHER_TARGET}, which writes it in standard ONNX."
                )
        profile = super().profile(graph, exported, samples)
        for condition in graph.conditions:  # the program has no size check, so the profile has to do its work
            names = [
                name
                for name, group in axes.named_axes(graph.inputs).items()
                if set(group) & set(condition.axes)
            ]
            if not condition.is_bound and any(profile[name][0] < profile[name][2] for name in names):
                raise InputError(
                    f"The model was captured for {condition.text(graph.inputs)}, which a program cannot "
                    f"check. {_OTHER_TARGET}, or give --shape-range a single size for {' and '.join(names)}."
                )
        return profile

    def build(
        self, graph: Graph, chosen: Precisions, profile: Profile, stopwatch: Stopwatch, folder: Path
    ) -> Built:
        self.save_onnx(graph, chosen, folder)
        announce("Compiling with Torch-TensorRT")
        program = export_program(graph, profile, chosen.fp16)
        _compile(move_to_device_pass(program, "cuda"), folder / PROGRAM_FILE)
        version, device = _package().__version__, torch.cuda.get_device_name()
        engine = Engine(library="torch-tensorrt", version=version, device=device)
        return Built(chosen.layers, gpu=Gpu(profile=profile, engine=engine))

    def open_on_gpu(self, shipped: Shipped, outputs: list[str]) -> Runner | None:
        inputs = [spec.name for spec in shipped.inputs]
        if obstacle():
            return None
        if not shipped.trusted:  # torch_tensorrt.load unpickles freely
            raise needs_trust(f"Opening {PROGRAM_FILE} can run code", "Simulate it with --provider cpu")
        return ProgramRunner(shipped.folder / PROGRAM_FILE, inputs, outputs)


def obstacle() -> str | None:
    """What this machine lacks to compile or run a program."""
    if importlib.util.find_spec("torch_tensorrt") is None:
        return "torch-tensorrt is not installed"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    try:
        _package()
    except Exception as error:  # such as its libraries being built for another torch
        return f"torch-tensorrt fails to import ({first_line(error, 160)})"
    return None


def _compile(program: ExportedProgram, file: Path) -> None:
    """The compiler swallows unknown keywords, and may hand back plain PyTorch with only a warning."""
    package = _package()
    inputs = [x.cuda() for x in program.example_inputs[0]]
    try:
        compiled = package.dynamo.compile(
            program,
            arg_inputs=inputs,
            min_block_size=1,
            require_full_compilation=True,
            pass_through_build_failures=True,
            disable_tf32=True,
            use_fp32_acc=True,  # as the simulation that chose the precisions assumes
        )
    except Exception as error:
        raise InputError(
            f"Torch-TensorRT cannot compile the model: {first_line(error)}\n{_OTHER_TARGET}."
        ) from error
    if not any(isinstance(part, package.dynamo.runtime.TorchTensorRTModule) for part in compiled.modules()):
        raise InputError(f"Torch-TensorRT built no engine, and left the model in PyTorch. {_OTHER_TARGET}.")
    # Without retracing, the symbolic sizes stay as they are.
    package.save(compiled, str(file), arg_inputs=inputs, retrace=False)


class ProgramRunner:
    """The saved program, loaded again as a user loads it."""

    def __init__(self, file: Path, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        try:
            self._module = _package().load(str(file)).module()
        except Exception as error:
            raise InputError(
                f"Cannot load {file}: {first_line(error)} Run `nnexport optimize` again on this machine."
            ) from error
        self._inputs, self._outputs = inputs, outputs

    def __call__(self, batch: Batch) -> Batch:
        with torch.no_grad():
            result = self._module(*(torch.tensor(batch[name], device="cuda") for name in self._inputs))
        tensors = [result] if isinstance(result, torch.Tensor) else result
        return {name: y.cpu().numpy() for name, y in zip(self._outputs, tensors, strict=True)}


def _package() -> Any:
    return importlib.import_module("torch_tensorrt")
