"""Work out the int8 weights of each way in which a site can run."""

from collections.abc import Collection

import numpy as np

from nnexport.export.editing import array, operand, source
from nnexport.passes.quantize.calibrate import Calibration
from nnexport.passes.quantize.rounding import Compensation, round_weight
from nnexport.passes.quantize.sites import Site
from nnexport.passes.quantize.smoothing import Smoothing, choose_smoothing
from nnexport.targets.backend import Backend
from nnexport.targets.plan import Choice, Grid, Kind
from nnexport.targets.weights import feeding_norm


def possible_kinds(site: Site, calibration: Calibration, backend: Backend) -> list[Kind]:
    """Without calibration, only kinds that fix no activation range in advance are safe."""
    kinds: list[Kind] = ["static"] if site in calibration.moments else []
    if site.op == "ConvTranspose" and backend.transposed and calibration.grids:
        kinds.append("static")
    if site.op == "Linear":
        kinds += ["dynamic"] if site.lookups else ["dynamic", "blockwise"]  # whose layout no lookup can read
    return [kind for kind in (*kinds, "weight-only") if kind in backend.kinds]


def make_choices(
    site: Site, kinds: Collection[Kind], calibration: Calibration, backend: Backend
) -> dict[Kind, Choice]:
    moments = calibration.moments.get(site)
    covariance = moments.take_covariance() if moments else None
    compensation = None
    if moments and covariance is not None:
        compensation = Compensation.from_covariance(covariance, moments.count)
    matrix = site.weight.reshape(len(site.weight), -1)
    integer_kernel = site.op in ("Linear", "Conv") and set(kinds) != {"weight-only"}
    pairs = np.concatenate(
        [np.zeros((0, 2), int), *map(backend.neighbours, site.nodes if integer_kernel else [])]
    )
    pairs = np.unique(pairs, axis=0)
    bias = _bias_in_steps(site, calibration) if site.op == "Conv" and "static" in kinds else None

    choices: dict[Kind, Choice] = {}
    rounded: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}  # kinds that smooth alike share their weights
    for kind in kinds:
        smoothing = _smoothing(site, kind, calibration, backend)
        key = b"" if smoothing.scale is None else smoothing.scale.tobytes()
        if key not in rounded:
            rounded[key] = round_weight(matrix, pairs, compensation, smoothing.scale, bias)
        values, scale = rounded[key]
        correction = None
        if moments:
            correction = _correction(matrix, values, scale, moments.mean.numpy(), smoothing, site.groups)
        choices[kind] = Choice(kind, values.reshape(site.weight.shape), scale, correction, *smoothing)
    return choices


def _smoothing(site: Site, kind: Kind, calibration: Calibration, backend: Backend) -> Smoothing:
    if site.op != "Linear" or kind not in ("static", "dynamic") or site not in calibration.moments:
        return Smoothing(None, None, Grid(1.0, 128))
    return choose_smoothing(
        site.weight,
        calibration.ranges[site],
        calibration.moments[site],
        per_row=kind == "dynamic",
        free=all(map(feeding_norm, site.nodes)),
        signed=backend.signed,
    )


def _bias_in_steps(site: Site, calibration: Calibration) -> np.ndarray:
    """A convolution's bias joins the 32-bit sum, so a large one forces a coarser scale on tiny weights."""
    largest = np.zeros(len(site.weight))
    for node in site.nodes:
        if (bias := array(operand(node, 2))) is not None:
            step = calibration.grids[str(source(node).name)].step
            largest = np.maximum(largest, np.abs(bias.astype(np.float64)) / step)
    return largest


def _correction(
    matrix: np.ndarray,
    values: np.ndarray,
    scale: np.ndarray,
    mean: np.ndarray,
    smoothing: Smoothing,
    groups: int,
) -> np.ndarray:
    """What to add to the bias so that the mean input gives the exact output, whatever rounding did."""

    def times(weight: np.ndarray, x: np.ndarray) -> np.ndarray:
        grouped = weight.reshape(groups, -1, weight.shape[1])
        return np.einsum("gnk,gk->gn", grouped, x.reshape(groups, -1), dtype=np.float64).ravel()

    seen = mean if smoothing.shift is None else mean - smoothing.shift
    seen = seen if smoothing.scale is None else seen / smoothing.scale
    return (times(matrix, mean) - scale * times(values, seen)).astype(np.float32)
