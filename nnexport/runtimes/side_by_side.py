"""`nnexport bench A B C`: several models in turn, on the same inputs and as many threads."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from nnexport.errors import InputError
from nnexport.formatting import count
from nnexport.progress import FallbackWarning, Progress, announce, announcing_to
from nnexport.results.machine import describe_machine
from nnexport.results.records import BenchedModel, Benchmark, Timing
from nnexport.runtimes import fairness
from nnexport.runtimes.bench import thread_counts, timing_of
from nnexport.runtimes.cold_start import cold_start
from nnexport.runtimes.entrants import Entrant, naming, open_entrant
from nnexport.runtimes.shared_inputs import SharedInputs
from nnexport.runtimes.timing import interleaved, ratio
from nnexport.tensors import Batch

_BUSY = "The machine was busy, so the times are rough. Run it again when it is quiet, or raise --seconds."
_FIRST_TOKEN_ROUNDS = 3


def compare(
    paths: Sequence[Path],
    *,
    batches: Sequence[int] = (),
    threads: Sequence[int] = (),
    data: Path | None = None,
    seconds: float = 1.0,
    provider: str | None = None,
    progress: Progress | None = None,
) -> Benchmark:
    """Each path is a result folder or an .onnx file. Each gets about `seconds` for each combination."""
    race = _Race(paths, batches, data, seconds, provider)
    with announcing_to(progress), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", FallbackWarning)  # once, and not for each timed call
        for thread_count in thread_counts(threads):
            # The models are closed again by now, so a fresh process has the cores and the memory to itself.
            for row, timing, batch in race.timed(thread_count):
                announce(f"Starting {row.model} afresh for batch {timing.batch}")
                try:
                    start = cold_start(Path(row.model), batch, threads=thread_count, provider=provider)
                    timing.first_answer_ms, timing.peak_memory_bytes = start
                except InputError as error:
                    race.warnings.append(f"{row.model} has no memory or first answer. {error}")
    fallbacks = [str(x.message) for x in caught if issubclass(x.category, FallbackWarning)]
    first = race.rows[0]
    return Benchmark(
        model=first.model,
        provider=first.provider,
        synthetic=data is None,
        machine=describe_machine(),
        timings=first.timings,
        models=race.rows,
        reference=race.reference,
        warnings=list(dict.fromkeys([*race.warnings, *fallbacks])),
        notes=list(dict.fromkeys(race.notes)),
    )


@dataclass
class _Race:
    paths: Sequence[Path]
    batches: Sequence[int]
    data: Path | None
    seconds: float
    provider: str | None
    rows: list[BenchedModel] = field(default_factory=list)
    reference: str | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def timed(self, threads: int) -> list[tuple[BenchedModel, Timing, Batch]]:
        """Adds each model's timings on so many threads to its row, and returns them with their inputs."""
        announce("Loading the models")
        entrants = [open_entrant(x, threads=threads, provider=self.provider) for x in self.paths]
        _check_decoders(entrants, self.data)
        inputs, timed = SharedInputs(entrants, self.data), []
        for size in inputs.batch_sizes(self.batches):
            announce(f"Timing batch {size} on {count(threads, 'thread')}")
            batches = inputs.batches(size)
            outputs = list(map(_answer, entrants, batches))
            if not self.rows:
                self._describe(entrants, inputs, outputs)
            del outputs
            timings = self._timings(entrants, batches, size, threads)
            for row, timing, batch in zip(self.rows, timings, batches, strict=True):
                row.timings.append(timing)
                timed.append((row, timing, batch))
        return timed

    def _describe(self, entrants: list[Entrant], inputs: SharedInputs, outputs: list[Batch]) -> None:
        lead, self.reference = inputs.lead, str(inputs.lead)
        expected = next(y for x, y in zip(entrants, outputs, strict=True) if x is lead)
        for entrant, actual, drift in zip(entrants, outputs, fairness.drifts(entrants), strict=True):
            report, apart = entrant.report, {}
            if entrant is not lead:
                apart = fairness.differences(lead, expected, entrant, actual)
                self.warnings += fairness.on_outputs(lead, entrant, apart)
            measure, agreement = fairness.agreement(report) if report else (None, None)
            row = BenchedModel(
                model=str(entrant),
                provider=entrant.provider,
                size_bytes=entrant.size(),
                ok=report.ok if report else None,
                drift=drift,
                agreement=agreement,
                agreement_measure=measure,
                difference=max(apart.values(), default=None),
                unrelated=fairness.unrelated(apart),
            )
            self.rows.append(row)
        self.warnings += fairness.on_reports(entrants, synthetic=self.data is None)
        self.notes += inputs.differences()

    def _timings(
        self, entrants: list[Entrant], batches: list[Batch], size: int, threads: int
    ) -> list[Timing]:
        pairs = {str(n): pair for n, pair in enumerate(zip(entrants, batches, strict=True))}
        seconds = self.seconds * len(entrants)
        rounds = interleaved({key: x.timed(batch) for key, (x, batch) in pairs.items()}, seconds=seconds)
        self.warnings += [_BUSY] * rounds.noisy
        timings = {key: timing_of(rounds.calls[key], x, size, threads) for key, (_, x) in pairs.items()}
        for key, timing in timings.items():
            timing.speedup = ratio(rounds["0"], rounds[key])
        if entrants[0].decoder:
            prompts = {key: partial(x.answer, batch) for key, (x, batch) in pairs.items()}
            for key, times in interleaved(prompts, seconds=0, min_rounds=_FIRST_TOKEN_ROUNDS).items():
                timings[key].first_token_ms = 1000 * float(np.median(times))
        return list(timings.values())


def _answer(entrant: Entrant, batch: Batch) -> Batch:
    with naming(entrant):
        return entrant.answer(batch)


def _check_decoders(entrants: Sequence[Entrant], data: Path | None) -> None:
    """A step with a cache and a call on a whole sequence are not the same work."""
    decoder, other = (next((x for x in entrants if bool(x.decoder) is y), None) for y in (True, False))
    if decoder and other:
        raise InputError(
            f"{decoder} was made with --generate and is timed token by token, and {other} was not. Compare "
            "it with other results of --generate."
        )
    if decoder and data:
        raise InputError("Results of --generate are timed after a made-up prompt. Leave out --data.")
