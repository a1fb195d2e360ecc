"""Tell the search whether a candidate is safely inside the budget."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from nnexport.loading.data.split import Part
from nnexport.results.records import Figure
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Runner
from nnexport.verdict import rule
from nnexport.verdict.budget import Budget, Drift

# The search spends only these shares of the budget, because the verdict is on other samples, and on the upper
# end of an interval. KL gets the wider margin: most of it comes from a few samples near a decision boundary.
_DRIFT_SHARE, _KL_SHARE, _LOSS_SHARE = 0.8, 0.6, 0.5
_LARGER_SHARE = 0.9  # long samples are not real ones, so they bind only where the size matters
_REBUILT_SHARE = 0.95  # the shipped file may be fused in another way than the candidate


@dataclass
class Validation:
    """Holds candidates to a share of each limit, on the samples set aside for the search."""

    budget: Budget
    samples: Part
    scratch: Scratch
    used: Figure | None = None  # the latest candidate's worst figure

    def fits(self, model: ir.Model) -> bool:
        return self.holds(self.scratch.open(model))

    def holds(self, run: Runner, drift_share: float = _DRIFT_SHARE, kl_share: float = _KL_SHARE) -> bool:
        budget = replace(self.budget, questioner=None)  # generating takes long, and KL leads the same way
        drift = budget.measure(run, self.samples, scored=budget.max_loss is not None)
        self.used = max(drift.figures, key=rule.limit_used, default=None)
        if not (_spends_at_most(drift, drift_share, kl_share) and self._keeps_score(drift)):
            return False
        larger = self.samples.larger and self.budget.on_long_samples(run, self.samples.larger)
        return not larger or _spends_at_most(larger, _LARGER_SHARE, _LARGER_SHARE)

    def _keeps_score(self, drift: Drift) -> bool:
        return self.budget.allows(drift.loss.value / _LOSS_SHARE)


class HeldOutValidation(Validation):
    """Holds candidates to the verdict's own rule, on its own samples. It serves once the verdict said no."""

    def holds(
        self, run: Runner, drift_share: float = _REBUILT_SHARE, kl_share: float = _REBUILT_SHARE
    ) -> bool:
        max_kl = self.budget.max_kl and self.budget.max_kl * kl_share
        budget = replace(self.budget, max_drift=self.budget.max_drift * drift_share, max_kl=max_kl)
        drift = budget.measure(run, self.samples, scored=budget.max_loss is not None)
        self.used = max(drift.figures, key=rule.limit_used, default=None)
        larger = self.samples.larger
        return budget.passes(drift) and (not larger or budget.passes(budget.on_long_samples(run, larger)))


def _spends_at_most(drift: Drift, drift_share: float, kl_share: float) -> bool:
    shares = (rule.limit_used(x) / (kl_share if x.metric == "KL" else drift_share) for x in drift.figures)
    return bool(drift.outputs) and max(shares, default=0) <= 1
