"""The result folder: what it holds, when it may be replaced, and its report files."""

import json
import math
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nnexport.errors import InputError
from nnexport.paths import checked_path, files_in
from nnexport.report.html import render
from nnexport.report.records import FORMAT, Report
from nnexport.report.staging import staging_folder, swap_in

MODEL_FILE = "model.onnx"
ENGINE_FILE = "model.engine"
PROGRAM_FILE = "model.pt2"
REPORT_FILE = "report.json"
PAGE_FILE = "report.html"

_WEIGHTS_FILE = f"{MODEL_FILE}.data"
_RESULT_FILES = {MODEL_FILE, _WEIGHTS_FILE, ENGINE_FILE, PROGRAM_FILE, REPORT_FILE, PAGE_FILE}
_FILE_BROWSER_CACHES = {".DS_Store", "Thumbs.db"}  # they appear when someone merely looks at the folder


def check_destination(path: str | Path, reads: Sequence[Path] = ()) -> None:
    """Refuse, before any long work, a place that `staged` would refuse or that holds a file in `reads`."""
    destination = _resolved(path)
    with staging_folder(destination):
        for file in files_in(destination):
            _check_not_read(file, reads, "folder")
        _check_replaceable(destination)


def check_outputs_file(path: Path, outputs: Sequence[str], reads: Sequence[Path]) -> None:
    """`run` replaces only an empty file, or one that holds nothing but arrays named like its outputs."""
    if not path.is_file():
        return
    _check_not_read(path, reads, "file")
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
        replaceable = all(name in outputs or name.rpartition("/")[0] in outputs for name in names)
    except (OSError, ValueError, zipfile.BadZipFile):
        replaceable = not path.stat().st_size
    if not replaceable:
        raise InputError(
            f"Will not overwrite {path}: it holds something other than this model's outputs. "
            "Remove it, or choose another file with -o."
        )


@contextmanager
def staged(path: str | Path) -> Iterator[Path]:
    """An empty folder to fill. It replaces `path` whole on success, and changes nothing otherwise."""
    destination = _resolved(path)
    with staging_folder(destination) as folder:
        _check_replaceable(destination)
        yield folder
        _check_replaceable(destination)  # someone may have saved a file there in the meantime
        if (destination / MODEL_FILE).exists() and not (folder / MODEL_FILE).exists():
            raise InputError(
                f"A report alone would replace the model in {path}. Choose another folder with -o."
            )
        swap_in(folder, destination)


def write_report(folder: str | Path, report: Report) -> None:
    Path(folder, REPORT_FILE).write_text(report.model_dump_json(indent=1) + "\n", encoding="utf-8")
    Path(folder, PAGE_FILE).write_text(render(report), encoding="utf-8")


def read_report(folder: str | Path) -> Report:
    file = checked_path("the result folder", folder) / REPORT_FILE
    fields = _read_fields(file)
    if fields["format"] > FORMAT:
        raise InputError(
            f"{file} is in format {fields['format']}, and this nnexport reads up to format {FORMAT}. "
            "Upgrade nnexport."
        )
    try:
        return Report.model_validate(_with_nulls_restored(fields))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(
            f"{file} is damaged ({where}: {first['msg']}). Run `nnexport optimize` again."
        ) from error


def _read_fields(file: Path) -> dict[str, Any]:
    """The fields of a report of ours, in whichever format."""
    remedy = "Give the folder that `nnexport optimize` wrote."
    try:
        fields = json.loads(file.read_bytes())
    except OSError as error:
        if file.parent.is_file():
            raise InputError(f"{file.parent} is a file, not a result folder. {remedy}") from error
        raise InputError(f"Cannot read {file}: {error.strerror}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is damaged: it is not JSON. Run `nnexport optimize` again.") from error
    has_format = isinstance(fields, dict) and isinstance(fields.get("format"), int)
    if not has_format or (fields["format"] <= FORMAT and not _looks_ours(fields)):
        raise InputError(f"{file} was not written by nnexport. {remedy}")
    return fields


def _looks_ours(fields: dict[str, Any]) -> bool:
    return {"outputs", "layers", "passes"} <= fields.keys()


def _with_nulls_restored(node: Any, key: str = "") -> Any:
    """JSON has null for what is not finite. Turn it back where the records allow only a number."""
    if isinstance(node, dict):
        return {name: _with_nulls_restored(value, name) for name, value in node.items()}
    if isinstance(node, list):
        return [math.nan if item is None else _with_nulls_restored(item) for item in node]
    if node is None:
        return {"max_drift": math.inf, "low": math.nan, "high": math.nan}.get(key)
    return node


def _resolved(path: str | Path) -> Path:
    """A link to a folder stays a link: the folder behind it is what gets replaced."""
    destination = Path(os.path.realpath(path))
    if destination == Path.cwd() or os.path.ismount(destination):
        kind = "the working directory" if destination == Path.cwd() else "a mount point"
        raise InputError(
            f"{destination} is {kind}, which cannot be replaced whole. "
            f"Name a folder inside it: -o {Path(path, 'result')}"
        )
    return destination


def _check_replaceable(path: Path) -> None:
    if obstacle := _obstacle(path):
        raise InputError(
            f"Will not overwrite {path}: {obstacle}. Move that away, or choose another folder with -o."
        )


def _check_not_read(file: Path, reads: Sequence[Path], kind: str) -> None:
    if any(map(file.samefile, reads)):
        raise InputError(f"Will not overwrite {file}: this run reads it. Choose another {kind} with -o.")


def _obstacle(path: Path) -> str | None:
    if not os.path.lexists(path):
        return None
    if not path.is_dir():
        return "it is a file"
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        return "it is write-protected"
    entries = sorted(entry for entry in path.iterdir() if entry.name not in _FILE_BROWSER_CACHES)
    foreign = [entry.name for entry in entries if entry.name not in _RESULT_FILES or not entry.is_file()]
    if entries and not foreign:
        try:
            written = _written_files(path, read_report(path))
        except InputError:
            return f"it has no {REPORT_FILE} of nnexport's, so its files may be someone else's"
        foreign = [entry.name for entry in entries if entry.name not in written]
    if not foreign:
        return None
    more = f" and {len(foreign) - 1} more" if len(foreign) > 1 else ""
    return f"it holds {foreign[0]}{more}, which nnexport did not write, or which has changed since"


def _written_files(folder: Path, report: Report) -> set[str]:
    """The files that the report accounts for. The ONNX files must have the size that it recorded."""
    written = {REPORT_FILE, PAGE_FILE}
    if report.size is None:  # `drift` wrote it, without a model
        return written
    if report.gpu and report.gpu.engine:
        written.add(ENGINE_FILE if report.gpu.trtexec else PROGRAM_FILE)
    sizes = {file.name: file.stat().st_size for file in files_in(folder)}
    if sizes.get(MODEL_FILE) == report.size.result_bytes:
        written.add(MODEL_FILE)
    elif sizes.get(MODEL_FILE, 0) + sizes.get(_WEIGHTS_FILE, 0) == report.size.result_bytes:
        written |= {MODEL_FILE, _WEIGHTS_FILE}
    return written
