"""What packing recurrences gains, beside the stock export. Run it on a quiet machine.

python -m tools.bench_recurrent [loop] [builtin] [forms] [perplexity --data FOLDER]
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

import nnexport
from nnexport import models
from nnexport.runtimes import timing
from nnexport.runtimes.onnxruntime import OrtRunner
from tools import measure, train_char_lm

EVEN = 0.97  # as fast, within 3%
SESSIONS = 9  # two sessions of one file can differ by 8% for as long as they live
BUILTINS = {"LSTM": nn.LSTM, "GRU": nn.GRU, "RNN": nn.RNN}


def speedups(
    stock: Path, folders: dict[str, Path], x: torch.Tensor, options: argparse.Namespace
) -> dict[str, float]:
    files = {"stock": stock} | {name: folder / "model.onnx" for name, folder in folders.items()}
    gains = []
    for _ in range(SESSIONS):
        calls = {
            name: partial(OrtRunner(file, threads=options.threads, alone=True), {"input": x.numpy()})
            for name, file in files.items()
        }
        times = timing.interleaved(calls, seconds=options.seconds / SESSIONS)
        gains.append([timing.ratio(times["stock"], times[name]) for name in folders])
    return dict(zip(folders, np.median(gains, 0), strict=True))


def export_stock(model: nn.Module, x: torch.Tensor, file: Path) -> Path:
    torch.onnx.export(model.eval(), (x,), file, input_names=["input"], verbose=False)
    return file


def loop(folder: Path, options: argparse.Namespace) -> bool:
    """A four-Linear LSTM loop: 2.5x in fp32 and 3.5x in int8, optimized in under 30 seconds and 2 GB."""
    model = models.TextbookLSTM(options.width, options.width, batch_first=True).eval()
    x = torch.randn(32, options.steps, options.width)
    torch.save(model, folder / "model.pt")
    np.save(folder / "data.npy", x.numpy())
    folders, cheap = {name: folder / name for name in ("fp32", "int8")}, True
    for precision, out in folders.items():
        command = [sys.executable, "-m", "nnexport", "optimize", str(folder / "model.pt"), "--trust-pickle"]
        command += ["--data", str(folder / "data.npy"), "--precision", precision, "-o", str(out)]
        cost = measure.run([*command, "--no-cache", "--threads", str(options.threads)], folder / "log")
        if cost["status"]:
            print((folder / "log").read_text())
            return False
        print(
            f"  {precision}: optimized in {cost['wall_seconds']:.1f} s and {cost['peak_bytes'] / 1e9:.2f} GB"
        )
        cheap &= cost["wall_seconds"] < 30 and cost["peak_bytes"] < 2e9
    gains = speedups(export_stock(model, x[:1], folder / "stock.onnx"), folders, x[:1], options)
    print(f"  fp32 {gains['fp32']:.2f}x, int8 {gains['int8']:.2f}x")
    return cheap and gains["fp32"] >= 2.5 and gains["int8"] >= 3.5


def builtin(folder: Path, options: argparse.Namespace) -> bool:
    """torch.nn's layers: no slower than their stock export."""
    worst, x = np.inf, torch.randn(32, options.steps, options.width)
    for name, layer in BUILTINS.items():
        model = layer(options.width, options.width, batch_first=True).eval()
        stock = export_stock(model, x[:1], folder / f"{name}.onnx")
        folders = {precision: folder / name / precision for precision in ("fp32", "int8")}
        for precision, out in folders.items():
            nnexport.optimize(model, x, out, precision=precision, threads=options.threads, no_cache=True)
        gains = speedups(stock, folders, x[:1], options)
        print(f"  {name}: fp32 {gains['fp32']:.2f}x, int8 {gains['int8']:.2f}x")
        worst = min(worst, *gains.values())
    return worst >= EVEN


def forms(folder: Path, _options: argparse.Namespace) -> bool:
    """Every recurrent form among the reference layers packs, and takes any length."""
    deep = {"num_layers": 2, "bidirectional": True}
    layers = [partial(layer, **deep) for layer in (models.LSTM, models.GRU, models.RNN)]
    layers += [partial(models.LSTM, proj_size=4), partial(models.RNN, nonlinearity="relu")]
    layers += [partial(layer) for layer in (models.TextbookLSTM, models.TextbookGRU, models.TextbookRNN)]
    passed = True
    for number, layer in enumerate(layers):
        model, out = layer(6, 8, batch_first=True).eval(), folder / str(number)
        nnexport.optimize(model, torch.randn(8, 20, 6), out, precision="fp32", no_cache=True)
        graph = onnx.load(out / "model.onnx").graph
        found = [node.op_type for node in graph.node if node.op_type in (*BUILTINS, "Scan")]
        dynamic = bool(graph.input[0].type.tensor_type.shape.dim[1].dim_param)
        print(f"  {type(model).__name__} {layer.keywords}: {found}, {'any' if dynamic else 'a fixed'} length")
        passed &= bool(found) and dynamic
    return passed


def perplexity(folder: Path, options: argparse.Namespace) -> bool:
    """The character LSTM keeps its held-out perplexity within 1% at int8."""
    corpus = train_char_lm.read_corpus(options.data / train_char_lm.TEXT)
    model = models.CharLM(len(corpus.alphabet), options.width)
    train_char_lm.train(model, corpus.train, options.training_steps)
    samples = train_char_lm.windows(corpus.train, options.steps, options.steps)[:256, :-1].contiguous()
    result = nnexport.optimize(model, samples, folder / "out", threads=options.threads, no_cache=True)
    session = nnexport.load(result.path)
    before = train_char_lm.perplexity(model, corpus.held_out)
    after = train_char_lm.perplexity(
        lambda ids: torch.from_numpy(session(ids=ids.numpy())["output"]), corpus.held_out
    )
    precision = next(layer.precision for layer in result.report.layers if layer.name == "layers.0")
    print(f"  {before:.4f} in fp32, {after:.4f} with the LSTM in {precision} ({after / before - 1:+.2%})")
    return precision == "int8" and abs(after / before - 1) <= 0.01


def main(argv: list[str] | None = None) -> int:
    cases = {case.__name__: case for case in (loop, builtin, forms, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases)}; default: all that can run")
    parser.add_argument("--data", type=Path, help=f"the folder that holds {train_char_lm.TEXT}")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--training-steps", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=timing.default_threads())
    parser.add_argument("--seconds", type=float, default=20)
    options = parser.parse_args(argv)
    if not options.data:
        del cases["perplexity"]
    if unknown := set(options.cases) - set(cases):
        parser.error(f"cannot run {', '.join(unknown)}; choose from {', '.join(cases)}, or give --data")
    missed = 0
    for name in options.cases or cases:
        print(cases[name].__doc__)
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            met = cases[name](Path(folder), options)
        print("  met" if met else "  MISSED")
        missed += not met
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
