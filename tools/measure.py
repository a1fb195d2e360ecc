"""Cost, fidelity and speed, measured from outside: nothing here uses nnexport's own drift code."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.results.folder import REPORT_FILE, read_report
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.openvino import OpenVinoRunner
from nnexport.runtimes.timing import interleaved
from tools.peers import CTranslate2, in_openvino
from tools.tasks import log_softmax
from tools.workloads import Batch, Workload, batches

EAGER, COMPILED = "eager", "compile"
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def run(command: Sequence[str], log: Path) -> dict[str, Any]:
    """Exit status, wall and CPU seconds, and peak memory of a command."""
    start = time.perf_counter()
    with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as process:
        _, status, usage = os.wait4(process.pid, 0)
    return {
        "status": os.waitstatus_to_exitcode(status),
        "wall_seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * _RSS_UNIT,
    }


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """Call it in a new process. A child's peak memory starts at its parent's, which must stay small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def write_reference(workload: Workload, data: Path, limit: int | None, threads: int, folder: Path) -> dict:
    """Store the unseen samples and PyTorch's first output for them. Returns its task metric."""
    inputs, labels = workload.unseen(data, limit)
    np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
    np.save(folder / "labels.npy", labels)
    model, metric, stored = _torch_runner(workload.model(), threads), workload.metric(), None
    for index, sample in enumerate(batches(inputs, 1)):
        output = model(sample)
        if stored is None:
            shape = (len(labels), *output.shape[1:])
            stored = np.lib.format.open_memmap(folder / "outputs.npy", "w+", output.dtype, shape)
        stored[index] = output[0]
        metric.add(sample, output, labels[index : index + 1])
    return {"metric": metric.name, "task": metric.value(), "samples": len(labels)}


def _open(workload: Workload, name: str, file: Path, threads: int) -> Callable[[Batch], Batch]:
    if name == CTranslate2.name:
        return CTranslate2(workload, file.parent, threads)
    if how := in_openvino(workload).get(name):
        return how.open(file, threads)
    if (file.parent / REPORT_FILE).exists() and read_report(file.parent).settings.target == "openvino":
        return OpenVinoRunner(file, threads=threads)
    return OrtRunner(file, threads=threads)


def fidelity(
    workload: Workload, name: str, file: Path, reference: Path, threads: int
) -> dict[str, float | None]:
    """The first output against PyTorch's. Samples go one at a time, as dynamic scales depend on the batch."""
    runner, metric = _open(workload, name, file, threads), workload.metric()
    labels, expected = np.load(reference / "labels.npy"), np.load(reference / "outputs.npy", mmap_mode="r")
    squared_error = squared_norm = kl = 0.0
    for index, sample in enumerate(batches(dict(np.load(reference / "inputs.npz")), 1)):
        output, wanted = next(iter(runner(sample).values())), np.array(expected[index : index + 1])
        if output.shape != wanted.shape:
            raise ValueError(f"{file} returns the shape {output.shape}, and PyTorch {wanted.shape}.")
        metric.add(sample, output, labels[index : index + 1])
        squared_error += float(np.square(output - wanted).sum(dtype=np.float64))
        squared_norm += float(np.square(wanted).sum(dtype=np.float64))
        if workload.scores:
            log_p = log_softmax(wanted)
            kl += float((np.exp(log_p) * (log_p - log_softmax(output))).sum(-1, dtype=np.float64).mean())
    return {
        "error": (squared_error / squared_norm) ** 0.5,
        "kl": kl / len(labels) if workload.scores else None,
        "task": metric.value(),
    }


def latency(
    workload: Workload,
    files: Mapping[str, Path],
    torch_modes: Sequence[str],
    reference: Path,
    sizes: Sequence[int],
    threads: int,
    seconds: float,
) -> dict[int, dict[str, list[float]]]:
    """For each batch size and candidate, the seconds per call in each interleaved round."""
    runners: dict[str, Callable] = {
        name: _open(workload, name, file, threads) for name, file in files.items()
    }
    model = workload.model() if torch_modes else None
    runners |= {mode: _torch_runner(model, threads, compiled=mode == COMPILED) for mode in torch_modes}
    inputs, found = dict(np.load(reference / "inputs.npz")), {}
    for size in sizes:
        batch = workload.timed(inputs, size)
        calls = {name: partial(runner, batch) for name, runner in runners.items()}
        found[size] = {name: rounds.tolist() for name, rounds in interleaved(calls, seconds=seconds).items()}
    return found


def _torch_runner(model: Any, threads: int, compiled: bool = False) -> Callable[[Batch], np.ndarray]:
    import torch

    torch.set_num_threads(threads)
    if compiled:  # at its best for inference: weights as constants, and code for each batch size
        model = torch.compile(model, dynamic=False, options={"freezing": True})

    def call(batch: Batch) -> np.ndarray:
        with torch.no_grad():
            result = model(**{name: torch.from_numpy(x) for name, x in batch.items()})
        return (result if isinstance(result, torch.Tensor) else result[0]).numpy()

    return call
