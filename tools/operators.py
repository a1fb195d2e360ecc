"""Put each operator of torch's own table through `optimize` in fp32, and compare the file with torch.

    python -m tools.operators RESULTS.jsonl [PATTERN...]

Three samples have fixed sizes, and two dynamic ones. The file then gets fresh values, ties, NaN and
infinities, and other sizes of each dynamic axis. An operator is right only if all of that is.

Each outcome is appended to RESULTS.jsonl. Without patterns, what that file lacks is run; those that match
one, such as 'fft.*', are run again. Exits with status 1 unless every operator is right or refused.
"""

import argparse
import fnmatch
import gc
import json
import multiprocessing
import re
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime
import torch

import nnexport
from nnexport.drift.baseline import Comparison
from nnexport.errors import InputError, first_line
from nnexport.jobs import pipeline
from nnexport.runtimes.refusals import refused_conditions
from tools.operator_cases import OPERATORS, Case, Inputs, cases, scaled

Shapes = Sequence[Sequence[int | str]]

VERDICTS = ("right", "refused", "FAILED", "CRASHED", "WRONG")  # from the best to the worst
MODES = ("fixed", "dynamic")
_DYNAMIC_SAMPLES = 2  # such an export takes three times as long
_TOLERANCE = 1e-4  # of each value, plus as much of the output's usual size
_CPU_SECONDS = 60  # for one operator
# Of equal values, torch leaves open which index these give. That many outputs come before the index.
_ANY_OF_EQUALS = {"topk": 1, "kthvalue": 1, "mode": 1, "sort": 1, "argsort": 0}
_UNDEFINED = (
    r"searchsorted\(.* on (-?inf|nan)",  # the sequence is no longer sorted
    r"(mode\(|unique\(.*dim=-?\d).* on nan",  # torch sorts there with a comparison that NaN breaks
    r"cov\(.*aweights=float.* of size 1",  # rounding noise over rounding noise
)
# These multiply by zeros, so which outputs an infinity or NaN spoils depends on the order of the work.
_SMEARING = r"interpolate|upsample|grid_sample|attention|fft|stft|cdist|solve|inverse|linalg.*(inv|det|power)"


@dataclass
class Outcome:
    sample: str
    mode: str
    verdict: str
    reason: str = ""


@dataclass
class Row:
    name: str
    outcomes: list[Outcome]  # none if no sample of the operator can be a model
    cpu_seconds: float = 0.0

    @property
    def worst(self) -> Outcome:
        return max(self.outcomes, key=lambda outcome: VERDICTS.index(outcome.verdict))


def check_operator(name: str, samples: int = 3, modes: Sequence[str] = MODES, target: str = "cpu") -> Row:
    start, outcomes = time.process_time(), []
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for number, case in enumerate(cases(name, samples)):
            for mode in modes[: 1 if number >= _DYNAMIC_SAMPLES else None]:
                with tempfile.TemporaryDirectory() as folder:
                    verdict, reason = _check(name, case, mode, target, Path(folder, "result"))
                outcomes.append(Outcome(case.text, mode, verdict, reason))
                if verdict == "refused":  # dynamic sizes are no easier
                    break
    return Row(name, outcomes, round(time.process_time() - start, 2))


def _check(name: str, case: Case, mode: str, target: str, folder: Path) -> tuple[str, str]:
    try:
        report = _optimized(case, mode, target, folder)
    except InputError as error:
        return "refused", " ".join(str(error).split())
    except Exception as error:
        return "CRASHED", f"{type(error).__name__}: {first_line(error)}"
    if lost := [text for text in report.warnings if "a bug in nnexport" in text]:
        return "CRASHED", lost[0]
    if not report.ok:
        return "FAILED", " ".join([*report.problems, *report.warnings])
    run, shapes = _opened(folder, target), [x.shape for x in report.inputs]
    case = replace(case, fresh=_resized(case.fresh, shapes, {}))  # a fixed batch has one row
    for trial, inputs in [*_trials(case, shapes), *_not_finite(case)]:
        is_defined = not re.match("|".join(_UNDEFINED), f"{name}({case.text}) on {trial}")
        if not is_defined or (expected := case.model.answer(inputs)) is None:
            continue
        try:
            actual = run({x.name: y.astype(x.dtype) for x, y in zip(report.inputs, inputs, strict=True)})
        except Exception as error:  # ONNX Runtime's errors share no base class
            if trial == "fresh values":
                return "FAILED", f"the file does not run: {first_line(error)}"
            if refused_conditions(error) or "does not run when" in " ".join(report.warnings):
                continue
            return "FAILED", f"the file does not run on {trial}: {first_line(error)}"
        exact = case.model.answer([x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs])
        if len(actual) < len(expected) or any(y.size for y in actual[len(expected) :]):
            return "WRONG", f"another number of outputs on {trial}"  # a file leaves a spare chunk empty
        outputs = list(zip(expected, exact or expected, actual, strict=False))
        compared = outputs if trial == "fresh values" else outputs[: _ANY_OF_EQUALS.get(name)]
        if not all(_agree(*output, trial, name) for output in compared):
            return "WRONG", f"on {trial}"
    return "right", " ".join([f"Takes {shapes}.", *(x for x in report.warnings if "to be dynamic" in x)])


def _optimized(case: Case, mode: str, target: str, folder: Path) -> Any:
    """Without the timing beside the stock export and the page, which would take most of the time."""
    shapes = [f"x_{n}={','.join(map(str, x.shape))}" for n, x in enumerate(case.given)]
    if mode == "dynamic":  # as by default, but that a lone input is not to be given a batch axis
        first = ",".join(f"x_0_{axis}" if size > 1 else "1" for axis, size in enumerate(case.given[0].shape))
        shapes = [f"x_0={first}"] * (len(case.given) == 1)
    with (
        mock.patch.object(pipeline, "compare_with_stock", lambda *_, **__: Comparison(None, None, [])),
        mock.patch("nnexport.report.html.render", lambda *_, **__: ""),
    ):
        return nnexport.optimize(
            case.model,
            [{"x": tuple(map(torch.tensor, case.given))}],
            folder,
            input=shapes,
            target=target,
            precision="fp32",
            threads=1,
            skip=["tune_speed"],
            no_cache=True,
        ).report


def _opened(folder: Path, target: str) -> Any:
    if target == "openvino":
        session = nnexport.load(folder, threads=1)
        return lambda feed: list(session(**feed).values())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    plain = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return lambda feed: plain.run(None, feed)


def _trials(case: Case, shapes: Shapes) -> Iterator[tuple[str, Inputs]]:
    yield "fresh values", case.fresh
    yield "ties", [np.asarray(np.round(x / 4) * 4) if x.dtype.kind == "f" else x for x in case.fresh]
    pairs = (zip(shape, x.shape, strict=True) for shape, x in zip(shapes, case.fresh, strict=True))
    own = {axis: size for pair in pairs for axis, size in pair if isinstance(axis, str)}
    for group in [*([axis] for axis in own), *[list(own)] * (len(own) > 1)]:
        for text, (factor, more) in {"1": (0, 1), "n + 2": (1, 2), "2n + 1": (2, 1)}.items():
            sizes = {axis: factor * own[axis] + more for axis in group}
            yield f"{', '.join(group)} of size {text}", _resized(case.fresh, shapes, sizes)


def _not_finite(case: Case) -> list[tuple[str, Inputs]]:
    """One such value in the first input. Kernels treat its first element apart, so NaN goes there too."""
    trials, (first, *others) = [], case.fresh
    for value, place in ((np.inf, 0.5), (-np.inf, 0.5), (np.nan, 0.5), (np.nan, 0)) * (
        first.dtype.kind == "f"
    ):
        (x := first.copy()).flat[int(place * x.size)] = value
        trials.append((str(value), [x, *others]))
    return trials


def _resized(inputs: Inputs, shapes: Shapes, sizes: Mapping[str, int]) -> Inputs:
    """Cut or repeated, so that indices stay valid. Each repeat of a float is smaller, by chance."""
    resized = []
    for x, shape in zip(inputs, shapes, strict=True):
        for axis, named in enumerate(shape):
            size = named if isinstance(named, int) else sizes.get(named, x.shape[axis])
            factors = np.random.default_rng(axis).uniform(0.5, 1, (size // x.shape[axis], *x.shape))
            repeats = [x, *(scaled([x], factor)[0] for factor in factors)]
            x = np.concatenate(repeats, axis).take(range(size), axis)
        resized.append(x)
    return resized


def _agree(expected: torch.Tensor, exact: torch.Tensor, actual: np.ndarray, trial: str, name: str) -> bool:
    """Where torch is itself far from `exact`, its answer in float64, the file may be ten times as far."""
    want, best, got = map(_array, (expected, exact, actual))
    if trial.endswith("of size 1"):  # a file cannot drop an axis at that size alone, as squeeze() does
        want, best, got = want.squeeze(), best.squeeze(), got.squeeze()
    if want.shape != got.shape or want.dtype.kind != got.dtype.kind:
        return False
    if want.dtype.kind != "f":
        return np.array_equal(want, got)
    if re.search(_SMEARING, name) and (trial in ("inf", "-inf", "nan") or not np.isfinite(want).all()):
        got = np.where(np.isfinite(want) & np.isfinite(got), got, want)
    elif trial in ("inf", "-inf"):  # either may come to inf - inf on its way
        got = np.where(np.isnan(want) | (np.isinf(want) & np.isnan(got)), want, got)
    finite, tolerance = np.abs(want[np.isfinite(want)]), max(_TOLERANCE, torch.finfo(expected.dtype).eps)
    noise = np.nan_to_num(np.abs(want - best), posinf=0).max(initial=0) if best.shape == want.shape else 0
    slack = _TOLERANCE * max(np.median(finite) if finite.size else 0, 0.01) + 10 * noise
    return np.allclose(got, want, tolerance, slack, equal_nan=True)


def _array(y: Any) -> np.ndarray:
    if torch.is_tensor(y):
        y = y.detach().resolve_conj().resolve_neg()
        y = (y.float() if y.dtype == torch.bfloat16 else y.cfloat() if y.dtype == torch.chalf else y).numpy()
    return np.stack([y.real, y.imag], -1) if y.dtype.kind == "c" else y


def _limited(*args: Any) -> Row:
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # its signal ends the process
    return check_operator(*args)


def in_a_worker(names: Iterable[str], *args: Any) -> Iterator[Row]:
    """A process that dies costs one operator."""
    check_operator("add", 1, *args[1:])  # every worker then starts with the imports done
    gc.freeze()
    pending = list(names)
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                while pending:
                    yield pool.submit(_limited, name := pending.pop(0), *args).result()
            except BrokenProcessPool:
                yield Row(
                    name, [Outcome("", "", "CRASHED", f"its process died, or ran for {_CPU_SECONDS} s")]
                )


def summary(rows: Collection[Row]) -> str:
    rows = sorted((row for row in rows if row.outcomes), key=lambda row: row.name)
    counts = Counter(row.worst.verdict for row in rows)
    first = sum(row.outcomes[0].verdict == "right" for row in rows)
    lines = [
        f"{counts['right']} of {len(rows)} operators are right ({counts['right'] / max(len(rows), 1):.1%}) "
        f"in {sum(len(row.outcomes) for row in rows)} exports; {first} on their first sample alone."
    ]
    refused = [row for row in rows if row.worst.verdict == "refused"]
    for title, is_partly in (("Refused", False), ("Refused in some forms", True)):
        names = (x.name for x in refused if any(y.verdict == "right" for y in x.outcomes) == is_partly)
        lines.append(f"{title}: {', '.join(f'`{name}`' for name in names) or 'none'}.")
    faults = (row for row in rows if row.worst.verdict in VERDICTS[2:])
    lines += [
        f"{x.worst.verdict} {x.name}({x.worst.sample}), {x.worst.mode}: {x.worst.reason}" for x in faults
    ]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("results", type=Path, help="the file of outcomes, one operator a line")
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="names as in torch's op_db")
    parser.add_argument("--samples", type=int, default=3, help="how many for each operator")
    parser.add_argument("--only", choices=MODES, help="export only with these sizes")
    parser.add_argument("--target", choices=("cpu", "openvino", "tensorrt"), default="cpu")
    options = parser.parse_intermixed_args()
    if unknown := [x for x in options.patterns if not fnmatch.filter(OPERATORS, x)]:
        parser.error(f"no operator matches {unknown[0]}")
    rows = {}
    for line in options.results.read_text().splitlines() if options.results.exists() else []:
        stored = json.loads(line)
        rows[stored["name"]] = Row(**stored | {"outcomes": [Outcome(**x) for x in stored["outcomes"]]})
    matching = {name: None for pattern in options.patterns for name in fnmatch.filter(OPERATORS, pattern)}
    if names := list(matching) or [name for name in OPERATORS if name not in rows]:
        for row in in_a_worker(
            names, options.samples, [options.only] if options.only else MODES, options.target
        ):
            rows[row.name] = row
            with options.results.open("a") as results:
                print(json.dumps(asdict(row)), file=results)
            print(row.name, row.worst.verdict if row.outcomes else "left out", file=sys.stderr, flush=True)
    print(summary(rows.values()))
    return int(any(row.outcomes and row.worst.verdict in VERDICTS[2:] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
