"""During capture, turn torch.nn's recurrent layers into our operations.

Left alone, torch.export unrolls them or fixes their length, and cannot trace a packed sequence at all.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from nnexport import structure
from nnexport.errors import InputError
from nnexport.graph.graph import same
from nnexport.graph.recurrent.fused import TORCH_GATES
from nnexport.graph.recurrent.scan import SCAN, encode
from nnexport.graph.recurrent.standard import DIRECTIONS, RECURRENCE

aten = torch.ops.aten

_LONGEST = -1  # stands for the longest of the lengths, which only the data can tell


class Builtins(TorchFunctionMode):
    """A packed sequence's `data` is traced with its padding left in, as (time * batch, features)."""

    def __init__(self) -> None:
        super().__init__()
        self._lengths: dict[Tensor, tuple[Tensor, Any, Any]] = {}  # batch_sizes -> lengths, time, batch
        self._padded: set[Tensor] = set()

    def is_packed(self, x: Tensor) -> bool:
        """Whether `x` has other rows here than when the model runs by itself."""
        return x in self._padded

    def outputs(self, result: Any) -> tuple[Tensor, ...]:
        if any(map(self.is_packed, structure.tensors(result))):
            raise InputError("it returns a PackedSequence; call pad_packed_sequence first")
        return tuple(structure.outputs(result))

    @contextmanager
    def tracing(self, model: nn.Module) -> Iterator[None]:
        layers = [layer for layer in model.modules() if isinstance(layer, nn.RNNBase)]
        for layer in layers:  # it would fix the batch size, and the first, eager run has passed it already
            vars(layer)["check_forward_args"] = lambda *_: None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*_flat_weights")
                yield
        finally:
            for layer in layers:
                del vars(layer)["check_forward_args"]

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # inside torch.cond
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in TORCH_GATES:
            return self._layer(name, *args)
        if name.removesuffix("_cell") in TORCH_GATES:
            return _cell(name.removesuffix("_cell"), *args, **kwargs)
        if name in ("_pack_padded_sequence", "_pad_packed_sequence"):
            return (self._pack if name.startswith("_pack") else self._pad)(*args)
        if not self._lengths:
            return func(*args, **kwargs)
        if name in ("__getitem__", "size") and args[0] in self._lengths and args[1:] == (0,):
            return _LONGEST if name == "size" else self._lengths[args[0]][2]
        result = func(*args, **kwargs)
        self._follow(structure.tensors((args, kwargs)), structure.tensors(result))
        return result

    def _follow(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Work on a packed sequence's `data` is fine as long as it goes row by row."""
        packed = [x for x in inputs if x in self._padded]
        for y in outputs if packed else ():
            if y.ndim == 0 or not same(y.shape[0], packed[0].shape[0]):
                raise InputError(
                    "it mixes the rows of a PackedSequence's data; call pad_packed_sequence first"
                )
            self._padded.add(y)

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        data, batch_sizes = x.flatten(0, 1), lengths.clone()
        self._lengths[batch_sizes] = (lengths, x.shape[0], x.shape[1])
        self._padded.add(data)
        return data, batch_sizes

    def _pad(
        self, data: Tensor, sizes: Tensor, batch_first: bool, fill: float, total: Any
    ) -> tuple[Tensor, Tensor]:
        lengths, time, batch = self._lengths[sizes]
        y = data.reshape(time, batch, *data.shape[1:])
        if same(total, _LONGEST):
            total = lengths.max().item()
        positions = torch.arange(total)
        if not same(total, time):
            y = y.index_select(0, positions.clamp(max=time - 1))
        live = positions[:, None] < lengths
        y = torch.where(live[(..., *[None] * (y.ndim - 2))], y, fill)
        return y.transpose(0, 1) if batch_first else y, lengths

    def _layer(self, cell: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
        if isinstance(args[3], bool):  # has_biases comes one place later after a packed sequence
            if args[0] not in self._lengths:
                raise InputError("it is given a PackedSequence; call pack_padded_sequence inside forward")
            sizes, state, weights, has_bias, depth, _, _, both = args
            lengths, time, batch = self._lengths[sizes]
            x = x.reshape(time, batch, x.shape[1])
            y, *final = _stack(cell, x, lengths, state, weights, has_bias, depth, both)
            self._padded.add(data := y.flatten(0, 1))
            return data, *final
        state, weights, has_bias, depth, _, _, both, batch_first = args
        x = x.transpose(0, 1) if batch_first else x
        y, *final = _stack(cell, x, None, state, weights, has_bias, depth, both)
        return y.transpose(0, 1) if batch_first else y, *final


def _stack(
    cell: str,
    x: Tensor,
    lengths: Tensor | None,
    state: Any,
    flat: list,
    has_bias: bool,
    depth: int,
    both: bool,
) -> list[Tensor]:
    """All layers and directions. `flat` holds, for each: W, R, then two biases and a projection if any."""
    direction, sides = ("bidirectional", 2) if both else ("forward", 1)
    each = len(flat) // (depth * sides)
    sets = [list(flat[start : start + each]) for start in range(0, len(flat), each)]
    for weights in sets if not has_bias else ():
        weights[2:2] = [weights[0].new_zeros(weights[0].shape[0])] * 2
    finals = []
    for first in range(0, len(sets), sides):
        initial = [part[first : first + sides] if depth > 1 else part for part in structure.tensors(state)]
        layer = _projected if len(sets[0]) == 5 else _standard
        x, *final = layer(cell, x, lengths, initial, sets[first : first + sides], direction)
        finals.append(final)
    return [x, *(torch.cat(parts) if depth > 1 else parts[0] for parts in zip(*finals, strict=True))]


def _standard(
    cell: str, x: Tensor, lengths: Tensor | None, initial: list, sets: list, direction: str
) -> list[Tensor]:
    def reordered(weight: Tensor) -> Tensor:
        gates = weight.chunk(len(TORCH_GATES[cell]))
        return torch.cat([gates[k] for k in TORCH_GATES[cell]])

    w, r, *biases = (torch.stack([reordered(weights[k]) for weights in sets]) for k in range(4))
    y, *final = RECURRENCE(x, w, r, torch.cat(biases, 1), lengths, initial, cell, direction)
    return [y.squeeze(1) if len(sets) == 1 else y.transpose(1, 2).flatten(2), *final]


def _projected(
    _cell: str, x: Tensor, lengths: Tensor | None, initial: list, sets: list, direction: str
) -> list[Tensor]:
    """ONNX's LSTM has no projection, so this one is a scan."""
    live = [] if lengths is None else [(torch.arange(x.shape[0])[:, None] < lengths)[..., None]]
    sweeps = []
    for side, reverse in enumerate(DIRECTIONS[direction]):
        w, r, input_bias, state_bias, projection = sets[side]
        sequences = [F.linear(x, w, input_bias + state_bias), *live]
        state = [part[side] for part in initial]
        sweeps.append(SCAN(PROJECTED_STEPS[len(live)], state, sequences, [r, projection], reverse))
    h, c, y = zip(*sweeps, strict=True)
    return [torch.cat(y, -1), torch.stack(h), torch.stack(c)]


def _projected_step(masked: bool) -> str:
    step = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(step)
    h, c, from_x, *live, r, projection = (
        fx.Proxy(step.placeholder(f"x{k}"), tracer) for k in range(5 + masked)
    )
    add, mul, sigmoid, tanh = aten.add.Tensor, aten.mul.Tensor, aten.sigmoid.default, aten.tanh.default
    gates = aten.chunk.default(add(from_x, aten.linear.default(h, r)), 4, -1)
    new_c = add(mul(sigmoid(gates[1]), c), mul(sigmoid(gates[0]), tanh(gates[2])))
    new_h = aten.linear.default(mul(sigmoid(gates[3]), tanh(new_c)), projection)
    if live:
        keep = functools.partial(aten.where.self, live[0])
        new_h, new_c = keep(new_h, h), keep(new_c, c)
    step.output([new_h.node, new_c.node, new_h.node])
    return encode(step)


PROJECTED_STEPS = (_projected_step(masked=False), _projected_step(masked=True))


def _cell(
    cell: str, x: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    """A built-in cell, in plain operations, so that one matcher serves both."""
    h, *rest = structure.tensors(state)
    from_x, from_h = F.linear(x, w_ih, b_ih), F.linear(h, w_hh, b_hh)
    if cell == "lstm":
        i, f, g, o = (from_x + from_h).chunk(4, -1)
        c = f.sigmoid() * rest[0] + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c
    if cell == "gru":
        (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, -1), from_h.chunk(3, -1)
        n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
        return n + (x_z + h_z).sigmoid() * (h - n)
    return (from_x + from_h).tanh() if cell == "rnn_tanh" else (from_x + from_h).relu()
