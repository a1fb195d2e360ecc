"""`--prune`: remove feed-forward neurons and rank, without training, as far as the budget allows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import fx

from nnexport import formatting
from nnexport.errors import InputError
from nnexport.graph.graph import Graph, layers_of
from nnexport.graph.outcome import Applied, Outcome, Refused
from nnexport.loading.data.split import Split
from nnexport.precision.measurements import Contender
from nnexport.precision.pruning.cuts import Cut, LinearWeights, find_cuts
from nnexport.precision.sensitivity import traced_with_gradients
from nnexport.precision.validation import HeldOutValidation, Validation
from nnexport.progress import announce, counted
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Batch
from nnexport.verdict.budget import Budget

_KEPT = np.arange(18, 2, -1) / 20  # of the FLOPs
# Of the budget. Most of what pruning costs falls on a few hard samples, so unseen data shows far more of it.
_DRIFT_SHARE, _KL_SHARE = 0.4, 0.2
_HELD_OUT_SHARE = 0.8  # pruning cannot be taken back, so it has to pass the verdict with room to spare


class Pruned(NamedTuple):
    outcomes: list[Outcome]
    warnings: list[str]

    @property
    def changed(self) -> bool:
        return any(outcome.applied for outcome in self.outcomes)


def prune(graph: Graph, split: Split, budget: Budget, keep_float: Sequence[str], scratch: Scratch) -> Pruned:
    """Edits `graph`, unless even a tenth of the work cannot be spared."""
    if not split.calibration:
        raise InputError("--prune fits the model to real samples. Give --data a hundred or more.")
    if budget.state and budget.state.exact:
        return _nothing("the model does not forget its state, so an error would keep adding up")
    if not (cuts := find_cuts(graph, keep_float)):
        return _nothing("the model has no large linear layer")
    wanted, random = [cut.last.name for cut in cuts], torch.Generator().manual_seed(0)
    for index in counted(split.calibration.indices, "Ranking the neurons"):
        seen = traced_with_gradients(graph, wanted, split.calibration.samples[index], budget, random)
        for cut in cuts:
            cut.observe(seen)
    cuts = [cut for cut in cuts if cut.finish()]

    announce("Searching for the most that can be pruned")
    search = Validation(budget, split.search, scratch)
    held_out = HeldOutValidation(budget, split.held_out, scratch)

    def fits(step: int, validation: Validation, *shares: float) -> bool:
        sizes = _sizes(cuts, _KEPT[step])
        changes = {cut.last: cut.dense(size) for cut, size in sizes.items()}
        return bool(sizes) and validation.holds(Contender(lambda: _Trying(graph, changes)), *shares)

    good, bad = -1, len(_KEPT) if cuts else 0
    while bad - good > 1:
        middle = (good + bad) // 2 if good >= 0 else 0
        good, bad = (middle, bad) if fits(middle, search, _DRIFT_SHARE, _KL_SHARE) else (good, middle)
    while good >= 0 and not fits(good, held_out, _HELD_OUT_SHARE, _HELD_OUT_SHARE):
        good -= 1
    if good < 0:
        return _nothing("removing a tenth of the work already spends too much of the drift budget")
    sizes = _sizes(cuts, _KEPT[good])
    left = sum(cut.work(sizes.get(cut)) for cut in cuts) / sum(cut.work(None) for cut in cuts)
    outcomes: list[Outcome] = [Applied(layers_of(*cut.nodes), cut.apply(size)) for cut, size in sizes.items()]
    graph.tidy()
    warning = (
        f"Pruned to {formatting.share(left)} of the linear layers' work. That fits the domain of "
        "your samples: on other data the result can drift ten times more."
    )
    return Pruned(outcomes, [warning])


def _nothing(reason: str) -> Pruned:
    return Pruned([Refused([], reason)], [f"Nothing was pruned: {reason}."])


def _sizes(cuts: Sequence[Cut], share: float) -> dict[Cut, int]:
    """All cuts pay one price in drift for their work: the least that leaves `share` of it."""
    wanted, low, high = share * sum(cut.work(None) for cut in cuts), -80.0, 40.0
    for _ in range(40):
        middle = (low + high) / 2
        work = sum(cut.work(cut.size_at(np.exp(middle))) for cut in cuts)
        low, high = (middle, high) if work > wanted else (low, middle)
    return {cut: size for cut in cuts if (size := cut.size_at(np.exp(high))) is not None}


class _Trying(fx.Interpreter):
    """Runs the graph with other weights in some linear layers."""

    def __init__(self, graph: Graph, changes: Mapping[fx.Node, LinearWeights]) -> None:
        super().__init__(graph.module)
        self.inputs, self.outputs, self.changes = graph.inputs, graph.outputs, changes

    def run_node(self, node: fx.Node) -> Any:
        if node in self.changes:
            return F.linear(self.fetch_args_kwargs_from_env(node)[0][0], *self.changes[node])
        return super().run_node(node)

    def __call__(self, batch: Batch) -> Batch:
        with torch.no_grad():
            results = self.run(*(torch.tensor(batch[spec.name]) for spec in self.inputs))
        return {name: y.numpy() for name, y in zip(self.outputs, results, strict=True)}
