"""Choose each layer's precision: the lowest that is asked for, is faster, and stays inside the budget."""

from dataclasses import dataclass, replace
from functools import cached_property

from nnexport.export.exporter import Exported
from nnexport.graph.graph import Graph
from nnexport.loading.data.split import Split
from nnexport.precision.fp16 import convert_to_fp16, for_int8, fp16_between_layers
from nnexport.precision.mix import WORTH_SAYING
from nnexport.precision.plan import Kernels, Precisions
from nnexport.precision.quantize import Rounded, quantize
from nnexport.precision.validation import HeldOutValidation, Validation
from nnexport.results.records import Settings, Suggestion
from nnexport.runtimes.scratch import Scratch, Stopwatch
from nnexport.tasks.choice import likely_tasks
from nnexport.verdict.budget import Budget
from nnexport.verdict.purposes import Purposes
from nnexport.verdict.state import with_true_states


@dataclass
class Chooser:
    """`kernels` are the target's, and `scratch` opens candidates as the target would run them."""

    graph: Graph
    exported: Exported
    split: Split
    budget: Budget
    settings: Settings
    kernels: Kernels
    scratch: Scratch
    _retreats: int = 0

    def fastest(self) -> Precisions:
        """The fastest mix that fits the budget on the search's samples."""
        if self.settings.lowest_precision == "fp32":
            return Precisions(self.exported)
        if state := self.budget.state:
            calibration = with_true_states(self.split.calibration, state, self.graph.original)
            self.split = replace(self.split, calibration=calibration)
        return self._search(Validation(self.budget, self.split.search, self.scratch))

    def more_exact(self, budget: Budget) -> Precisions:
        """After the verdict said no: first the fastest mix that passes it, and if that fails too, float."""
        self._retreats += 1
        if self._retreats == 1:
            return self._search(HeldOutValidation(budget, self.split.held_out, self.scratch))
        return Precisions(self.exported, notes=["No rounded mix passed the verdict, so the result is fp32."])

    def cost_of_doubt(self, faster: Precisions, shipped: Precisions, stopwatch: Stopwatch) -> str:
        """A note on a `faster` mix that was within the budget, on too few samples to be sure of it."""
        gain = "a faster mix"
        if self.kernels.timed and not faster.fp16:
            models = (self.kernels.lower(each.exported, each.plan) for each in (shipped, faster))
            speedup = stopwatch.speedup(*models)
            gain = (
                f"a mix that is {speedup:.2f}x as fast" if speedup > 1 else "a smaller file of the same speed"
            )
        return f"More samples could buy {gain}: it was within the budget, but these are too few to be sure."

    def suggestion(self, purposes: Purposes, shipped: Precisions, stopwatch: Stopwatch) -> Suggestion | None:
        """The first of the likely tasks that would let a clearly faster mix through."""
        if "_rounded" not in vars(self) or not self.kernels.timed:
            return None
        mix = self._rounded.mix
        for names, found in likely_tasks(purposes.found, purposes.outputs):
            budget = self.budget.for_purposes(replace(purposes, found=found))
            if faster := mix.faster_within(Validation(budget, self.split.search, self.scratch)):
                forms, speedup = faster
                if "tune_speed" not in self.settings.skip:
                    models = (shipped.exported, shipped.plan), (mix.exported, mix.plan(forms))
                    speedup = stopwatch.speedup(*(self.kernels.lower(*model) for model in models))
                return Suggestion(task=names, speedup=speedup) if speedup >= WORTH_SAYING else None
        return None

    @cached_property
    def _rounded(self) -> Rounded:
        return quantize(
            self.graph, self.exported, self.split, self.budget, self.settings, self.kernels, self.scratch
        )

    def _search(self, validation: Validation) -> Precisions:
        if self.settings.lowest_precision == "fp16":
            return convert_to_fp16(self.exported, self.split, validation, self.settings)
        chosen = Precisions(self.exported)
        if self.settings.lowest_precision != "bf16":
            own = for_int8(validation) if self.kernels.fp16 or self.kernels.bf16 else validation
            chosen = self._rounded.search(None if "fit_budget" in self.settings.skip else own)
        if self.kernels.bf16:
            chosen = self.kernels.bf16(chosen, validation, Stopwatch(self.scratch, self.split.served))
        if self.kernels.fp16 and chosen.plan.weights:
            chosen = fp16_between_layers(chosen, self.kernels, self.split, validation, self.settings)
        return chosen
