"""What keeping a layer in float would gain and cost, by the search's estimates."""

import glob
import json
import shlex
from collections import defaultdict
from typing import NamedTuple

from nnexport.graph.layers import lineage
from nnexport.report import wording
from nnexport.results.records import Layer, Report

_NOTICEABLE = 0.005  # a smaller share is shown as 0%


class Offer(NamedTuple):
    flag: str  # quoted for a shell, or as a Python argument
    word: str  # what it adds to the next command, or to the list of `keep_float`
    choices: list[int]  # its places in the search's `choices`
    gain: float | None  # the share of the error that would go
    effect: str


def offers(report: Report) -> dict[str, Offer]:
    """For each rounded layer, and each block that holds one."""
    inside: dict[str, dict[int, None]] = defaultdict(dict)
    for layer in report.layers:
        if layer.name and layer.precision != "fp32":
            inside.update({name: {} for name in lineage(layer.name)})
    for number, choice in enumerate(report.search.choices if report.search else ()):
        for name in (name for layer in choice.layers if layer for name in lineage(layer)):
            inside[name][number] = None
    return {name: _offer(report, name, list(own)) for name, own in inside.items()}


def worth_keeping(report: Report) -> list[Layer]:
    """The measured layers whose return to float would remove most error, one for each rounded weight."""
    known, absorbed, found = offers(report), wording.absorbed_layers(report), dict[int, Layer]()
    weights = report.search.choices if report.search else []
    for layer in (x for x in report.layers if x.status == "measured" and x.name in known):
        own = {layer.name, *(x.name for x in absorbed.get(layer.label, ()))}
        for number in known[layer.name].choices:
            if own.intersection(weights[number].layers):
                found.setdefault(number, layer)
    gains = {layer.name: (known[layer.name].gain or 0, layer) for layer in found.values()}
    return [layer for gain, layer in sorted(gains.values(), key=lambda x: -x[0]) if gain >= _NOTICEABLE]


def added_times(report: Report) -> list[float]:
    """For each of the search's choices, by the cost model. None for a GPU, or in an older report."""
    choices = report.search.choices if report.search and not report.gpu else []
    return [x.time_added for x in choices if x.time_added is not None]


def _offer(report: Report, name: str, numbers: list[int]) -> Offer:
    """The page's script says the same of several layers together."""
    flags = ["--keep-float", glob.escape(name)]
    word = json.dumps(flags[1], ensure_ascii=False) if report.from_python else shlex.join(flags)
    if not (report.search and numbers):
        cause = "it has no rounded weight of its own" if report.search else "no search weighed the layers"
        return Offer(wording.arguments(report, flags), word, [], None, f"no estimate: {cause}")
    choices = [report.search.choices[number] for number in numbers]
    gain = 1 - max(1 - sum(x.drift_share for x in choices), 0) ** 0.5
    effect = f"about {gain:.0%} less error" if gain >= _NOTICEABLE else "under 1% less error"
    if times := added_times(report):
        cost = sum(times[number] for number in numbers)
        effect += f", for {f'{cost:.0%}' if cost >= _NOTICEABLE else 'under 1%'} more time"
    return Offer(wording.arguments(report, flags), word, numbers, gain, effect)
