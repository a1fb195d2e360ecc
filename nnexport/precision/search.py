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


def fallbacks(
    options: Mapping[W, Sequence[Option[F]]],
    repriced: Callable[[Fallback[W, F]], Mapping[W, Sequence[Option[F]]]] = lambda _: {},
) -> list[Fallback[W, F]]:
    """The order in which to give up speed: each step removes the most drift for the time that it costs.

    Each weight's options run from the cheapest to one without drift. An option is passed over if going
    straight to a later one is more efficient. After a step, `repriced` gives the options that it changed.
    """
    options, here = dict(options), dict.fromkeys(options, 0)

    def next_step(weight: W) -> tuple[float, int]:
        now, *later = options[weight][here[weight] :]
        efficiency = [(now.drift - x.drift) / max(x.cost - now.cost, 1e-12) for x in later]
        return max(efficiency), here[weight] + 1 + efficiency.index(max(efficiency))

    steps = []
    offers = {weight: next_step(weight) for weight, own in options.items() if own[1:]}
    while offers:
        weight = max(offers, key=lambda weight: offers[weight][0])
        efficiency, here[weight] = offers[weight]
        steps.append(Fallback(weight, options[weight][here[weight]].form, efficiency))
        if here[weight] == len(options[weight]) - 1:
            del offers[weight]
        options.update(changed := repriced(steps[-1]))
        offers.update({other: next_step(other) for other in (weight, *changed) if other in offers})
    return steps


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
