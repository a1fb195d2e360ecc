"""From the user's model to a float ONNX model whose dynamic axes are known to work."""

from dataclasses import dataclass

from nnexport.drift.shapes import check_axes
from nnexport.errors import InputError, first_line
from nnexport.export import standard
from nnexport.export.exporter import Exported, export
from nnexport.graph import axes
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.job import Progress
from nnexport.loading.data.samples import Samples
from nnexport.report.records import Settings
from nnexport.rewrite import Rewritten, rewrite
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.scratch import Scratch


@dataclass
class Converted:
    rewritten: Rewritten
    exported: Exported
    warnings: list[str]


def convert(
    original: Original, samples: Samples, settings: Settings, scratch: Scratch, progress: Progress
) -> Converted:
    """An axis that cannot be exported, or that gives wrong results at another size, is fixed and says why."""
    pinned: dict[str, str] = {}
    first_failure: InputError | None = None
    while True:
        progress("Capturing and rewriting the model" + (", with fewer dynamic axes" if pinned else ""))
        rewritten = rewrite(original, samples, settings.skip, kl_forced=settings.kl_forced, pinned=pinned)
        graph = rewritten.graph
        _check_data_fits(rewritten, samples, first_failure)
        progress("Exporting to ONNX")
        try:
            exported = export(graph)
            faults, warnings = check_axes(graph, _open(exported, scratch), _varying(graph, samples))
        except InputError as failure:
            first_failure = first_failure or failure
            dynamic = list(axes.named_axes(graph.inputs))
            if not dynamic:
                raise
            others = [name for name in dynamic if name != "batch"]
            faults = dict.fromkeys(
                others or dynamic, f"the export fails otherwise: {first_line(failure, 120)}"
            )
        if not faults:
            return Converted(rewritten, exported, warnings)
        for name, reason in faults.items():  # by the names that were asked for, which capture may have merged
            for spec, got in zip(graph.wanted, graph.inputs, strict=True):
                pinned |= {str(a): reason for a, b in zip(spec.shape, got.shape, strict=True) if b == name}


def _varying(graph: Graph, samples: Samples) -> set[str]:
    """The batch axis, those that the user named, and those that differ between samples."""
    seen = samples.sizes(axes.named_axes(graph.inputs))
    differing = (name for name, sizes in seen.items() if len(set(sizes)) > 1)
    return {"batch", *axes.named_axes(samples.specs or ()), *differing}


def _open(exported: Exported, scratch: Scratch) -> OrtRunner:
    model = standard.lowered(exported.model)
    try:
        return scratch.open(model)
    except OSError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise InputError(
            f"ONNX Runtime cannot run the exported model: {first_line(error)}\n"
            "Spell that operation differently, or give it float32 inputs."
        ) from error


def _check_data_fits(rewritten: Rewritten, samples: Samples, cause: InputError | None) -> None:
    graph = rewritten.graph
    for shapes in {tuple(samples.shapes(index).items()) for index in range(len(samples))}:
        for spec in graph.inputs:
            for axis, (size, actual) in enumerate(zip(spec.shape, dict(shapes)[spec.name], strict=True)):
                if isinstance(size, int) and size != actual:
                    reason = graph.fixed.get((spec.name, axis), "the model's code depends on its size")
                    raise InputError(
                        f"Axis {axis} of {spec.name} has to be fixed, because {reason}, but the data holds "
                        f"both {size} and {actual} there. Pad or cut the samples to one size."
                    ) from cause
