"""fp16: everything that can bear it. Inputs and outputs stay fp32."""

from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx_ir.passes import common

from nnexport.export import standard
from nnexport.export.exporter import Exported, origin
from nnexport.export.layer_map import attach_layer_map
from nnexport.graph.layers import Call
from nnexport.graph.outcome import Applied, Refused
from nnexport.job import Decision, Job, Lowered
from nnexport.passes.half import limits
from nnexport.passes.half.convert import candidates, to_half
from nnexport.passes.half.observe import largest_values, ranked_by_harm
from nnexport.passes.keep_float import kept_float
from nnexport.passes.search import fewest_steps
from nnexport.runtimes.simulation import Simulator

_BUDGET = "fp16 spends too much of the drift budget here"
_HARM_SAMPLES = 4


@dataclass
class Halved:
    model: ir.Model  # in standard ONNX, with its layer map
    origins: set[str]  # the nodes of the torch graph that are wholly in fp16
    lowered: Lowered


def halve(job: Job) -> Halved:
    model = _in_standard_onnx(job.exported)
    nodes = candidates(model)
    job.progress("Finding what would overflow in fp16")
    largest = largest_values(model, nodes, job.split.calibration or job.split.search, job.scratch)
    kept: dict[ir.Node, str] = {}
    for node in nodes:
        pattern = kept_float(job.exported, job.exported.owners_of(node), job.settings.keep_float)
        if reason := pattern or limits.obstacle(node, largest, kept):
            kept[node] = reason
    if "fit_budget" not in job.settings.skip:
        kept |= dict.fromkeys(_over_budget(job, model, [n for n in nodes if n not in kept]), _BUDGET)

    half = [node for node in nodes if node not in kept]
    origins = set(map(origin, half)) - set(map(origin, kept))
    return Halved(to_half(model, half), origins, _account(job.exported, half, kept))


def _in_standard_onnx(exported: Exported) -> ir.Model:
    """Attention is spelled out first, because its scores are among the values that overflow."""
    model = standard.lowered(exported.model)
    attach_layer_map(exported, model, {})
    return common.ShapeInferencePass(check_type=False, strict_mode=False)(model).model


def _over_budget(job: Job, model: ir.Model, half: list[ir.Node]) -> list[ir.Node]:
    """The fewest nodes, in order of harm, that have to return to fp32."""
    job.progress("Checking the drift budget")
    simulator = Simulator.inside(job.scratch)
    judge = replace(job, scratch=simulator).judge()
    if not half or judge.fits(to_half(model, half)):
        return []
    job.progress("Searching for what has to stay in fp32")
    ranked = ranked_by_harm(model, half, job.split.search.first(_HARM_SAMPLES), simulator)
    return ranked[: fewest_steps(len(ranked), lambda n: judge.fits(to_half(model, ranked[n:])))]


def _account(exported: Exported, half: list[ir.Node], kept: dict[ir.Node, str]) -> Lowered:
    """A layer counts as fp32 if any of its own operations had to stay so."""
    in_half = dict.fromkeys(call for node in half for call in exported.owners_of(node))
    decisions: dict[Call, Decision] = {}
    for node, reason in kept.items():
        for call in exported.owners_of(node):
            lowering = "partly fp16" if call in in_half else None
            decisions.setdefault(call, Decision("fp32", lowering, reason))
    outcomes: list[Applied | Refused] = [Refused([c.name], why.reason) for c, why in decisions.items()]
    for call in in_half:
        if call not in decisions:
            decisions[call] = Decision("fp16", None, "its values fit fp16")
            outcomes.append(Applied([call.name], decisions[call].reason))
    warnings = (
        [] if half else ["Nothing could run in fp16, so the result is fp32. The layers give the reasons."]
    )
    return Lowered("fp16" if half else "fp32", decisions, [x.record("half") for x in outcomes], warnings)
