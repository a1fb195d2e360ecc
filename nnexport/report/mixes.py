"""The mixes that the search measured, each with the flags that would select it."""

from typing import NamedTuple

from nnexport.results.records import Report, TradeOff
from nnexport.tasks.unknown import Unknown

# The search orders the layers by error**2 / max_drift**2 + KL / max_kl. If the two limits do not change in
# these powers of one factor, it takes another path, on which a mix may not lie.
_POWERS = {"max_drift": 1, "max_kl": 2}


class MeasuredMix(NamedTuple):
    trial: TradeOff
    flags: list[str]  # none for the result's own mix, and where no budget singles it out


def measured_mixes(report: Report) -> list[MeasuredMix]:
    """From the fastest to the most exact. An older report has no times, and so none."""
    trials = [
        x for x in (report.search.trials if report.search else ()) if (x.measured or x.chosen) and x.time
    ]
    own = next((n for n, trial in enumerate(trials) if trial.chosen), 0)
    return [
        MeasuredMix(trial, [] if n == own else _flags(report, _needed(trials[n:]), is_faster=n < own))
        for n, trial in enumerate(trials)
    ]


def _needed(trials: list[TradeOff]) -> dict[str, float]:
    """For the first of them. The search bisects, so it would stop short at a more exact mix that failed."""
    return {name: max(x.limits.get(name, 0) for x in trials) for name in trials[0].limits}


def _flags(report: Report, limits: dict[str, float], *, is_faster: bool) -> list[str]:
    """A faster mix needs each limit widened that it broke. For a more exact one, the tightest is lowered."""
    settings = report.settings
    factors = {name: x / now for name, x in limits.items() if (now := getattr(settings, name, None))}
    # A number for --max-kl says that a softmax follows, which only the user can say of an unknown output.
    may_set_kl = settings.kl_forced or all(x.task != Unknown.name for x in report.tasks or ())
    if is_faster:
        names = [name for name, factor in factors.items() if factor > 1]
    else:
        lower = [x for x in factors if x == "max_drift" or (x == "max_kl" and may_set_kl)]
        names = [x for x in sorted(lower, key=factors.__getitem__)[-1:] if factors[x] < 1]
    values = {name: "off" if name == "max_kl" and not may_set_kl else f"{limits[name]:g}" for name in names}
    if may_set_kl and factors.keys() >= _POWERS.keys() and values.keys() & _POWERS:
        scale = max(factors[name] ** (1 / power) for name, power in _POWERS.items())
        values |= {name: f"{getattr(settings, name) * scale**power:.3g}" for name, power in _POWERS.items()}
    return [word for name in sorted(values) for word in (f"--{name.replace('_', '-')}", values[name])]
