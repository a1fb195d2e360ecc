"""Per-channel int8: calibrate, round the weights, and choose how each layer runs."""

from nnexport.export.exporter import Exported
from nnexport.graph.layers import Call
from nnexport.graph.outcome import Applied, Outcome, Refused
from nnexport.job import Decision, Job, Lowered
from nnexport.passes.quantize import recurrent
from nnexport.passes.quantize.calibrate import Calibration, calibrate
from nnexport.passes.quantize.choices import make_choices, possible_kinds
from nnexport.passes.quantize.mix import Mix
from nnexport.passes.quantize.sites import Site, find_sites
from nnexport.report.records import Precision
from nnexport.targets import regions
from nnexport.targets.backend import Backend
from nnexport.targets.plan import RECURRENT, Plan


def quantize(job: Job, backend: Backend) -> tuple[Exported, Plan, Lowered]:
    """Returns the equalized float model, the plan for it, and what to tell the user."""
    exported = job.exported.copy()
    found = list(find_sites(exported, job.settings.keep_float))
    sites = [site for site in found if isinstance(site, Site)]
    calibration = Calibration()
    if job.split.calibration:
        job.progress(f"Calibrating on {len(job.split.calibration)} samples")
        signed, transposed = backend.signed, backend.transposed
        calibration = calibrate(
            exported, sites, job.split.calibration, job.scratch, signed=signed, transposed=transposed
        )

    job.progress("Rounding the weights")
    found += recurrent.find_sites(exported, job.settings.keep_float, backend)
    choices = {
        site: recurrent.make_choices(site)
        if site.op in RECURRENT
        else make_choices(site, possible_kinds(site, calibration, backend), calibration, backend)
        for site in found
        if isinstance(site, Site)
    }
    mix = Mix(job, exported, backend, choices, calibration.grids)
    mix.choose()

    plan = mix.plan()
    exported = exported if plan.choices else job.exported
    refused = [outcome for outcome in found if isinstance(outcome, Refused)]
    decisions = _decisions(mix, refused, calibrated=bool(job.split.calibration))
    passes = [outcome.record("quantize") for outcome in (*_outcomes(mix, decisions), *refused)]
    precision: Precision = "int8" if plan.choices else "fp32"
    return exported, plan, Lowered(precision, decisions, passes)


def _decisions(mix: Mix, refused: list[Refused], calibrated: bool) -> dict[Call, Decision]:
    exported, decisions = mix.exported, {}
    static = {
        node
        for site, kind in mix.kinds.items()
        if site.op == "Conv" and kind == "static"
        for node in site.nodes
    }
    for node, _ in regions.integer_nodes(exported.model.graph, static):
        last = regions.result_of(node).value.producer() or node
        for call in (*exported.owners_of(node), *exported.owners_of(last)):
            decisions[call] = Decision("int8", "static", "it stays in int8 between convolutions")
    reasons = {name: outcome.reason for outcome in refused for name in outcome.layers}
    decisions.update(
        {c: Decision("fp32", None, reasons[c.name]) for c in exported.layers if c.name in reasons}
    )
    for site, kind in sorted(mix.kinds.items(), key=lambda item: item[1] is not None):
        decision = Decision("int8" if kind else "fp32", kind, _reason(mix, site, calibrated))
        decisions.update(dict.fromkeys(site.owners, decision))
    return decisions


def _reason(mix: Mix, site: Site, calibrated: bool) -> str:
    if mix.gave_way(site):
        return "a faster form spends too much of the drift budget for the time that it saves"
    if site in mix.reasons:
        return mix.reasons[site]
    if not mix.choices[site]:
        if not site.nodes:
            return "this target keeps tables in float"
        return "its activations are not finite" if calibrated else "int8 needs calibration on --data here"
    if not site.nodes:
        return "a table is stored in int8, and only the rows that are read are expanded"
    if site.op == "ConvTranspose" and not mix.backend.transposed:
        return "there is no integer kernel for a transposed convolution"
    if site.op == "Conv" and "static" not in mix.choices[site]:
        return (
            "its activations are not finite"
            if calibrated
            else "integer convolutions need calibration on --data"
        )
    return "the fastest form" if calibrated else "the fastest form that needs no calibration"


def _outcomes(mix: Mix, decisions: dict[Call, Decision]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for site, kind in mix.kinds.items():
        reason = decisions[site.owners[0]].reason if site.owners else ""
        outcomes.append(Applied(site.layers, f"{kind}: {reason}") if kind else Refused(site.layers, reason))
    return outcomes
