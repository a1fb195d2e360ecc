"""Find the forms in which each weight's layers can run, and round the weight for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import RECURRENT, array, laid_out, operand, rank, source
from nnexport.precision import regions
from nnexport.precision.bounds import least_value
from nnexport.precision.calibrate import Calibration, Calibrator
from nnexport.precision.forms import CENTRED, DYNAMIC, STATIC, Form, QParams, QuantizedWeight, feeding_norm
from nnexport.precision.joining import partner
from nnexport.precision.plan import Kernels
from nnexport.precision.rounding import Gptq, round_weight, row_scales, scales_for_bias
from nnexport.precision.smoothing import Smoothing, choose_smoothing, with_even_columns, with_even_taps
from nnexport.precision.statistics import Moments
from nnexport.precision.weights import Weight
from nnexport.progress import counted

Candidates = dict[Form, QuantizedWeight]

NO_GUARD = "a fixed range could clip its input, and the file cannot test that for each sample"
NO_ROW_TEST = "a fixed range could clip its input, and the file cannot test that for each row"
_LEAST_UNIT = 1e-20  # of a product in two joined layers, also in a row that is zero in both
_PLAIN = Smoothing(None, None, CENTRED)


def possible_forms(
    graph: ir.Graph, weights: Sequence[Weight], kernels: Kernels, *, calibrated: bool
) -> dict[Weight, list[Form]]:
    """A fixed range needs calibration, and a test in the file. A linear layer also needs a norm."""

    def offered(weight: Weight) -> list[Form]:
        forms = (x for x in kernels.forms if weight.op in x.ops and (x.readable or not weight.lookups))
        forms = (x for x in forms if not (x.integer and weight.op == "ConvTranspose") or kernels.transposed)
        return [form for form in forms if all(kernels.suits(node, form) for node in weight.nodes)]

    found = {weight: offered(weight) if calibrated or not kernels.needs_data else [] for weight in weights}
    clipping = [weight for weight in weights if any(form.clips for form in found[weight])]
    convolutions = {node for weight in clipping if weight.op != "Linear" for node in weight.nodes}
    guarded = regions.mark_stretches(graph, convolutions if calibrated else set())
    for weight in clipping:
        if not calibrated:
            weight.unfit = "a fixed range needs calibration on --data"
        elif weight.op == "Linear" and not weight.normalized:
            weight.unfit = "its input is not normalized after a weighted layer, so no fixed range suits it"
        elif weight.op == "Linear" and not (kernels.tests_rows and all(map(_has_rows, weight.nodes))):
            weight.unfit = NO_ROW_TEST
        elif weight.op != "Linear" and not guarded.issuperset(weight.nodes):
            weight.unfit = NO_GUARD
    return {weight: _fit(weight, forms) for weight, forms in found.items()}


def runnable_forms(possible: Mapping[Weight, Sequence[Form]], kernels: Kernels) -> dict[Weight, list[Form]]:
    """Those that are left with the `kernels` of an older runtime."""

    def runs(weight: Weight, form: Form) -> bool:
        return form in kernels.forms and (kernels.tests_rows or not (form.clips and weight.op == "Linear"))

    return {weight: [form for form in forms if runs(weight, form)] for weight, forms in possible.items()}


def _has_rows(linear: ir.Node) -> bool:
    return (rank(source(linear)) or 0) > 1


def round_weights(
    forms: Mapping[Weight, Sequence[Form]], calibrator: Calibrator
) -> tuple[dict[Weight, Candidates], dict[str, QParams]]:
    """With the ranges of the values around convolutions. A block's statistics go before the next is run."""
    rounded, calibration = {}, Calibration()
    blocks = calibrator.blocks(forms) if calibrator.samples else [(list(forms), calibration)]
    for weights, calibration in blocks:
        for weight in counted(weights, "Rounding the weights"):
            rounded[weight] = candidates(weight, _fit(weight, forms[weight]), calibration, calibrator.kernels)
            calibration.moments.pop(weight, None)
    return {weight: rounded[weight] for weight in forms}, calibration.activations


def _fit(weight: Weight, forms: Sequence[Form]) -> list[Form]:
    return [form for form in forms if not (form.clips and weight.unfit)]


def candidates(
    weight: Weight, forms: Sequence[Form], calibration: Calibration, kernels: Kernels
) -> Candidates:
    if weight.op in RECURRENT:
        first, state = (_for_recurrence(x) for x in (weight.array, weight.state_array))
        return {form: replace(first, form=form, state=replace(state, form=form)) for form in forms}
    moments = calibration.moments.get(weight)
    gptq = _gptq(moments, weight.normalized) if moments and forms else []
    matrix = weight.array.reshape(len(weight.array), -1)
    paired = weight.nodes if weight.op in ("Linear", "Conv") and any(form.integer for form in forms) else []
    pairs = np.unique(np.concatenate([np.zeros((0, 2), int), *map(kernels.neighbours, paired)]), axis=0)
    static = weight.op == "Conv" and any(form.clips for form in forms)
    least = _least_scales(weight, calibration, kernels) if static else None

    found: Candidates = {}
    smoothings: dict[tuple, Smoothing] = {}
    rounded: dict[tuple, tuple[np.ndarray, np.ndarray]] = {}  # forms that smooth alike share their integers
    for form in forms:
        if own := form.own_rounding(weight.array):
            found[form] = own
            continue
        if (kind := (form.smoothed, form.clips, form.centred, form.weight_format)) not in smoothings:
            smoothings[kind] = _smoothing(weight, form, calibration, kernels)
        smoothing = smoothings[kind]
        key = form.weight_format, b"" if smoothing.scale is None else smoothing.scale.tobytes()
        if key not in rounded:
            columns = None if smoothing.scale is None else smoothing.scale.ravel()
            values, scale = round_weight(matrix, pairs, gptq, columns, least, form.weight_format)
            # These are written transposed, in every candidate's file.
            by_column = weight.op == "Linear" and form in (STATIC, DYNAMIC) and not weight.lookups
            rounded[key] = values if by_column else laid_out(values), scale
        values, scale = rounded[key]
        found[form] = QuantizedWeight(form, values.reshape(weight.array.shape), scale, None, *smoothing)
        # A correction is the same for any input, so it would drown one that is far smaller than the samples.
        if moments and (weight.normalized or form.clips):
            if scale.ndim > 1:  # one for each group
                values, scale = values * found[form].row_scale(), np.ones(1)
            correction = _correction(matrix, values, scale, moments.mean.numpy(), smoothing, weight.groups)
            found[form] = replace(found[form], correction=correction)
    return found


def _gptq(moments: Moments, normalized: bool) -> list[Gptq]:
    """An input that is not normalized may be quite unlike the samples, so its weights move by at most a step.

    It may also go without a bias correction, so its mean counts too.
    """
    if normalized:
        return [Gptq.from_covariance(block, moments.count) for block in moments.take_blocks()]
    blocks = zip(moments.take_blocks(), moments.mean.split(moments.block or len(moments.mean)), strict=False)
    return [Gptq.from_covariance(block.addr_(mean, mean), moments.count, reach=1) for block, mean in blocks]


def _for_recurrence(weight: np.ndarray) -> QuantizedWeight:
    """Each direction is a plain integer product, so the kernel adds columns 2k and 2k + 1 first."""
    columns = weight.shape[-1]
    matrix, pairs = weight.reshape(-1, columns), np.arange(columns // 2 * 2).reshape(-1, 2)
    smoothing = with_even_columns(matrix, _PLAIN).scale
    values, scale = round_weight(matrix, pairs, smoothing=smoothing)
    return QuantizedWeight(
        DYNAMIC, values.reshape(weight.shape), scale.reshape(weight.shape[:-1]), None, smoothing
    )


def _smoothing(weight: Weight, form: Form, calibration: Calibration, kernels: Kernels) -> Smoothing:
    if weight.op == "Conv":
        return _for_pixels(weight, calibration) if form.clips else with_even_taps(weight.array, _PLAIN)
    if weight.op != "Linear":
        return _PLAIN
    found = _PLAIN
    if form.smoothed and weight in calibration.moments:
        found = choose_smoothing(
            weight.array,
            calibration.ranges[weight],
            calibration.moments[weight],
            per_row=not form.clips,
            free=all(map(feeding_norm, weight.nodes)),
            signed=kernels.signed,
            centred=form.centred and weight.normalized,  # a shift would drown a small input too
            levels=form.weight_format.largest,
            floor=min(least_value(source(node)) for node in weight.nodes),
        )
    return found if weight.normalized else with_even_columns(weight.array, found)


def _for_pixels(weight: Weight, calibration: Calibration) -> Smoothing:
    """Undo an 8-bit picture's normalization, so that each of its levels is an integer again."""
    entry = calibration.activations[str(source(weight.nodes[0]).name)]
    if not entry.pixels or weight.nodes[1:] or weight.groups > 1:
        return _PLAIN
    (lows, steps), zero = entry.pixels.along_channels(weight.array.ndim - 2), round(entry.pixels.zeros[0])
    scale, shift = (x * np.ones_like(weight.array[0]) for x in (steps / entry.scale, lows + zero * steps))
    return Smoothing(scale, shift, QParams(entry.scale, zero))


def _least_scales(weight: Weight, calibration: Calibration, kernels: Kernels) -> np.ndarray:
    """Whatever joins a convolution's 32-bit sum may force a coarser scale on its weights: a large bias, or
    the products of another convolution that runs as one with it.
    """

    def step(node: ir.Node) -> float:
        return calibration.activations[str(source(node).name)].scale

    def for_bias(node: ir.Node) -> np.ndarray:
        bias = array(operand(node, 2))
        return scales_for_bias(np.zeros(len(weight.array)) if bias is None else bias / np.float64(step(node)))

    least, own = np.max([for_bias(node) for node in weight.nodes], 0), weight.nodes[0]
    if not kernels.joins_addends or (other := partner(own, calibration.activations)) is None:
        return least
    matrix = np.reshape(cast(np.ndarray, array(source(other, 1))), (len(least), -1))
    units = row_scales(matrix, kernels.neighbours(other), for_bias(other)) * step(other)
    return np.maximum(least, units.clip(_LEAST_UNIT) / step(own))


def _correction(
    matrix: np.ndarray,
    values: np.ndarray,
    scale: np.ndarray,
    mean: np.ndarray,
    smoothing: Smoothing,
    groups: int,
) -> np.ndarray:
    """Bias correction (Nagel et al., 2019): what to add so that the mean input gives the exact output."""

    def times(weight: np.ndarray, x: np.ndarray) -> np.ndarray:
        grouped = weight.reshape(groups, -1, weight.shape[1])
        return np.einsum("gnk,gk->gn", grouped, x.reshape(groups, -1), dtype=np.float64).ravel()

    seen = mean if smoothing.shift is None else mean - smoothing.shift.ravel()
    seen = seen if smoothing.scale is None else seen.reshape(groups, -1) / smoothing.scale.ravel()
    return (times(matrix, mean) - scale * times(values, seen)).astype(np.float32)
