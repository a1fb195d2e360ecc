"""Decode one picture or recording. Resizing and features are left to the model's own code."""

import importlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.messages import explained

_DAMAGED = "Remove or replace that file."


def library(name: str, extra: str = "data") -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"This data needs the package {name.partition('.')[0]}. Install nnexport with its `{extra}` "
            "extra."
        ) from error


def read_picture(path: Path) -> Any:
    """An upright RGB picture of Pillow's."""
    image, operations = library("PIL.Image"), library("PIL.ImageOps")
    with explained(f"Cannot read the picture {path}", _DAMAGED), image.open(path) as stored:
        picture = operations.exif_transpose(stored)
        if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
            picture = image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.mode == "F" and np.asarray(picture).max() <= 1:
            picture = image.fromarray(np.asarray(picture) * 255)
        if picture.has_transparency_data:  # as a viewer shows it; what lies under it is often black
            picture = image.alpha_composite(image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")


def read_recording(path: Path, rate: int) -> np.ndarray:
    """A mono float32 waveform from -1 to 1, at `rate` samples a second."""
    with explained(f"Cannot read the recording {path}", _DAMAGED):
        channels, own = library("soundfile").read(path, dtype="float32", always_2d=True)
    if not len(channels):
        raise InputError(f"The recording {path} is empty. {_DAMAGED}")
    waveform = channels.mean(1)
    return waveform if own == rate else library("soxr").resample(waveform, own, rate)


def sample_rates(paths: Iterable[Path]) -> Counter[int]:
    rates: Counter[int] = Counter()
    for path in paths:
        with explained(f"Cannot read the recording {path}", _DAMAGED):
            rates[library("soundfile").info(path).samplerate] += 1
    return rates
