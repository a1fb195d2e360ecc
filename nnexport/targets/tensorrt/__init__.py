"""TensorRT: standard ONNX with int8 as Q/DQ pairs always, and its engine where a TensorRT is installed."""

from pathlib import Path

import onnx_ir as ir

from nnexport.export.doubles import narrow_sizes
from nnexport.export.exporter import Exported
from nnexport.graph.graph import Graph
from nnexport.precision.plan import Precisions
from nnexport.progress import announce
from nnexport.results.folder import ENGINE_FILE, MODEL_FILE
from nnexport.results.records import Check, Engine, Gpu
from nnexport.runtimes import engines
from nnexport.runtimes import tensorrt as runtime
from nnexport.runtimes.scratch import Stopwatch
from nnexport.targets.target import Built, Profile, Shipped
from nnexport.targets.tensorrt.gpu import GpuTarget
from nnexport.targets.tensorrt.rules import check_rules, refuse_unchecked_indices, refuse_unreadable
from nnexport.targets.tensorrt.spellings import respelled
from nnexport.tensors import Runner


class TensorRT(GpuTarget):
    def check_available(self) -> None:
        """The ONNX file needs nothing, and the engine can be built later."""

    def adapted(self, exported: Exported) -> Exported:
        exported = respelled(exported)
        narrow_sizes(exported.model)
        refuse_unreadable(exported.model)
        refuse_unchecked_indices(exported.model)
        return exported

    def build(
        self, graph: Graph, chosen: Precisions, profile: Profile, stopwatch: Stopwatch, folder: Path
    ) -> Built:
        self.save_onnx(graph, chosen, folder)
        engine, libraries = None, runtime.usable_libraries()
        lacks_library = runtime.gpu_name() and not libraries
        warnings = [f"No engine was built, because {runtime.missing_library()}."] if lacks_library else []
        for library in libraries[:1]:
            announce(f"Building the engine with {library}")
            try:
                built = engines.build_engine(library, folder / MODEL_FILE, graph.inputs, profile)
            except engines.MissingPlugin as error:
                warnings.append(f"No engine was built. {error}")
            else:
                (folder / ENGINE_FILE).write_bytes(built)
                device, size = runtime.gpu_name(), built.nbytes
                engine = Engine(library=library.name, version=library.version, device=device, bytes=size)
        if self.settings.lowest_precision == "int8" and not chosen.plan.weights:
            cause = "The layers give the reasons" if chosen.calibrated else "Give --data to calibrate on"
            warnings.append(
                f"No layer runs in int8, so the result is fp32. {cause}, or try --precision fp16."
            )
        gpu = Gpu(profile=profile, trtexec=engines.trtexec_line(graph.inputs, profile), engine=engine)
        return Built(chosen.layers, warnings=warnings, gpu=gpu)

    def file_checks(self, model: ir.Model) -> list[Check]:
        return [check_rules(model)]

    def open_on_gpu(self, shipped: Shipped, outputs: list[str]) -> Runner | None:
        try:
            return None if engines.engine_obstacle() else engines.open_engine(shipped.folder, shipped.gpu)
        except engines.MissingPlugin:
            return None
