"""Drift of a model's outputs from those of the original."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nnexport.drift.metrics import ScoreTally, Tally, alike, finite
from nnexport.report.records import Output
from nnexport.tensors import Batch, Runner


class Scores(NamedTuple):
    """Whether an output holds class or token scores (then `axis` is set), and why we think so."""

    reason: str
    axis: int | None = None
    probabilities: bool = False


def compare_outputs(
    run: Runner, cases: Iterable[tuple[Batch, Batch]], scores: Mapping[str, Scores]
) -> list[Output]:
    """`cases` are inputs with the original's outputs for them."""
    tallies = {name: Tally() for name in scores}
    scored = {name: ScoreTally(s.axis, s.probabilities) for name, s in scores.items() if s.axis is not None}
    dtypes, differing = {}, dict.fromkeys(scores, 0)
    for batch, expected in cases:
        actual = run(batch)
        for name, reference in expected.items():
            dtypes[name] = reference.dtype
            tallies[name].add(reference, actual[name])
            if name in scored:
                scored[name].add(reference, actual[name])
            if reference.dtype.kind != "f" and alike(reference, actual[name]):
                differing[name] += int((reference.ravel() != actual[name].ravel()).sum())

    outputs = []
    for name, tally in tallies.items():
        if not tally.count:
            continue
        sound = not math.isnan(tally.difference)
        output = Output(
            name=name,
            dtype=dtypes[name].name,
            error=finite(tally.error),
            max_abs=finite(tally.largest) if sound else None,
            cosine=finite(tally.cosine) if sound else None,
            class_axis=scores[name].axis,
            probabilities=scores[name].probabilities,
            scores_reason=scores[name].reason,
        )
        if name in scored:
            output.kl, output.top1_agreement = finite(scored[name].kl), scored[name].agreement
        if dtypes[name].kind != "f":
            output.mismatch = differing[name] / tally.count if sound else 1.0
        outputs.append(output)
    return outputs
