"""Find the fastest mix of precisions whose measured drift is inside the budget."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

W = TypeVar("W", bound=Hashable)  # a weight
F = TypeVar("F", bound=Hashable)  # a form in which it can run


class Option(NamedTuple, Generic[F]):
    form: F
    cost: float
    drift: float


class Fallback(NamedTuple, Generic[W, F]):
    """One weight takes a more exact form."""

    weight: W
    form: F
    efficiency: float  # drift removed for each unit of cost added


def fallbacks(options: Mapping[W, Sequence[Option[F]]]) -> list[Fallback[W, F]]:
    """The order in which to give up speed: each step removes the most drift for the time that it costs.

    Each weight's options run from the cheapest to one without drift. An option is passed over if going
    straight to a later one is more efficient.
    """
    steps = []
    for weight, own in options.items():
        here, ceiling = 0, float("inf")
        while here < len(own) - 1:
            efficiency = {
                n: (own[here].drift - own[n].drift) / max(own[n].cost - own[here].cost, 1e-12)
                for n in range(here + 1, len(own))
            }
            here = max(efficiency, key=efficiency.__getitem__)
            ceiling = min(ceiling, efficiency[here])
            steps.append(Fallback(weight, own[here].form, ceiling))
    return sorted(steps, key=lambda step: -step.efficiency)


def fewest_steps(count: int, fits: Callable[[int], bool]) -> int:
    """How many of `count` steps to take, given that none is too few; all of them if nothing less fits.

    The first steps remove most of the drift, so the search doubles its way up before it bisects.
    """
    failed, enough = 0, min(count, max(1, count // 16))
    while enough < count and not fits(enough):
        failed, enough = enough, min(count, 2 * enough + 1)
    while enough - failed > max(1, count // 48):
        middle = (failed + enough) // 2
        failed, enough = (failed, middle) if fits(middle) else (middle, enough)
    return enough
