"""Fed-back state. A stream adds each step's rounding to that of the steps before, so one step shows little.

The original is first asked how long it remembers: a copy of its state is disturbed, and both run on. If it
forgets, a result is judged in a closed loop for twice that long, each side on its own state. If it does not,
an error would keep growing, so the layers in the loop are not rounded at all.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, islice

import numpy as np
import onnx_ir as ir

from nnexport.compare.closeness import difference
from nnexport.compare.metrics import finite
from nnexport.errors import InputError
from nnexport.export.editing import subgraphs
from nnexport.graph.original import Original
from nnexport.graph.program import Program
from nnexport.loading.data.split import Part
from nnexport.loading.messages import listed
from nnexport.results.records import State
from nnexport.tensors import Batch, Dims, Runner, digest
from nnexport.verdict.expected import Expected, Reference

_NAMED_LIKE_STATE = re.compile(
    r"state|hidden|cache|mem|carry|prev|past|(^|_)[hc][x0n]?(_?\d+)?(_in)?$", re.IGNORECASE
)
IN_THE_LOOP = "it computes a state that is fed back, in which its rounding could keep adding up"
_NUDGE = 0.01  # of the state's size. It is forgotten once this share of it is left.
_JUDGED = 8  # steps of a stream that are compared; as many pass before the nudge
_LONGEST, _MOST_INPUTS = 1024, 256  # steps, and samples that a stream cycles through


def find_state(
    given: Mapping[str, str], program: Program, samples: Part, shapes: Mapping[str, Dims]
) -> State | None:
    """`given` are the pairs of --state. Others are inferred, which can only tighten the verdict.

    `shapes` are those that the file declares.
    """
    batch, outputs = samples.samples[0], program.first_outputs
    for name, output in given.items():
        _check_pair(name, output, batch, outputs)
    pairs, rivals = dict(given), []
    for fitting, names in _like_states(given, samples, outputs, shapes).items():
        for name in names:
            namesakes = [other for other in fitting if re.search(f"(^|_){re.escape(name)}($|_)", other)]
            pairs |= {name: namesakes[0]} if len(namesakes) == 1 else {}
        # The others go in order, as in `return y, h, c`. An output that repeats another is no further choice.
        rest = list({digest({"": outputs[y]}): y for y in fitting if y not in pairs.values()}.values())
        if unpaired := [name for name in names if name not in pairs]:
            pairs |= zip(unpaired[-len(rest) :], rest[-len(unpaired) :], strict=False)
            rivals += rest[: -len(unpaired)]
    if not pairs:
        return None
    memory = _memory(_Streams(pairs, samples), program.original)
    steps = 2 * memory if memory else _LONGEST
    return State(pairs=pairs, steps=steps, exact=not memory or bool(rivals), rivals=rivals)


def _check_pair(name: str, output: str, inputs: Batch, outputs: Batch) -> None:
    for kind, wanted, present in (("input", name, inputs), ("output", output, outputs)):
        if wanted not in present:
            raise InputError(
                f"--state {name}={output}: no {kind} is called {wanted}. They are {listed(present, 20)}."
            )
    x, y = inputs[name], outputs[output]
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        raise InputError(
            f"--state {name}={output}: the input is {x.dtype} {x.shape} and the output {y.dtype} {y.shape}, "
            "so it cannot be fed back. For a cache that grows, use --generate."
        )


def _like_states(
    given: Mapping[str, str], samples: Part, outputs: Batch, shapes: Mapping[str, Dims]
) -> dict[tuple[str, ...], list[str]]:
    """The other inputs that are named like a state or are always zero, by the outputs of their shape."""
    batch, found = samples.samples[0], defaultdict(list)
    input_axes = {size for name in batch for size in shapes.get(name, ()) if isinstance(size, str)}

    def fits(name: str, output: str) -> bool:
        """A decoder's memory is as long as its output only by chance."""
        x, y, sizes = (
            batch[name],
            outputs[output],
            zip(shapes.get(name, ()), shapes.get(output, ()), strict=False),
        )
        return (x.shape, x.dtype) == (y.shape, y.dtype) and not any(
            a != b and {a, b} <= input_axes for a, b in sizes
        )

    for name, x in batch.items() if len(batch) > 1 else ():
        fitting = tuple(output for output in outputs if output not in given.values() and fits(name, output))
        if name not in given and fitting:
            is_blank = x.dtype.kind == "f" and not any(each[name].any() for each in samples.first(_JUDGED))
            if is_blank or _NAMED_LIKE_STATE.search(name):
                found[fitting].append(name)
    return found


class _Streams:
    """A batch of streams. Each starts from one sample, and is fed the others in the order of the data."""

    def __init__(self, pairs: Mapping[str, str], part: Part) -> None:
        self.pairs, samples = pairs, part.samples
        shapes = samples.shapes(part.indices[0])
        alike = sorted([n for n in part.indices if samples.shapes(n) == shapes][:_MOST_INPUTS])
        starts = np.linspace(0, len(alike), min(part.batch_size, len(alike)), endpoint=False).astype(int)
        inputs = cache(lambda step: samples.stack([alike[(n + step) % len(alike)] for n in starts]))
        self.inputs: Callable[[int], Batch] = lambda step: inputs(step % len(alike))

    def run(
        self, model: Callable[[Batch], Batch | None], first: int = 0, state: Batch | None = None
    ) -> Iterator[tuple[Batch, Batch]]:
        """Each step's inputs and outputs, for as long as `model` gives any."""
        for step in count(first):
            batch = self.inputs(step) | (state or {})
            if (outputs := model(batch)) is None:
                return
            yield batch, outputs
            state = {name: outputs[output].reshape(batch[name].shape) for name, output in self.pairs.items()}

    def of_original(
        self, original: Original, first: int = 0, state: Batch | None = None
    ) -> Iterator[tuple[Batch, Batch]]:
        """They end where the original fails or its state overflows."""

        def step(batch: Batch) -> Batch | None:
            outputs = original.attempt(batch)
            return (
                outputs
                if outputs and all(np.isfinite(outputs[y]).all() for y in self.pairs.values())
                else None
            )

        return self.run(step, first, state)


def _memory(streams: _Streams, original: Original) -> int | None:
    """After how many steps the original has forgotten a nudge to its state; None if it does not."""
    plain, random = streams.of_original(original), np.random.default_rng(0)
    if not (early := list(islice(plain, _JUDGED))[_JUDGED - 1 :]):
        return None
    state = {
        name: early[0][1][output].reshape(early[0][0][name].shape) for name, output in streams.pairs.items()
    }
    sizes = {
        name: _NUDGE * (float(x.std()) or float(np.abs(x).max()) or 1)
        for name, x in state.items()
        if x.dtype.kind == "f" and x.size
    }
    for name, size in sizes.items():
        state[name] = (state[name] + size * random.choice([-1, 1], state[name].shape)).astype(
            state[name].dtype
        )
    both = zip(plain, streams.of_original(original, _JUDGED, state), strict=False)
    for step, ((a, _), (b, _)) in enumerate(islice(both, _LONGEST // 2), _JUDGED):
        if all(np.abs(a[name] - b[name]).max() <= _NUDGE * size for name, size in sizes.items()):
            return step
    return None


def with_true_states(part: Part, state: State, original: Original) -> Part:
    """The samples, with states from all along a stream. Those in the data are often all zero."""
    if not part:
        return part
    streams, axes = _Streams(state.pairs, part), part.samples.batch_axes
    stride = max(1, state.steps * part.batch_size // len(part))
    found: list[Batch] = []
    for batch, _ in islice(
        streams.of_original(original), 0, state.steps, min(stride, state.steps // _JUDGED)
    ):
        rows = (
            min((batch[name].shape[axis] for name, axis in axes.items()), default=1)
            // part.samples.layout.step
        )
        split = {name: np.split(batch[name], rows, axes[name]) for name in state.pairs if name in axes}
        found += [
            {name: split[name][n] if name in split else batch[name] for name in state.pairs}
            for n in range(max(rows, 1))
        ]
    chosen = np.linspace(0, len(found) - 1, len(part)).round().astype(int) if found else ()
    return replace(part, states={index: found[n] for index, n in zip(part.indices, chosen, strict=False)})


def kept_exact(graph: ir.Graph, state: State | None) -> set[ir.Node]:
    """The nodes that must not be rounded: those that compute a state which the model does not forget."""
    needed = {
        y for y in graph.outputs if state and state.exact and y.name in (*state.pairs.values(), *state.rivals)
    }
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if needed.intersection(node.outputs):
            bodies = subgraphs(node)
            members = [node, *(inner for body in bodies for inner in body.all_nodes())]
            found.update(members)
            needed.update(x for member in members for x in member.inputs if x is not None)
    return found


@dataclass
class Feedback:
    """Compares a result with the original late in a stream. The original's side runs once for each part."""

    state: State
    reference: Reference

    def __post_init__(self) -> None:
        self._seen: dict[tuple[int, int], tuple[_Streams, dict[int, tuple[Batch, Expected]]]] = {}

    def cases(self, run: Runner, part: Part, rounded: bool) -> list[tuple[Batch, Expected, Batch]]:
        """The late steps; the errors of all go into `state`.

        A loop in float is fed the original's state, since even float32 rounding adds up in some.
        """
        steps = self.state.steps
        if (key := (part.indices[0], part.batch_size)) not in self._seen:
            streams = _Streams(self.state.pairs, part)
            wanted = set(np.linspace(0, steps - 1, 2 * _JUDGED).round().astype(int).tolist())
            each = enumerate(islice(streams.of_original(self.reference.original), steps))
            self._seen[key] = streams, {n: (x, self.reference(x, y)) for n, (x, y) in each if n in wanted}
        streams, seen = self._seen[key]
        if self.state.exact or not rounded:
            results = {step: run(batch) for step, (batch, _) in seen.items()}
        else:
            closed = enumerate(islice(streams.run(run), max(seen, default=-1) + 1))
            results = {step: actual for step, (_, actual) in closed if step in seen}
        self.state.errors = [_worst_error(seen[step][1].outputs, actual) for step, actual in results.items()]
        return [(*seen[step], actual) for step, actual in results.items() if step >= steps // 2]


def _worst_error(expected: Batch, actual: Batch) -> float | None:
    return finite(max(difference(y, actual[name], centred=False) for name, y in expected.items()))
