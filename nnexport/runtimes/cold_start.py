"""Peak memory and the time to the first answer, from a fresh process that runs this file as its program."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnexport.errors import InputError, first_line
from nnexport.runtimes.entrants import open_entrant
from nnexport.tensors import Batch

_FURTHER_CALLS = 2  # ONNX Runtime allocates its planned memory in the second call


class ColdStart(NamedTuple):
    first_answer_ms: float  # from before Python starts
    peak_memory_bytes: int | None  # resident; None where the system does not tell


def cold_start(path: Path, batch: Batch, *, threads: int, provider: str | None) -> ColdStart:
    try:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(inputs := Path(folder, "inputs.npz"), *batch.values())
            job = json.dumps([str(path), str(inputs), list(batch), threads, provider])
            # It imports what this process does, and nothing else from the working directory.
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            start = time.perf_counter()
            child = subprocess.run(
                [sys.executable, "-P", "-m", __name__, job], env=environment, capture_output=True, check=False
            )
    except OSError as error:
        raise InputError(f"A fresh process could not start: {first_line(error)}") from error
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"A fresh process failed: {last_words or f'status {child.returncode}'}")
    answered, peak = json.loads(child.stdout.splitlines()[-1])
    return ColdStart(1000 * (answered - start), peak)  # that clock is the same in all processes


def _serve(path: str, inputs: str, names: list[str], threads: int, provider: str | None) -> None:
    with np.load(inputs) as arrays:
        batch = dict(zip(names, arrays.values(), strict=True))
    entrant = open_entrant(Path(path), threads=threads, provider=provider)
    entrant.answer(batch)
    answered, call = time.perf_counter(), entrant.timed(batch)
    for _ in range(_FURTHER_CALLS):
        call()
    print("\n" + json.dumps([answered, _peak_memory()]))


def _peak_memory() -> int | None:
    """On Linux, `getrusage` would count the memory of the process that started this one."""
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return 1024 * int(found[1])
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
