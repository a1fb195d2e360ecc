"""What TensorRT and Torch-TensorRT share: the ONNX file, the profile, and how a result is measured.

Drift is measured on the GPU where there is one. Otherwise it is simulated on the CPU, and the report says so.
"""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from nnexport.compare.bounds import WHOLE
from nnexport.drift.verify import Measurement
from nnexport.errors import InputError, first_line
from nnexport.export.exporter import Exported
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.loading.data.samples import Samples
from nnexport.loading.data.split import Part, Split
from nnexport.loading.messages import NeedsTrust
from nnexport.precision.forms import DYNAMIC, STATIC
from nnexport.precision.plan import Kernels, Precisions
from nnexport.precision.simulation import Simulator
from nnexport.progress import announce
from nnexport.results.folder import MODEL_FILE
from nnexport.results.records import Check, Output
from nnexport.runtimes.engines import provider_options
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.scratch import Scratch, save
from nnexport.targets.cpu.layouts import neighbours
from nnexport.targets.qdq import lower
from nnexport.targets.target import Profile, Shipped, Target
from nnexport.targets.tensorrt.profiles import make_profile, shape_inputs, within_profile
from nnexport.targets.tensorrt.spellings import with_recurrences_apart
from nnexport.tensors import Runner
from nnexport.verdict.budget import Budget
from nnexport.verdict.rule import severity

_PLAIN_SAMPLES = 8


class GpuTarget(Target):
    def profile(self, graph: Graph, exported: Exported, samples: Samples) -> Profile:
        return make_profile(graph, samples, self.settings.shape_range, shape_inputs(exported.model))

    @property
    def kernels(self) -> Kernels:
        """A plain ONNX Runtime session fuses Q/DQ into its integer kernels, so their limits hold here too."""
        return Kernels(
            lower,
            (STATIC, DYNAMIC),
            neighbours,
            recurrences=False,
            needs_data=True,
            signed=True,
            timed=False,
            transposed=True,
            fp16=True,
        )

    def emulated(self, scratch: Scratch) -> Scratch:
        return Simulator.inside(scratch)

    def save_onnx(self, graph: Graph, chosen: Precisions, folder: Path) -> None:
        model = chosen.fp16.model if chosen.fp16 else lower(chosen.exported, chosen.plan)
        model = with_recurrences_apart(model) if chosen.plan.weights else model
        floats = ir.DataType.FLOAT  # TensorRT has no double
        save(self.checked(model, graph, floats), folder / MODEL_FILE)

    def open(self, shipped: Shipped, scratch: Scratch) -> Runner:
        return scratch.open(ir.load(shipped.file))

    @abstractmethod
    def open_on_gpu(self, shipped: Shipped, outputs: list[str]) -> Runner | None:
        """None if this machine cannot try."""

    def file_checks(self, model: ir.Model) -> list[Check]:
        return []

    def measure(
        self, original: Original, shipped: Shipped, split: Split, budget: Budget, scratch: Scratch
    ) -> Measurement:
        """The layers' figures are always simulated, because an engine shows none of its inner tensors."""
        found, samples = super().measure(original, shipped, split, budget, scratch), split.held_out
        if shipped.provisional and any(budget.problems(found.drift)):
            return found
        plain = self._plain_session(shipped.file, samples.first(_PLAIN_SAMPLES), budget, found.drift.outputs)
        checks = [*found.checks, *self.file_checks(ir.load(shipped.file)), plain]
        found = replace(found, checks=checks, simulated=True)
        fitting = within_profile(shipped.gpu.profile if shipped.gpu else {}, shipped.inputs, samples)
        if not fitting:
            warning = "No held-out sample fits the engine's sizes. Give samples of the size in --shape-range."
            found = replace(found, warnings=[*found.warnings, warning])
        if shipped.provider in ("cuda", "tensorrt"):
            options = provider_options(shipped.provider, shipped.file, shipped.inputs, shipped.gpu)
            run = OrtRunner(shipped.file, threads=scratch.threads, provider=shipped.provider, options=options)
            return _on_gpu(found, len(samples), run, fitting if options else samples, budget)
        try:
            if shipped.provider is None and (engine := self.open_on_gpu(shipped, list(budget.tasks))):
                announce("Measuring drift on the GPU")
                return _on_gpu(found, len(samples), engine, fitting, budget)
        except NeedsTrust as error:
            return replace(found, warnings=[*found.warnings, f"Drift was only simulated. {error}"])
        except (InputError, RuntimeError) as error:
            checks.append(Check(name="engine", passed=False, detail=first_line(error, 600).rstrip(".")))
        return found

    def _plain_session(self, file: Path, samples: Part, budget: Budget, simulated: list[Output]) -> Check:
        """The file is also promised to work in ONNX Runtime as it is, which fuses Q/DQ in its own way.

        These are few samples, so the limit is wide: this looks for a wrong answer, not for more drift.
        """
        name = "plain ONNX Runtime"
        try:
            outputs = budget.compare(OrtRunner(file, threads=self.settings.threads), samples)
        except Exception as error:  # ONNX Runtime's errors share no base class
            return Check(name=name, passed=False, detail=f"the file does not run: {first_line(error, 160)}")
        worst, limit = _whole(outputs), max(3 * budget.max_drift, 1e-3, 3 * _whole(simulated))
        return Check(name=name, passed=worst <= limit, detail=f"error {worst:.3g} (limit {limit:.3g})")


def _whole(outputs: list[Output]) -> float:
    figures = (x for output in outputs for x in output.parts if x.part == WHOLE and x.metric != "KL")
    return max((severity(x.value) for x in figures), default=0.0)


def _on_gpu(
    found: Measurement, samples_in_all: int, run: Runner, samples: Part, budget: Budget
) -> Measurement:
    if left_out := samples_in_all - len(samples):
        warning = f"{left_out} held-out samples do not fit the engine's profile, and did not run on it."
        found = replace(found, warnings=[*found.warnings, warning])
    if not samples:
        return found
    drift = budget.measure(run, samples)
    return replace(
        found,
        drift=drift,
        data=found.data.model_copy(update={"held_out": drift.samples}),
        notes=["The outputs were measured on the GPU. The layers' figures are simulated on the CPU."],
        simulated=False,
    )
