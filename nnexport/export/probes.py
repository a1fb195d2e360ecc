"""The map from the user's layers to the tensors of an ONNX file. It is stored in that file's metadata.

With it, drift can be measured layer by layer on the file alone, at any later time. It is part of the
stored format: fields may be added (with a default) but never changed.
"""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from nnexport.graph.layers import Call, Rows, TokenOrder

METADATA_KEY = "nnexport.layers"


def _unpack(value: Any) -> np.ndarray:
    if isinstance(value, str):
        return np.frombuffer(base64.b64decode(value), "<f4")
    return np.asarray(value, "<f4").ravel()


Floats = Annotated[
    np.ndarray,
    BeforeValidator(_unpack),
    PlainSerializer(lambda array: base64.b64encode(array.tobytes()).decode()),
]


class Encoding(BaseModel):
    """How a stored tensor stands for a real one: `real = (stored - zero) * step * scale + shift`.

    `scale` and `shift` hold one number for each channel along `axis`. `clip` is the range that
    the layer's activation lets through; the reference is then clipped to it too. If the tensor is `floored`,
    what lies below its least integer changes no result, and the reference is raised to that.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, frozen=True)

    step: float = 1.0
    zero: int = 0
    scale: Floats | None = None
    shift: Floats | None = None
    axis: int = -1
    clip: tuple[float | None, float | None] | None = None
    floored: bool = False

    def decode(self, stored: np.ndarray) -> np.ndarray:
        real = stored.astype(np.float32, copy=False)
        if (self.step, self.zero) != (1, 0):
            real = (real - np.float32(self.zero)) * np.float32(self.step)
        if self.scale is not None:
            real = real * self._along(self.scale, real)
        return real if self.shift is None else real + self._along(self.shift, real)

    def encode(self, real: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if self.shift is not None:
            real = real - self._along(self.shift, real)
        if self.scale is not None:
            real = real / self._along(self.scale, real)
        if dtype.kind in "iu":
            real = np.clip(np.rint(real / self.step) + self.zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(real, dtype)

    def _along(self, vector: np.ndarray, tensor: np.ndarray) -> np.ndarray:
        return vector.reshape(-1, *[1] * (tensor.ndim - 1 - self.axis % tensor.ndim))


class Probe(BaseModel):
    """A tensor of the file that holds one input or output of a module call."""

    tensor: str
    side: Literal["in", "out"] = "out"
    slot: int = 0
    rows: tuple[Rows, ...] = ()
    steps: int = 0  # see `Tap.steps`
    time: int | None = None  # the axis along which a recurrence made it
    tokens: TokenOrder | None = None  # for these three, see `Tap`
    packed: bool = False
    channels: tuple[int, ...] | None = None


class LayerEntry(BaseModel):
    call: Call
    type: str
    parent: Call | None = None
    probes: list[Probe] = []
    into: Call | None = None  # absorbed
    reason: str | None = None  # unmeasured


class LayerMap(BaseModel):
    layers: list[LayerEntry]
    encodings: dict[str, Encoding] = {}  # by tensor; absent where it holds the real value as it is
    root_has_weights: bool = False  # the model's own forward applies weights, not only its submodules
    kept: str | None = None  # the tensor that says which tokens are computed, as (batch, time)
