"""`nnexport.load`: run a result folder without torch, with a clear message for a wrong input."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.errors import DriftWarning, InputError, first_line
from nnexport.loading.raw.saved import USUAL_FILES, SavedFiles
from nnexport.paths import checked_path, file_version
from nnexport.progress import FallbackWarning, ShownWarning
from nnexport.results.folder import (
    ENCODER_FILE,
    MODEL_FILE,
    PROGRAM_FILE,
    REPORT_FILE,
    RUNTIME_FILES,
    read_report,
    small_files,
)
from nnexport.results.records import Generation, Report
from nnexport.runtimes.checks import Runtime, run_checked
from nnexport.runtimes.contract import Guarded
from nnexport.runtimes.decoder import TOKENS, Decoder
from nnexport.runtimes.decoding.generator import Generator
from nnexport.runtimes.engines import engine_obstacle, open_engine, provider_options
from nnexport.runtimes.onnxruntime import VERSION, OrtRunner
from nnexport.runtimes.openvino import open_file, openvino_obstacle
from nnexport.runtimes.predicting import Predictor
from nnexport.runtimes.ranges import outside_range, unexpected_nan
from nnexport.runtimes.versions import parsed, spelled
from nnexport.tensors import Batch

# For each target that has a runtime of its own: why that cannot run here, and how to open it.
_OPENERS: dict[str, tuple[Callable[[], str | None], Callable[..., Runtime] | None]] = {
    "openvino": (openvino_obstacle, lambda folder, _, threads: open_file(folder / MODEL_FILE, threads)),
    "tensorrt": (engine_obstacle, lambda folder, gpu, _: open_engine(folder, gpu)),
    "torch-tensorrt": (lambda: f"{PROGRAM_FILE} needs torch_tensorrt.load", None),
}
_ATTEMPTS = 3  # to read a folder that is being replaced


class Session:
    """A loaded result. Call it with arrays, by name or in order; it returns the outputs by name.

    It holds all that it needs of `folder`, and never reads it again.
    """

    def __init__(self, runner: Runtime, report: Report, folder: Path) -> None:
        self.inputs = runner.inputs
        self.outputs = runner.outputs
        self.report = report
        self.files = SavedFiles(folder, small_files(report))
        self._runner = runner
        self._names = [spec.name for spec in self.inputs]
        self._unwarned = {entry.name: entry for entry in report.inputs if entry.largest is not None}

    def __call__(self, /, *positional: Any, **named: Any) -> Batch:
        values = self._bind(positional, named)
        outputs = run_checked(self._runner, values)
        for name, entry in list(self._unwarned.items()):
            x = np.asarray(values.get(name, ()))
            if warning := outside_range(entry, x) or unexpected_nan(entry, x):
                self._unwarned.pop(name, None)
                warnings.warn(warning, ShownWarning, stacklevel=2)
        return outputs

    def predict(
        self, items: Iterable[Any], *, preprocess: Any = None, **options: Any
    ) -> list[dict[str, Any]]:
        """For each text, pair, picture, recording or row, in order: its outputs by name.

        The result's task adds its answer, such as a `label` and a `score`. `task=` names your own function
        again, or a task for a result that has none. A result of `--generate` gives `text`; it takes the
        `options` of `generate`, and with `chat=True` it answers each text as a user's message.
        """
        return self.predictor.predict(items, preprocess, options)

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self, self.files, self._generator if self.report.generation else None)

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        messages: Sequence[Any] | None = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
        on_text: Callable[[str], object] | None = None,
        **named: Any,
    ) -> Any:
        """The text that continues `prompt` or answers `messages`; for inputs by name, the new ids as int64.

        It follows the model's `generation_config.json`, and `named` may hold any setting of that file. It is
        greedy without a `temperature`. A row ends with a token in `stop`, by default the model's own.
        `on_text` is given each piece of one prompt's text as it comes.
        """
        usual = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        given = {name: x for name, x in (usual | {"seed": seed, "stop": stop}).items() if x is not None}
        return self._generator.generate(prompt, messages, on_text, named | given)

    @cached_property
    def _generator(self) -> Generator:
        if not isinstance(self._runner, Decoder):
            raise InputError(
                f"{self.files.folder} has no cache. Run `nnexport optimize` again, with --generate."
            )
        return Generator(self._runner, self.files)

    def __repr__(self) -> str:
        return f"<nnexport session: {self._signature()} -> {', '.join(spec.name for spec in self.outputs)}>"

    def _signature(self) -> str:
        return " ".join(map(str, self.inputs))

    def _bind(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        values = dict(zip(self._names, positional, strict=False))
        if len(positional) > len(self._names):
            mistake = f"{len(positional)} arrays are too many"
        elif any(isinstance(value, dict) for value in positional):
            mistake = "Unpack a dict of arrays, as in session(**arrays)"
        elif unknown := [name for name in named if name not in self._names]:
            mistake = f"There is no input {unknown[0]!r}"
        elif twice := [name for name in named if name in values]:
            mistake = f"Input {twice[0]!r} was given twice"
        elif missing := [name for name in self._names if name not in values and name not in named]:
            mistake = f"Input {missing[0]!r} is missing"
        else:
            return values | named
        raise InputError(f"{mistake}. The model takes {self._signature()}.")


def load(folder: str | Path, *, threads: int | None = None, provider: str | None = None) -> Session:
    """Open a folder that `nnexport optimize` wrote.

    `threads` defaults to the cores that this process may use. `provider` is "cpu", "cuda" or "tensorrt";
    without one, a TensorRT result runs its engine, and warns if it has to run on the CPU instead.
    A result that failed its checks loads with a `DriftWarning`.
    """
    session = open_result(folder, threads=threads, provider=provider)
    if not session.report.ok:
        problem = " ".join(session.report.problems[:1])
        warnings.warn(f"{folder} failed its checks. {problem}", DriftWarning, stacklevel=2)
    return session


def open_result(folder: str | Path, *, threads: int | None, provider: str | None) -> Session:
    """For a caller that makes a verdict of its own. If the folder changes meanwhile, it is read again."""
    path = checked_path("the result folder", folder)
    files = [path / name for name in (REPORT_FILE, *RUNTIME_FILES, *USUAL_FILES)]
    for _ in range(_ATTEMPTS):
        before = list(map(file_version, files))
        try:
            report = read_report(folder)
            session = Session(open_runner(folder, report, threads=threads, provider=provider), report, path)
        except Exception:
            if before == list(map(file_version, files)):
                raise
        else:
            if before == list(map(file_version, files)):
                return session
            del session  # so that two models are never in memory
    raise InputError(f"{folder} kept changing while it was being read. Load it when nothing writes to it.")


def refuse_decoder(folder: str | Path, report: Report) -> None:
    """For commands that run whole batches, whose padding and timings would mean something else here."""
    if report.generation:
        raise InputError(
            f"{folder} was made with --generate. Use `nnexport generate`, or `run` with -o OUT.csv or "
            "OUT.jsonl. Its report has its speed."
        )


def open_runner(folder: str | Path, report: Report, *, threads: int | None, provider: str | None) -> Runtime:
    """The one place that chooses a runtime. Every target's folder holds an ONNX file."""
    file = Path(folder, MODEL_FILE)
    remedy = "Copy the whole result folder, or run `nnexport optimize` again."
    if not file.is_file():
        raise InputError(f"{file} is missing. {remedy}")
    if provider is None and report.settings.target in _OPENERS:
        find_obstacle, opener = _OPENERS[report.settings.target]
        if not (obstacle := find_obstacle()) and opener:
            return opener(Path(folder), report.gpu, threads)
        warnings.warn(
            f"{file} runs in ONNX Runtime on the CPU, because {obstacle}.", FallbackWarning, stacklevel=4
        )
    if report.generation and provider not in (None, "cpu"):
        raise InputError("A result that generates runs on the CPU alone. Leave out --provider.")
    try:
        if report.generation:
            return open_decoder(Path(folder), report.generation, threads=threads, alone=True)
        options = provider_options(provider, file, [entry.spec for entry in report.inputs], report.gpu)
        runner: Runtime = OrtRunner(
            file, threads=threads, provider=provider or "cpu", alone=True, options=options
        )
        if provider not in (None, "cpu"):  # a GPU's kernels do not fail on an index
            runner = Guarded(runner, file, threads=threads, checks_indices=False)
    except InputError:
        raise
    except Exception as error:
        made_with = report.machine.versions.get("onnxruntime")
        if report.needs and parsed(report.needs.onnxruntime) > VERSION:
            raise InputError(
                f"{file} needs ONNX Runtime {report.needs.onnxruntime} or later, and this is "
                f"{spelled(VERSION)}. Upgrade it, or optimize again with --min-runtime {spelled(VERSION)}."
            ) from error
        version = f" It was made with ONNX Runtime {made_with}." if made_with else ""
        raise InputError(f"Cannot load {file}: {first_line(error).rstrip('.')}. {remedy}{version}") from error
    if provider in ("cuda", "tensorrt") and report.gpu is None:
        warnings.warn(
            f"{file} was made for a CPU. Its integer and fused kernels stay there, node by node, so it may "
            f"be slower with the {provider} provider than without. Optimize it with --target tensorrt.",
            FallbackWarning,
            stacklevel=4,
        )
    return runner


def open_decoder(
    folder: Path, generation: Generation, *, threads: int | None, alone: bool = False
) -> Decoder:
    encoder = None if generation.tokens == TOKENS else OrtRunner(folder / ENCODER_FILE, threads=threads)
    return Decoder(OrtRunner(folder / MODEL_FILE, threads=threads, alone=alone), generation, encoder)
