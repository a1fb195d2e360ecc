"""The standard recurrent layers as one operation, whose arguments are laid out as ONNX wants them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nnexport import structure
from nnexport.graph.recurrent.fused import TORCH_GATES, fused_recurrence

# Each cell's gates, in the order in which its weights stack them.
GATES = {
    "lstm": ("input", "output", "forget", "candidate"),
    "gru": ("update", "reset", "candidate"),  # resets after the product with h, as torch.nn.GRU does
    "gru_reset_first": ("update", "reset", "candidate"),
    "rnn_tanh": ("candidate",),
    "rnn_relu": ("candidate",),
}
DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_FEWEST_FUSED = 4  # steps; for fewer, as in streaming, reordering the weights costs more than a kernel saves


def step(cell: str, from_x: Tensor, state: Sequence[Tensor], weight: Tensor, bias: Tensor) -> list[Tensor]:
    """The next state: [h], or [h, c]. `from_x` is the input's share of every gate."""
    h = state[0]
    if cell == "lstm":
        i, o, f, g = (from_x + F.linear(h, weight, bias)).chunk(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return [o.sigmoid() * c.tanh(), c]
    if cell.startswith("rnn"):
        total = from_x + F.linear(h, weight, bias)
        return [total.tanh() if cell == "rnn_tanh" else total.relu()]
    x_z, x_r, x_n = from_x.chunk(3, -1)
    h_z, h_r, h_n = F.linear(h, weight, bias).chunk(3, -1)
    z, r = (x_z + h_z).sigmoid(), (x_r + h_r).sigmoid()
    reset = r * h_n if cell == "gru" else F.linear(r * h, weight.chunk(3)[2], bias.chunk(3)[2])
    return [(1 - z) * (x_n + reset).tanh() + z * h]


def _recurrence(
    x: Tensor,
    input_weight: Tensor,
    state_weight: Tensor,
    bias: Tensor,
    lengths: Tensor | None,
    initial: list[Tensor],
    cell: str,
    direction: str,
) -> list[Tensor]:
    """x (time, batch, in) -> [h at every step (time, directions, batch, hidden), *the final state].

    Weights and states have a first axis for the direction. `bias` is the input's, then the state's. Past
    a row's length its state stands still and its output is zero.
    """
    weights = (input_weight, state_weight, bias)
    if cell in TORCH_GATES and len(x) >= _FEWEST_FUSED and x.numel():
        if direction != "reverse":
            return fused_recurrence(x, weights, lengths, initial, cell)
        if lengths is None:
            y, *final = fused_recurrence(x.flip(0), weights, None, initial, cell)
            return [y.flip(0), *final]
    return stepwise(x, weights, lengths, initial, cell, direction)


def stepwise(
    x: Tensor,
    weights: Sequence[Tensor],
    lengths: Tensor | None,
    initial: Sequence[Tensor],
    cell: str,
    direction: str,
) -> list[Tensor]:
    """The same as a loop over time."""
    input_weight, state_weight, bias = weights
    sweeps = []
    for side, reverse in enumerate(DIRECTIONS[direction]):
        input_bias, state_bias = bias[side].chunk(2)
        from_x = F.linear(x, input_weight[side], input_bias).unbind()
        state = [part[side] for part in initial]
        outputs = [state[0]] * len(from_x)
        for t in sorted(range(len(from_x)), reverse=reverse):
            new = step(cell, from_x[t], state, state_weight[side], state_bias)
            outputs[t] = new[0]
            if lengths is not None:
                live = (t < lengths)[:, None]
                outputs[t] = torch.where(live, new[0], 0)
                new = [torch.where(live, a, b) for a, b in zip(new, state, strict=True)]
            state = new
        sweeps.append([stacked(outputs, state[0]), *state])
    ys, *finals = zip(*sweeps, strict=True)
    return [torch.stack(ys, 1), *map(torch.stack, finals)]


def stacked(steps: Sequence[Tensor], like: Tensor) -> Tensor:
    """`torch.stack`, also of no steps at all."""
    return torch.stack(list(steps)) if steps else like.new_zeros(0, *like.shape)


def define(name: str, body: Callable[..., list[Tensor]], shapes: Callable[..., list[Tensor]]) -> Any:
    """Register `body` as an operation that tracers keep whole. Its backward pass runs `body` again."""
    op = torch.library.custom_op(f"nnexport::{name}", body, mutates_args=())
    op.register_fake(shapes)

    def remember(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.inputs = inputs

    def backward(ctx: Any, gradients: list[Tensor | None]) -> tuple:
        def fresh(x: Any) -> Any:
            return x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x

        inputs = torch.fx.node.map_aggregate(ctx.inputs, fresh)
        wanted = [x for x in structure.tensors(inputs) if x.requires_grad]
        with torch.enable_grad():
            results = zip(body(*inputs), gradients, strict=True)
            total = sum((y * g).sum() for y, g in results if g is not None and y.requires_grad)
        found = torch.autograd.grad(total, wanted, allow_unused=True) if isinstance(total, Tensor) else ()
        by_id = dict(zip(map(id, wanted), found, strict=False))
        return tuple(
            [by_id.get(id(x)) for x in a] if isinstance(a, list) else by_id.get(id(a)) for a in inputs
        )

    op.register_autograd(backward, setup_context=remember)
    return getattr(torch.ops.nnexport, name).default


def _shapes(
    x: Tensor, w: Tensor, r: Tensor, _b: Any, _lengths: Any, initial: list[Tensor], *_: Any
) -> list[Tensor]:
    """The comparisons also tell a tracer which sizes are fixed, and which are equal."""
    directions, _rows, hidden = r.shape
    if x.shape[2] != w.shape[2] or any(part.shape != (directions, x.shape[1], hidden) for part in initial):
        raise ValueError("the input or the state does not fit the recurrence's weights")
    final = [x.new_empty(directions, x.shape[1], hidden) for _part in initial]
    return [x.new_empty(x.shape[0], directions, x.shape[1], hidden), *final]


RECURRENCE = define("recurrence", _recurrence, _shapes)
