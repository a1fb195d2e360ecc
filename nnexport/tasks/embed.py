"""One vector for each item, by which similar items are found."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnexport.compare.readings import Piece, Reading, Spread
from nnexport.loading.messages import listed
from nnexport.results.records import Purpose
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.shares import Share, share_of
from nnexport.tasks.task import OutputFacts, Pretrained, Task

_NEIGHBOURS = 10
_NAMED = 3  # of the neighbours that left or came

Vectors = Sequence[np.ndarray]  # for each item, the original's and ours


class _Directions(Spread):
    """The cosine makes a short vector count as much as a long one."""

    part = "the standard deviation of the directions"

    def add(self, piece: Piece) -> None:
        axes = tuple(range(1, piece.reference.ndim))
        length = np.sqrt(np.square(piece.reference).sum(axes, keepdims=True)).clip(1e-30)
        super().add(replace(piece, reference=piece.reference / length, error=piece.error / length))


class Embed(Task):
    name, takes = "embed", "one vector for each item"
    metric, phrase = "neighbours", "{} of the ten nearest neighbours stay, among"
    most_items = 4096

    @classmethod
    def suits(cls, output: OutputFacts) -> bool:
        return output.is_float and output.rank == 1 and all(isinstance(size, int) for size in output.sizes)

    @classmethod
    def is_likely(cls, output: OutputFacts) -> bool:
        return cls.suits(output) and output.ending != "sigmoid" and max(map(int, output.sizes)) >= 32

    @classmethod
    def of_model(cls, model: Pretrained, outputs: Mapping[str, OutputFacts]) -> Purpose | None:
        if "sentence_embedding" in outputs:  # which we add for sentence-transformers
            return cls.reading([outputs["sentence_embedding"]], "sentence-transformers pools it")
        return cls.of_head(model, ["BASE"], outputs, "pooler_output") or cls.of_head(
            model, ["AUDIO_XVECTOR"], outputs, "embeddings"
        )

    def readings(self, name: str) -> list[Reading]:
        return [Spread(), _Directions()]

    def compared(self, original: ItemOutputs, ours: ItemOutputs) -> np.ndarray:
        both = np.nan_to_num([item.outputs[self.output].ravel() for item in (original, ours)])
        return both / np.linalg.norm(both, axis=1, keepdims=True).clip(1e-30)

    def agreement(self, items: Vectors) -> Share | None:
        if len(items) <= _NEIGHBOURS + 1:
            return None  # all the others are the nearest
        # Two items that drift apart often lose each other as neighbours.
        return share_of([{None: (len(set(a) & set(b)), len(a))} for a, b in _nearest(items)], dependence=2)

    def changes(self, items: Vectors, names: Callable[[int], str]) -> Iterator[tuple[int, str, str]]:
        """The neighbours that one side alone has, for the items that lost most."""
        lists = sorted(enumerate(_nearest(items)), key=lambda x: len(set(x[1][0]) & set(x[1][1])))
        for number, (before, after) in lists:
            left, came = ([names(n) for n in a if n not in b] for a, b in ((before, after), (after, before)))
            if left:
                yield number, f"near {listed(left, _NAMED)}", f"near {listed(came, _NAMED)}"


def _nearest(items: Vectors) -> Iterator[tuple[list[int], list[int]]]:
    """For each item, its nearest others by the cosine: the original's, and ours."""
    sides = []
    for vectors in np.stack(items, 1).astype(np.float64):
        distances = -vectors @ vectors.T
        np.fill_diagonal(distances, np.inf)
        sides.append(distances.argsort(1, kind="stable")[:, :_NEIGHBOURS].tolist())
    return zip(*sides, strict=True)
