"""What merging linear layers gains at --precision fp32, beside the stock export. Run it on a quiet machine.

python -m tools.bench_merge [chain] [lora] [distilbert]
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import nnexport
from nnexport import models, structure
from nnexport.results.records import Report
from nnexport.runtimes import timing
from nnexport.runtimes.onnxruntime import OrtRunner

Inputs = dict[str, torch.Tensor]
MAX_ERROR = 1e-5
EVEN = 0.97  # as fast, within 3%


def stock(model: nn.Module, inputs: Inputs, file: Path) -> Path:
    shapes = {name: {0: torch.export.Dim.AUTO} for name in inputs}
    torch.onnx.export(model, (), file, kwargs=inputs, dynamic_shapes=shapes, verbose=False)
    return file


def compare(
    model: nn.Module, inputs: Inputs, options: argparse.Namespace, base: nn.Module | None = None
) -> tuple[float, Report | None]:
    """The speed-up over the stock export of `base`, or else of `model`. No report if the output is off."""
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        folder = Path(name)
        result = nnexport.optimize(
            model.eval(), inputs, folder / "out", precision="fp32", threads=options.threads, no_cache=True
        )
        two = {key: x[:2] for key, x in inputs.items()}
        files = {"ours": result.path / "model.onnx", "stock": stock(model, two, folder / "stock.onnx")}
        if base is not None:
            files["stock base"] = stock(base.eval(), two, folder / "base.onnx")
        batch = {key: x[: options.batch] for key, x in inputs.items()}
        arrays = {key: x.numpy() for key, x in batch.items()}
        calls = {
            key: partial(OrtRunner(file, threads=options.threads, alone=True), arrays)
            for key, file in files.items()
        }
        expected = structure.tensors(model(**batch))[0].numpy()
        error = np.linalg.norm(next(iter(calls["ours"]().values())) - expected) / np.linalg.norm(expected)
        times = timing.interleaved(calls, seconds=options.seconds)
    ratios = {key: timing.ratio(seconds, times["ours"]) for key, seconds in times.items() if key != "ours"}
    speeds = ", ".join(f"{ratio:.2f}x {key}" for key, ratio in ratios.items())
    print(f"  {np.median(times['ours']) * 1e3:.3f} ms: {speeds}; error {error:.1e}")
    return list(ratios.values())[-1], result.report if error < MAX_ERROR else None


def chain(options: argparse.Namespace) -> bool:
    """Three linear layers in a row: 2.5x or more."""
    model = nn.Sequential(*(nn.Linear(options.width, options.width) for _ in range(3)))
    speed, report = compare(model, {"input": torch.randn(max(options.batch, 32), options.width)}, options)
    return report is not None and speed >= 2.5


def lora(options: argparse.Namespace) -> bool:
    """Four layers with adapters of rank 16: within 3% of the same model without them."""
    model, base = nn.Sequential(), nn.Sequential()
    for _ in range(4):
        adapted = models.LoRALinear(options.width, options.width, rank=16, alpha=32)
        nn.init.normal_(adapted.lora_B.weight, std=0.02)
        model.extend([adapted, nn.ReLU()])
        base.extend([nn.Linear(options.width, options.width), nn.ReLU()])
    base.load_state_dict(model.state_dict(), strict=False)
    speed, report = compare(
        model, {"input": torch.randn(max(options.batch, 32), options.width)}, options, base
    )
    return report is not None and speed >= EVEN


def distilbert(options: argparse.Namespace) -> bool:
    """DistilBERT's encoder on 128 tokens: Q, K and V merged in every block, and no slower."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(options.distilbert)
    model.config.use_cache = False
    ids = torch.randint(model.config.vocab_size, (max(options.batch, 8), 128))
    speed, report = compare(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, options)
    merges = [entry for entry in (report.passes if report else []) if entry.name == "merge_linears"]
    parts = [{name.rpartition(".")[2] for name in entry.layers} for entry in merges if entry.applied]
    merged = parts.count({"q_lin", "k_lin", "v_lin"})
    print(f"  merged in {merged} of {model.config.n_layers} blocks")
    return merged == model.config.n_layers and speed >= 1


CASES: dict[str, Callable[[argparse.Namespace], bool]] = {f.__name__: f for f in (chain, lora, distilbert)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--threads", type=int, default=timing.default_threads())
    parser.add_argument("--distilbert", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    met = []
    for name in options.cases or CASES:
        torch.manual_seed(0)
        print(CASES[name].__doc__)
        met.append(CASES[name](options))
        print("  met" if met[-1] else "  MISSED")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
