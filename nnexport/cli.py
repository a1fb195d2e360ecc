"""The command line: arguments, printing and exit status.

Each command imports what it needs when it runs, so that `run`, `bench` and `--help` never load torch.
"""

import atexit
import gc
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer
from pydantic import BaseModel
from rich.console import Console
from typer import Argument, Option

from nnexport import formatting
from nnexport.errors import DriftWarning, InputError, first_line
from nnexport.formatting import plain, visible
from nnexport.garbage import few_full_collections
from nnexport.keywords import FROM_PYTHON
from nnexport.paths import checked_path, files_in
from nnexport.progress import ShownWarning, announce, announcing_to, bug_note, print_to_stderr, working
from nnexport.report.comparison import print_comparison
from nnexport.report.terminal import print_benchmark, print_summary
from nnexport.results.records import Precision, Report, TargetName
from nnexport.settings import METRICS, limit
from nnexport.tasks import TASKS
from nnexport.tensors import TensorSpec

_MAX_SECONDS = 24 * 60 * 60

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(metavar: str, text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, metavar=metavar, help=text, **settings)


Model = Annotated[str, Argument(metavar="MODEL", help="A checkpoint, a .pt2 file or a Hugging Face model.")]
Folder = Annotated[Path, Argument(metavar="DIR", help="A folder that `nnexport optimize` wrote.")]
_DATA = _option(
    "PATH",
    "Samples: a folder of pictures or WAV files; text or numbers in .txt, .csv, .tsv or .jsonl; or arrays "
    "in .npz, .npy, .pt or .safetensors.",
)
Preprocess = Annotated[
    str | None, _option("FILE.py:NAME", "Your function from one picture, text or waveform to the inputs.")
]
Fed = Annotated[str | None, _option("A,B", "The columns of a table that are fed to the model.")]
Label = Annotated[str | None, _option("NAME", "The column of a table that holds the labels.")]
Tasks = Annotated[
    list[str] | None,
    _option("[OUTPUT=]NAME", f"What the outputs are for: {', '.join(TASKS)}, or FILE.py:NAME; repeatable."),
]
MaxLoss = Annotated[
    float | None,
    _option(
        "POINTS", "The most that the task's score may fall. Without labels, the answers that may change."
    ),
]
Metric = Annotated[str | None, _option("NAME", f"The task's score: {', '.join(METRICS)} or FILE.py:NAME.")]
Inputs = Annotated[
    list[str] | None,
    _option("NAME=SHAPE[:DTYPE]", "An input, as in ids=batch,time:int64. A name marks a dynamic axis."),
]
Code = Annotated[
    str | None, _option("FILE.py[:NAME]", "The model's source, and the class or factory to call.")
]
Args = Annotated[str | None, _option("JSON", "Keyword arguments for the NAME in --code.")]
TrustPickle = Annotated[bool, Option("--trust-pickle", help="Let the model file run any code that it holds.")]
Weights = Annotated[str | None, _option("KEY", "Which weights to take, if the checkpoint has several sets.")]
Threads = Annotated[int | None, _option("N", "Threads of the runtime. Default: the usable cores.", min=1)]
Provider = Annotated[Literal["cpu", "cuda", "tensorrt"] | None, Option(help="Where the model runs.")]
MaxNewTokens = Annotated[
    int | None, _option("N", "The most tokens to generate. Default: the model's own limit, or 128.")
]
Chat = Annotated[bool, Option("--chat", help="Ask through the model's chat template.")]
Beams = Annotated[int | None, _option("N", "Beam search. Default: the model's own setting.", min=1)]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output, errors too.")]
_MAX_DRIFT = _option("X", "The budget for each float output's relative error.")
_MAX_KL = _option("X|auto|off", "The budget for the KL of scores. auto: 0.02, wherever a softmax may follow.")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nnexport {metadata.version('nnexport')}")
        raise typer.Exit


@app.callback(no_args_is_help=True)
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Turn a PyTorch model into a faster ONNX or TensorRT model, and measure each layer's drift.

    Exit status: 0 done; 1 over budget or failed verification; 2 the input cannot be used.
    """


@app.command()
def optimize(
    model: Model,
    out: Annotated[Path | None, _option("DIR", "Default: MODEL's stem + .nnexport", "-o", "--out")] = None,
    data: Annotated[Path | None, _DATA] = None,
    columns: Fed = None,
    label: Label = None,
    preprocess: Preprocess = None,
    input: Inputs = None,
    state: Annotated[
        list[str] | None, _option("INPUT=OUTPUT", "That output is fed back as that input; repeatable.")
    ] = None,
    output: Annotated[list[str] | None, _option("NAME", "Keep only this output; repeatable.")] = None,
    code: Code = None,
    args: Args = None,
    trust_pickle: TrustPickle = False,
    weights: Weights = None,
    target: Annotated[TargetName, Option(help="What will run the result.")] = "cpu",
    precision: Annotated[
        Precision, Option(help="fp32: only exact rewrites. int4: with --generate.")
    ] = "int8",
    generate: Annotated[bool, Option("--generate", help="Export a language model with a cache.")] = False,
    max_drift: Annotated[float, _MAX_DRIFT] = 0.10,
    max_kl: Annotated[str, _MAX_KL] = "auto",
    task: Tasks = None,
    max_loss: MaxLoss = None,
    metric: Metric = None,
    min_runtime: Annotated[
        str | None, _option("VERSION", "The oldest ONNX Runtime that must load the file.")
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="Also remove neurons and rank, inside the budget.")
    ] = False,
    zero_padding: Annotated[
        bool, Option("--zero-padding", help="Return zeros at padded positions, and skip their work.")
    ] = False,
    keep_float: Annotated[list[str] | None, _option("GLOB", "Keep the matching layers in float.")] = None,
    skip: Annotated[list[str] | None, _option("PASS", "Leave out a pass.")] = None,
    threads: Threads = None,
    shape_range: Annotated[
        list[str] | None, _option("AXIS=MIN:OPT:MAX", "The least, usual and greatest size of an axis.")
    ] = None,
    no_cache: Annotated[
        bool, Option("--no-cache", help="Neither read nor write the cache of analyses.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a faster model and its drift report."""
    options = _model_options(code, args, trust_pickle, weights) | _budget_options(max_drift, max_kl)
    with working() as progress:
        progress("Starting PyTorch")
        from nnexport.jobs import pipeline

        result = pipeline.optimize(
            model,
            data=data,
            out=out,
            input=tuple(input or ()),
            target=target,
            precision=precision,
            keep_float=tuple(keep_float or ()),
            skip=tuple(skip or ()),
            threads=threads,
            shape_range=tuple(shape_range or ()),
            preprocess=preprocess,
            columns=columns,
            label=label,
            task=task or None,
            max_loss=max_loss,
            metric=metric,
            output=tuple(output or ()),
            min_runtime=min_runtime,
            generate=generate,
            prune=prune,
            zero_padding=zero_padding,
            no_cache=no_cache,
            state=tuple(state or ()),
            progress=progress,
            **options,
        )
    _conclude(result.report, result.path, as_json)


@app.command()
def drift(
    model: Model,
    folder: Folder,
    data: Annotated[Path, _DATA],
    out: Annotated[Path | None, _option("DIR2", "Write the new report here.", "-o", "--out")] = None,
    code: Code = None,
    args: Args = None,
    trust_pickle: TrustPickle = False,
    weights: Weights = None,
    max_drift: Annotated[float | None, _MAX_DRIFT] = None,
    max_kl: Annotated[str | None, _MAX_KL] = None,
    task: Tasks = None,
    max_loss: MaxLoss = None,
    metric: Metric = None,
    columns: Fed = None,
    label: Label = None,
    preprocess: Preprocess = None,
    threads: Threads = None,
    provider: Provider = None,
    as_json: Json = False,
) -> None:
    """Measure an existing result again.

    The budget is the one stored in DIR, unless a flag gives another.
    """
    options = _model_options(code, args, trust_pickle, weights) | _budget_options(max_drift, max_kl)
    with working() as progress:
        progress("Starting PyTorch")
        from nnexport.jobs import remeasure

        report = remeasure.drift(
            model,
            folder,
            data=data,
            out=out,
            threads=threads,
            provider=provider,
            preprocess=preprocess,
            columns=columns,
            label=label,
            task=task or None,
            max_loss=max_loss,
            metric=metric,
            progress=progress,
            **options,
        )
    _conclude(report, out, as_json)


@app.command()
def run(
    folder: Folder,
    data: Annotated[Path, _DATA],
    out: Annotated[
        Path, _option("OUT", "A .csv or .jsonl file for a row an item, or a .npz.", "-o", "--out")
    ],
    columns: Fed = None,
    label: Label = None,
    preprocess: Preprocess = None,
    task: Tasks = None,
    chat: Chat = False,
    beams: Beams = None,
    max_new_tokens: MaxNewTokens = None,
    threads: Threads = None,
    provider: Provider = None,
    as_json: Json = False,
) -> None:
    """Run a result on samples and save its outputs."""
    data, out = checked_path("--data", data), checked_path("-o", out)
    if data.resolve() in (out.resolve(), out.resolve().parent):
        raise InputError(f"Writing {out} would change the data that is read. Choose another place with -o.")
    with working() as progress, announcing_to(progress if sys.stderr.isatty() else None):
        from nnexport.loading.raw.columns import given_columns
        from nnexport.loading.raw.preparing import find_preparer
        from nnexport.loading.raw.running import warn_of
        from nnexport.results.folder import check_outputs_file
        from nnexport.runtimes.inference import batches_to_run, rows_to_write, run_to_file
        from nnexport.runtimes.rows import ROW_SUFFIXES, write_rows
        from nnexport.runtimes.session import refuse_decoder

        announce("Loading the result")
        session, reads = _load(folder, threads, provider), files_in(folder, data)
        table = given_columns(columns, label, session.report.settings)
        preparer = find_preparer(data, preprocess, lambda: folder, table)
        announce("Running the samples")
        record: dict[str, Any] = {"path": str(out)}
        if out.suffix.lower() in ROW_SUFFIXES:
            options = _given(
                task=task or None, chat=chat or None, num_beams=beams, max_new_tokens=max_new_tokens
            )
            count, fields = write_rows(rows_to_write(session, data, preparer, options), out, reads)
            record |= {"rows": count, "fields": fields}
            written = f"{formatting.count(count, 'row')} of {', '.join(fields)}"
        else:
            refuse_decoder(folder, session.report)
            check_outputs_file(out, reads, session.outputs)
            stored = run_to_file(session, batches_to_run(session, data, preparer), out)
            record["arrays"], written = [spec._asdict() for spec in stored], _listing(stored)
        if preparer:
            warn_of(preparer, *preparer.items.notes)
    if as_json:
        print(json.dumps(record, indent=1))
    else:
        Console().print(plain(f"Wrote {out}: {written}"), soft_wrap=True)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _load(folder: Path, threads: int | None, provider: str | None = None) -> Any:
    from nnexport.runtimes.session import load

    with _plain_warnings():
        return load(folder, threads=threads, provider=provider)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for warning in caught:
        if issubclass(warning.category, DriftWarning | ShownWarning):
            print_to_stderr(f"Warning: {warning.message}", "yellow")


@app.command()
def generate(
    folder: Folder,
    prompt: Annotated[str, _option("TEXT", "The text to continue or, with --chat, to answer.")],
    chat: Chat = False,
    beams: Beams = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Annotated[float | None, _option("T", "Draw tokens at random. Default: greedy.")] = None,
    top_k: Annotated[int | None, _option("K", "Draw from the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, _option("P", "Draw from the likeliest that add up to P.")] = None,
    seed: Annotated[int | None, _option("S", "Makes the draws repeatable.")] = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Continue a text with a result of `optimize --generate`."""
    session = _load(folder, threads)
    asked = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    options = _given(num_beams=beams, max_new_tokens=max_new_tokens, temperature=temperature)
    options |= _given(top_k=top_k, top_p=top_p, seed=seed, on_text=None if as_json else _print_piece)
    with _plain_warnings():
        text = session.generate(**asked, **options)
        print(json.dumps({"text": text}) if as_json else "")


def _print_piece(text: str) -> None:
    """A model may write control characters, which must not reach the terminal."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: visible(found[0]), text), end="", flush=True)


@app.command()
def bench(
    models: Annotated[
        list[Path], Argument(metavar="DIR...", help="Result folders or .onnx files. Several are compared.")
    ],
    batch: Annotated[
        list[int] | None, _option("N", "A batch size; repeatable. Default: 1, 8.", min=1)
    ] = None,
    threads: Annotated[
        list[int] | None, _option("N", "Repeatable. Default: the usable cores.", min=1)
    ] = None,
    data: Annotated[Path | None, _DATA] = None,
    seconds: Annotated[float, _option("S", "How long to time each combination.")] = 1.0,
    provider: Provider = None,
    as_json: Json = False,
) -> None:
    """Measure a result's latency and throughput, or compare several models."""
    if not 0 < seconds <= _MAX_SECONDS:
        raise InputError(f"--seconds must be a positive number up to {_MAX_SECONDS}, not {seconds:g}.")
    with working() as progress:
        from nnexport.runtimes import bench as alone
        from nnexport.runtimes import entrants, side_by_side

        compares = len(models) > 1 or entrants.is_onnx_file(models[0])
        measure = partial(side_by_side.compare, models) if compares else partial(alone.bench, models[0])
        benchmark = measure(
            batches=batch or (),
            threads=threads or (),
            data=data,
            seconds=seconds,
            provider=provider,
            progress=progress,
        )
    _show(benchmark, print_comparison if compares else print_benchmark, as_json)


@app.command()
def inspect(
    model: Model,
    input: Inputs = None,
    code: Code = None,
    args: Args = None,
    trust_pickle: TrustPickle = False,
    weights: Weights = None,
    as_json: Json = False,
) -> None:
    """Show layers, sizes and what the passes would do."""
    options = _model_options(code, args, trust_pickle, weights)
    with working():
        from nnexport.jobs import inspection
        from nnexport.report.inspection import print_inspection

        record = inspection.inspect(model, input=tuple(input or ()), **options)
    _show(record, print_inspection, as_json)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a layer's name may not fit the encoding
    # Read when torch is imported. Spinning threads would hold the cores that ONNX Runtime needs in turn with
    # torch, and on a busy machine they make a run many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    atexit.register(gc.freeze)  # a last collection of torch's objects would take seconds
    before = FROM_PYTHON.set(False)
    try:
        _refuse_empty_values(arguments)
        with announcing_to(None), few_full_collections(), _missing_packages_explained():
            status = app(arguments, prog_name="nnexport", standalone_mode=False)
    except (InputError, typer.TyperException) as error:
        message = str(error) if isinstance(error, InputError) else error.format_message()
        print_to_stderr(f"Error: {message}" if arguments else message)  # without arguments, it is the help
        _print_json_error(message, arguments)
        status = 2
    except Exception as error:  # a bug of ours, so it keeps its traceback
        message = f"Internal error: {type(error).__name__}: {first_line(error)}"
        _print_json_error("\n".join(filter(None, (message, bug_note(error)))), arguments)
        raise
    finally:
        FROM_PYTHON.reset(before)
    sys.exit(status or 0)


@contextmanager
def _missing_packages_explained() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "onnx", "onnx_ir"):
            raise
        raise InputError(
            f"This needs {error.name}, which an install for serving leaves out. Install nnexport with its "
            "dependencies."
        ) from error


def _refuse_empty_values(arguments: Sequence[str]) -> None:
    """An unset shell variable leaves one, and as a path it would mean the working directory."""
    for before, word in pairwise(["nnexport", *arguments]):
        if not word or re.fullmatch(r"--[\w-]+=", word):
            raise InputError(f"The value after {word or before} is empty. Give one, or leave it out.")


def _model_options(code: str | None, args: str | None, trust: bool, weights: str | None) -> dict[str, Any]:
    example = """as in --args '{"classes": 10}'"""
    try:
        parsed = None if args is None else json.loads(args)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--args is not JSON ({error}). Quote it {example}") from error
    if args is not None and not isinstance(parsed, dict):
        raise InputError(f"--args must be a JSON object, {example}")
    return {"code": code, "args": parsed, "trust_pickle": trust, "weights": weights}


def _budget_options(max_drift: float | None, max_kl: str | None) -> dict[str, Any]:
    return {
        "max_drift": None if max_drift is None else limit("--max-drift", max_drift),
        "max_kl": max_kl if max_kl is None or max_kl in ("auto", "off") else limit("--max-kl", max_kl),
    }


def _conclude(report: Report, path: Path | None, as_json: bool) -> NoReturn:
    _show(report, lambda console, _: print_summary(console, report, path), as_json)
    raise typer.Exit(0 if report.ok else 1)


def _show(record: BaseModel, print_record: Callable[[Console, Any], None], as_json: bool) -> None:
    announce("Printing the summary")
    if as_json:
        print(record.model_dump_json(indent=1, ensure_ascii=True))
    else:
        print_record(Console(), record)


def _listing(arrays: list[TensorSpec]) -> str:
    more = f" and {len(arrays) - 4} more" if len(arrays) > 4 else ""
    return ", ".join(f"{spec.name} {spec.shape}" for spec in arrays[:4]) + more


def _print_json_error(message: str, arguments: Sequence[str]) -> None:
    if "--json" in arguments:  # looked for by hand, since the error may be that the arguments do not parse
        print(json.dumps({"error": message}))
