"""Hold `--min-runtime` and the report's `needs` to real old releases of ONNX Runtime.

    python -m tools.old_runtimes             # a CNN, an LSTM and a Transformer on each release
    python -m tools.old_runtimes --kernels   # rewrite nnexport/export/kernels.json from their registries

Each release is installed with pip into a folder of its own, and kept for the next run.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

import nnexport
from nnexport.export import needs
from nnexport.runtimes.versions import parsed, spelled
from nnexport.tensors import Batch

RELEASES = ["1.18.1", "1.19.2", "1.20.1", "1.21.1", "1.22.1", "1.23.2", "1.24.4", "1.25.1", "1.26.0"]
RELEASES += ["1.27.0", "1.28.0", "1.29.0", "1.30.0", "1.31.1", "1.32.0"]
CACHE = Path(tempfile.gettempdir(), "nnexport-runtimes")
_TYPES = ("float", "double", "int8", "int16", "int32", "int64", "uint8", "bool")
_OPEN_ENDED = 2**31 - 1
_TOLERANCE = 0.05  # releases round int8 sums differently

_LIST = """import json, onnxruntime.capi._pybind_state as state
kernels = (k for k in state.get_all_opkernel_def() if not k.domain and k.provider == "CPUExecutionProvider")
print(json.dumps([(k.op_name, k.version_range, k.type_constraints) for k in kernels]))"""
_RUN = """import json, pathlib, sys, numpy as np, onnxruntime as ort

def run(folder, inputs):
    if not json.loads(pathlib.Path(folder, "report.json").read_bytes()).get("generation"):
        return ort.InferenceSession(folder + "/model.onnx").run(None, inputs)
    from nnexport.results.folder import read_report
    from nnexport.runtimes import decoder, session
    opened = session.open_decoder(pathlib.Path(folder), read_report(folder).generation, threads=1)
    return decoder.Stepwise(opened)(inputs).values()

for folder in sys.argv[1:]:
    try:
        np.savez(folder + ".outputs.npz", *run(folder, dict(np.load(folder + ".inputs.npz"))))
    except Exception:
        np.savez(folder + ".outputs.npz")"""


def installed(release: str, cache: Path) -> Path:
    """A folder from which Python imports that release. The oldest was built for NumPy 1."""
    if not (folder := cache / release).exists():
        packages = [f"onnxruntime=={release}", *["numpy<2"] * (parsed(release) < (1, 19))]
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as work:  # so that no half install is kept
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*install, "--target", f"{work}/packages", *packages], check=True)
            Path(work, "packages").rename(folder)
    return folder


def in_release(packages: Path | None, code: str, *arguments: Path) -> str:
    """What `code` prints when it imports the release in `packages`, or else the one that is installed."""
    paths = os.pathsep.join(str(path) for path in (packages, Path(nnexport.__file__).parents[1]) if path)
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": paths}
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


def outputs_in(packages: Path | None, cases: Mapping[Path, Batch]) -> dict[Path, list[np.ndarray]]:
    """Each result folder's outputs for its inputs; none where the release refuses it."""
    for folder, inputs in cases.items():
        np.savez(f"{folder}.inputs.npz", allow_pickle=False, **inputs)
    in_release(packages, _RUN, *cases)
    outputs = {}
    for folder in cases:
        with np.load(f"{folder}.outputs.npz") as saved:
            outputs[folder] = list(saved.values())
    return outputs


def worst_error(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    """Infinite for a refusal, a NaN or a wrong integer."""
    if not actual or [y.shape for y in expected] != [y.shape for y in actual]:
        return math.inf
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(a)
        if a.dtype.kind == "f"
        else math.inf
        if (a != b).any()
        else 0
        for a, b in zip(expected, actual, strict=True)
    ]
    return float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max())


def _usable(kernels: list[Any], opset: int) -> Iterator[tuple[str, str]]:
    for name, (first, last), constraints in kernels:
        if not onnx.defs.has(name, opset):
            continue
        schema = onnx.defs.get_schema(name, opset)
        fits = first == schema.since_version or first < schema.since_version <= last < _OPEN_ENDED
        if fits:
            yield name, ""
            for each in schema.type_constraints:  # one that the kernel does not name takes any type
                types = constraints.get(each.type_param_str, each.allowed_type_strs)
                yield from ((name, f"{each.type_param_str}={x}") for x in _TYPES if f"tensor({x})" in types)


def _needs_kernel(name: str, opset: int, has_one: bool) -> bool:
    """An operator that ONNX defines as a function runs without any kernel."""
    schema: Any = onnx.defs.get_schema(name, opset)
    return has_one or not (schema.has_function or schema.has_context_dependent_function)


def write_kernels(cache: Path) -> None:
    registries = {
        parsed(release): json.loads(in_release(installed(release, cache), _LIST)) for release in RELEASES
    }
    table: dict[int, dict[str, dict[str, str]]] = {}
    for opset, oldest in needs.OPSETS.items():
        since: dict[tuple[str, str], Any] = {}
        for version in (version for version in registries if version >= oldest):
            since = dict.fromkeys(_usable(registries[version], opset), version) | since
        for (name, types), version in sorted(since.items()):
            if version > (since[name, ""] if types else oldest) and _needs_kernel(
                name, opset, since[name, ""] == oldest
            ):
                table.setdefault(opset, {}).setdefault(name, {})[types] = spelled(version)
    lines = (
        ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in ops.items()) for ops in table.values()
    )
    text = ",\n".join(f'"{opset}": {{\n{body}\n}}' for opset, body in zip(table, lines, strict=True))
    Path(needs.__file__).with_name("kernels.json").write_text(f"{{\n{text}\n}}\n", "utf-8")


def _models() -> dict[str, tuple[nn.Module, torch.Tensor]]:
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Hardswish()
    layer = nn.TransformerEncoderLayer(128, 4, 256, activation="gelu", batch_first=True)
    encoder = nn.Sequential(nn.Embedding(500, 128), nn.TransformerEncoder(layer, 2))
    return {
        "cnn": (
            nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
            torch.randn(72, 3, 32, 32),
        ),
        "lstm": (nn.LSTM(64, 128, batch_first=True), torch.randn(72, 20, 64)),
        "transformer": (encoder, torch.randint(500, (72, 32))),
    }


def check(cache: Path, work: Path) -> bool:
    """Timing is skipped, so that each model takes the newest operators that it may."""
    needed, cases = {}, {}
    for name, (model, x) in _models().items():
        for oldest in ("1.18", None):
            folder = work / f"{name}, {oldest or 'default'}"
            result = nnexport.optimize(
                model.eval(),
                x[8:],
                folder,
                min_runtime=oldest,
                skip=["weigh_costs", "tune_speed"],
                no_cache=True,
            )
            cases[folder] = {result.report.inputs[0].name: x[:8].numpy()}
            assert result.report.needs and result.report.ok, result.report.problems
            needed[folder] = result.report.needs.onnxruntime
    print(
        "| Release |",
        " | ".join(f"{folder.name} (needs {version})" for folder, version in needed.items()),
        "|",
    )
    right, newest = True, outputs_in(None, cases)
    for release in RELEASES:
        outputs = outputs_in(installed(release, cache), cases)
        errors = [worst_error(newest[folder], outputs[folder]) for folder in cases]
        expected = [parsed(release) >= parsed(version) for version in needed.values()]
        right &= [error < _TOLERANCE for error in errors] == expected
        print(f"| {release} |", " | ".join("refused" if np.isinf(x) else f"{x:.1e}" for x in errors), "|")
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description="Run results on old releases of ONNX Runtime.")
    parser.add_argument("--kernels", action="store_true", help="rewrite the table of kernels instead")
    parser.add_argument("--cache", type=Path, default=CACHE)
    options = parser.parse_args()
    if options.kernels:
        write_kernels(options.cache.resolve())
        return
    with tempfile.TemporaryDirectory() as work:
        if not check(options.cache.resolve(), Path(work)):
            sys.exit("A release that `needs` allows does not run its file, or an older one does.")


if __name__ == "__main__":
    main()
