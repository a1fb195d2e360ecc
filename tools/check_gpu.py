"""Run a CNN, a Transformer and an LSTM on every GPU runtime that this machine has.

    python -m tools.check_gpu [cnn transformer lstm] [--rehearse]

Each result's error is measured on unseen samples and held to the simulated one. It is timed beside its peer:
the unchanged model in the same runtime, in fp16 (in torch itself, fp32). Times include the copies to and from
the GPU. The weights are random, so nothing is downloaded.

The exit status is 0 if all that ran agrees, 1 if something does not or fails, and 2 if nothing could run.
"""

import argparse
import copy
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor, nn

import nnexport
from nnexport.errors import first_line
from nnexport.jobs.pipeline import Result
from nnexport.precision.simulation import Simulator
from nnexport.results.folder import MODEL_FILE, PROGRAM_FILE
from nnexport.runtimes import engines
from nnexport.runtimes import tensorrt as nvidia
from nnexport.runtimes.onnxruntime import PROVIDERS
from nnexport.runtimes.timing import default_threads, interleaved, ratio
from nnexport.targets import torch_tensorrt
from nnexport.tensors import Batch, Runner

_GIVEN, _BATCH = 64, 16
# A GPU sums in another order, and may sum in fp16, so its error may be this much above the simulated one.
_FACTOR, _SLACK = 1.5, {"fp32": 1e-4, "fp16": 2e-3, "int8": 2e-3}
_HEADINGS = ("Model", "Runtime", "Precision", "Simulated error", "Measured", "ms", "Over the peer", "Verdict")


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(64, 256, 2, batch_first=True), nn.Linear(256, 32)

    def forward(self, input: Tensor) -> Tensor:
        return self.head(self.lstm(input)[0])


def _cnn() -> nn.Module:
    widths = ((3, 32), (32, 64), (64, 128), (128, 128))
    stages = (nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in widths)
    return nn.Sequential(*stages, nn.Conv2d(128, 32, 1))


def _transformer() -> nn.Module:
    block = partial(nn.TransformerEncoderLayer, 256, 4, 1024, activation="gelu", batch_first=True)
    return nn.Sequential(block(), block())


# Each model, and the shape of one sample.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "cnn": (_cnn, (3, 128, 128)),
    "transformer": (_transformer, (64, 256)),
    "lstm": (Lstm, (32, 64)),
}


class InFp16(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).half()

    def forward(self, input: Tensor) -> Tensor:
        return self.model(input.half()).float()


class Subject:
    """A model, its results and its stock export, each made when it is first needed."""

    def __init__(self, name: str, folder: Path) -> None:
        torch.manual_seed(0)
        make, shape = MODELS[name]
        self.model, self.folder = make().eval(), folder
        self.given, self.unseen = torch.randn(_GIVEN, *shape), torch.randn(_BATCH, *shape)
        self.batch = {"input": self.unseen.numpy()}
        with torch.no_grad():
            self.expected = self.model(self.unseen).numpy()
        self.result = cache(self._optimize)

    def _optimize(self, target: str, precision: str) -> Result:
        out = self.folder / f"{target}-{precision}"
        return nnexport.optimize(
            self.model, self.given, out, target=target, precision=precision, no_cache=True
        )

    @cached_property
    def stock(self) -> Path:
        file = self.folder / "stock.onnx"
        torch.onnx.export(InFp16(self.model).eval(), (self.unseen,), file, output_names=["y"], verbose=False)
        return file

    def error(self, run: Runner) -> float:
        (actual,) = run(self.batch).values()
        return float(np.linalg.norm(actual - self.expected) / np.linalg.norm(self.expected))


class Backend(NamedTuple):
    name: str
    obstacle: str | None
    target: str
    precisions: tuple[str, ...]
    open: Callable[[Subject, Result], tuple[Runner, Runner]]  # ours, and the peer
    without: tuple[str, ...] = ()  # the models that it has no kernels for


def _on(device: str, module: Callable[[Tensor], Tensor]) -> Runner:
    def run(batch: Batch) -> Batch:
        with torch.no_grad():
            return {"y": module(torch.from_numpy(batch["input"]).to(device)).cpu().numpy()}

    return run


def _torch(device: str, subject: Subject, result: Result) -> tuple[Runner, Runner]:
    torch.backends.cudnn.allow_tf32 = False
    ours, peer = (_on(device, copy.deepcopy(module).to(device)) for module in (result.module, subject.model))
    return ours, peer


def _session(result: Result, provider: str | None) -> Runner:
    session = nnexport.load(result.path, provider=provider)
    return lambda batch: session(**batch)


def stock_engine(library: nvidia.Library, file: Path) -> memoryview:
    """With TensorRT's own defaults."""
    trt = library.module
    builder = trt.Builder(library.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    parsed = parser.parse_from_file(str(file))
    engine = builder.build_serialized_network(network, builder.create_builder_config()) if parsed else None
    if engine is None:
        raise RuntimeError(f"the peer cannot be built: {library.first_error()}")
    return memoryview(engine)


def _tensorrt(subject: Subject, result: Result) -> tuple[Runner, Runner]:
    library = nvidia.library(nvidia.FULL) or nvidia.library(nvidia.RTX)
    assert library is not None
    peer = nvidia.EngineRunner(library, stock_engine(library, subject.stock), ir.load(subject.stock).graph)
    return _session(result, None), peer


def _torch_tensorrt(subject: Subject, result: Result) -> tuple[Runner, Runner]:
    import torch_tensorrt as package

    inputs = [subject.unseen.cuda()]
    peer = package.compile(InFp16(subject.model).eval().cuda(), ir="dynamo", inputs=inputs, min_block_size=1)
    return torch_tensorrt.ProgramRunner(result.path / PROGRAM_FILE, ["input"], ["y"]), _on("cuda", peer)


def _onnx_runtime(provider: str, subject: Subject, result: Result) -> tuple[Runner, Runner]:
    peer = ort.InferenceSession(subject.stock, providers=PROVIDERS[provider])
    return _session(result, provider), lambda batch: {"y": peer.run(None, batch)[0]}


def backends(rehearse: bool) -> Iterator[Backend]:
    device, lossy = "cpu" if rehearse else "cuda", ("int8", "fp16")
    no_gpu = None if rehearse or torch.cuda.is_available() else "torch finds no GPU"
    yield Backend(f"torch, {device}", no_gpu, "cpu", ("fp32",), partial(_torch, device))
    if not rehearse:
        yield Backend("TensorRT", engines.engine_obstacle(), "tensorrt", (*lossy, "fp32"), _tensorrt)
        missing = torch_tensorrt.obstacle()
        yield Backend("Torch-TensorRT", missing, "torch-tensorrt", ("fp16",), _torch_tensorrt, ("lstm",))
    for provider in ("cpu",) if rehearse else ("cuda", "tensorrt"):
        present = PROVIDERS[provider][0] in ort.get_available_providers()
        missing = None if present else "this ONNX Runtime has no such provider"
        yield Backend(
            f"ONNX Runtime, {provider}", missing, "tensorrt", lossy, partial(_onnx_runtime, provider)
        )


def check(subject: Subject, backend: Backend, precision: str) -> tuple[list[str], str | None]:
    """The figures, and what is wrong."""
    result = subject.result(backend.target, precision)
    simulation = Simulator(subject.folder, default_threads()).open(ir.load(result.path / MODEL_FILE))
    ours, peer = backend.open(subject, result)
    simulated, measured = subject.error(simulation), subject.error(ours)
    times = interleaved({"ours": lambda: ours(subject.batch), "peer": lambda: peer(subject.batch)}, seconds=1)
    speed = [f"{1000 * np.median(times['ours']):.3g}", f"{ratio(times['peer'], times['ours']):.2f}x"]
    faults = list(result.report.problems)
    if result.report.precision != precision:
        faults.append(f"the result is {result.report.precision}")
    if not measured <= _FACTOR * simulated + _SLACK[precision]:
        faults.append("the simulation promised less")
    return [f"{simulated:.2g}", f"{measured:.2g}", *speed], "; ".join(faults) or None


def run(names: list[str], every: list[Backend], folder: Path) -> int:
    """Print the table, and return the exit status."""
    skipped = [f"{backend.name}: {backend.obstacle}" for backend in every if backend.obstacle]
    usable, faults = [backend for backend in every if not backend.obstacle], []
    if usable:
        print("|", " | ".join(_HEADINGS), "|\n|" + " --- |" * len(_HEADINGS))
    for name in names if usable else ():
        (folder / name).mkdir()
        subject = Subject(name, folder / name)
        for backend in usable:
            if name in backend.without:
                skipped.append(f"{backend.name} on the {name}: it has no converter for it")
                continue
            for precision in backend.precisions:
                try:
                    figures, fault = check(subject, backend, precision)
                except Exception as error:  # the other runtimes are still worth trying
                    traceback.print_exc()
                    figures, fault = [""] * 4, first_line(error, 200)
                faults.append(fault)
                cells = (name, backend.name, precision, *figures, f"FAILED: {fault}" if fault else "agrees")
                print("|", " | ".join(cells), "|", flush=True)
    for line in skipped:
        print(f"Skipped {line}.")
    if not faults:
        print("Nothing has run, so nothing is proven.")
    return 2 if not faults else int(any(faults))


def main() -> None:
    parser = argparse.ArgumentParser(description="Hold each GPU runtime to the simulation, and time it.")
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument(
        "--rehearse", action="store_true", help="try this tool on the CPU, which proves no GPU"
    )
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"choose from {', '.join(MODELS)}, not {', '.join(sorted(unknown))}")
    print(
        f"GPU: {nvidia.gpu_name() or 'none found'}; torch {torch.__version__}; ONNX Runtime {ort.__version__}"
    )
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(run(list(dict.fromkeys(options.models)), list(backends(options.rehearse)), Path(folder)))


if __name__ == "__main__":
    main()
