"""Find what held speed back, the one change that would lift it, and what that would buy.

A task or a wider budget is suggested only after the search and the verdict have been run again with it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from nnexport.loading.data.split import Split, samples_for
from nnexport.precision.analysis import quantizable
from nnexport.precision.choose import Chooser
from nnexport.precision.costs import Forms
from nnexport.precision.mix import Mix
from nnexport.precision.plan import Precisions
from nnexport.precision.quantize import allowed
from nnexport.precision.validation import HeldOutValidation
from nnexport.progress import announce
from nnexport.results.records import Suggestion
from nnexport.runtimes.scratch import Stopwatch
from nnexport.tasks.choice import likely_tasks
from nnexport.tasks.unknown import Unknown
from nnexport.verdict import rule
from nnexport.verdict.budget import Budget, Drift
from nnexport.verdict.purposes import Purposes

_WORTH_SAYING = 1.15  # a gain in speed
_WIDER = (1.5, 2, 3, 5)  # the factors by which a limit is offered
_ENOUGH_SAMPLES = 100  # to calibrate, search and judge
_LEAST_MORE, _MOST_MORE = 2, 16  # times as many samples


@dataclass
class Doubt:
    """A mix that was within the budget, on too few samples to be sure of it."""

    chosen: Precisions
    drift: Drift


def suggestion(
    chooser: Chooser, purposes: Purposes, chosen: Precisions, doubt: Doubt | None, needed: int
) -> Suggestion | None:
    """`needed` are the samples that --max-loss asked for in vain. A wider budget is the last resort."""
    mix, settings = chooser.mix, chooser.settings
    if not chooser.kernels.timed or chosen.plan.bf16:
        return None
    lacks_samples = needed or (mix and not chooser.split.calibration)
    if lacks_samples and (found := _with_samples(chooser, needed or _ENOUGH_SAMPLES)):
        return found
    if mix is None:
        return None
    time, shipped = mix.speeds.costs.time, _forms(mix, chosen)
    if time(shipped) <= _WORTH_SAYING * time(mix.speeds.fastest()):
        return None
    announce("Looking for what holds speed back")
    for change, forms in _changes(chooser, mix, purposes, shipped, doubt):
        speedup = time(shipped) / time(forms)
        if speedup >= _WORTH_SAYING and "tune_speed" not in settings.skip:
            speedup = _timed_gain(chooser, mix, shipped, forms)
        if speedup >= _WORTH_SAYING:
            return change(speedup=speedup)
    return None


def _timed_gain(chooser: Chooser, mix: Mix, shipped: Forms, forms: Forms) -> float:
    """The cache keeps only a gain that the timing confirms, so that one disturbed timing does not hide it."""
    cache = mix.place(shipped).at(mix.place(forms).key, stage="timings")
    if speedup := cache.read():
        return speedup
    speedup = Stopwatch(chooser.scratch, chooser.split.served).speedup(*map(mix.lowered, (shipped, forms)))
    return cache.write(speedup) if speedup >= _WORTH_SAYING else speedup


def _with_samples(chooser: Chooser, count: int) -> Suggestion | None:
    """Too few samples ruled out forms before any was tried, so it is not known how many fit the budget."""
    job = (chooser.graph, chooser.exported, chooser.split.served, chooser.budget.state, chooser.kernels)
    speeds, _ = allowed(quantizable(*job, calibrated=True), chooser.settings.keep_float, chooser.kernels)
    now = {w.name: form for w, form in chooser.mix.speeds.fastest().items()} if chooser.mix else {}
    speedup = speeds.costs.time({w: now.get(w.name) for w in speeds.forms})
    speedup /= speeds.costs.time(speeds.fastest()) or math.inf
    found = Suggestion(cause="samples", samples=count, speedup=speedup, at_most=True)
    return found if speedup >= _WORTH_SAYING else None


def _changes(
    chooser: Chooser, mix: Mix, purposes: Purposes, shipped: Forms, doubt: Doubt | None
) -> Iterator[tuple[partial[Suggestion], Forms]]:
    """Each with the mix that it leads to."""
    for names, found in likely_tasks(purposes.found, purposes.outputs):
        flags = [word for name in names for word in ("--task", name)]
        budget = chooser.budget.for_purposes(replace(purposes, found=found))
        yield partial(Suggestion, cause="task", flags=flags), _searched_again(chooser, mix, budget)
    count = _samples_to_settle(doubt.drift, chooser.split, chooser.budget) if doubt else None
    if doubt and count:
        yield partial(Suggestion, cause="samples", samples=count), _forms(mix, doubt.chosen)
    if count or not doubt:  # where samples cannot settle that mix, they cannot settle a faster one
        yield from _misjudged(chooser, mix, shipped)
    # A number for --max-kl says that a softmax follows, so it is offered only where the task is known.
    known = all(x.task != Unknown.name for x in purposes.found)
    if limits := _wider_limits(mix, shipped, {"max_drift", "max_kl"} if known else {"max_drift"}):
        flags = [word for name, x in limits.items() for word in (f"--{name.replace('_', '-')}", f"{x:g}")]
        budget = replace(
            mix.budget,
            max_drift=limits.get("max_drift", mix.budget.max_drift),
            max_kl=limits.get("max_kl", mix.budget.max_kl),
        )
        yield partial(Suggestion, cause="budget", flags=flags), _searched_again(chooser, mix, budget)


def _misjudged(chooser: Chooser, mix: Mix, shipped: Forms) -> Iterator[tuple[partial[Suggestion], Forms]]:
    """A mix that missed the search's margin on its few samples, and keeps it with the held-out ones added."""
    split, time = chooser.split, mix.speeds.costs.time
    near = (forms for forms, trial in mix.refused if trial.worst and rule.limit_used(trial.worst) <= 1)
    faster = [forms for forms in near if time(shipped) >= _WORTH_SAYING * time(forms)]
    if not faster or _has_spare_samples(split):
        return
    forms = max(faster, key=time)
    both = replace(split.search, indices=[*split.search.indices, *split.held_out.indices])
    validation = chooser.int8_share(replace(chooser.validation(chooser.budget), samples=both))
    if validation.holds(contender := mix.contender(forms, chooser.scratch)):
        budget = replace(validation.budget, questioner=None, rounded=True)
        if count := _samples_to_settle(contender.measure(budget, both), split, budget):
            yield (
                partial(Suggestion, cause="samples", samples=max(count, _ENOUGH_SAMPLES), at_most=True),
                forms,
            )


def _has_spare_samples(split: Split) -> bool:
    return len(split.calibration) + len(split.search) + len(split.held_out) < split.distinct


def _forms(mix: Mix, chosen: Precisions) -> Forms:
    forms = {name: rounded.form for name, rounded in chosen.plan.weights.items()}
    return {weight: forms.get(weight.name) for weight in mix.forms}


def _searched_again(chooser: Chooser, mix: Mix, budget: Budget) -> Forms:
    """The mix that a run with this budget would ship."""
    mix, budget = mix.afresh(budget), replace(budget, rounded=True)
    mix.choose(chooser.int8_share(chooser.validation(budget)))
    verdict = HeldOutValidation(budget, chooser.split.held_out, chooser.scratch)
    if not verdict.holds(mix.contender(mix.forms, chooser.scratch), drift_share=1, kl_share=1):
        mix.choose(chooser.int8_share(verdict))
    return mix.forms


def _samples_to_settle(drift: Drift, split: Split, budget: Budget) -> int | None:
    """An interval narrows with the root of the samples' number. None if no more of them would be drawn."""
    if _has_spare_samples(split):
        return None
    gaps = [(x.high - x.value, x.limit - x.value) for x in drift.figures if x.high and x.value is not None]
    if budget.max_loss is not None:
        gaps.append((drift.loss.high - drift.loss.value, budget.max_loss - drift.loss.value))
    more = max([_LEAST_MORE, *((width / max(room, 1e-30)) ** 2 for width, room in gaps)])
    count = samples_for(math.ceil(drift.samples * more))
    step = 10 ** (len(str(count)) - 1)
    return math.ceil(count / step) * step if more <= _MOST_MORE else None


def _wider_limits(mix: Mix, shipped: Forms, allowed: set[str]) -> dict[str, float]:
    """The narrowest that would have let a clearly faster mix through, of those that the search refused."""
    time = mix.speeds.costs.time
    faster = (trial.over for forms, trial in mix.refused if time(shipped) >= _WORTH_SAYING * time(forms))
    needs = [x for x in faster if x and allowed >= x.keys() and max(x.values()) <= _WIDER[-1]]
    least = min(needs, key=lambda x: max(x.values()), default={})
    return {name: getattr(mix.budget, name) * min(x for x in _WIDER if x >= y) for name, y in least.items()}
