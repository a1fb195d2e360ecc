"""OpenVINO on a CPU. The file is standard ONNX, and has to be right in ONNX Runtime as well."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from nnexport.cache import Cache
from nnexport.compare.closeness import FLOAT_NOISE, difference
from nnexport.drift.verify import Measurement
from nnexport.errors import InputError
from nnexport.export import standard
from nnexport.export.exporter import Exported
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.graph.outcome import Applied, Outcome, Refused
from nnexport.loading.data.split import Part, Split
from nnexport.optional import optional
from nnexport.precision.forms import DYNAMIC, STATIC, WEIGHT_ONLY
from nnexport.precision.plan import Kernels, Precisions
from nnexport.progress import announce
from nnexport.results.folder import MODEL_FILE
from nnexport.results.records import Check, Pass
from nnexport.runtimes.checks import run_checked
from nnexport.runtimes.contract import Guarded, Unreliable
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.openvino import (
    SETUP_KEY,
    OpenVinoRunner,
    Setup,
    cause_of,
    has_bf16,
    open_file,
    openvino_obstacle,
)
from nnexport.runtimes.scratch import Opened, Scratch, Stopwatch, clear_ratio, save
from nnexport.runtimes.timing import undisturbed
from nnexport.targets.cpu import Cpu
from nnexport.targets.cpu.rates import RATES
from nnexport.targets.openvino.bf16 import with_bf16
from nnexport.targets.openvino.lowering import lower, neighbours
from nnexport.targets.openvino.spellings import respelled
from nnexport.targets.target import Built, Profile, Shipped
from nnexport.tensors import Batch, Runner
from nnexport.verdict.budget import Budget

_WITHOUT_BF16 = "OpenVINO without bf16"
_ELSEWHERE = (
    "bf16 is used on CPUs that have AMX or AVX-512 BF16. Other CPUs, and ONNX Runtime, compute those layers "
    "in fp32; the checks hold that to the same budget."
)


class OpenVino(Cpu):
    """It shares the default target's exact rewrites, such as skipping padding."""

    precisions = ("int8", "bf16", "fp32")
    unsuited = ("store_size_work",)  # OpenVINO 2026.5 computes wrongly where an If's result is broadcast

    def check_available(self) -> None:
        if obstacle := openvino_obstacle():
            raise InputError(f"--target openvino cannot be used, because {obstacle}.")
        if self.settings.lowest_precision == "bf16" and not has_bf16():
            raise InputError(
                "This CPU has no bf16, so the drift of --precision bf16 cannot be measured here. Optimize "
                "on one with AMX or AVX-512 BF16, or use int8."
            )

    def adapted(self, exported: Exported) -> Exported:
        return respelled(exported)

    def specialized(
        self, exported: Exported, split: Split, scratch: Scratch, cache: Cache
    ) -> tuple[Exported, list[Pass]]:
        exported, passes = super().specialized(exported, split, scratch, cache)
        try:
            self.emulated(scratch).open(standard.lowered(exported.model))(split.served)
        except InputError:
            raise
        except Exception as error:  # its frontends' errors share no other base
            raise _refusal(error) from error
        return exported, passes

    @property
    def kernels(self) -> Kernels:
        forms, bf16 = (STATIC, DYNAMIC, WEIGHT_ONLY), partial(with_bf16, self.settings)
        return Kernels(
            lower, forms, neighbours, signed=False, timed=True, rates=RATES, recurrences=False, bf16=bf16
        )

    def emulated(self, scratch: Scratch) -> Scratch:
        return scratch if openvino_obstacle() else _InOpenVino(scratch.folder, scratch.threads)

    def build(
        self, graph: Graph, chosen: Precisions, profile: Profile, stopwatch: Stopwatch, folder: Path
    ) -> Built:
        model = lower(chosen.exported, chosen.plan)
        model, passes = self.checked(model, graph, ir.DataType.FLOAT), []
        if graph.free_axes() and "tune_speed" not in self.settings.skip:
            with optional("the timing of fixed shapes"):
                model, outcome = self._with_fixed_shapes(model, chosen, stopwatch)
                passes.append(outcome.record("fixed_shapes"))
        save(model, folder / MODEL_FILE)
        return Built(chosen.layers, passes)

    def open(self, shipped: Shipped, scratch: Scratch) -> Runner:
        if shipped.provider or openvino_obstacle():
            return super().open(shipped, scratch)
        return partial(run_checked, open_file(shipped.file, scratch.threads))

    def measure(
        self, original: Original, shipped: Shipped, split: Split, budget: Budget, scratch: Scratch
    ) -> Measurement:
        found = super().measure(original, shipped, split, budget, scratch)
        if obstacle := openvino_obstacle():
            return replace(found, warnings=[*found.warnings, f"This is ONNX Runtime's drift: {obstacle}."])
        if shipped.provider or (shipped.provisional and found.problems(budget)):
            return found
        checks, notes = list(found.checks), list(found.notes)
        for name, run, samples in _other_arithmetic(shipped.file, split.held_out, scratch.threads):
            drift = budget.measure(run, samples, stage=f"Measuring drift in {name}")
            worst = max((output.error or 0 for output in drift.outputs), default=0)
            detail = " ".join(budget.problems(drift)).rstrip(".") or f"error {worst:.3g}"
            passed, lacks_samples = budget.passes(drift), budget.lacks_samples(drift)
            checks.append(Check(name=name, passed=passed, detail=detail, lacks_samples=lacks_samples))
            notes += [_ELSEWHERE] * (name == _WITHOUT_BF16)
        return replace(found, checks=checks, notes=notes)

    def _with_fixed_shapes(
        self, model: ir.Model, chosen: Precisions, stopwatch: Stopwatch
    ) -> tuple[ir.Model, Outcome]:
        """OpenVINO fuses more where it knows every size. Other sizes still run, on the dynamic model."""
        announce("Timing fixed shapes")
        sample, fixed = stopwatch.sample, model.clone()
        setup = Setup(bf16=chosen.plan.bf16, fixed={name: x.shape for name, x in sample.items()})
        fixed.metadata_props[SETUP_KEY] = setup.model_dump_json()
        calls = [partial(stopwatch.scratch.open(each), sample) for each in (model, fixed)]
        expected, actual = (call() for call in calls)
        limit = FLOAT_NOISE if chosen.precision == "fp32" else self.settings.max_drift
        if difference(expected, actual, FLOAT_NOISE**2) > limit:
            return model, Refused([], "OpenVINO gives other outputs at fixed shapes")
        if (gain := clear_ratio(*undisturbed(calls, seconds=0.5))) <= 1:
            return model, Refused([], "fixed shapes are no faster on this CPU")
        shapes = " ".join(f"{name}={','.join(map(str, shape))}" for name, shape in setup.fixed.items())
        return fixed, Applied([], f"a copy compiled for {shapes} is {gain:.2f}x as fast there")


class _InOpenVino(Scratch):
    def open_file(self, path: Path) -> Opened:
        return _RefusingRunner(path, threads=self.threads)


class _RefusingRunner(OpenVinoRunner):
    """If even the samples would have to run in ONNX Runtime, the model is not one for this target."""

    def __call__(self, batch: Batch) -> Batch:
        try:
            return super().__call__(batch)
        except Unreliable as error:
            raise _refusal(error) from error


def _refusal(error: Exception) -> InputError:
    return InputError(f"OpenVINO cannot run this model. Use --target cpu. {cause_of(error)}")


def _other_arithmetic(file: Path, samples: Part, threads: int) -> Iterator[tuple[str, Runner, Part]]:
    """The ways in which the file runs at its fixed shapes, and on other machines."""
    plain = OpenVinoRunner(file, threads=threads, allow_bf16=False)
    if shapes := plain.setup.fixed:
        rows = next((shapes[name][axis] for name, axis in samples.samples.batch_axes.items()), 1)
        batches = replace(samples, batch_size=rows)
        yield "OpenVINO at the fixed shapes", open_file(file, threads), batches
    if plain.setup.bf16 and has_bf16():
        yield _WITHOUT_BF16, Guarded(plain, file, threads=threads), samples
    yield "plain ONNX Runtime", OrtRunner(file, threads=threads), samples
