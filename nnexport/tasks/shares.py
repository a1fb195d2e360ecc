"""The share of the answers that agree, with its 95% interval."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

# Of one item: how much agrees, and out of how much. With several keys, such as classes, each counts alike.
Counts = Mapping[Hashable, tuple[float, float]]

RISK = 0.025  # at each end of an interval
_CLUSTER = 4  # an item's tokens or pixels seldom change alone, so this many count as one trial at most


class Share(NamedTuple):
    value: float
    low: float
    high: float


def mean_share(items: Sequence[Counts]) -> float:
    totals = _totals(items)
    return sum(a / b for a, b in totals.values()) / len(totals) if totals else math.nan


def _totals(items: Sequence[Counts]) -> dict[Hashable, list[float]]:
    totals: dict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for counts in items:
        for key, (part, whole) in counts.items():
            totals[key][0] += part
            totals[key][1] += whole
    return {key: sums for key, sums in totals.items() if sums[1]}


def share_of(items: Sequence[Counts], dependence: float = 1.0) -> Share:
    """Clopper and Pearson's interval, for as many independent trials as would scatter as the items do.

    That number allows for one more item like the worst. `dependence` multiplies the variance, where the
    items are compared with each other. If there is nothing to compare, nothing disagrees or is shown.
    """
    from scipy.special import betaincinv  # slow to import, and a server needs no interval

    if not (totals := _totals(items)):
        return Share(1.0, 0.0, 1.0)
    value, used = mean_share(items), [x for x in items if any(whole for _, whole in x.values())]
    units = len(totals) ** 2 / sum(1 / whole for _, whole in totals.values())
    trials = units if units <= len(used) else max(len(used), units / _CLUSTER)
    if 0 < value < 1 and (units > len(used) or len(totals) > 1):
        pulls = np.array([sum(_pull(*x[key], *totals[key]) for key in x if key in totals) for x in used])
        variance = (dependence * np.square(pulls).sum() + pulls.min() ** 2) / len(totals) ** 2
        trials = min(trials, value * (1 - value) / max(variance, 1e-300))
    yes, no = value * trials, (1 - value) * trials
    low = betaincinv(yes, no + 1, RISK) if yes else 0.0
    return Share(value, float(low), float(betaincinv(yes + 1, no, 1 - RISK)) if no else 1.0)


def _pull(part: float, whole: float, parts: float, wholes: float) -> float:
    """How far one item moves a ratio of sums."""
    return (part - whole * parts / wholes) / wholes


def matched(before: int, after: int, both: int) -> Counts:
    """The F1 of two sets of so many things, of which `both` are in each."""
    return {None: (2 * both, before + after)}


def edits(before: Sequence[Hashable], after: Sequence[Hashable]) -> int:
    """The fewest insertions, deletions and substitutions that turn one into the other."""
    numbers = {word: n for n, word in enumerate({*before, *after})}
    others, steps = np.array([numbers[word] for word in after], int), np.arange(len(after) + 1)
    row = steps
    for done, word in enumerate(before, 1):
        row = np.append(done, np.minimum(row[:-1] + (others != numbers[word]), row[1:] + 1))
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])


def words_that_stay(before: str, after: str) -> Counts:
    words = before.split(), after.split()
    most = max(map(len, words))
    return {None: (most - edits(*words), most)}
