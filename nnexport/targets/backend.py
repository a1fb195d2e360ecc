"""What the quantizer needs to know of a target."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nnexport.export.exporter import Exported
from nnexport.targets.plan import Kind, Plan


@dataclass(frozen=True)
class Backend:
    lower: Callable[[Exported, Plan], ir.Model]  # gives a model that runs in ONNX Runtime on the CPU
    kinds: tuple[Kind, ...]
    neighbours: Callable[[ir.Node], np.ndarray]  # pairs of weight columns whose sum its kernels limit
    signed: bool  # activations are symmetric int8, not uint8 with a zero point
    timed: bool  # timings on this machine say something about it
    transposed: bool = False  # it runs transposed convolutions in int8 too
