"""Measure the search's candidates, and keep the figures for a search under another budget.

Only the search reads them. The verdict runs the user's module and the shipped file, whatever is kept here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from nnexport.cache import Cache
from nnexport.loading.data.split import Part
from nnexport.results.records import Figure, Output
from nnexport.tensors import Batch, Runner, digest
from nnexport.verdict.budget import Budget, Drift
from nnexport.verdict.expected import Expected, Reference

_SMALL_BYTES = 1 << 20  # of one batch's outputs


@dataclass
class Contender:
    """A model that the search tries. It is opened only if a figure is not in its `cache`."""

    open: Callable[[], Runner]
    cache: Cache | None = None

    @cached_property
    def run(self) -> Runner:
        return self.open()

    def measure(self, budget: Budget, samples: Part) -> Drift:
        """A first look at the samples serves any budget that it leaves in no doubt; later ones only this."""
        is_scored = budget.max_loss is not None
        cache = None if is_scored or budget.questioner else self._place(budget, samples, "with intervals")
        if cache is None:
            return budget.measure(self.run, samples, scored=is_scored, provisional=True)
        own = cache.at(budget.max_drift, budget.max_kl)
        if kept := cache.read():
            drift = _restored_drift(kept, budget)
            if drift.samples == len(samples) or not budget.is_in_doubt(drift):
                return drift
        if not (kept := own.read()):
            drift = budget.measure(self.run, samples, scored=False)
            kept = (cache if drift.looks == budget.looks + 1 else own).write(_plain_drift(drift, budget))
        return _restored_drift(kept, budget)

    def on_long_samples(self, budget: Budget, samples: Part) -> Drift:
        if (cache := self._place(budget, samples, "whole outputs")) is None:
            return budget.on_long_samples(self.run, samples)
        kept = cache.kept(lambda: _plain_drift(budget.on_long_samples(self.run, samples), budget))
        return _restored_drift(kept, budget)

    def _place(self, budget: Budget, samples: Part, kind: str) -> Cache | None:
        """Near ties are as wide as the budget, so the figures of a model that decides are not kept."""
        if self.cache is None or budget.reference.decides or (readings := budget.identity()) is None:
            return None
        zeros = not budget.max_drift, not budget.max_kl  # such a limit cannot be scaled to another
        parts = (samples.identity(), readings, zeros, budget.looks, budget.rounded, kind)
        return self.cache.at(*parts, stage="measured mixes")


def _limit_of(figure: Figure, budget: Budget) -> float:
    return (budget.max_kl if figure.metric == "KL" else budget.max_drift) or 1.0


def _plain_drift(drift: Drift, budget: Budget) -> dict[str, Any]:
    """Each figure's limit is a share of one of the budget's."""
    outputs = [output.model_copy(deep=True) for output in drift.outputs]
    for figure in (figure for output in outputs for figure in output.parts):
        figure.limit = round(figure.limit / _limit_of(figure, budget), 12)
    return {"outputs": [x.model_dump() for x in outputs], "samples": drift.samples, "looks": drift.looks}


def _restored_drift(kept: dict[str, Any], budget: Budget) -> Drift:
    drift = Drift(list(map(Output.model_validate, kept["outputs"])), None, kept["samples"], kept["looks"])
    for figure in drift.figures:
        figure.limit *= _limit_of(figure, budget)
    return drift


class _KeptReference(Reference):
    """The original's outputs on the search's samples, where they are small."""

    def __init__(self, reference: Reference, cache: Cache) -> None:
        super().__init__(reference.original, reference.width)
        self.reference, self.cache = reference, cache

    @property
    def decides(self) -> bool:
        return self.reference.decides

    def __call__(self, batch: Batch, outputs: Batch | None = None) -> Expected:
        cache = self.cache.at(digest(batch), stage="measured mixes")
        if outputs := outputs or cache.read():
            return self.reference(batch, outputs)
        expected = self.reference(batch)
        if sum(y.nbytes for y in expected.outputs.values()) <= _SMALL_BYTES:
            cache.write(expected.outputs)
        return expected


def with_kept_outputs(budget: Budget, cache: Cache) -> Budget:
    """For the search's own samples, never for those of the verdict."""
    if budget.reference.decides:
        return budget
    return replace(budget, reference=_KeptReference(budget.reference, cache))
