"""What a pass tells the report."""

from nnexport.results.records import Pass


class Outcome:
    """One rewrite, with a sentence for the user. `layers` are module names."""

    applied: bool

    def __init__(self, layers: list[str], reason: str) -> None:
        self.layers, self.reason = layers, reason

    def record(self, name: str) -> Pass:
        fields = {"pass": name, "layers": self.layers, "applied": self.applied, "reason": self.reason}
        return Pass.model_validate(fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.layers}, {self.reason!r})"


class Applied(Outcome):
    applied = True


class Refused(Outcome):
    """A near miss. What is no candidate at all is passed over in silence."""

    applied = False
