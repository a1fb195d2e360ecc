"""The forms that are worth having: those that the cost model finds faster than every more exact one."""

from collections.abc import Container, Iterable, Mapping, Sequence
from enum import Enum

from nnexport.precision.costs import Costs, Forms
from nnexport.precision.forms import WEIGHT_ONLY, Form
from nnexport.precision.weights import Weight

_CLEAR = 1.1  # integer arithmetic that gains less is not worth its error, and would lose on some CPUs
_NODE_BYTES = 200  # what the nodes that expand a weight add to the file


class RuledOut(Enum):
    """Why a weight has no form with integer arithmetic."""

    SMALL = "at this size, int8 arithmetic would save less time than its conversions take"
    TINY = "it is too small to gain from int8"
    SLOWER = "int8 arithmetic made this model slower on this CPU"


class Speeds:
    """`forms` are those still considered for each weight, from the fastest to the most exact."""

    def __init__(self, costs: Costs, possible: Mapping[Weight, Sequence[Form]], *, weighed: bool) -> None:
        """Unless they are `weighed`, all `possible` forms stay."""
        self.costs, self.forms = costs, {weight: list(forms) for weight, forms in possible.items()}
        self.reasons: dict[Weight, RuledOut] = {}
        self._weighed = weighed
        for weight in possible if weighed else ():
            if weight.op != "Conv" and any(form.integer for form in possible[weight]):
                self.forms[weight] = self._worthwhile(weight)
                self.reasons |= {} if any(x.integer for x in self.forms[weight]) else {weight: RuledOut.SMALL}
        self._weigh_convolutions()

    def keep_only(self, forms: Mapping[Weight, Container[Form]]) -> None:
        """Calibration may have ruled some out."""
        self.forms = {weight: [x for x in own if x in forms[weight]] for weight, own in self.forms.items()}
        self._weigh_convolutions()

    def fastest(self) -> Forms:
        return {weight: next(iter(forms), None) for weight, forms in self.forms.items()}

    def rule_out(self, weights: Iterable[Weight], reason: RuledOut) -> None:
        """Leave these weights only float arithmetic."""
        for weight in weights:
            if any(form.integer for form in self.forms[weight]):
                self.forms[weight] = [form for form in self.forms[weight] if not form.integer]
                self.reasons[weight] = reason
            if self._weighed and self.forms[weight] == [WEIGHT_ONLY] and bytes_saved(weight) <= 0:
                self.forms[weight], self.reasons[weight] = [], RuledOut.TINY

    def settled(self, forms: Forms) -> Forms:
        """`forms`, but with float arithmetic for the convolutions unless together they clearly gain."""
        integer = [weight for weight, form in forms.items() if weight.op == "Conv" and is_integer(form)]
        if not (integer and self._weighed):
            return forms
        without, own = (
            forms | {weight: self._in_float(weight) for weight in integer},
            self._float_time(integer),
        )
        saved = self.costs.time(without) - self.costs.time(forms)
        return forms if (own - saved) * _CLEAR < own else without

    def _worthwhile(self, weight: Weight) -> list[Form]:
        kept, limit = [x for x in self.forms[weight] if not x.integer], self._float_time([weight]) / _CLEAR
        for form in reversed(self.forms[weight]):
            time = self.costs.layer_time(weight, form)
            if form.integer and time < limit and self.costs.scales(weight, form):
                kept, limit = [form, *kept], time
        return kept

    def _weigh_convolutions(self) -> None:
        """A convolution's gain depends on its neighbours, since each border with float costs a conversion."""
        while self._weighed:
            forms, price = self.fastest(), self.costs.time_with
            integer = [w for w, form in forms.items() if w.op == "Conv" and is_integer(form)]
            settled = self.settled(forms)
            idle = [w for w in integer if price(forms, w, forms[w]) >= price(forms, w, None)]
            if not (idle := idle or [weight for weight in integer if settled[weight] is not forms[weight]]):
                break
            self.rule_out(idle, RuledOut.SMALL)
        self.rule_out([w for w, form in self.fastest().items() if not is_integer(form)], RuledOut.TINY)

    def _float_time(self, weights: Iterable[Weight]) -> float:
        return sum(self.costs.layer_time(weight, None) for weight in weights)

    def _in_float(self, weight: Weight) -> Form | None:
        return WEIGHT_ONLY if WEIGHT_ONLY in self.forms[weight] and bytes_saved(weight) > 0 else None


def is_integer(form: Form | None) -> bool:
    return form is not None and form.integer


def bytes_saved(weight: Weight) -> int:
    return WEIGHT_ONLY.weight_format.bytes_saved(weight.array) - _NODE_BYTES
