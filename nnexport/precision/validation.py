"""Tell the search whether a candidate is safely inside the budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from nnexport.loading.data.split import Part
from nnexport.precision.measurements import Contender
from nnexport.results.records import Figure
from nnexport.runtimes.scratch import Scratch
from nnexport.verdict import rule
from nnexport.verdict.budget import Budget, Drift

# The search spends only these shares of the budget, because the verdict is on other samples, and on the upper
# end of an interval. KL gets the wider margin: most of it comes from a few samples near a decision boundary.
_DRIFT_SHARE, _KL_SHARE, _LOSS_SHARE = 0.8, 0.6, 0.5
_LARGER_SHARE = 0.9  # long samples are not real ones, so they bind only where the size matters
_REBUILT_SHARE = 0.95  # the shipped file may be fused in another way than the candidate


class Spent(NamedTuple):
    """What a candidate spent."""

    worst: Figure | None
    over: dict[str, float]  # the limits that it broke, each with how many times as wide it would have to be
    needs: dict[str, float]  # the same for every limit, to pass both the search and the verdict


@dataclass
class Validation:
    """Holds candidates to a share of each limit, on the samples set aside for the search."""

    budget: Budget
    samples: Part
    scratch: Scratch
    latest: Spent = field(default_factory=lambda: Spent(None, {}, {}))

    def fits(self, model: ir.Model) -> bool:
        return self.holds(Contender(lambda: self.scratch.open(model)))

    def holds(self, model: Contender, drift_share: float = _DRIFT_SHARE, kl_share: float = _KL_SHARE) -> bool:
        budget = replace(self.budget, questioner=None)  # generating takes long, and KL leads the same way
        drift = model.measure(budget, self.samples)
        over = _over(drift, drift_share, kl_share)
        if not budget.allows(drift.loss.value / _LOSS_SHARE):
            over["max_loss"] = math.inf
        if not over and self.samples.larger:
            over = _over(model.on_long_samples(budget, self.samples.larger), _LARGER_SHARE, _LARGER_SHARE)
        self.latest = Spent(
            max(drift.figures, key=rule.limit_used, default=None), over, _needs(drift, budget)
        )
        return not over


class HeldOutValidation(Validation):
    """Holds candidates to the verdict's own rule, on its own samples. It serves once the verdict said no."""

    def holds(
        self, model: Contender, drift_share: float = _REBUILT_SHARE, kl_share: float = _REBUILT_SHARE
    ) -> bool:
        max_kl = self.budget.max_kl and self.budget.max_kl * kl_share
        budget = replace(self.budget, max_drift=self.budget.max_drift * drift_share, max_kl=max_kl)
        drift = model.measure(budget, self.samples)
        worst, needs = max(drift.figures, key=rule.limit_used, default=None), _needs(drift, budget)
        if budget.passes(drift) and self.samples.larger:
            drift = model.on_long_samples(budget, self.samples.larger)
        self.latest = Spent(worst, _over(drift, used=rule.bound_used), needs)
        return budget.passes(drift)


def _limit(figure: Figure, drift_share: float, kl_share: float) -> tuple[str, float]:
    """The option that sets the figure's limit, and the share that goes with it."""
    return ("max_kl", kl_share) if figure.metric in ("KL", "gap") else ("max_drift", drift_share)


def _widening(figure: Figure, used: float) -> float:
    """The limit of a gap follows the root of its option."""
    return used * used if figure.metric == "gap" else used


def _needs(drift: Drift, budget: Budget) -> dict[str, float]:
    needs: dict[str, float] = {}
    for figure in drift.figures:
        name, share = _limit(figure, _DRIFT_SHARE, _KL_SHARE)
        need = max(rule.limit_used(figure) / share, rule.bound_used(figure))
        needs[name] = max(needs.get(name, 0), _widening(figure, need))
    if budget.max_loss is not None:
        needs["max_loss"] = rule.share_of(
            max(drift.loss.value / _LOSS_SHARE, drift.loss.high), budget.max_loss
        )
    return needs


def _over(
    drift: Drift,
    drift_share: float = 1,
    kl_share: float = 1,
    used: Callable[[Figure], float] = rule.limit_used,
) -> dict[str, float]:
    """The limits of which a figure spends more than its share, as `Spent.over` has them."""
    over = {} if drift.outputs else {"max_drift": math.inf}
    for figure in drift.figures:
        name, share = _limit(figure, drift_share, kl_share)
        if used(figure) > share:
            over[name] = max(over.get(name, 0), _widening(figure, used(figure) / share))
    return over
