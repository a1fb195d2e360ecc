"""Decode one picture or recording. Resizing and features are left to the model's own code."""

import importlib
import io
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.messages import explained

Kind = Literal["picture", "recording", "text", "row"]

_PICTURES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_KINDS: dict[str, Kind] = {**dict.fromkeys(_PICTURES, "picture"), ".wav": "recording", ".flac": "recording"}
_DAMAGED = "Remove or replace that file."


def kind_of_file(name: str | PathLike[str]) -> Kind | None:
    return _KINDS.get(Path(name).suffix.lower())


def library(name: str, extra: str = "data") -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"This data needs the package {name.partition('.')[0]}. Install nnexport with its `{extra}` "
            "extra."
        ) from error


def read_picture(source: Any, origin: str, on_white: bool) -> Any:
    """An upright RGB picture of Pillow's, from a path, a file's bytes, an array or a picture.

    Transparent pixels are blended `on_white`, or else keep their color, as in transformers' pipelines.
    """
    image, operations = library("PIL.Image"), library("PIL.ImageOps")
    with explained(f"Cannot read the picture {origin}", _DAMAGED), ExitStack() as files:
        if isinstance(source, Path | bytes):
            source = files.enter_context(image.open(_file(source)))
        picture = operations.exif_transpose(image.fromarray(source) if type(source) is np.ndarray else source)
        if picture.mode.startswith(("I", "F")):  # Pillow would clip these at 255
            picture = image.fromarray(_eight_bits(np.asarray(picture), origin))
        picture = picture.convert("RGBA") if picture.has_transparency_data else picture
        if on_white and picture.mode == "RGBA":
            picture = image.alpha_composite(image.new("RGBA", picture.size, "white"), picture)
        return picture.convert("RGB")


def _eight_bits(values: np.ndarray, origin: str) -> np.ndarray:
    """A wide type does not say which value is white. Only 1.0, 255 and 16 bits leave no doubt."""
    low, high, is_float = values.min(), values.max(), values.dtype.kind == "f"
    if low >= 0 and high <= 255:
        return (values * 255 if is_float and high <= 1 else values).astype(np.uint8)
    if low >= 0 and 2**12 <= high < 2**16 and not is_float:
        return (values >> 8).astype(np.uint8)
    raise InputError(
        f"The picture {origin} holds values from {low:g} to {high:g}, and does not say which is white: it "
        "may have 10 or 12 bits, or be a dark one of 16. Save it with 8 bits, or give arrays in a .npz file."
    )


def read_recording(source: Any, origin: str, rate: int) -> np.ndarray:
    """A mono float32 waveform from -1 to 1, at `rate` samples a second.

    `source` is a path, a file's bytes, a waveform at that rate, or a dict of one and its `sampling_rate`.
    """
    with explained(f"Cannot read the recording {origin}", _DAMAGED):
        if isinstance(source, Path | bytes):
            channels, own = library("soundfile").read(_file(source), dtype="float32", always_2d=True)
            waveform = channels.mean(1)
        elif isinstance(source, Mapping):
            waveform, own = np.asarray(source.get("raw", source.get("array"))), source["sampling_rate"]
        else:
            waveform, own = np.asarray(source), rate
    if waveform.ndim != 1 or waveform.dtype.kind != "f":
        raise InputError(f"The recording {origin} is not one channel of floats from -1 to 1. Convert it.")
    if not len(waveform):
        raise InputError(f"The recording {origin} is empty. {_DAMAGED}")
    waveform = waveform.astype(np.float32)
    return waveform if own == rate else library("soxr").resample(waveform, own, rate)


def _file(source: Path | bytes) -> Path | io.BytesIO:
    return io.BytesIO(source) if isinstance(source, bytes) else source


def sample_rates(paths: Iterable[Path]) -> Counter[int]:
    rates: Counter[int] = Counter()
    for path in paths:
        with explained(f"Cannot read the recording {path}", _DAMAGED):
            rates[library("soundfile").info(path).samplerate] += 1
    return rates
