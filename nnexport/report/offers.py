"""`--keep-float` for each rounded layer and each block that holds one, with what it would buy and cost."""

import glob
import shlex
from collections import defaultdict
from typing import NamedTuple

from nnexport.formatting import duration
from nnexport.results.records import Report


class Offer(NamedTuple):
    flag: str  # quoted for a shell
    choices: list[int]  # its places in the search's `choices`
    effect: str


def offers(report: Report) -> dict[str, Offer]:
    """By the name of the module."""
    inside: dict[str, dict[int, None]] = defaultdict(dict)
    for layer in report.layers:
        if layer.precision != "fp32":
            inside.update({name: inside[name] for name in _holders(layer.name)})
    for number, choice in enumerate(report.search.choices if report.search else ()):
        for name in (name for layer in choice.layers for name in _holders(layer)):
            inside[name][number] = None
    return {
        name: Offer(shlex.join(["--keep-float", glob.escape(name)]), list(own), _effect(report, list(own)))
        for name, own in inside.items()
    }


def _holders(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[: n + 1]) for n in range(len(parts))]


def saved_ms(report: Report) -> float | None:
    """What the search's shares of time are shares of."""
    return max(report.speed.fp32_ms - report.speed.result_ms, 0) if report.speed else None


def _effect(report: Report, numbers: list[int]) -> str:
    """The page's script says the same of several layers together."""
    if not (report.search and numbers):
        return ""
    choices = [report.search.choices[number] for number in numbers]
    less = 1 - max(1 - sum(x.drift_share for x in choices), 0) ** 0.5
    time, saved = sum(x.time_share for x in choices), saved_ms(report)
    cost = f"{time:.0%} of the gain in speed" if saved is None else duration(round(time * saved, 3))
    return f"about {less:.0%} less error, for {cost}"
