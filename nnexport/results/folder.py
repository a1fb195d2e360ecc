"""The result folder: what it holds, when it may be replaced, and its report files."""

import hashlib
import json
import math
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from nnexport.errors import InputError
from nnexport.paths import checked_path, files_in
from nnexport.results.records import FORMAT, Report
from nnexport.results.staging import staging_folder, swap_in
from nnexport.tensors import TensorSpec

MODEL_FILE = "model.onnx"
ENCODER_FILE = "encoder.onnx"
ENGINE_FILE = "model.engine"
PROGRAM_FILE = "model.pt2"
REPORT_FILE = "report.json"
PAGE_FILE = "report.html"
LABELS_FILE = "labels.txt"
OUTPUTS_MARK = b"Written by nnexport run"  # the zip comment of a file of outputs

_WEIGHTS_FILE = f"{MODEL_FILE}.data"
RUNTIME_FILES = (MODEL_FILE, _WEIGHTS_FILE, ENCODER_FILE, f"{ENCODER_FILE}.data", ENGINE_FILE, PROGRAM_FILE)
_FILE_BROWSER_CACHES = {".DS_Store", "Thumbs.db"}  # they appear when someone merely looks at the folder


def check_destination(path: str | Path, reads: Sequence[Path] = ()) -> None:
    """Refuse, before any long work, a place that `staged` would refuse or that holds a file in `reads`."""
    destination = _resolved(path)
    with staging_folder(destination):
        for file in files_in(destination):
            _check_not_read(file, reads, "folder")
        _check_replaceable(destination)


def check_outputs_file(path: Path, reads: Sequence[Path], outputs: Collection[TensorSpec]) -> None:
    """`run` replaces only its own earlier outputs, or an empty file such as `mktemp` makes."""
    if not path.exists() or path.is_dir():  # for a folder, the writer says what to give instead
        return
    _check_not_read(path, reads, "file")
    with suppress(OSError, ValueError, AttributeError, zipfile.BadZipFile):
        if path.is_file() and (not path.stat().st_size or _holds_outputs(path, outputs)):
            return
    raise InputError(
        f"Will not overwrite {path}: it is not marked as outputs of `nnexport run`. "
        "Remove it, or choose another file with -o."
    )


def check_rows_file(path: Path, reads: Sequence[Path], is_ours: Callable[[str], bool]) -> None:
    """The same for a file of rows, which has no room for a mark. `is_ours` judges its first line."""
    if not path.exists():
        return
    _check_not_read(path, reads, "file")
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file():
            with path.open(encoding="utf-8", newline="") as file:
                if not (line := file.readline()) or is_ours(line):
                    return
    raise InputError(
        f"Will not overwrite {path}: it does not hold this result's rows from `nnexport run`. "
        "Remove it, or choose another file with -o."
    )


def _holds_outputs(path: Path, outputs: Collection[TensorSpec]) -> bool:
    """The first release left no mark, so its files are known by their arrays' names, types and ranks."""
    with zipfile.ZipFile(path) as archive:
        if archive.comment == OUTPUTS_MARK:
            return True
    with np.load(path) as arrays:
        found = {(re.sub(r"/\d+$", "", name), y.dtype.name, y.ndim) for name, y in arrays.items()}
    return found == {(spec.name, spec.dtype, len(spec.shape)) for spec in outputs}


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


def store_report(folder: str | Path, report: Report) -> None:
    """It first enters the folder's model files in `report.files`, by which a later run knows them as ours."""
    names = [name for name in _entries(Path(folder)) if name not in (REPORT_FILE, PAGE_FILE)]
    report.files = _checksums(Path(folder), names)
    Path(folder, REPORT_FILE).write_text(report.model_dump_json(indent=1) + "\n", encoding="utf-8")


def small_files(report: Report) -> list[str]:
    """Those that were written directly in the folder and are not for a runtime, such as a vocabulary."""
    return [name for name in report.files if name not in RUNTIME_FILES and Path(name).name == name]


def changed_files(folder: Path, report: Report) -> list[str]:
    """The files for a runtime that are no longer those which the report was written with."""
    now = _checksums(folder, [name for name in RUNTIME_FILES if name in report.files])
    return [name for name, checksum in now.items() if checksum != report.files[name]]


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
        if file.exists() and not file.is_file():  # reading a pipe would wait for ever
            raise InputError(f"{file} is not a regular file. {remedy}")
        fields = json.loads(file.read_bytes())
    except InputError:
        raise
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


def _with_nulls_restored(node: Any, key: str = "", parent: str = "") -> Any:
    """JSON has null for what is not finite. Turn it back where the records allow only a number."""
    if isinstance(node, dict):
        return {name: _with_nulls_restored(value, name, key) for name, value in node.items()}
    if isinstance(node, list):
        return [math.nan if item is None else _with_nulls_restored(item) for item in node]
    if node is None and parent == "histogram":
        return math.nan
    return math.inf if node is None and key in ("max_drift", "limit") else node


def _resolved(path: str | Path) -> Path:
    """A link to a folder stays a link: the folder behind it is what gets replaced."""
    destination = Path(os.path.realpath(path))
    if re.search("[\ud800-\udfff]", str(destination)):
        raise InputError(f"ONNX Runtime opens only UTF-8 paths, unlike {str(destination)!a}. Choose another.")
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
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK, effective_ids=os.name == "posix"):
        return "it is write-protected"
    entries = _entries(path)
    foreign = [x for x in entries if (path / x).is_symlink() or not (path / x).is_file()]
    if entries and not foreign:
        try:
            written = _written_files(path, read_report(path))
        except InputError:
            return (
                f"it holds {entries[0]} and no {REPORT_FILE} of nnexport's, so its files may be "
                "someone else's"
            )
        foreign = [x for x in entries if x not in (REPORT_FILE, PAGE_FILE, *written)]
    if not foreign:
        return None
    more = f" and {len(foreign) - 1} more" if len(foreign) > 1 else ""
    return f"it holds {foreign[0]}{more}, which nnexport did not write, or which has changed since"


def _entries(folder: Path) -> list[str]:
    """What it holds. A subfolder such as 1_Pooling, of sentence-transformers, stands for what is in it."""
    names = []
    for entry in sorted(folder.iterdir()):
        is_layer = re.fullmatch(r"\d+_\w+", entry.name) and entry.is_dir() and not entry.is_symlink()
        inside = (sorted(entry.glob("*")) if is_layer else None) or [entry]
        names += [x for x in inside if x.name not in _FILE_BROWSER_CACHES or x.is_dir()]
    return [x.relative_to(folder).as_posix() for x in names]


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    found = {}
    for name in names:
        with suppress(OSError), (folder / name).open("rb") as file:
            found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def _written_files(folder: Path, report: Report) -> set[str]:
    """The model files that are still as they were written with this report."""
    if report.files:
        listed = [name for name in _entries(folder) if name in report.files]
        return {name for name, _ in _checksums(folder, listed).items() & report.files.items()}
    if report.size is None:  # `drift` wrote it, without a model
        return set()
    # Reports from before the checksums tell only the size of the ONNX files, and whether an engine was built.
    written = set()
    if report.gpu and report.gpu.engine:
        written.add(ENGINE_FILE if report.gpu.trtexec else PROGRAM_FILE)
    sizes = {file.name: file.stat().st_size for file in files_in(folder)}
    if sizes.get(MODEL_FILE) == report.size.result_bytes:
        written.add(MODEL_FILE)
    elif sizes.get(MODEL_FILE, 0) + sizes.get(_WEIGHTS_FILE, 0) == report.size.result_bytes:
        written |= {MODEL_FILE, _WEIGHTS_FILE}
    return written
