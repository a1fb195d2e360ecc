"""The analysis: the rounded weights and their sensitivities, which depend only on the model and the samples.

It knows no budget and no --keep-float, so the cache can keep it for a run with other ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
from pydantic import TypeAdapter

from nnexport.cache import Cache
from nnexport.export.exporter import Exported
from nnexport.graph.cost import Load, loads_at
from nnexport.graph.graph import Graph
from nnexport.graph.outcome import Refused
from nnexport.loading.data.split import Part, Split
from nnexport.optional import optional
from nnexport.precision import regions
from nnexport.precision.calibrate import Calibrator
from nnexport.precision.candidates import Candidates, possible_forms, round_weights, runnable_forms
from nnexport.precision.costs import Costs
from nnexport.precision.equalize import rescale
from nnexport.precision.forms import STATIC, Form, QParams, QuantizedWeight
from nnexport.precision.joining import is_joined
from nnexport.precision.plan import Kernels, Plan
from nnexport.precision.sensitivity import Sensitivity, Shares, predict_shares, rough_shares
from nnexport.precision.speed import Speeds
from nnexport.precision.weights import Weight, find_weights
from nnexport.results.records import State
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Batch
from nnexport.verdict.budget import Budget
from nnexport.verdict.state import IN_THE_LOOP, kept_exact

_QPARAMS = TypeAdapter(QParams)


@dataclass
class Quantizable:
    """A model's weights, and the forms that each could take."""

    graph: Graph
    exported: Exported  # a copy, on which the stretches of convolutions are marked
    possible: dict[Weight, list[Form]]
    refused: list[Refused]
    calibrated: bool
    sample: Batch  # whose size the cost model prices
    loads: dict[str, Load]

    def speeds(self, forms: Mapping[Weight, Sequence[Form]], kernels: Kernels) -> Speeds:
        """Those of `forms` that are worth having. The weights that it leaves out stay in float."""
        costs = Costs(self.graph, self.exported, list(forms), self.sample, self.loads, kernels.rates)
        return Speeds(costs, forms, weighed=bool(kernels.rates))


def quantizable(
    graph: Graph, exported: Exported, sample: Batch, state: State | None, kernels: Kernels, calibrated: bool
) -> Quantizable:
    exported = exported.copy()
    exact = kept_exact(exported.model.graph, state)
    found = [
        Refused(x.layers, IN_THE_LOOP)
        if isinstance(x, Weight) and exact.intersection(x.nodes + x.lookups)
        else x
        for x in find_weights(exported, kernels, calibrated=calibrated)
    ]
    for node in exact:
        node.metadata_props[regions.IN_FLOAT] = "1"
    weights = [weight for weight in found if isinstance(weight, Weight)]
    refused = [outcome for outcome in found if isinstance(outcome, Refused)]
    possible = possible_forms(exported.model.graph, weights, kernels, calibrated=calibrated)
    return Quantizable(graph, exported, possible, refused, calibrated, sample, loads_at(graph, sample))


@dataclass
class Analysis:
    model: Quantizable  # with its channels equalized
    candidates: dict[Weight, Candidates]
    activations: dict[str, QParams]
    joined: set[ir.Node]  # the convolutions that run as one with another, if both are static
    samples: Part  # on which sensitivity is predicted
    cache: Cache  # for what follows from these rounded weights

    def sensitivity(self, budget: Budget) -> Sensitivity:
        """The share of `budget` that each form of each weight would spend."""
        shares = rough_shares({w: own for w, own in self.candidates.items() if w.recurrent})
        with optional("the prediction of each layer's sensitivity"):
            return _spent(self._predicted(budget) | shares, budget)
        return _spent(rough_shares(self.candidates), budget)

    def _predicted(self, budget: Budget) -> dict[tuple[Weight, Form], Shares]:
        """They depend on what the tasks read of the outputs, but not on the limits."""
        candidates = {weight: own for weight, own in self.candidates.items() if not weight.recurrent}
        pairs = [(weight, form) for weight, own in candidates.items() for form in own]

        def predict() -> list[Shares]:
            model, rounded = self.model, (candidates, self.activations, self.joined)
            found = predict_shares(model.graph, model.exported, *rounded, self.samples, budget)
            return [found[pair] for pair in pairs]

        if (readings := budget.identity()) is None:
            return dict(zip(pairs, predict(), strict=True))
        kept = self.cache.at(self.samples.identity(), readings, stage="sensitivities").kept(predict)
        return {pair: Shares(*shares) for pair, shares in zip(pairs, kept, strict=True)}


def _spent(shares: Mapping[tuple[Weight, Form], Shares], budget: Budget) -> Sensitivity:
    return {pair: own.of(budget) for pair, own in shares.items()}


def analyse(
    graph: Graph,
    exported: Exported,
    split: Split,
    state: State | None,
    kernels: Kernels,
    newest: Kernels,
    scratch: Scratch,
    cache: Cache,
) -> Analysis:
    """Does the long work: it calibrates, and rounds each weight for each form that is worth trying.

    `newest` are the target's kernels without --min-runtime, so that one analysis serves for any of those.
    """
    model = quantizable(graph, exported, split.served, state, newest, calibrated=bool(split.calibration))
    forms = _worth_rounding(model, kernels)
    names = {weight.name: [form.name for form in own] for weight, own in forms.items()}
    cache = cache.at(split.calibration.identity(), state, names, stage="rounded weights")
    kept = cache.kept(lambda: _rounded(forms, Calibrator(model.exported, split.calibration, newest, scratch)))

    rescale(model.exported, list(forms), kept["channel_scales"])
    activations = {name: _QPARAMS.validate_python(x) for name, x in kept["activations"].items()}
    candidates: dict[Weight, Candidates] = {}
    for weight, own in forms.items():
        weight.unfit, stored = kept["unfit"][weight.name], kept["weights"][weight.name]
        candidates[weight] = {form: _restored(form, stored[form.name]) for form in own if form.name in stored}
    static = Plan({w.name: own[STATIC] for w, own in candidates.items() if STATIC in own}, activations)
    joined = {node for weight in forms for node in weight.nodes if is_joined(node, static)}
    return Analysis(model, candidates, activations, joined, split.for_gradients(), cache)


def _worth_rounding(model: Quantizable, kernels: Kernels) -> dict[Weight, list[Form]]:
    """An older runtime lacks some forms, which can make another one worth having."""
    worth = [model.speeds(model.possible, kernels).forms]
    if (runnable := runnable_forms(model.possible, kernels)) != model.possible:
        worth.append(model.speeds(runnable, kernels).forms)
    return {
        w: [form for form in own if any(form in x[w] for x in worth)] for w, own in model.possible.items()
    }


def _rounded(forms: Mapping[Weight, Sequence[Form]], calibrator: Calibrator) -> dict[str, Any]:
    """As plain data, by the names of the weights and the values."""
    rounded, activations = round_weights(forms, calibrator)
    return {
        "weights": {w.name: {form.name: _plain(x) for form, x in own.items()} for w, own in rounded.items()},
        "unfit": {weight.name: weight.unfit for weight in forms},
        "activations": activations,
        "channel_scales": {name: x.scale for name, x in calibrator.exported.encodings.items()},
    }


def _plain(weight: QuantizedWeight) -> dict[str, Any]:
    return vars(weight) | {"form": None, "state": weight.state and _plain(weight.state)}


def _restored(form: Form, fields: dict[str, Any]) -> QuantizedWeight:
    state, qparams = (
        fields["state"] and _restored(form, fields["state"]),
        _QPARAMS.validate_python(fields["input"]),
    )
    return replace(QuantizedWeight(**fields), form=form, state=state, input=qparams)
