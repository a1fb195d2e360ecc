"""TensorRT: standard ONNX with int8 as Q/DQ pairs always, and its engine where a TensorRT is installed."""

from pathlib import Path

import onnx_ir as ir

from nnexport.export.editing import WEIGHTED
from nnexport.graph.graph import Graph
from nnexport.graph.layers import Call
from nnexport.precision.plan import LayerPrecision, Precisions
from nnexport.report.folder import ENGINE_FILE, MODEL_FILE
from nnexport.report.progress import announce
from nnexport.report.records import Check, Engine, Gpu
from nnexport.runtimes import tensorrt as runtime
from nnexport.runtimes.scratch import Stopwatch
from nnexport.targets.target import Built, Profile, Shipped
from nnexport.targets.tensorrt.engine import build_engine, trtexec_line
from nnexport.targets.tensorrt.gpu import GpuTarget
from nnexport.targets.tensorrt.rules import check_rules
from nnexport.tensors import Runner


class TensorRT(GpuTarget):
    def check_available(self) -> None:
        """The ONNX file needs nothing, and the engine can be built later."""

    def build(
        self, graph: Graph, chosen: Precisions, profile: Profile, stopwatch: Stopwatch, folder: Path
    ) -> Built:
        self.save_onnx(graph, chosen, folder)
        engine = None
        # TensorRT proper times its kernels as it builds, so it needs a GPU.
        if library := (runtime.gpu_name() and runtime.library(runtime.FULL)) or runtime.library(runtime.RTX):
            announce(f"Building the engine with {library}")
            (folder / ENGINE_FILE).write_bytes(
                build_engine(library, folder / MODEL_FILE, graph.inputs, profile)
            )
            engine = Engine(library=library.name, version=library.version, device=runtime.gpu_name())
        warnings = []
        if self.settings.lowest_precision == "int8" and not chosen.plan.weights:
            cause = "The layers give the reasons" if chosen.calibrated else "Give --data to calibrate on"
            warnings.append(
                f"No layer runs in int8, so the result is fp32. {cause}, or try --precision fp16."
            )
        gpu = Gpu(profile=profile, trtexec=trtexec_line(graph.inputs, profile), engine=engine)
        return Built(_as_in_the_file(chosen), warnings=warnings, gpu=gpu)

    def file_checks(self, model: ir.Model) -> list[Check]:
        return [check_rules(model)]

    def open_on_gpu(self, shipped: Shipped, outputs: list[str]) -> Runner | None:
        if runtime.engine_obstacle(shipped.folder, shipped.gpu):
            return None
        return runtime.open_engine(shipped.folder, shipped.gpu)


def _as_in_the_file(chosen: Precisions) -> dict[Call, LayerPrecision]:
    """Only layers that multiply by a weight are int8 in the file. What joins them is TensorRT's choice."""
    nodes = [node for node in chosen.exported.model.graph if node.op_type in WEIGHTED]
    weighted = {call for node in nodes for call in chosen.exported.owners_of(node)}
    return {call: how for call, how in chosen.layers.items() if call in weighted or how.precision != "int8"}
