"""Fit the rates of the `cpu` target's cost model, and say how well they predict.

    python -m tools.fit_costs            # prints the table in nnexport/targets/cpu/rates.py
    python -m tools.fit_costs --check    # how well today's table predicts on this machine

It builds plain networks of many sizes, lowers each in several mixes of forms, and times the files in turn on
one thread, by the process's CPU time. The rates minimize the squared relative errors of the gains.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from scipy.optimize import lsq_linear
from torch import nn

import nnexport
from nnexport.graph.cost import loads_at
from nnexport.precision import choose
from nnexport.precision.costs import Costs, Forms
from nnexport.precision.mix import Mix
from nnexport.precision.plan import Counts, Rates
from nnexport.precision.quantize import quantize
from nnexport.runtimes.scratch import Scratch
from nnexport.targets.cpu.rates import RATES

CALL = "call"  # what any call of a session takes, which no choice changes
_ROUNDS, _BLOCK_SECONDS = 7, 0.002
_WHOLE = 0.3  # what an error in a whole time counts, beside one in a gain

Point = dict[str, Any]  # one timed file: its `case`, `mix`, `seconds` and `work`


class Case(NamedTuple):
    name: str
    model: Callable[[], nn.Module]
    shapes: Sequence[tuple[int, ...]]  # that are timed; the samples have the first


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x + super().forward(x)).relu()


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.LSTM | nn.GRU], width: int) -> None:
        super().__init__()
        self.first, self.layer = nn.Linear(8, width), kind(width, width, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(self.first(x))[0]


def feed_forward(width: int, hidden: int) -> nn.Module:
    """Each block begins with a norm, so that every form is allowed."""
    blocks = [
        (nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(3)
    ]
    return nn.Sequential(nn.Linear(8, width), *(layer for block in blocks for layer in block))


def transformer(width: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(
        width, width // 32, 4 * width, 0, "gelu", batch_first=True, norm_first=True
    )
    return nn.Sequential(nn.Linear(8, width), nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


def plain(kind: type[nn.Conv1d | nn.Conv2d], width: int, size: int, groups: int) -> nn.Module:
    layers = [(kind(width, width, size, padding=size // 2, groups=groups), nn.ReLU()) for _ in range(5)]
    return nn.Sequential(kind(width, width, 1), nn.ReLU(), *(layer for pair in layers for layer in pair))


def stem(inputs: int, width: int, size: int, stride: int) -> nn.Module:
    first = nn.Conv2d(inputs, width, size, stride, size // 2 * (size > stride))
    return nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(width, width, 1), nn.ReLU())


def bottlenecks(width: int, inner: int, groups: int, act: Callable[[], nn.Module]) -> nn.Module:
    def block() -> nn.Module:
        middle = nn.Conv2d(inner, inner, 3, padding=1, groups=groups)
        return Residual(nn.Conv2d(width, inner, 1), act(), middle, act(), nn.Conv2d(inner, width, 1))

    return nn.Sequential(nn.Conv2d(width, width, 1), nn.ReLU(), block(), block(), nn.AdaptiveAvgPool2d(1))


def cases() -> Iterator[Case]:
    for width, hidden in ((32, 64), (64, 256), (128, 128), (128, 512), (256, 1024), (384, 1536), (768, 1536)):
        shapes = [(1, rows, 8) for rows in (16, 1, 4, 64, 256)]
        yield Case(f"linear {width}x{hidden}", partial(feed_forward, width, hidden), shapes)
    for width in (32, 128, 384):
        yield Case(f"transformer {width}", partial(transformer, width), [(1, n, 8) for n in (16, 4, 64, 256)])
    for kind in (nn.LSTM, nn.GRU):
        for width in (32, 128, 256, 512):
            shapes = [(1, 16, 8), (1, 64, 8), (8, 32, 8)]
            yield Case(f"{kind.__name__} {width}", partial(Recurrent, kind, width), shapes)

    def pictures(channels: int, *sizes: int) -> list[tuple[int, ...]]:
        return [(1, channels, size, size) for size in sizes]

    dense = [(16, 3, 1), (32, 3, 1), (64, 1, 1), (64, 3, 1), (128, 1, 1), (256, 3, 1), (512, 1, 1)]
    grouped = [(32, 3, 32), (192, 5, 192), (384, 3, 384), (64, 3, 4), (128, 3, 2), (256, 3, 32), (512, 3, 32)]
    for width, size, groups in dense + grouped:
        sizes = (8, 24, 64) if width <= 64 else (7, 14, 28)
        model = partial(plain, nn.Conv2d, width, size, groups)
        yield Case(f"convolution {width} {size}x{size} /{groups}", model, pictures(width, *sizes))
    for first in (
        (1, 16, 3, 1),
        (3, 32, 3, 1),
        (3, 32, 3, 2),
        (3, 64, 7, 2),
        (3, 96, 4, 4),
        (3, 384, 16, 16),
    ):
        yield Case(f"stem {first}", partial(stem, *first), pictures(first[0], 32, 96, 224))
    for width, inner, groups in ((32, 16, 1), (256, 64, 1), (512, 128, 1), (32, 192, 192), (96, 384, 384)):
        for act in (nn.ReLU, nn.SiLU, nn.Hardswish)[: 3 if groups > 1 else 1]:
            model = partial(bottlenecks, width, inner, groups, act)
            yield Case(
                f"bottlenecks {width} {inner} /{groups} {act.__name__}", model, pictures(width, 8, 20, 48)
            )
    for width, size, groups in ((16, 5, 1), (64, 3, 1), (256, 3, 1), (64, 7, 64), (256, 15, 256)):
        shapes = [(1, width, length) for length in (32, 200, 1000)]
        yield Case(f"1d {width} {size} /{groups}", partial(plain, nn.Conv1d, width, size, groups), shapes)


class _Rounded(BaseException):
    """Carries the rounded weights out of a job, whose later stages are not needed."""


def rounded(case: Case, folder: Path) -> Mix:
    def stop(*job: Any) -> None:
        raise _Rounded(quantize(*job).mix)

    torch.manual_seed(0)
    samples = torch.randn(24, *case.shapes[0][1:])
    try:
        with mock.patch.object(choose, "quantize", stop):
            nnexport.optimize(
                case.model().eval(), samples, folder / "out", threads=1, skip="weigh_costs", no_cache=True
            )
    except _Rounded as found:
        return found.args[0]
    raise AssertionError("no weight was rounded")


def mixes(mix: Mix) -> dict[str, Forms]:
    """Float, each integer form wherever it is possible, and convolutions with borders between them."""
    possible = mix.speeds.forms
    found: dict[str, Forms] = {"float": dict.fromkeys(possible)}
    for form in dict.fromkeys(form for forms in possible.values() for form in forms if form.integer):
        found[form.name] = {weight: form if form in own else None for weight, own in possible.items()}
    if any(weight.op == "Conv" for weight in possible):
        for name, period in (("every other", 2), ("two in three", 3)):
            found[name] = {w: x if n % period else None for n, (w, x) in enumerate(found["static"].items())}
    return found


def cpu_seconds(calls: list[Callable[[], object]]) -> np.ndarray:
    """The least of several rounds, since other work on the machine only adds time."""

    def block(call: Callable[[], object]) -> float:
        call()  # refills the caches
        count, start = 0, time.process_time()
        while (spent := time.process_time() - start) < _BLOCK_SECONDS:
            call()
            count += 1
        return spent / count

    return np.min([[block(call) for call in calls] for _ in range(_ROUNDS)], axis=0)


def measured(case: Case, folder: Path) -> Iterator[Point]:
    mix = rounded(case, folder)
    tried = mixes(mix)
    runs = [Scratch(folder, 1).open(mix.lowered(x)) for x in tried.values()]
    for shape in case.shapes:
        # A calibration sample, repeated, so that it stays on the integer path.
        places = np.ix_(*(np.arange(size) % given for size, given in zip(shape, case.shapes[0], strict=True)))
        batch = {name: x[places] for name, x in mix.analysis.samples.sample().items()}
        graph = mix.analysis.model.graph
        costs = Costs(graph, mix.exported, list(mix.speeds.forms), batch, loads_at(graph, batch), RATES)
        seconds = cpu_seconds([partial(run, batch) for run in runs])
        for (name, forms), spent in zip(tried.items(), seconds, strict=True):
            work = [(CALL, Counts(1)), *costs.work(forms)]
            yield {"case": f"{case.name} at {shape}", "mix": name, "seconds": spent, "work": work}


def fitted(points: list[Point]) -> Rates:
    """In nanoseconds. No kernel multiplies faster than the best file did whose mix has the same name."""
    kernels = sorted({kernel for point in points for kernel, _ in point["work"]})
    counts = np.zeros((len(points), len(kernels), len(Counts._fields)))
    for row, point in zip(counts, points, strict=True):
        for kernel, own in point["work"]:
            row[kernels.index(kernel)] += own
    times, names = 1e9 * np.array([x["seconds"] for x in points]), np.array([x["mix"] for x in points])
    least, each = np.zeros(counts.shape[1:]), times / counts[:, :, 1].sum(1)
    least[:, 1] = [min(each[names == kernel.split()[0]], default=0) for kernel in kernels]

    rows = counts.reshape(len(points), -1)
    plain = np.maximum.accumulate(np.arange(len(points)) * (names == "float"))  # each case begins with it
    larger = np.maximum(times, times[plain])
    left = np.concatenate([(rows - rows[plain]) / larger[:, None], _WHOLE * rows / times[:, None]])
    right = np.concatenate([(times - times[plain]) / larger, np.full(len(points), _WHOLE)])
    used = left.any(0)
    scale, rates = abs(left[:, used]).max(0), np.zeros(least.size)
    rates[used] = (
        lsq_linear(left[:, used] / scale, right, (least.ravel()[used] * scale, np.inf), "bvls").x / scale
    )
    rounded = np.array([float(f"{x:.2g}") for x in abs(rates.round(6))]).reshape(least.shape)
    return {kernel: Counts(*row) for kernel, row in zip(kernels, rounded, strict=True)}


def judged(points: list[Point], rates: Rates) -> Iterator[str]:
    """How well the rates predict each mix's gain over float, and what choosing by them loses."""
    by_case: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for point in points:
        predicted = sum(
            Counts(*counts).at(rates[kernel]) for kernel, counts in point["work"] if kernel in rates
        )
        by_case[point["case"]].append((predicted, point["seconds"]))
    pairs = {case: np.array(found).T for case, found in by_case.items()}
    errors = np.concatenate([abs(np.log(x[1:] / x[0] * y[0] / y[1:])) for x, y in pairs.values()])
    half, most = np.expm1(np.quantile(errors, [0.5, 0.9]))
    yield f"Of {len(errors)} gains over float, half are within {half:.0%}, and 9 in 10 within {most:.0%}."
    lost = {case: y[x.argmin()] / y.min() - 1 for case, (x, y) in pairs.items()}
    yield f"The chosen mix takes {np.mean([*lost.values()]):.1%} longer than the fastest, and at worst:"
    for case in sorted(lost, key=lost.__getitem__, reverse=True)[:5]:
        yield f"  {case}: {lost[case]:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--check", action="store_true", help="judge today's table, and fit none")
    parser.add_argument("--json", type=Path, help="keeps the timings, so that a second run only fits")
    options = parser.parse_args()
    known = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for case in (case for case in cases() if case.name not in known):
        with tempfile.TemporaryDirectory() as folder:
            known[case.name] = list(measured(case, Path(folder)))
        if options.json:
            options.json.write_text(json.dumps(known))
    points = [point for found in known.values() for point in found]
    rates = RATES if options.check else fitted(points)
    for kernel in () if options.check else (kernel for kernel in rates if kernel != CALL):
        print(f'    "{kernel}": Counts({", ".join(f"{x:g}" for x in rates[kernel])}),')
    print(*judged(points, rates), sep="\n")


if __name__ == "__main__":
    main()
