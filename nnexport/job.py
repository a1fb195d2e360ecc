"""What the stages after export share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from nnexport.drift.judge import Judge
from nnexport.drift.outputs import Scores
from nnexport.export.exporter import Exported
from nnexport.graph import axes
from nnexport.graph.cost import flops
from nnexport.graph.graph import Graph
from nnexport.graph.layers import Call
from nnexport.larger import add_larger_samples
from nnexport.loading.data.samples import Samples
from nnexport.loading.data.split import Split, split_samples
from nnexport.report.records import Gpu, Pass, Precision, Settings
from nnexport.runtimes.scratch import Scratch
from nnexport.runtimes.stopwatch import Stopwatch

Progress = Callable[[str], None]


@dataclass
class Job:
    graph: Graph
    exported: Exported
    split: Split
    scores: Mapping[str, Scores]
    settings: Settings
    scratch: Scratch
    progress: Progress
    work_per_sample: float  # the size of one sample against that of the graph's example

    def judge(self) -> Judge:
        return Judge(self.graph.original, self.split.search, self.scores, self.settings, self.scratch)

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.scratch, next(iter(self.split.held_out.first(1))))


def make_job(
    graph: Graph,
    scores: Mapping[str, Scores],
    exported: Exported,
    samples: Samples,
    settings: Settings,
    scratch: Scratch,
    progress: Progress,
) -> Job:
    largest = max(graph.example, key=lambda name: graph.sample[name].size)
    share = graph.sample[largest].size / max(graph.example[largest].size, 1)
    dynamic = {axis for group in axes.named_axes(graph.inputs).values() for axis in group}
    split = split_samples(
        samples,
        share * sum(map(flops, graph.nodes())),
        batched=bool(samples.batch_axes) and dynamic.issuperset(samples.batch_axes.items()),
        lossy=settings.precision != "fp32" and "quantize" not in settings.skip,
    )
    add_larger_samples(split, graph, exported, scratch)
    return Job(graph, exported, split, scores, settings, scratch, progress, share)


@dataclass(frozen=True)
class Decision:
    """How one layer runs, and why."""

    precision: Precision
    lowering: str | None
    reason: str


@dataclass
class Lowered:
    """What a builder did to the model, for the report."""

    precision: Precision = "fp32"
    decisions: dict[Call, Decision] = field(default_factory=dict)  # layers that are absent are plain fp32
    passes: list[Pass] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    gpu: Gpu | None = None
