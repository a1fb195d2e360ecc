"""The inputs on which `bench` times its models: the same values at the same sizes for each of them.

They are made for the first result folder, which knows the usual sizes and has the tokenizer, or else for the
first file. Another model may have other names and dtypes for them, and may fix a size that is free there.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.arrays import cast
from nnexport.loading.data.batches import is_mask
from nnexport.loading.data.files import matched_batches, read_batches
from nnexport.loading.data.specs import fits
from nnexport.loading.messages import listed
from nnexport.loading.raw.columns import Columns
from nnexport.loading.raw.preparing import find_preparer
from nnexport.runtimes.entrants import Entrant, naming
from nnexport.runtimes.inference import batch_size, batches_to_run
from nnexport.runtimes.session import Session
from nnexport.tensors import BATCH, Batch, TensorSpec

_DEFAULT_BATCHES = (1, 8)
_DEFAULT_LENGTH = 32  # of a dynamic axis of which the report has no example
_PROMPT = 64  # tokens, as `optimize` times a decoder
_MAX_INPUT_BYTES = 4 << 30


class SharedInputs:
    def __init__(self, entrants: Sequence[Entrant], data: Path | None) -> None:
        self._entrants = entrants
        self.lead = lead = next((x for x in entrants if x.report), entrants[0])
        self._specs = lead.runner.inputs if lead.report else _with_batch_axis(lead.runner.inputs)
        self._sources = [_paired(self._specs, x.runner.inputs) for x in entrants]
        self._limits = self._common_limits()
        self._example = self._read(data) if data else self._made_up()

    def batch_sizes(self, asked: Sequence[int]) -> list[int]:
        if any(BATCH in spec.shape for spec in self._specs):
            return list(dict.fromkeys(asked or [self._limited(BATCH, size) for size in _DEFAULT_BATCHES]))
        fixed = batch_size(self._example, self._specs)
        if any(size != fixed for size in asked):
            inputs = listed(map(str, self._specs[:1])) or "no inputs"
            raise InputError(f"{self.lead} has no dynamic batch axis ({inputs}). Leave out --batch.")
        return [fixed]

    def batches(self, size: int) -> list[Batch]:
        """For each model, the first `size` samples, which are repeated if there are fewer."""
        example = self._example
        axes = {spec.name: spec.shape.index(BATCH) for spec in self._specs if BATCH in spec.shape}
        sample_bytes = sum(example[name].nbytes // example[name].shape[axis] for name, axis in axes.items())
        if size * sample_bytes > _MAX_INPUT_BYTES:
            limit = f"{_MAX_INPUT_BYTES >> 30} GiB"
            raise InputError(f"--batch {size} is too large: its inputs alone would take over {limit}.")
        batch = example | {
            name: example[name].take(np.arange(size) % example[name].shape[axis], axis)
            for name, axis in axes.items()
        }
        pairs = zip(self._entrants, self._sources, strict=True)
        return [batch if x is self.lead else self._given_to(x, sources, batch) for x, sources in pairs]

    def differences(self) -> Iterator[str]:
        """A sentence for each way in which a model's inputs are not the lead's."""
        for entrant, sources in zip(self._entrants, self._sources, strict=True):
            paired = [(x, sources[x.name]) for x in entrant.runner.inputs if x.name in sources]
            changed = (
                f"{source.name} as {x.name}" + f" in {x.dtype}" * (x.dtype != source.dtype)
                for x, source in paired
                if (x.name, x.dtype) != (source.name, source.dtype)
            )
            if text := listed(changed):
                yield f"{entrant} is given {text}."
            if further := [x for x in entrant.runner.inputs if x.name not in sources]:
                filled = (f"{x.name}, filled with {_filler(x)}" for x in further)
                yield f"{entrant} also takes {'; '.join(filled)}."
            if unused := [x.name for x in self._specs if x not in sources.values()]:
                yield f"{entrant} does not take {listed(unused)}."

    def _common_limits(self) -> dict[str, tuple[int, int]]:
        """For each of the lead's dynamic axes that some model restricts, the least and the greatest size."""
        limits: dict[str, tuple[int, int]] = {}
        for entrant, sources in zip(self._entrants, self._sources, strict=True):
            for spec in (x for x in entrant.runner.inputs if x.name in sources):
                for axis, own in zip(sources[spec.name].shape, spec.shape, strict=False):
                    if isinstance(axis, str) and (sizes := _allowed(entrant, spec, own)):
                        least, most = limits.get(axis, sizes)
                        limits[axis] = max(least, sizes[0]), min(most, sizes[1])
                        if limits[axis][0] > limits[axis][1]:
                            raise InputError(
                                f"No size of the axis '{axis}' suits all the models: {entrant} takes "
                                f"{_span(*sizes)}, and another takes {_span(least, most)}. Export them for "
                                "the same size."
                            )
        return limits

    def _limited(self, axis: int | str, size: int) -> int:
        least, most = self._limits.get(str(axis), (size, size))
        return min(max(size, least), most)

    def _made_up(self) -> Batch:
        """Ones are valid as indices, lengths and masks alike; positive floats survive a root or a log."""
        report, decoder = self.lead.report, self.lead.decoder
        timed = report.speed.shapes if report and report.speed and not decoder else {}
        usual = {axis: size for axis, (_, size, _) in (report.ranges if report else {}).items()} | {BATCH: 1}
        length, random, batch = _PROMPT if decoder else _DEFAULT_LENGTH, np.random.default_rng(0), {}
        for spec in self._specs:
            default = [usual.get(a, length) if isinstance(a, str) else a for a in spec.shape]
            shape = timed.get(spec.name, default)
            if not fits(shape, spec) or min(shape, default=1) < 1:  # the report is not this file's
                shape = default
            shape = list(map(self._limited, spec.shape, shape))
            values = random.uniform(0.1, 1, shape) if np.dtype(spec.dtype).kind == "f" else np.ones(shape)
            if decoder and spec.name == decoder.names.tokens:  # 1 may be the id that it hides as padding
                known = min(x.decoder.generation.vocabulary for x in self._entrants if x.decoder)
                values = np.floor(random.uniform(0, known, shape))
            batch[spec.name] = values.astype(spec.dtype)
        return batch

    def _read(self, data: Path) -> Batch:
        """The first batch. Other tools leave their tokenizer or processor beside the file."""
        path, report = self.lead.path, self.lead.report
        if report:
            preparer = find_preparer(data, None, lambda: path, Columns(stored=report.settings))
            batches = batches_to_run(Session(self.lead.runner, report, path), data, preparer)
        elif preparer := find_preparer(data, None, lambda: path.parent):
            preparer.specs = self._specs
            batches = matched_batches(preparer.prepared(preparer.items.items), self._specs)
        else:
            batches = read_batches(data, self._specs)
        for batch in batches:
            return batch
        raise InputError(f"{data} holds no samples.")

    def _given_to(self, entrant: Entrant, sources: dict[str, TensorSpec], batch: Batch) -> Batch:
        given, sizes = {}, dict[int | str, int]()
        with naming(entrant):
            for spec in (x for x in entrant.runner.inputs if x.name in sources):
                x = batch[name := sources[spec.name].name]
                if not fits(x.shape, spec):
                    raise InputError(
                        f"It takes {spec}, but {name} has the shape {x.shape} for {self.lead}. Models are "
                        "compared only at the same sizes: change --batch or --data, or export it again."
                    )
                given[spec.name] = cast(x, spec.dtype, name)
                sizes |= dict(zip(spec.shape, x.shape, strict=True))
            for spec in (x for x in entrant.runner.inputs if x.name not in sources):
                shape = [sizes.get(a) if isinstance(a, str) else a for a in spec.shape]
                if None in shape:
                    raise InputError(
                        f"It takes {spec}, which {self.lead} does not, and whose size is not known. Compare "
                        "models that take the same inputs."
                    )
                given[spec.name] = np.full([n or 0 for n in shape], _filler(spec), spec.dtype)
        return given


def _with_batch_axis(specs: list[TensorSpec]) -> list[TensorSpec]:
    """Each tool has a name of its own for it, or none. Unless a name says otherwise, it is the first axis."""
    names = {a for x in specs for a in x.shape if isinstance(a, str) and BATCH in a.lower()}
    if not names and specs and specs[0].shape:
        names = {a for a in specs[0].shape[:1] if isinstance(a, str)}
        names |= {f"{x.name}_0" for x in specs} if names else set()  # as `OrtRunner` calls a nameless axis
    return [x._replace(shape=tuple(BATCH if a in names else a for a in x.shape)) for x in specs]


def _paired(lead: list[TensorSpec], own: list[TensorSpec]) -> dict[str, TensorSpec]:
    """For each of a model's inputs, the lead's of that name. As many others on both sides pair in order."""
    by_name = {x.name: x for x in lead}
    sources = {x.name: by_name[x.name] for x in own if x.name in by_name}
    theirs, others = ([x for x in specs if x.name not in sources] for specs in (lead, own))
    if len(theirs) == len(others) or not sources:
        sources |= {x.name: source for x, source in zip(others, theirs, strict=False)}
    return sources


def _allowed(entrant: Entrant, spec: TensorSpec, axis: int | str) -> tuple[int, int] | None:
    if isinstance(axis, int):
        return axis, axis
    if (decoder := entrant.decoder) and spec.name == decoder.names.tokens and axis != BATCH:
        return (1, context - 1) if (context := decoder.generation.context) else None
    limits = entrant.report.ranges.get(axis) if entrant.report else None
    return limits and (limits[0], limits[2])


def _span(least: int, most: int) -> str:
    return str(least) if least == most else f"{least} to {most}"


def _filler(spec: TensorSpec) -> int:
    """A mask shows everything, and token types are those of a single text."""
    return int(is_mask(spec.name))
