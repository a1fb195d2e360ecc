"""Build TensorRT engines for real models, and simulate their drift on samples that nnexport never saw.

    python -m tools.build_engines [resnet50 distilbert] [--precision int8] [--keep DIR]

It needs tensorrt-rtx, or tensorrt and a GPU. No engine is run or timed for these figures. The exit status is
1 if an engine is missing, a result fails its checks, or a KL is over 0.02.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import onnx_ir as ir
import torch

import nnexport
from nnexport import formatting
from nnexport.compare.metrics import ScoreTally
from nnexport.precision.simulation import Simulator
from nnexport.report import wording
from nnexport.results.folder import ENGINE_FILE, MODEL_FILE
from tools.workloads import DATA, WORKLOADS, Workload, batches

MAX_KL = 0.02
_HEADINGS = (
    "Model",
    "Precision",
    "Layers in it",
    "Engine",
    "Size",
    "Unseen samples",
    "Simulated KL",
    "Same top 1",
    "OK",
)


def build(workload: Workload, precision: str, folder: Path, options: argparse.Namespace) -> bool:
    """Print one row of the table, and say whether it meets the mark."""
    model = workload.model()
    given = {name: x[: options.given] for name, x in workload.given(options.data).items()}
    result = nnexport.optimize(model, given, folder, target="tensorrt", precision=precision, no_cache=True)
    report, engine = result.report, folder / ENGINE_FILE
    unseen, labels = workload.unseen(options.data, options.unseen)
    tally = ScoreTally(1, False)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        run = Simulator(Path(scratch), report.settings.threads).open(ir.load(folder / MODEL_FILE))
        for batch in batches(unseen, 8):
            expected = model(**{name: torch.from_numpy(x) for name, x in batch.items()})
            scores = expected if isinstance(expected, torch.Tensor) else expected[0]
            tally.add(scores.numpy(), run(batch)[report.outputs[0].name])
    ok = report.ok and engine.exists() and tally.kl <= MAX_KL
    decided: list[str] = [layer.precision for layer in report.layers if layer.precision_reason]
    _row(
        workload.name,
        precision,
        f"{decided.count(precision)} of {len(decided)}",
        wording.engine(report),
        formatting.file_size(engine.stat().st_size) if engine.exists() else "",
        len(labels),
        f"{tally.kl:.2g}",
        f"{tally.agreement:.1%}",
        "yes" if ok else "no",
    )
    return ok


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    known = ("resnet18", "resnet50", "distilbert", "vit")  # the classifiers
    parser = argparse.ArgumentParser(description="Build engines, and simulate their drift on unseen samples.")
    parser.add_argument("workloads", nargs="*", default=["resnet50", "distilbert"], help=", ".join(known))
    parser.add_argument("--precision", action="append", choices=["int8", "fp16"], help="default: both")
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of real inputs")
    parser.add_argument("--given", type=int, help="give nnexport at most this many samples")
    parser.add_argument("--unseen", type=int, help="judge on at most this many samples")
    parser.add_argument("--keep", type=Path, help="a folder to leave the results in")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(known):
        parser.error(f"choose from {', '.join(known)}, not {', '.join(sorted(unknown))}")
    _row(*_HEADINGS)
    _row(*["---"] * len(_HEADINGS))
    with tempfile.TemporaryDirectory() as temporary:
        root = options.keep or Path(temporary)
        met = [
            build(WORKLOADS[name], precision, root / f"{name}-{precision}", options)
            for name in options.workloads
            for precision in options.precision or ("int8", "fp16")
        ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
