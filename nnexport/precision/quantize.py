"""Per-channel int8: from the analysis, choose the form in which each layer runs, and say why."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nnexport.export.exporter import Exported
from nnexport.graph.layers import Call
from nnexport.graph.outcome import Applied, Outcome, Refused
from nnexport.precision import regions
from nnexport.precision.analysis import Analysis, Quantizable
from nnexport.precision.candidates import NO_GUARD, NO_ROW_TEST, runnable_forms
from nnexport.precision.costs import Forms
from nnexport.precision.forms import STATIC
from nnexport.precision.mix import Mix
from nnexport.precision.plan import Kernels, LayerPrecision, Precisions
from nnexport.precision.speed import RuledOut, Speeds, is_integer
from nnexport.precision.validation import Validation
from nnexport.precision.weights import Weight, kept_float
from nnexport.progress import announce
from nnexport.results.records import Arithmetic, Settings
from nnexport.verdict.budget import Budget


def quantize(
    analysis: Analysis, exported: Exported, budget: Budget, settings: Settings, kernels: Kernels
) -> "Rounded":
    """`exported` is the model as it was before the analysis."""
    model = analysis.model
    speeds, refused = allowed(model, settings.keep_float, kernels)
    speeds.keep_only(analysis.candidates)
    in_float = [node.name for node in model.exported.model.graph if regions.IN_FLOAT in node.metadata_props]
    mix = Mix(analysis, kernels, speeds, budget, analysis.cache.at(in_float, settings.min_runtime))
    return Rounded(mix, exported, refused, model.calibrated)


def allowed(model: Quantizable, keep_float: Sequence[str], kernels: Kernels) -> tuple[Speeds, list[Refused]]:
    """The forms that --keep-float and --min-runtime leave. It marks the nodes that stay in float."""
    exported, refused = model.exported, list(model.refused)
    for node in exported.model.graph:
        last = regions.result_of(node).value.producer() or node
        if kept_float(exported, (*exported.owners_of(node), *exported.owners_of(last)), keep_float):
            node.metadata_props[regions.IN_FLOAT] = "1"
    forms = runnable_forms(model.possible, kernels)
    for weight, possible in model.possible.items():
        if reason := kept_float(exported, weight.owners, keep_float):
            refused.append(Refused(weight.layers, reason))
            del forms[weight]
        elif STATIC in possible and STATIC not in forms[weight]:
            weight.unfit = NO_ROW_TEST
    return model.speeds(forms, kernels), refused


@dataclass
class Rounded:
    """The rounded weights, among which mixes may be searched for again and again."""

    mix: Mix
    exported: Exported  # as it was before equalization
    refused: list[Refused]
    calibrated: bool

    def search(self, validation: Validation | None) -> Precisions:
        if validation:
            announce("Searching for the fastest mix inside the budget")
        self.mix.choose(validation)
        plan, layers = self.mix.plan(self.mix.forms), _layers(self.mix, self.refused, self.calibrated)
        return Precisions(
            self.mix.exported if plan.weights else self.exported,
            plan,
            precision=min((x.form.precision for x in plan.weights.values()), default="fp32"),
            calibrated=self.calibrated,
            layers=layers,
            passes=[outcome.record("quantize") for outcome in (*_outcomes(self.mix, layers), *self.refused)],
            search=self.mix.search,
            arithmetic=self.arithmetic(self.mix.forms),
        )

    def arithmetic(self, forms: Forms) -> Arithmetic:
        speeds, by_cause = self.mix.speeds, defaultdict[str, list[Weight]](list)
        for weight, fastest in speeds.fastest().items():
            if is_integer(fastest):
                by_cause["int8" if is_integer(forms.get(weight)) else "budget"].append(weight)
            elif weight.unfit and weight.op != "Linear":
                by_cause["samples"] += [weight] * (weight.unfit != NO_GUARD)
            elif reason := speeds.reasons.get(weight):
                by_cause["timing" if reason is RuledOut.SLOWER else "size"].append(weight)
            elif not self.calibrated and self.mix.kernels.needs_data:
                by_cause["samples"].append(weight)
        return Arithmetic(**{cause: speeds.costs.share(weights) for cause, weights in by_cause.items()})


def _layers(mix: Mix, refused: list[Refused], calibrated: bool) -> dict[Call, LayerPrecision]:
    exported, layers = mix.exported, {}
    static = {node for w, form in mix.forms.items() if w.op == "Conv" and form is STATIC for node in w.nodes}
    for node, _ in regions.integer_nodes(exported.model.graph, static):
        last = regions.result_of(node).value.producer() or node
        for call in (*exported.owners_of(node), *exported.owners_of(last)):
            layers[call] = LayerPrecision("int8", STATIC.name, "it stays in int8 between convolutions")
    reasons = {name: outcome.reason for outcome in refused for name in outcome.layers}
    layers |= {c: LayerPrecision("fp32", None, reasons[c.name]) for c in exported.layers if c.name in reasons}
    for weight, form in sorted(mix.forms.items(), key=lambda item: item[1] is not None):
        reason = _reason(mix, weight, calibrated)
        how = (
            LayerPrecision(form.precision, form.name, reason)
            if form
            else LayerPrecision("fp32", None, reason)
        )
        layers |= dict.fromkeys(weight.owners, how)
    return layers


def _reason(mix: Mix, weight: Weight, calibrated: bool) -> str:
    if mix.forms[weight] is not next(iter(mix.speeds.forms[weight]), None):
        return "a faster form spends too much of the drift budget for the time that it saves"
    if weight in mix.speeds.reasons:
        return mix.speeds.reasons[weight].value
    if not weight.nodes:
        stored = "a table is stored in int8, and only the rows that are read are expanded"
        return stored if mix.analysis.candidates[weight] else "this target keeps tables in float"
    if not mix.analysis.candidates[weight] and not calibrated:
        return "int8 needs calibration on --data here"
    if weight.op == "ConvTranspose" and not mix.kernels.transposed:
        return "there is no integer kernel for a transposed convolution"
    return weight.unfit or "the fastest form"


def _outcomes(mix: Mix, layers: dict[Call, LayerPrecision]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for weight, form in mix.forms.items():
        reason = layers[weight.owners[0]].precision_reason if weight.owners else ""
        names = weight.layers
        outcomes.append(Applied(names, f"{form.name}: {reason}") if form else Refused(names, reason))
    return outcomes
