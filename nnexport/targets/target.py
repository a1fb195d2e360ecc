"""What every target provides. Nothing outside this folder asks which target it is dealing with."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import onnx_ir as ir

from nnexport.cache import Cache
from nnexport.drift.baseline import Comparison
from nnexport.drift.verify import Measurement, verify
from nnexport.export.exporter import Exported
from nnexport.export.size_checks import with_size_checks, without_range_checks
from nnexport.graph.graph import Graph
from nnexport.graph.layers import Call
from nnexport.graph.original import Original
from nnexport.loading.data.samples import Samples
from nnexport.loading.data.split import Split
from nnexport.precision.plan import Kernels, LayerPrecision, Precisions
from nnexport.results.folder import MODEL_FILE
from nnexport.results.records import Generation, Gpu, Pass, Precision, Settings
from nnexport.runtimes.scratch import Scratch, Stopwatch, save
from nnexport.targets.guard import open_range_test
from nnexport.targets.shape_ranges import given_profile
from nnexport.tensors import Range, Runner, TensorSpec, ranges_by_axis
from nnexport.verdict.budget import Budget

Profile = dict[str, Range]  # the sizes that a result is built for, by dynamic axis, or by `value_name`


@dataclass(frozen=True)
class Built:
    """What a target wrote, for the report."""

    layers: Mapping[Call, LayerPrecision]  # as they are in the file
    passes: list[Pass] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    gpu: Gpu | None = None
    generation: Generation | None = None
    comparison: Comparison | None = None  # where the stock export would be no fair baseline


@dataclass(frozen=True)
class Shipped:
    """A result's files, and what it takes to run them."""

    folder: Path
    inputs: Sequence[TensorSpec]
    gpu: Gpu | None
    provider: str | None = None
    trusted: bool = False  # its files may run code: this run wrote them, or --trust-pickle was given
    provisional: bool = False  # if it is over its budget, a more exact one takes its place
    copy: Path | None = None  # it is measured in place of the folder's own file

    @property
    def file(self) -> Path:
        return self.copy or self.folder / MODEL_FILE


@dataclass
class Target(ABC):
    """Its methods are in the order in which `optimize` calls them."""

    settings: Settings
    precisions: ClassVar[tuple[Precision, ...]] = ("int4", "int8", "fp16", "fp32")

    @abstractmethod
    def check_available(self) -> None:
        """Refuse, before any long work, what this machine or these settings rule out."""

    def adapted(self, exported: Exported) -> Exported:
        """The float model as the target wants it spelled. Refuses an operation that it does not have."""
        return exported

    def profile(self, graph: Graph, exported: Exported, samples: Samples) -> Profile:
        """An axis that is absent takes any size. Refuses a model that the target cannot build."""
        return given_profile(graph, samples, self.settings.shape_range)

    def specialized(
        self, exported: Exported, split: Split, scratch: Scratch, cache: Cache
    ) -> tuple[Exported, list[Pass]]:
        """Exact rewrites that suit this target and these samples, before any precision is chosen."""
        return exported, []

    @property
    @abstractmethod
    def kernels(self) -> Kernels:
        """Its forms and their lowering, and whether timings on this machine count."""

    def emulated(self, scratch: Scratch) -> Scratch:
        """A scratch folder that opens models as the target runs them.

        Calibration, the search, the timing of forms and the layers' figures open every model through it.
        """
        return scratch

    @abstractmethod
    def build(
        self, graph: Graph, chosen: Precisions, profile: Profile, stopwatch: Stopwatch, folder: Path
    ) -> Built:
        """Write the target's files, `model.onnx` among them."""

    def checked(self, model: ir.Model, graph: Graph, floats: ir.DataType = ir.DataType.DOUBLE) -> ir.Model:
        """For `build`: the model, made to fail at sizes that it was not captured for or not asked for."""
        return with_size_checks(model, graph.conditions, graph.inputs, floats, self.settings.shape_range)

    def measurable(self, shipped: Shipped, split: Split, scratch: Scratch) -> Shipped:
        """Samples are also measured one by one. If the file refuses that, a copy of it stands in."""
        ranges = ranges_by_axis(self.settings.shape_range, shipped.inputs)
        if all(ranges.get(axis, (1,))[0] == 1 for axis in split.held_out.samples.batch_axes.items()):
            return shipped
        save(without_range_checks(ir.load(shipped.file)), copy := scratch.path(MODEL_FILE))
        return replace(shipped, copy=copy)

    @abstractmethod
    def open(self, shipped: Shipped, scratch: Scratch) -> Runner:
        """The result's ONNX file, with the target's arithmetic."""

    def measure(
        self, original: Original, shipped: Shipped, split: Split, budget: Budget, scratch: Scratch
    ) -> Measurement:
        """A target with checks of its own extends this.

        The layers' figures are those of the integer path, so they come from samples that stay on it.
        """
        scratch, layers = self.emulated(scratch), split.layers
        if is_outside := open_range_test(shipped.file, scratch):
            inside = [n for n in layers.indices if not is_outside(replace(layers, indices=[n]).sample())]
            split = replace(split, layers=replace(layers, indices=inside or layers.indices))
        run = self.open(shipped, scratch)
        found = verify(
            original,
            run,
            shipped.file,
            shipped.inputs,
            split,
            budget,
            scratch,
            provisional=shipped.provisional,
        )
        if is_outside:
            judged = split.held_out.first(found.data.held_out, batch_size=1)
            found.data.float_branch = sum(map(is_outside, judged)) / len(judged)
        return found
