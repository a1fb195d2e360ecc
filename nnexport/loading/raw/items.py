"""What `--data` holds when it is not arrays: a folder of pictures or WAV files, or a file of text."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from nnexport.errors import InputError
from nnexport.loading.data.readers import READERS, natural_order
from nnexport.loading.raw.tables import TEXT_SUFFIXES, Text, read_texts

Kind = Literal["picture", "recording", "text"]

_PICTURES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_KINDS: dict[str, Kind] = {**dict.fromkeys(_PICTURES, "picture"), ".wav": "recording"}


class Item(NamedTuple):
    origin: str  # the place, as messages name it
    source: Path | Text
    label: str | None = None


@dataclass
class Items:
    path: Path
    kind: Kind
    items: list[Item]
    notes: list[str] = field(default_factory=list)
    beside_arrays: bool = False  # the folder could also be read as a folder of batches


def find_items(path: Path) -> Items | None:
    """None if `path` holds arrays, or nothing that we know."""
    if path.is_dir():
        return _in_folder(path)
    if path.is_file() and (kind := _KINDS.get(path.suffix.lower())):
        return Items(path, kind, [Item(str(path), path)])
    if path.is_file() and path.suffix.lower() in TEXT_SUFFIXES:
        rows, notes = read_texts(path)
        return Items(path, "text", [Item(f"line {x.line} of {path}", x.text, x.label) for x in rows], notes)
    return None


def _in_folder(folder: Path) -> Items | None:
    files = list(_walk(folder, {folder.resolve()}))
    by_kind = {kind: [x for x in files if _KINDS.get(x.suffix.lower()) == kind] for kind in _KINDS.values()}
    kind = max(by_kind, key=lambda kind: len(by_kind[kind]))
    arrays = sum(x.parent == folder and x.suffix.lower() in READERS for x in files)
    if len(chosen := by_kind[kind]) <= arrays:
        return None
    inside = [x for x in chosen if x.parent != folder]
    labelled = 2 * len(inside) > len(chosen)
    notes = []
    if labelled and len(inside) < len(chosen):
        notes.append(f"Left out {len(chosen) - len(inside)} {kind}s that are in no class's subfolder.")
    if others := len(files) - len(chosen):
        notes.append(f"Left out {others:,} files of {folder} that are not {kind}s.")
    if not labelled:
        return Items(folder, kind, [Item(str(x), x) for x in chosen], notes, bool(arrays))
    paths = [x.relative_to(folder).parts[:-1] for x in inside]
    # With train/cat and val/cat, or a lone wrapping folder, the classes are one level further down.
    level = 0
    while all(len(parts) > level + 1 for parts in paths) and _is_split({parts[level] for parts in paths}):
        level += 1
    items = [Item(str(x), x, parts[level]) for x, parts in zip(inside, paths, strict=True)]
    return Items(folder, kind, items, notes, bool(arrays))


def _is_split(names: set[str]) -> bool:
    return len(names) == 1 or {x.lower() for x in names} <= {"train", "val", "valid", "validation", "test"}


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Files in natural order, without hidden ones and what archivers add. Links are followed once."""
    try:
        with os.scandir(folder) as found:
            entries = sorted(
                (Path(x.path), x.is_dir()) for x in found if not x.name.startswith((".", "__MAC"))
            )
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
    for path, is_folder in sorted(entries, key=lambda entry: natural_order(entry[0])):
        if not is_folder:
            yield path
        elif path.resolve() not in seen:
            seen.add(path.resolve())
            yield from _walk(path, seen)
