"""Per-channel int8: calibrate, round the weights, and choose the form in which each layer runs."""

from dataclasses import dataclass, replace

from nnexport.export.exporter import Exported
from nnexport.graph.graph import Graph
from nnexport.graph.layers import Call
from nnexport.graph.outcome import Applied, Outcome, Refused
from nnexport.loading.data.split import Split
from nnexport.optional import optional
from nnexport.precision import regions
from nnexport.precision.calibrate import Calibrator
from nnexport.precision.candidates import possible_forms, round_weights
from nnexport.precision.forms import STATIC
from nnexport.precision.mix import Mix
from nnexport.precision.plan import Kernels, LayerPrecision, Precisions
from nnexport.precision.speed import Speeds
from nnexport.precision.validation import Validation
from nnexport.precision.weights import Weight, find_weights, kept_float
from nnexport.results.records import Settings
from nnexport.runtimes.scratch import Scratch, Stopwatch
from nnexport.verdict.budget import Budget
from nnexport.verdict.state import IN_THE_LOOP, kept_exact


def quantize(
    graph: Graph,
    exported: Exported,
    split: Split,
    budget: Budget,
    settings: Settings,
    kernels: Kernels,
    scratch: Scratch,
) -> "Rounded":
    """Does the long work once."""
    equalized = exported.copy()
    exact = kept_exact(equalized.model.graph, budget.state)
    found = [
        Refused(x.layers, IN_THE_LOOP)
        if isinstance(x, Weight) and exact.intersection(x.nodes + x.lookups)
        else x
        for x in find_weights(equalized, settings.keep_float, kernels, calibrated=bool(split.calibration))
    ]
    for node in equalized.model.graph:
        last = regions.result_of(node).value.producer() or node
        if node in exact or kept_float(
            equalized, (*equalized.owners_of(node), *equalized.owners_of(last)), settings.keep_float
        ):
            node.metadata_props[regions.IN_FLOAT] = "1"
    weights = [weight for weight in found if isinstance(weight, Weight)]
    refused = [outcome for outcome in found if isinstance(outcome, Refused)]
    speeds = Speeds(graph, equalized, kernels, Stopwatch(scratch, split.served))
    speeds.assume(possible_forms(equalized.model.graph, weights, kernels, calibrated=bool(split.calibration)))
    if kernels.timed and "tune_speed" not in settings.skip:
        with optional("the timing of integer kernels"):
            speeds.measure()
    forms = {weight: list(times) for weight, times in speeds.times.items()}
    samples = replace(split.calibration, batch_size=split.held_out.batch_size)
    rounded, activations = round_weights(forms, Calibrator(equalized, samples, kernels, scratch))
    speeds.keep_only(rounded)
    mix = Mix(graph, equalized, kernels, rounded, activations, speeds, split.for_gradients(), budget)
    return Rounded(mix, exported, refused, calibrated=bool(split.calibration))


@dataclass
class Rounded:
    """The rounded weights, among which mixes may be searched for again and again."""

    mix: Mix
    exported: Exported  # as it was before equalization
    refused: list[Refused]
    calibrated: bool

    def search(self, validation: Validation | None) -> Precisions:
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
        )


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
    if mix.fell_back(weight):
        return "a faster form spends too much of the drift budget for the time that it saves"
    if weight in mix.speeds.reasons:
        return mix.speeds.reasons[weight]
    if not weight.nodes:
        stored = "a table is stored in int8, and only the rows that are read are expanded"
        return stored if mix.candidates[weight] else "this target keeps tables in float"
    if not mix.candidates[weight] and not calibrated:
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
