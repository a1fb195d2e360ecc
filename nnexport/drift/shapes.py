"""Hold an exported model to the original at shapes other than the one that it was captured on."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from nnexport import torch_private
from nnexport.drift.metrics import relative_error
from nnexport.errors import InputError, first_line
from nnexport.graph import axes
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part
from nnexport.report.records import Check
from nnexport.tensors import Axis, Batch, Runner, TensorSpec, resized

_FLOAT_NOISE = 1e-3
_FARTHEST = 4096


def check_axes(graph: Graph, run: Runner, varying: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """The dynamic axes along which the float export goes wrong, each with the reason; and warnings.

    Tracing follows one path through the Python code. The conditions on sizes that chose it are lost in
    ONNX, so we try the sizes that break them, and a few ordinary ones. `varying` axes are known to vary.
    """
    sample = graph.sample
    try:
        base = _worst(graph.original(sample), run(sample))
    except Exception as error:
        raise InputError(f"ONNX Runtime fails on the exported model: {first_line(error)}") from error
    faults: dict[str, str] = {}
    warnings = (
        [f"Even in fp32, the export differs from the original by {base:.2g}."] if base > _FLOAT_NOISE else []
    )
    for name, group in axes.named_axes(graph.inputs).items():
        own = sample[group[0][0]].shape[group[0][1]]
        accepted = []
        for size in _sizes_to_try(graph, group[0], own):
            batch, expected = resized_case(graph.original, graph.inputs, sample, name, size)
            if expected is None:
                continue
            accepted.append(size)
            try:
                if _worst(expected, run(batch)) > max(_FLOAT_NOISE, 10 * base):
                    faults[name] = f"at size {size} the model computes something that the trace did not see"
            except Exception:  # not silent, so it is bearable at a size that is unlikely to be wanted
                if name == "batch" or own / 4 < size < 2 * own:
                    faults[name] = f"the export does not run at size {size}"
                else:
                    warnings.append(f"The export does not run when axis '{name}' has size {size}.")
            if name in faults:
                break
        if name in faults or name in varying:
            continue
        rigid = all(abs(size - own) < own / 4 for size in accepted)
        if rigid and resized_case(graph.original, graph.inputs, sample, name, 2 * own)[1] is None:
            faults[name] = "the model itself fails at other sizes"
    return faults, warnings


def agrees(original: Original, run: Runner, batch: Batch) -> bool:
    """Whether the original takes `batch`, and its float export gives the same."""
    return (expected := original.attempt(batch)) is not None and (
        _check("", run, batch, expected, _FLOAT_NOISE).passed
    )


def _sizes_to_try(graph: Graph, axis: Axis, own: int) -> list[int]:
    position = [spec.name for spec in graph.inputs].index(axis[0])
    size = graph.module.graph.find_nodes(op="placeholder")[position].meta["val"].shape[axis[1]]
    breaking = sorted(n for n in torch_private.sizes_that_break_guards(size) if n <= max(_FARTHEST, 2 * own))
    ordinary = (own - 1, own + 1, own // 2, own + own // 2, 3, 1)
    return [n for n in dict.fromkeys((*ordinary, *breaking[:3], *breaking[-3:])) if n not in (0, own)]


def resized_case(
    original: Original, specs: Sequence[TensorSpec], sample: Batch, name: str, size: int
) -> tuple[Batch, Batch | None]:
    """`sample` with one axis resized, and the original's outputs for it: None if it refuses that size.

    Axes may have to be equal without the trace saying so, so we also try with all those of the same size.
    """
    groups = axes.named_axes(specs)
    sizes = {other: sample[group[0][0]].shape[group[0][1]] for other, group in groups.items()}
    alike = [axis for other, group in groups.items() if sizes[other] == sizes[name] for axis in group]
    for chosen in dict.fromkeys((tuple(groups[name]), tuple(alike))):
        batch = resized(sample, chosen, size)
        if (expected := original.attempt(batch)) is not None:
            break
    return batch, expected


def check_other_shapes(
    original: Original, specs: Sequence[TensorSpec], samples: Part, run: Runner, max_drift: float
) -> Iterator[Check]:
    """Try the shipped file at other batch sizes, and at another size of each other dynamic axis.

    One batch is a small sample, and a cut input is not a real one, so the limit is twice the budget: this
    looks for a file that is wrong there, not for a little more drift.
    """
    sample = samples.sample()
    limit = max(2 * max_drift, 2 * _worst(original(sample), run(sample)), _FLOAT_NOISE)
    for name, group in axes.named_axes(specs).items():
        own = sample[group[0][0]].shape[group[0][1]]
        if set(group) <= set(samples.samples.batch_axes.items()):
            alike = [
                n
                for n in samples.indices
                if samples.samples.shapes(n) == samples.samples.shapes(samples.indices[0])
            ]
            batch = samples.samples.stack((alike * 3)[:3])
            yield _check(f"{name} of size 3", run, batch, original.attempt(batch), limit)
            continue
        for size in (own - own // 4, own // 2, own + 1, 2 * own):
            batch, expected = (
                resized_case(original, specs, sample, name, size) if size not in (0, own) else (sample, None)
            )
            if expected is not None:
                yield _check(f"{name} of size {size}", run, batch, expected, limit)
                break


def _check(name: str, run: Runner, batch: Batch, expected: Batch | None, limit: float) -> Check:
    if expected is None:
        return Check(name=name, passed=True, detail="not compared: the original refuses this size")
    try:
        error = _worst(expected, run(batch))
    except Exception as failure:
        return Check(name=name, passed=False, detail=f"the file does not run: {first_line(failure, 160)}")
    return Check(name=name, passed=error <= limit, detail=f"error {error:.3g} (limit {limit:.3g})")


def _worst(expected: Mapping, actual: Mapping) -> float:
    errors = (relative_error(reference, actual[name]) for name, reference in expected.items())
    return max(math.inf if math.isnan(error) else error for error in errors)
