"""nnexport against PyTorch, the stock export, ONNX Runtime's quantizer, OpenVINO and NNCF, on real workloads.

    python -m tools.bench resnet18 distilbert
    python -m tools.bench distilbert --only 'ort-dynamic*,nnexport' --rebuild --flags='--skip prune_rows'
    python -m tools.bench minilm --only '*openvino*'
    python -m tools.bench resnet50-own --only 'nnexport,nnexport-task,ort-*'
    python -m tools.bench minilm --only nnexport --against 'earlier/{workload}/nnexport'

A workload whose name ends in -own is a user's own module with few samples; `nnexport-task` is told its task.
Files and their accuracy are kept in the work folder, so a second run only times them. It needs the `bench`
extra, a C++ compiler for torch.compile, and Linux or macOS.
"""

import argparse
import fcntl
import json
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from nnexport.results.machine import describe_machine
from tools import bench_tables, measure, peers
from tools.bench_tables import AGAINST, OURS, WITH_TASK
from tools.measure import COMPILED, EAGER, isolated
from tools.peers import STOCK
from tools.workloads import DATA, WORKLOADS, Workload


def cached(file: Path, compute: Callable[[], dict], fresh: Callable[[dict], bool] = lambda _: True) -> dict:
    """The JSON in `file`, computed if it is absent or not `fresh`. Two runs may share a work folder."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not file.exists() or not fresh(json.loads(file.read_text())):
            file.unlink(missing_ok=True)  # an interrupted `compute` must not leave the old figures
            print(f"Working on {file.with_suffix('')}", file=sys.stderr, flush=True)
            file.write_text(json.dumps(compute(), indent=1))
        return json.loads(file.read_text())


class Bench:
    """One workload's part of the work folder."""

    def __init__(self, workload: Workload, options: argparse.Namespace) -> None:
        self.workload, self.options = workload, options
        self.folder: Path = options.work / workload.name
        self.unseen = self.folder / f"unseen-{options.unseen or 'default'}"

    def run(self) -> bench_tables.Result:
        options, names = self.options, _chosen(self.workload, self.options.only)
        self.unseen.mkdir(parents=True, exist_ok=True)
        source = (self.workload, options.data, options.unseen, options.threads, self.unseen)
        reference = cached(self.unseen / "pytorch.json", lambda: isolated(measure.write_reference, *source))
        names += [AGAINST] * bool(options.against)
        modes = [name for name in names if name in (EAGER, COMPILED) and options.seconds]
        recipes = {mode: {"task": reference["task"]} for mode in modes}
        recipes |= {name: self.evaluated(name) for name in names if name not in (EAGER, COMPILED)}
        files = {name: self.file(name) for name, found in recipes.items() if "bytes" in found}
        sizes = [self.workload.served] if self.workload.served else sorted({1, options.batch})
        timing = (self.unseen, sizes, options.threads, options.seconds)
        rounds = isolated(measure.latency, self.workload, files, modes, *timing) if options.seconds else {}
        result = {"reference": reference, "recipes": recipes, "rounds": rounds}
        return result | bench_tables.peers(result)

    def file(self, recipe: str) -> Path:
        if recipe == AGAINST:
            return Path(self.options.against.format(workload=self.workload.name), "model.onnx")
        recipe = self.maker(recipe)
        names = {peers.CTranslate2.name: "model.bin", peers.OPENVINO_NNCF: "model.xml"}
        return self.folder / recipe / names.get(recipe, "model.onnx")

    def maker(self, recipe: str) -> str:
        """The recipe whose file this one runs."""
        how = peers.in_openvino(self.workload).get(recipe)
        return how.recipe if how else recipe

    def evaluated(self, recipe: str) -> dict[str, Any]:
        file = self.file(recipe)
        built = {"bytes": _size(file)} if recipe == AGAINST else self.built(self.maker(recipe))
        if "bytes" not in built:
            return built
        job, version = (self.workload, recipe, file, self.unseen, self.options.threads), _version(file)
        return built | cached(
            self.unseen / f"{recipe}.json",
            lambda: isolated(measure.fidelity, *job) | {"of": version},
            lambda old: old.get("of") == version,
        )

    def built(self, recipe: str) -> dict[str, Any]:
        command, rebuild = self.command(recipe), recipe in OURS and self.options.rebuild
        built = cached(
            self.folder / f"{recipe}.json",
            lambda: self.build(recipe, command),
            lambda old: "bytes" in old and old["command"] == command[1:] and not rebuild,
        )
        if "bytes" not in built:
            message = f"{recipe} wrote no model: see {self.folder / recipe}.log"
            if recipe == STOCK:
                raise SystemExit(message)
            print(message, file=sys.stderr)
        return built

    def command(self, recipe: str) -> list[str]:
        options = self.options
        if recipe in OURS:
            arguments: list = ["nnexport", "optimize", *self.workload.arguments(self.given(options.times))]
            arguments += ["-o", self.file(recipe).parent, "--threads", options.threads, "--no-cache"]
            arguments += ["--task", self.workload.task] * (recipe == WITH_TASK)
            arguments += ["--target", OURS[recipe], *shlex.split(options.flags)]
        else:
            arguments = ["tools.peers", self.workload.name, recipe, "--given", self.given(1)]
            arguments += ["--stock", self.file(STOCK), "-o", self.file(recipe)]
        return [sys.executable, "-m", *map(str, arguments)]

    def given(self, times: int) -> Path:
        file = self.folder / ("given.npz" if times == 1 else f"given-x{times}.npz")
        job = (file, self.options.data, times)
        cached(file.with_suffix(".json"), lambda: isolated(self.workload.write_given, *job) or {})
        return file

    def build(self, recipe: str, command: list[str]) -> dict[str, Any]:
        out = self.file(recipe).parent
        shutil.rmtree(out, ignore_errors=True)
        if recipe not in OURS:
            out.mkdir()
        built = {"command": command[1:], **measure.run(command, self.folder / f"{recipe}.log")}
        over_budget = recipe in OURS and built["status"] == 1
        if self.file(recipe).exists() and (built["status"] == 0 or over_budget):
            built["bytes"] = _size(self.file(recipe))
            if recipe in OURS:
                built["claims"] = _claims(json.loads((out / "report.json").read_text()))
        return built


def _size(file: Path) -> int:
    """With the weights that lie beside it."""
    return sum(part.stat().st_size for part in file.parent.glob(f"{file.stem}.*"))


def _version(file: Path) -> str:
    return f"{file} {file.stat().st_mtime_ns}"


def _claims(report: dict[str, Any]) -> dict[str, float | None]:
    output, speed, size = report["outputs"][0], report["speed"], report["size"]
    return {
        "kl": output["kl"],
        "error": output["error"],
        "speedup": speed and speed["speedup"],
        "smaller": size and size["fp32_bytes"] / size["result_bytes"],
    }


def _chosen(workload: Workload, patterns: list[str]) -> list[str]:
    """The stock export always takes part: it is the baseline, and the quantizers' input."""
    ours = (name for name in OURS if name != WITH_TASK or workload.task)
    names = dict.fromkeys([EAGER, COMPILED, *peers.recipes(workload), *peers.in_openvino(workload), *ours])
    return [name for name in names if name == STOCK or any(fnmatch(name, pattern) for pattern in patterns)]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("workloads", nargs="+", choices=WORKLOADS)
    add("--only", type=lambda text: text.split(","), default=["*"], help="recipes, as GLOB,GLOB")
    add("--against", metavar="FOLDER", help="also time this result folder; {workload} stands for the name")
    add("--unseen", type=int, metavar="N", help="judge fidelity on this many samples")
    add("--rebuild", action="store_true", help="run nnexport again, even with the same flags")
    add("--flags", default="", help="more arguments for nnexport, as --flags='--precision fp32'")
    add("--times", type=int, default=1, help="give nnexport this many times the usual samples")
    add("--threads", type=int, default=2)
    add("--batch", type=int, default=8, help="the larger batch size")
    add("--seconds", type=float, default=20, help="of timing for each batch size; 0 for no timing")
    add("--data", type=Path, default=DATA, help="the folder of real inputs")
    add("--work", type=Path, default=Path(tempfile.gettempdir(), "bench"), help="where built files are kept")
    add("--json", type=Path, help="default: results.json in the work folder")
    options = parser.parse_args()
    options.work = options.work.resolve()
    known = dict.fromkeys(name for key in options.workloads for name in _chosen(WORKLOADS[key], ["*"]))
    for pattern in options.only:
        if not any(fnmatch(name, pattern) for name in known):
            parser.error(f"no recipe matches {pattern!r}. Choose from: {', '.join(known)}")
    if not options.data.is_dir():
        parser.error(f"{options.data} is not a folder. Name the folder of real inputs with --data.")
    for name in options.workloads if options.against else ():
        if not (file := Bench(WORKLOADS[name], options).file(AGAINST)).is_file():
            parser.error(f"{file} is missing. --against takes a folder that nnexport wrote.")
    return options


def main() -> None:
    options, machine = _parse(), describe_machine()
    vnni, amx = ("with" if found else "without" for found in (machine.vnni, machine.amx))
    print(f"{machine.cpu}, {vnni} VNNI, {amx} AMX; threads: {options.threads}.")
    print(bench_tables.PEER_RULE)
    print("The build figures of ONNX Runtime and NNCF leave out the stock export, which they start from.\n")
    results: dict[str, bench_tables.Result] = {}
    for name in options.workloads:
        results[name] = Bench(WORKLOADS[name], options).run()
        print(bench_tables.markdown(name, results[name]), flush=True)
        record = {"machine": machine.model_dump(), "threads": options.threads, "workloads": results}
        (options.json or options.work / "results.json").write_text(json.dumps(record, indent=1))
    if any(found.get("status") for result in results.values() for found in result["recipes"].values()):
        raise SystemExit("A recipe failed; its log is in the work folder.")


if __name__ == "__main__":
    main()
