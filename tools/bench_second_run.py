"""The first run of `nnexport optimize` against a second one, each from start to exit.

    python -m tools.bench_second_run
    python -m tools.bench_second_run distilbert --then='--keep-float classifier' --then='--task embed'

The first run has an empty cache of its own, and each later one finds only what the first left there. The
exit status is 1 if one of them takes over half as long. `resnet50` gets the whole folder of 500 pictures, and
`resnet50-128` the 128 of tools.bench, which leave the first run less to calibrate on.
"""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnexport.results.machine import describe_machine
from tools import measure
from tools.workloads import DATA, SMOLLM2, WORKLOADS, given_text

_ANOTHER_BUDGET = "--max-drift 0.15 --max-kl 0.03"
_MOST_SHARE = 0.5
_USUAL = ("resnet50", "distilbert", "smollm2")
_WORKLOADS = {"resnet50-128": "resnet50", "distilbert": "distilbert"}
_DECODERS = {"smollm2": SMOLLM2, "distilgpt2": WORKLOADS["distilgpt2"].hub}


def arguments(name: str, data: Path, folder: Path) -> list[str]:
    """What names the model and its samples. Those are written into `folder`, unless `data` has them."""
    if name in _DECODERS:
        (file := folder / "given.txt").write_text(given_text(data), "utf-8")
        return [_DECODERS[name], "--generate", "--data", str(file)]
    if name in _WORKLOADS:
        workload, file = WORKLOADS[_WORKLOADS[name]], folder / "given.npz"
        measure.isolated(workload.write_given, file, data)
        return workload.arguments(file)
    return [WORKLOADS[name].hub, "--data", str(data / "images")]


def runs(name: str, options: argparse.Namespace, folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The flags and the cost of the first run, and then of each later one."""
    command = [sys.executable, "-m", "nnexport", "optimize", *arguments(name, options.data, folder)]
    command += ["--threads", str(options.threads)]
    for number, flags in enumerate(["", *(options.then or [_ANOTHER_BUDGET])]):
        cache, log = folder / f"cache{number}", folder / f"run{number}.log"
        if number:
            shutil.copytree(folder / "cache0", cache)
        os.environ["XDG_CACHE_HOME"] = str(cache)
        cost = measure.run([*command, *shlex.split(flags), "-o", str(folder / f"result{number}")], log)
        if cost["status"]:
            raise SystemExit(f"{name} failed:\n{log.read_text()}")
        yield flags, cost | {"cache_bytes": sum(x.stat().st_size for x in cache.glob("nnexport/*"))}


def main() -> int:
    names = [*dict.fromkeys([*_USUAL, *_WORKLOADS, *_DECODERS])]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=_USUAL, help=f"of {', '.join(names)}; default: the first three")
    add("--then", action="append", metavar="FLAGS", help=f"of a later run; default: {_ANOTHER_BUDGET}")
    add("--threads", type=int, default=2)
    add("--data", type=Path, default=DATA, help="the folder of real inputs")
    add("--keep", type=Path, help="a new folder, in which the results, logs and caches stay")
    options = parser.parse_args()
    if unknown := set(options.models) - set(names):
        parser.error(f"there is no model {min(unknown)!r}. Choose from: {', '.join(names)}")
    if not options.data.is_dir():
        parser.error(f"{options.data} is not a folder. Name the folder of real inputs with --data.")
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(usual / "huggingface"))  # or each run would download the model

    print(f"{describe_machine().cpu}; threads: {options.threads}.\n")
    print(
        "| Model | Run | Wall time | Of the first | CPU time | Peak memory | Cache |\n|---|---|" + "---:|" * 5
    )
    shares: list[float] = []
    for name in options.models:
        with tempfile.TemporaryDirectory() as temporary:
            (folder := Path(options.keep or temporary, name).resolve()).mkdir(parents=True)
            first = None
            for flags, cost in runs(name, options, folder):
                seconds = cost["wall_seconds"]
                shares += [seconds / first] if first else []
                cells = [name, f"`{flags}`" if flags else "again" if first else "first", f"{seconds:.0f} s"]
                cells += [f"{shares[-1]:.0%}" if first else "", f"{cost['cpu_seconds']:.0f} s"]
                cells += [f"{cost[key] / 1e9:.2f} GB" for key in ("peak_bytes", "cache_bytes")]
                print(f"| {' | '.join(cells)} |", flush=True)
                first = first or seconds
    return int(max(shares) > _MOST_SHARE)


if __name__ == "__main__":
    sys.exit(main())
