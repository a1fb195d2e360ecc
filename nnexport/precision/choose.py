"""Choose each layer's precision: the lowest that is asked for, is faster, and stays inside the budget."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from nnexport.export.exporter import Exported
from nnexport.graph.graph import Graph
from nnexport.loading.data.split import Split
from nnexport.optional import optional
from nnexport.precision.fp16 import convert_to_fp16, for_int8, fp16_between_layers
from nnexport.precision.mix import Mix
from nnexport.precision.plan import Kernels, Precisions
from nnexport.precision.quantize import Rounded, quantize
from nnexport.precision.speed import RuledOut, is_integer
from nnexport.precision.validation import HeldOutValidation, Validation
from nnexport.progress import announce
from nnexport.results.records import Settings
from nnexport.runtimes.scratch import Scratch, Stopwatch
from nnexport.verdict.budget import Budget
from nnexport.verdict.state import with_true_states

_SLOWER = (
    "int8 arithmetic was {:.2f}x slower than float on this CPU, so the result computes in float. If another "
    "CPU will serve it, keep int8 with --skip tune_speed."
)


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
    _warnings: list[str] = field(default_factory=list)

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
        notes = ["No rounded mix passed the verdict, so the result is fp32."]
        arithmetic = self._rounded.arithmetic({}) if self.mix else None
        return Precisions(self.exported, notes=notes, arithmetic=arithmetic)

    @property
    def mix(self) -> Mix | None:
        """None unless weights were rounded to integers."""
        return self._rounded.mix if "_rounded" in vars(self) else None

    def int8_share(self, validation: Validation) -> Validation:
        return for_int8(validation) if self.kernels.fp16 or self.kernels.bf16 else validation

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
            own = None if "fit_budget" in self.settings.skip else self.int8_share(validation)
            chosen = self._unless_slower(self._rounded.search(own), own)
        if self.kernels.bf16:
            chosen = self.kernels.bf16(chosen, validation, Stopwatch(self.scratch, self.split.served))
        if self.kernels.fp16 and chosen.plan.weights:
            chosen = fp16_between_layers(chosen, self.kernels, self.split, validation, self.settings)
        return chosen

    def _unless_slower(self, chosen: Precisions, validation: Validation | None) -> Precisions:
        """The one choice that a timing makes: float arithmetic, if int8 is clearly slower on this machine."""
        mix, slowdown = self._rounded.mix, 1.0
        integer = [weight for weight, form in mix.forms.items() if is_integer(form)]
        if integer and self.kernels.timed and "tune_speed" not in self.settings.skip:
            with optional("the timing of int8 against float"):
                announce("Timing int8 against float")
                plans = mix.plan(mix.forms | dict.fromkeys(integer)), chosen.plan
                models = (self.kernels.lower(mix.exported, plan) for plan in plans)
                slowdown = Stopwatch(self.scratch, self.split.served).slowdown(*models)
        if slowdown > 1:
            mix.speeds.rule_out(mix.forms, RuledOut.SLOWER)
            mix.taken, self._warnings = None, [_SLOWER.format(slowdown)]
            chosen = self._rounded.search(validation)
        return replace(chosen, warnings=self._warnings)
