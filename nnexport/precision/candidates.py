"""Round a weight for each form in which its layers can run."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnexport.export.editing import RECURRENT, array, operand, source
from nnexport.precision.calibrate import Calibration
from nnexport.precision.forms import CENTRED, DYNAMIC, Form, QuantizedWeight, feeding_norm
from nnexport.precision.plan import Kernels
from nnexport.precision.rounding import Gptq, round_weight
from nnexport.precision.smoothing import Smoothing, choose_smoothing
from nnexport.precision.weights import Weight

Candidates = dict[Form, QuantizedWeight]


def candidates(
    weight: Weight, forms: Sequence[Form], calibration: Calibration, kernels: Kernels
) -> Candidates:
    if weight.op in RECURRENT:  # a state's range is only known once the loop runs, so nothing is calibrated
        both = replace(_for_recurrence(weight.array), state=_for_recurrence(weight.state_array))
        return {form: replace(both, form=form) for form in forms}
    moments = calibration.moments.get(weight)
    covariance = moments.take_covariance() if moments else None
    gptq = Gptq.from_covariance(covariance, moments.count) if moments and covariance is not None else None
    matrix = weight.array.reshape(len(weight.array), -1)
    paired = weight.nodes if weight.op in ("Linear", "Conv") and any(form.integer for form in forms) else []
    pairs = np.unique(np.concatenate([np.zeros((0, 2), int), *map(kernels.neighbours, paired)]), axis=0)
    static = weight.op == "Conv" and any(form.clips for form in forms)
    bias = _scaled_bias(weight, calibration) if static else None

    found: Candidates = {}
    rounded: dict[tuple, tuple[np.ndarray, np.ndarray]] = {}  # forms that smooth alike share their integers
    for form in forms:
        if own := form.own_rounding(weight.array):
            found[form] = own
            continue
        smoothing = _smoothing(weight, form, calibration, kernels)
        key = form.weight_format, b"" if smoothing.scale is None else smoothing.scale.tobytes()
        if key not in rounded:
            rounded[key] = round_weight(matrix, pairs, gptq, smoothing.scale, bias, form.weight_format)
        values, scale = rounded[key]
        found[form] = QuantizedWeight(form, values.reshape(weight.array.shape), scale, None, *smoothing)
        if moments:
            if scale.ndim > 1:  # one for each group
                values, scale = values * found[form].row_scale(), np.ones(1)
            correction = _correction(matrix, values, scale, moments.mean.numpy(), smoothing, weight.groups)
            found[form] = replace(found[form], correction=correction)
    return found


def possible_forms(weight: Weight, calibration: Calibration, kernels: Kernels) -> list[Form]:
    """Without calibration, only forms that fix no activation range in advance are safe."""
    transposed = weight.op == "ConvTranspose" and kernels.transposed and bool(calibration.activations)
    has_ranges = weight in calibration.moments or transposed
    return [
        form
        for form in kernels.forms
        if weight.op in form.ops
        and (has_ranges or not form.clips)
        and (form.readable or not weight.lookups)
        and all(kernels.suits(node, form) for node in weight.nodes)
    ]


def _for_recurrence(weight: np.ndarray) -> QuantizedWeight:
    """Each direction is a plain integer product, so the kernel adds columns 2k and 2k + 1 first."""
    columns = weight.shape[-1]
    values, scale = round_weight(weight.reshape(-1, columns), np.arange(columns // 2 * 2).reshape(-1, 2))
    return QuantizedWeight(DYNAMIC, values.reshape(weight.shape), scale.reshape(weight.shape[:-1]))


def _smoothing(weight: Weight, form: Form, calibration: Calibration, kernels: Kernels) -> Smoothing:
    if weight.op != "Linear" or not form.smoothed or weight not in calibration.moments:
        return Smoothing(None, None, CENTRED)
    return choose_smoothing(
        weight.array,
        calibration.ranges[weight],
        calibration.moments[weight],
        per_row=not form.clips,
        free=all(map(feeding_norm, weight.nodes)),
        signed=kernels.signed,
        centred=form.centred,
        levels=form.weight_format.largest,
    )


def _scaled_bias(weight: Weight, calibration: Calibration) -> np.ndarray:
    """A convolution's bias joins the 32-bit sum, so a large one forces a coarser scale on tiny weights."""
    largest = np.zeros(len(weight.array))
    for node in weight.nodes:
        if (bias := array(operand(node, 2))) is not None:
            scale = calibration.activations[str(source(node).name)].scale
            largest = np.maximum(largest, np.abs(bias.astype(np.float64)) / scale)
    return largest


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

    seen = mean if smoothing.shift is None else mean - smoothing.shift
    seen = seen if smoothing.scale is None else seen / smoothing.scale
    return (times(matrix, mean) - scale * times(values, seen)).astype(np.float32)
