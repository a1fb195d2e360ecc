"""`nnexport.load`: run a result folder without torch, with a clear message for a wrong input."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from nnexport.errors import DriftWarning, InputError, first_line
from nnexport.progress import FallbackWarning, ShownWarning
from nnexport.results.folder import ENCODER_FILE, MODEL_FILE, PROGRAM_FILE, read_report
from nnexport.results.records import Generation, Report
from nnexport.runtimes.decoder import TOKENS, Decoder
from nnexport.runtimes.engines import engine_obstacle, open_engine, provider_options
from nnexport.runtimes.generating import Sampling, TextPrompts, checked_stops, new_tokens, split_inputs
from nnexport.runtimes.onnxruntime import VERSION, OrtRunner
from nnexport.runtimes.openvino import open_file, openvino_obstacle
from nnexport.runtimes.predicting import Predictor
from nnexport.runtimes.ranges import outside_range
from nnexport.runtimes.refusals import refused_conditions
from nnexport.runtimes.versions import parsed, spelled
from nnexport.tensors import Batch, TensorSpec


class Runtime(Protocol):
    """A runtime with a model loaded. It need not check its inputs."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    def __call__(self, batch: Batch) -> Batch: ...


# For each target that has a runtime of its own: why that cannot run here, and how to open it.
_OPENERS: dict[str, tuple[Callable[[], str | None], Callable[..., Runtime] | None]] = {
    "openvino": (openvino_obstacle, lambda folder, _, threads: open_file(folder / MODEL_FILE, threads)),
    "tensorrt": (engine_obstacle, lambda folder, gpu, _: open_engine(folder, gpu)),
    "torch-tensorrt": (lambda: f"{PROGRAM_FILE} needs torch_tensorrt.load", None),
}


class Session:
    """A loaded result. Call it with arrays, by name or in order; it returns the outputs by name."""

    def __init__(self, runner: Runtime, report: Report, folder: Path = Path()) -> None:
        self.inputs = runner.inputs
        self.outputs = runner.outputs
        self.report = report
        self._runner, self._folder = runner, folder
        self._names = [spec.name for spec in self.inputs]
        self._unwarned = {entry.name: entry for entry in report.inputs if entry.largest is not None}

    def __call__(self, /, *positional: Any, **named: Any) -> Batch:
        values = self._bind(positional, named)
        outputs = run_checked(self._runner, values)
        for name, entry in list(self._unwarned.items()):
            if warning := outside_range(entry, np.asarray(values.get(name, ()))):
                self._unwarned.pop(name, None)
                warnings.warn(warning, ShownWarning, stacklevel=2)
        return outputs

    def predict(
        self, items: Iterable[Any], *, preprocess: Any = None, max_new_tokens: int | None = None
    ) -> list[dict[str, Any]]:
        """For each text, pair, picture, recording or row, in order: its outputs by name.

        A classifier adds `label` and `score`. A result of `--generate` gives `text`.
        """
        return self.predictor.predict(items, preprocess, max_new_tokens)

    @cached_property
    def predictor(self) -> Predictor:
        encoder_inputs = self._runner.others if isinstance(self._runner, Decoder) else None
        return Predictor(self, self._folder, encoder_inputs)

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
        on_text: Callable[[str], object] | None = None,
        **inputs: Any,
    ) -> Any:
        """The text that continues `prompt`; or for inputs given by name, the new ids as int64 (batch, new).

        It is greedy without a `temperature`. A row ends with a token in `stop`, by default the model's own.
        `on_text` is given each piece of one prompt's text as it comes.
        """
        if not isinstance(self._runner, Decoder):
            raise InputError(f"{self._folder} has no cache. Run `nnexport optimize` again, with --generate.")
        sampling = Sampling(temperature, top_k, top_p, seed)
        decoder, text = self._runner, None if prompt is None else TextPrompts(self._folder, prompt, on_text)
        rows, others = split_inputs(decoder, text.inputs(decoder, inputs) if text else inputs)
        batch = _checked_batch(others, decoder.others)
        stops = checked_stops(decoder.generation.stop if stop is None else stop)

        def steps() -> Iterator[np.ndarray]:
            with _failures_explained(batch):
                yield from new_tokens(decoder, rows, batch, max_new_tokens, stops, sampling)

        if text:
            return text.answers(steps(), stops)
        return np.array(list(steps()), np.int64).reshape(-1, len(rows)).T.copy()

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


def run_checked(runner: Runtime, values: dict[str, Any]) -> Batch:
    """The outputs, or an `InputError` that says what is wrong with the inputs."""
    batch = _checked_batch(values, runner.inputs)
    with _failures_explained(batch):
        return runner(batch)


def _checked_batch(values: dict[str, Any], specs: list[TensorSpec]) -> Batch:
    batch = {spec.name: _as_array(values[spec.name], spec) for spec in specs}
    _check_shapes(batch, specs)
    return batch


@contextmanager
def _failures_explained(batch: Batch) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the runtimes' exceptions share no other base
        shapes = ", ".join(f"{name} {array.shape}" for name, array in batch.items())
        if conditions := refused_conditions(error):
            raise InputError(
                f"The model was captured only for {conditions}, and got {shapes}. Its code takes another "
                "path there: run `nnexport optimize` on samples of such sizes."
            ) from error
        message = f"The model failed on {shapes or 'the prompt'}: {first_line(error, 500)}"
        if "out of data bounds" in str(error):
            message += " An id or a position lies outside its table: check the tokenizer and the length."
        raise InputError(message) from error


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
    """For a caller that makes a verdict of its own."""
    report = read_report(folder)
    return Session(
        open_runner(folder, report, threads=threads, provider=provider), report, Path(folder).absolute()
    )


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
        runner = OrtRunner(file, threads=threads, provider=provider or "cpu", alone=True, options=options)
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


def _as_array(value: Any, spec: TensorSpec) -> np.ndarray:
    """Python's numbers and lists have no width of their own and take the input's. An array must match."""
    try:
        array = np.asarray(value)
        if type(value) in (list, tuple, bool, int, float) and _holds(spec.dtype, array.dtype):
            array = np.asarray(value, dtype=spec.dtype)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InputError(
            f"Input {spec.name!r} cannot be read as {spec.dtype}: {first_line(error)}"
        ) from error
    if array.dtype == spec.dtype:
        return array
    if array.dtype.name == spec.dtype:  # the other byte order, which the runtime would misread
        return array.astype(spec.dtype)
    if array.dtype.kind not in "biuf":
        raise InputError(f"Input {spec.name!r} must be an array of {spec.dtype}, not {_kind(value, array)}.")
    raise InputError(
        f"Input {spec.name!r} must be {spec.dtype}, not {array.dtype}. "
        f"If the values are right, convert them with .astype({spec.dtype!r})."
    )


def _holds(wanted: str, given: np.dtype) -> bool:
    both_integers = given.kind in "iu" and np.dtype(wanted).kind in "iu"
    return both_integers or np.can_cast(given, wanted, "same_kind")


def _kind(value: Any, array: np.ndarray) -> str:
    return f"an array of {array.dtype}" if value is array else f"a {type(value).__name__}"


def _check_shapes(batch: Batch, specs: list[TensorSpec]) -> None:
    first_seen: dict[str, tuple[int, str]] = {}  # a dynamic axis -> its size, and the input that set it
    for spec in specs:
        shape = batch[spec.name].shape
        if not _fits(shape, spec.shape):
            wanted = ", ".join(map(str, spec.shape))
            hint = " Add the batch axis with array[None]." if _fits((1, *shape), spec.shape) else ""
            raise InputError(f"Input {spec.name!r} must have shape ({wanted}), not {shape}.{hint}")
        for axis, size in zip(spec.shape, shape, strict=True):
            if isinstance(axis, str):
                earlier, source = first_seen.setdefault(axis, (size, spec.name))
                if earlier != size:
                    raise InputError(
                        f"Axis {axis!r} is {earlier} in input {source!r} but {size} in input {spec.name!r}. "
                        "They must be equal."
                    )


def _fits(shape: tuple[int, ...], declared: tuple[int | str, ...]) -> bool:
    return len(shape) == len(declared) and all(
        isinstance(axis, str) or axis == size for axis, size in zip(declared, shape, strict=True)
    )
