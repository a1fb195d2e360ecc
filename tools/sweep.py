"""Take architectures that nothing was tuned for through the defaults, and check each result from outside.

    python -m tools.sweep RESULTS.jsonl [NAME...]

Each outcome is appended to RESULTS.jsonl. Without names, what that file lacks is run; names are run again.
Exits with status 1 if one of our results is wrong without saying so, or if nnexport crashes.
"""

import argparse
import gc
import importlib
import json
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

import nnexport
from nnexport.errors import InputError, first_line
from tools.sweep_cases import CASES, KINDS, Case, Draw
from tools.tasks import Batch, log_softmax
from tools.workloads import DATA, batches

_GIVEN, _FRESH, _BATCH = 64, 24, 3
_MAX_ERROR, _MAX_KL = 0.1, 0.02  # nnexport's default budget
_CPU_SECONDS = 600
_FAULTS = ("WRONG", "CRASHED")


@dataclass
class Row:
    name: str
    exporter: str
    verdict: str = "verified"  # or refused, over budget, or one of _FAULTS
    reason: str = ""
    precision: str | None = None
    other_batch: bool = False  # the file was checked at another batch size
    other_size: bool | None = None  # and at another length or resolution; None if the model takes only one
    error: float | None = None
    kl: float | None = None
    cpu_seconds: float | None = None


def ours(row: Row, model: torch.nn.Module, given: Batch, folder: Path) -> None:
    try:
        report = nnexport.optimize(model, given, folder, threads=1, no_cache=True).report
    except InputError as error:
        row.verdict, row.reason = "refused", " ".join(str(error).split())
    except Exception as error:
        traceback.print_exc()
        row.verdict, row.reason = "CRASHED", first_line(error)
    else:
        row.precision = report.precision
        if lost := [text for text in report.warnings if "a bug in nnexport" in text]:
            row.verdict, row.reason = "CRASHED", lost[0]
        elif not report.ok:
            row.verdict, row.reason = "over budget", " ".join(report.problems)


def stock(row: Row, model: torch.nn.Module, given: Batch, folder: Path) -> None:
    """Every axis is offered as dynamic, and torch fixes those that the model's code needs fixed."""
    example = {name: torch.from_numpy(x[:2]) for name, x in given.items()}
    axes = {name: dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for name, x in given.items()}
    folder.mkdir(parents=True, exist_ok=True)
    try:
        torch.onnx.export(
            model, (), folder / "model.onnx", kwargs=example, dynamic_shapes=axes, verbose=False
        )
    except Exception as error:
        row.verdict, row.reason = "refused", first_line(error.__cause__ or error)


EXPORTERS = {"nnexport": ours, "stock": stock}


def sweep_one(name: str, exporter: str, data: Path, folder: Path) -> Row:
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    case, row = CASES[name], Row(name, exporter)
    given = case.inputs(Draw(data, _GIVEN, case.sizes[0], fresh=False))
    EXPORTERS[exporter](row, case.model(given), given, folder)
    torch.backends.mha.set_fastpath_enabled(False)  # it zeroes padded positions, unlike the model's own code
    if row.verdict == "verified":
        verify(row, case, case.model(given), folder / "model.onnx", data)
    row.cpu_seconds = round(time.process_time(), 1)
    return row


def verify(row: Row, case: Case, model: torch.nn.Module, file: Path, data: Path) -> None:
    """Run the file on fresh samples at both sizes, as far as the model and the file's own shapes allow."""
    first, second = (case.inputs(Draw(data, _FRESH, size, fresh=True)) for size in case.sizes)
    try:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(file, options)
        shapes = {x.name: x.shape for x in session.get_inputs()}
        fixed_batch = [shape[0] for shape in shapes.values() if isinstance(shape[0], int)]
        row.other_batch, size = not fixed_batch, fixed_batch[0] if fixed_batch else _BATCH
        figures = [drift(model, session, batches(first, size), case)]
        if _takes(model, next(batches(second, size))):
            row.other_size = _fits(shapes, second)
        if row.other_size:
            try:
                figures.append(drift(model, session, batches(second, size), case))
            except Exception as error:
                if "size check of" not in str(error):
                    raise
                row.other_size, row.reason = False, "the file's size check refuses the second size"
    except Exception as error:
        row.verdict, row.reason = "WRONG", first_line(error, 300)
        return
    row.error, row.kl = np.max(figures, 0).tolist()
    if not (row.error <= _MAX_ERROR and row.kl <= _MAX_KL):
        row.verdict, row.reason = "WRONG", "over the budget, and nothing says so"


def _takes(model: torch.nn.Module, batch: Batch) -> bool:
    try:
        _outputs(model, batch)
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def _fits(shapes: Mapping[str, Sequence[Any]], samples: Batch) -> bool:
    sizes = (
        x for name, shape in shapes.items() for x in zip(shape[1:], samples[name].shape[1:], strict=True)
    )
    return all(not isinstance(allowed, int) or allowed == actual for allowed, actual in sizes)


def _outputs(model: torch.nn.Module, batch: Batch) -> list[np.ndarray]:
    with torch.no_grad():
        result = model(**{name: torch.tensor(x) for name, x in batch.items()})
    return [y.double().numpy() for y in tree_leaves(result) if isinstance(y, torch.Tensor)]


def drift(model: torch.nn.Module, session: Any, samples: Iterable[Batch], case: Case) -> tuple[float, float]:
    """The largest relative error of any output, and the mean KL of the first; 0 if that holds no scores."""
    squares, divergences = [], []
    for batch in samples:
        pairs = list(zip(_outputs(model, batch), session.run(None, batch), strict=True))
        if case.detections:  # boxes, labels and scores for each picture
            pairs = [pair for n in range(0, len(pairs), 3) for pair in _matched(pairs[n : n + 3])]
        if any(a.shape != b.shape for a, b in pairs):
            raise ValueError(f"PyTorch's and the file's shapes: {[(a.shape, b.shape) for a, b in pairs]}")
        read = batch[case.read_where] != 0 if case.read_where else True
        squares.append([(np.square(a - b).sum(where=read), np.square(a).sum(where=read)) for a, b in pairs])
        if case.class_axis is not None:
            scores = (np.where(read, y.astype(np.float64), -1e4) for y in pairs[0])
            p, q = (log_softmax(np.moveaxis(y, case.class_axis, -1)) for y in scores)
            divergences.append((np.exp(p) * (p - q)).sum(-1).mean())
    differences, norms = np.sum(squares, 0).T
    return float(np.sqrt(differences / np.maximum(norms, 1e-30)).max()), float(np.mean(divergences or 0))


def _matched(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[tuple[np.ndarray, np.ndarray]]:
    """The better half of PyTorch's detections, each beside the nearest of the file's."""
    expected, got = (np.column_stack(side) for side in zip(*pairs, strict=True))
    count = (len(expected) + 1) // 2
    nearest = [np.abs(got - detection).sum(1).argmin() for detection in expected[:count]]
    return [(a[:count], b[nearest]) for a, b in pairs]


def markdown(rows: Mapping[tuple[str, str], Row]) -> str:
    def outcome(row: Row | None) -> str:
        if row is None or row.verdict != "verified":
            return row.verdict if row else "-"
        limits = ["fixed batch"] * (not row.other_batch) + ["one size"] * (row.other_size is False)
        return ", ".join(["verified", *limits])

    table = [["Kind", "Model", "From", "nnexport", "Precision", "Error", "Stock exporter"], ["---"] * 7]
    for kind, cases in KINDS.items():
        for name, case in cases.items():
            if row := rows.get((name, "nnexport")):
                figures = [row.precision or "-", "-" if row.error is None else f"{row.error:.1g}"]
                table.append(
                    [kind, name, case.library, outcome(row), *figures, outcome(rows.get((name, "stock")))]
                )
    lines = [f"| {' | '.join(cells)} |" for cells in table] + [""]
    for exporter in EXPORTERS:
        verdicts = [row.verdict for row in rows.values() if row.exporter == exporter]
        lines.append(f"{exporter}: {verdicts.count('verified')} of {len(verdicts)} verified.")
    reasons = [f"- {row.name}, {row.exporter}: {row.reason}" for row in rows.values() if row.reason]
    return "\n".join([*lines, "", *reasons]).rstrip()


def _import_everything(names: Iterable[str]) -> None:
    """Each row runs in a fork of this process, so what is loaded here is paid for once."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    for library in {CASES[name].library for name in names}:
        importlib.import_module("transformers.modeling_utils" if library == "transformers" else library)
    with tempfile.TemporaryDirectory() as scratch:
        nnexport.optimize(
            torch.nn.Linear(8, 8), torch.randn(16, 8), Path(scratch, "out"), threads=1, no_cache=True
        )
    gc.freeze()


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("results", type=Path, help="the file of outcomes, one a line")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--only", choices=EXPORTERS, help="run only this exporter")
    parser.add_argument("--data", type=Path, default=DATA, help="a folder with photographs in images/")
    parser.add_argument("--keep", type=Path, help="keep each result in this folder")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"no architecture is called {unknown[0]}; choose from {', '.join(CASES)}")
    if not (options.data / "images").is_dir():
        parser.error(f"{options.data} holds no real inputs; give --data")
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    rows = {(row.name, row.exporter): row for row in (Row(**json.loads(line)) for line in lines)}
    jobs = [
        (name, exporter)
        for exporter in ([options.only] if options.only else EXPORTERS)
        for name in options.names or CASES
        if options.names or (name, exporter) not in rows
    ]
    if jobs:
        _import_everything(name for name, _ in jobs)
    for name, exporter in jobs:
        with (
            tempfile.TemporaryDirectory() as scratch,
            ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        ):
            folder = (options.keep or Path(scratch)) / exporter / name
            try:
                row = pool.submit(sweep_one, name, exporter, options.data, folder).result()
            except BrokenProcessPool:
                row = Row(name, exporter, "CRASHED", f"its process died, or ran for {_CPU_SECONDS} s")
        rows[name, exporter] = row
        with options.results.open("a") as results:
            print(json.dumps(asdict(row)), file=results)
        print(name, exporter, row.verdict, row.reason, file=sys.stderr, flush=True)
    print(markdown(rows))
    return int(any(row.verdict in _FAULTS and row.exporter == "nnexport" for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
