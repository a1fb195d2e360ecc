"""Choose each layer's precision: the lowest that is asked for, is faster, and stays inside the budget."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from nnexport.export.exporter import Exported
from nnexport.graph.graph import Graph
from nnexport.loading.data.split import Split
from nnexport.optional import optional
from nnexport.precision.analysis import Analysis
from nnexport.precision.fp16 import convert_to_fp16, for_int8, fp16_between_layers
from nnexport.precision.measurements import with_kept_outputs
from nnexport.precision.mix import Mix
from nnexport.precision.plan import Kernels, Precisions
from nnexport.precision.quantize import Rounded, quantize
from nnexport.precision.speed import RuledOut, is_integer
from nnexport.precision.validation import HeldOutValidation, Validation
from nnexport.progress import announce
from nnexport.results.records import Settings
from nnexport.runtimes.scratch import Scratch, Stopwatch
from nnexport.verdict.budget import Budget

_SLOWER = (
    "int8 arithmetic was {:.2f}x slower than float on this CPU, so the result computes in float. If another "
    "CPU will serve it, keep int8 with --skip tune_speed."
)


@dataclass
class Chooser:
    """`kernels` are the target's, and `scratch` opens candidates as the target would run them.

    There is an `analysis` if weights are to be rounded to integers.
    """

    graph: Graph
    exported: Exported
    analysis: Analysis | None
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
        # The reference measures float noise on its first batch, which must not depend on what is kept.
        self.budget.reference(self.split.search.sample())
        return self._search(self.validation(self.budget))

    def more_exact(self, budget: Budget) -> Precisions:
        """After the verdict said no: first the fastest mix that passes it, and if that fails too, float."""
        self._retreats += 1
        if self._retreats == 1:
            return self._search(HeldOutValidation(budget, self.split.held_out, self.scratch))
        notes = ["No rounded mix passed the verdict, so the result is fp32."]
        arithmetic = self._rounded.arithmetic({}) if self._rounded else None
        return Precisions(self.exported, notes=notes, arithmetic=arithmetic)

    @property
    def mix(self) -> Mix | None:
        """None unless weights were rounded to integers."""
        return self._rounded.mix if self._rounded else None

    def validation(self, budget: Budget) -> Validation:
        """On the search's own samples."""
        if self.analysis:
            budget = with_kept_outputs(budget, self.analysis.cache)
        return Validation(budget, self.split.search, self.scratch)

    def int8_share(self, validation: Validation) -> Validation:
        return for_int8(validation) if self.kernels.fp16 or self.kernels.bf16 else validation

    @cached_property
    def _rounded(self) -> Rounded | None:
        if self.analysis is None:
            return None
        return quantize(self.analysis, self.exported, self.budget, self.settings, self.kernels)

    def _search(self, validation: Validation) -> Precisions:
        if self.settings.lowest_precision == "fp16":
            return convert_to_fp16(self.exported, self.split, validation, self.settings)
        chosen = Precisions(self.exported)
        if rounded := self._rounded:
            own = None if "fit_budget" in self.settings.skip else self.int8_share(validation)
            chosen = self._unless_slower(rounded, own)
        if self.kernels.bf16:
            chosen = self.kernels.bf16(chosen, validation, Stopwatch(self.scratch, self.split.served))
        if self.kernels.fp16 and chosen.plan.weights:
            chosen = fp16_between_layers(chosen, self.kernels, self.split, validation, self.settings)
        return chosen

    def _unless_slower(self, rounded: Rounded, validation: Validation | None) -> Precisions:
        """The one choice that a timing makes: float arithmetic, if int8 is clearly slower on this machine."""
        chosen, mix, slowdown = rounded.search(validation), rounded.mix, 1.0
        if (
            any(map(is_integer, mix.forms.values()))
            and self.kernels.timed
            and "tune_speed" not in self.settings.skip
        ):
            with optional("the timing of int8 against float"):
                slowdown = self._slowdown(mix)
        if slowdown > 1:
            mix.speeds.rule_out(mix.forms, RuledOut.SLOWER)
            mix.taken, self._warnings = None, [_SLOWER.format(slowdown)]
            chosen = rounded.search(validation)
        return replace(chosen, warnings=self._warnings)

    def _slowdown(self, mix: Mix) -> float:
        """The cache keeps only that int8 was no slower, so that one disturbed timing does not last."""
        if (cache := mix.place(mix.forms).at(stage="timings")).read():
            return 1.0
        announce("Timing int8 against float")
        in_float = {weight: None if is_integer(form) else form for weight, form in mix.forms.items()}
        slowdown = Stopwatch(self.scratch, self.split.served).slowdown(
            *map(mix.lowered, (in_float, mix.forms))
        )
        if slowdown == 1:
            cache.write(True)
        return slowdown
