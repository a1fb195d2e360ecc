"""How often the answers are the original's, on the samples that the verdict draws."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from nnexport import formatting
from nnexport.compare.bounds import WHOLE
from nnexport.loading.data.samples import Samples
from nnexport.loading.raw.media import kind_of_file
from nnexport.results.records import Agreement, Change, Figure
from nnexport.tasks.items import IDS, ItemOutputs, split_batch
from nnexport.tasks.shares import mean_share
from nnexport.tasks.task import Task, padded_positions
from nnexport.tensors import BATCH, Batch, Dims
from nnexport.verdict.outputs import LISTED, ArrayTally, Limits
from nnexport.verdict.ties import Aligned

_SHOWN, _LONGEST_SHOWN = 3, 300  # items whose answer changed; characters of a text or an answer


class Compared(NamedTuple):
    """One item, as the original and the result answer it."""

    sample: int
    row: int  # in that sample, which has one unless the batch's size is fixed
    original: ItemOutputs
    ours: ItemOutputs


def compared_items(
    samples: Samples, group: Sequence[int], batch: Batch, reference: Batch, result: Batch, limits: Limits
) -> list[Compared]:
    """`group` are the samples of the batch. Where the outputs have no rows, all of the batch is one item."""
    rows = len(group) if samples.batch_axes else next((len(x) for x in batch.values() if x.ndim), 1)
    if not samples.batch_axes and not any(y.shape[:1] == (rows,) for y in result.values()):
        rows = 1
    # The file keeps a batch axis of 1 that the original squeezes away.
    reference = {
        x: y.reshape(result[x].shape) if y.size == result[x].size else y for x, y in reference.items()
    }
    padded = {name: limits.padding(batch, name, y.shape) for name, y in result.items()}
    padded |= padded_positions(limits.tasks.values(), batch, reference)
    sides = (split_batch(batch, outputs, limits.shapes, rows, padded) for outputs in (reference, result))
    each = rows // len(group)
    return [Compared(group[n // each], n % each, *pair) for n, pair in enumerate(zip(*sides, strict=True))]


class DerivedTally:
    """The figures of the arrays that a task derives from each item's outputs."""

    def __init__(self, task: Task, limits: Limits) -> None:
        self.task, self.limits, self.tallies = task, limits, dict[tuple[str, Dims], ArrayTally]()

    def add(self, item: Compared) -> None:
        for name, (before, after) in self.task.derived(item.original, item.ours).items():
            if (key := (name, (BATCH, *self.task.derived_dims(before.shape)))) not in self.tallies:
                self.tallies[key] = ArrayTally(
                    self.limits, key[1], partial(self.limits.readings, self.task, name)
                )
            if before.shape != after.shape:
                pair = Aligned(np.zeros((1, 0)), np.zeros((1, 0)), lost=1, items=1)
            else:
                both = np.where(np.isnan(before) & np.isnan(after), before.dtype.type(0), [before, after])
                pair = Aligned(both[:1], both[1:], items=1)
            self.tallies[key].add(pair, {})

    def figures(self, looks: int) -> list[Figure]:
        """That an array never changed its length is no figure."""
        return [
            x.model_copy(update={"part": name if x.part == WHOLE else f"{x.part} of {name}"})
            for (name, _), tally in self.tallies.items()
            for x in tally.figures(looks)
            if x.part != LISTED or x.value
        ]


class AgreementTally:
    """Keeps of each item only what its task needs, and of the first few that changed, their answers."""

    def __init__(self, task: Task, samples: Samples) -> None:
        self.task, self.samples = task, samples
        self.kept, self.places, self.changed = (
            list[Any](),
            list[tuple[int, int]](),
            list[tuple[int, str, str]](),
        )

    def add(self, item: Compared) -> None:
        if len(self.kept) >= self.task.most_items:
            return
        self.kept.append(counts := self.task.compared(item.original, item.ours))
        self.places.append((item.sample, item.row))
        if len(self.changed) < _SHOWN and isinstance(counts, Mapping) and mean_share([counts]) < 1:
            before, after = map(self.task.described, (item.original, item.ours))
            self.changed.append((len(self.kept) - 1, before, after))

    def record(self) -> Agreement | None:
        task = self.task
        if not self.kept or not (share := task.agreement(self.kept)):
            return None
        figure = "{} ({} to {})".format(*map(formatting.share, share))
        items = formatting.count(
            len(self.kept), f"{'synthetic' if self.samples.synthetic else 'held-out'} {self._noun}"
        )
        changes = self.changed or islice(task.changes(self.kept, self._name), _SHOWN)
        return Agreement(
            task=task.name,
            metric=str(task.metric),
            **share._asdict(),
            samples=len(self.kept),
            outputs=task.purpose.outputs,
            summary=f"{task.phrase.format(figure)} {items}"
            if share.low or share.value < 1
            else f"neither model found anything in {items}",
            examples=[
                Change(item=self._name(n), text=self._text(n), reference=_cut(before), result=_cut(after))
                for n, before, after in changes
            ],
        )

    @property
    def _noun(self) -> str:
        if not (origin := self._origin(0)):
            return "sample"
        return kind_of_file(origin) or next(iter(self.task.own.kinds), "sample")

    def _origin(self, number: int) -> str | None:
        batch, row = self.samples.locate(self.places[number][0])
        labels = self.samples.given[batch].labels
        return labels[row].origin if row < len(labels) else None

    def _name(self, number: int) -> str:
        if not (origin := self._origin(number)):
            sample, row = self.places[number]
            return f"sample {sample}" + f", row {row}" * bool(row)
        return without_folder(origin)

    def _text(self, number: int) -> str | None:
        (sample, row), own = self.places[number], self.task.own
        if not own.has_tokenizer or (ids := self.samples[sample].get(IDS)) is None or ids.ndim != 2:
            return None
        return _cut(own.tokenizer.decode(ids[row].tolist()))


def without_folder(origin: str) -> str:
    """A report is passed on, so it names no folder."""
    place = re.match(r"(line|sample) \d+ of ", origin)
    return (place[0] if place and os.sep in origin else "") + origin.rpartition(os.sep)[2]


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else text[: _LONGEST_SHOWN - 3] + "..."
