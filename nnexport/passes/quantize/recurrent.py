"""int8 for the weights inside recurrences: those of an LSTM, GRU or RNN node, and of a Scan's step.

A state's range is only known once the loop runs, so none of these forms is calibrated.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from nnexport.export.editing import array, source
from nnexport.export.exporter import Exported
from nnexport.graph.outcome import Refused
from nnexport.passes.keep_float import kept_float
from nnexport.passes.quantize.rounding import round_weight
from nnexport.passes.quantize.sites import Site, obstacle
from nnexport.targets.backend import Backend
from nnexport.targets.plan import RECURRENT, Choice, Kind


def find_sites(exported: Exported, keep_float: Sequence[str], backend: Backend) -> Iterator[Site | Refused]:
    sites: dict[object, Site] = {}
    for outer in exported.model.graph:
        inner = outer.attributes["body"].as_graph() if outer.op_type == "Scan" else ()
        for node in [outer] if outer.op_type in RECURRENT else [n for n in inner if n.op_type == "Linear"]:
            weights = [value for value in node.inputs[1:4] if value is not None]
            if all((known := array(value)) is not None and known.dtype == np.float32 for value in weights):
                site = sites.setdefault(weights[0], Site(weights[0], recurrent=True))
                site.nodes.append(node)
                site.owners += exported.owners_of(outer)
    for site in sites.values():
        reason = kept_float(exported, site.owners, keep_float) or obstacle(site) or _obstacle(site, backend)
        yield Refused(site.layers, reason) if reason else site


def _obstacle(site: Site, backend: Backend) -> str | None:
    if "dynamic" not in backend.kinds:
        return "this target has no integer form of a recurrence"
    if site.op in RECURRENT and len({source(node, 2) for node in site.nodes}) > 1:
        return "recurrences that differ share its input weights"
    if site.op in RECURRENT and not np.isfinite(_state_weight(site)).all():
        return "its weight is not finite"
    return None


def _state_weight(site: Site) -> np.ndarray:
    weight = array(source(site.nodes[0], 2))
    assert weight is not None
    return weight


def make_choices(site: Site) -> dict[Kind, Choice]:
    """For an LSTM, GRU or RNN node."""
    choice = dataclasses.replace(_rounded(site.weight), state=_rounded(_state_weight(site)))
    return {"dynamic": choice, "weight-only": dataclasses.replace(choice, kind="weight-only")}


def _rounded(weight: np.ndarray) -> Choice:
    """Each direction is a plain integer product, so the kernel adds columns 2k and 2k + 1 first."""
    columns = weight.shape[-1]
    values, scale = round_weight(weight.reshape(-1, columns), np.arange(columns // 2 * 2).reshape(-1, 2))
    return Choice("dynamic", values.reshape(weight.shape), scale.reshape(weight.shape[:-1]))


def fastest_kinds(choices: Mapping[Kind, Choice], gain: Callable[[Kind], float]) -> dict[Kind, float]:
    """The kinds worth having, each with its time as a share of float's.

    A step's cost is mostly overhead around its product, so `gain` times the whole model.
    """
    gains = {kind: gain(kind) for kind in choices if kind != "weight-only"}
    shares: dict[Kind, float] = {"weight-only": 1.0}
    shares.update((kind, 1 / value) for kind, value in gains.items() if value > 1)
    return shares


def harm(site: Site, choice: Choice, max_drift: float) -> float:
    """A rough share of the budget, from the weights' rounding. It only orders the search, which measures."""
    error = choice.values * choice.scale[..., None] - site.weight
    relative = np.linalg.norm(error) / max(float(np.linalg.norm(site.weight)), 1e-30)
    return float(relative / max(max_drift, 1e-9)) ** 2 * (1 if choice.kind == "weight-only" else 2)
