"""How far the outputs may drift. The search, the verdict and `nnexport drift` all ask here."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from nnexport.drift.expected import Expected, Reference
from nnexport.drift.outputs import Scores, compare_outputs
from nnexport.drift.scores import confirmed
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part
from nnexport.report import wording
from nnexport.report.records import Figure, Output, Settings
from nnexport.tensors import Batch, Dims, Runner, TensorSpec

_SAMPLES_TO_CONFIRM = 16
_NEGLIGIBLE = 1e-3  # of a limit: such a figure leaves no doubt, however few samples it comes from


@dataclass(frozen=True)
class Budget:
    max_drift: float
    max_kl: float | None
    scores: Mapping[str, Scores]  # for each output, whether KL applies to it
    shapes: Mapping[str, Dims] = field(default_factory=dict)  # of the file's inputs and outputs

    def reference(self, original: Original) -> Reference:
        return Reference(original, self.max_drift)

    def measure(self, run: Runner, original: Original, batches: Iterable[Batch]) -> list[Output]:
        reference = self.reference(original)
        return self.compare(run, ((batch, reference(batch)) for batch in batches))

    def compare(self, run: Runner, cases: Iterable[tuple[Batch, Expected]]) -> list[Output]:
        return compare_outputs(run, cases, self.scores, self.shapes, (self.max_drift, self.max_kl))

    def problems(self, outputs: list[Output]) -> Iterator[str]:
        """For each output and kind of figure that breaks its limit, one sentence about the worst part."""
        if not outputs:
            yield "No output could be compared with the original's, so nothing is verified."
        for output in outputs:
            over = sorted(filter(wording.is_over, output.parts), key=wording.limit_used)
            for worst in {figure.metric: figure for figure in over}.values():
                yield self._problem(output.name, worst)

    def _problem(self, name: str, figure: Figure) -> str:
        if figure.value is None:
            return f"'{name}' holds NaN or infinity, or its shape is not the original's."
        flag, budget = ("--max-kl", self.max_kl) if figure.metric == "KL" else ("--max-drift", self.max_drift)
        limit = "" if figure.limit == budget else f", which allows {figure.limit:.3g} there"
        return f"'{name}' has {wording.part_drift(figure)}; {flag} is {budget:g}{limit}."

    def doubts(self, outputs: list[Output], samples: int) -> list[str]:
        """A warning if the result passes, but these samples cannot show that it is within the budget."""
        doubtful = [(output.name, x) for output in outputs for x in output.parts if _is_doubtful(x)]
        if not doubtful or any(self.problems(outputs)):
            return []
        name, figure = max(doubtful, key=lambda entry: wording.limit_used(entry[1]))
        return [
            f"Too few samples ({samples} held out) to know whether the budget holds: '{name}' has "
            f"{wording.part_drift(figure)} ({wording.interval(figure)}), and the limit is "
            f"{figure.limit:.3g}. Give --data more of them."
        ]


def make_budget(
    settings: Settings,
    scores: Mapping[str, Scores],
    specs: Iterable[TensorSpec],
    original: Original,
    samples: Part,
) -> Budget:
    """`specs` are the file's inputs and outputs."""
    scores = confirmed(scores, map(original, samples.first(_SAMPLES_TO_CONFIRM)))
    return Budget(settings.max_drift, settings.max_kl, scores, {spec.name: spec.shape for spec in specs})


def _is_doubtful(figure: Figure) -> bool:
    used = wording.limit_used(figure)
    if used < _NEGLIGIBLE and (figure.metric != "mismatch" or figure.picked):
        return False
    return used > 1 or figure.high is None or figure.high > figure.limit * (2 if figure.picked else 1)
