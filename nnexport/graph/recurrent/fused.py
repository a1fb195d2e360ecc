"""Run a standard recurrence in torch's own kernel, as torch.nn's layers do."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

# For each cell that torch has a kernel for: where each of our gates lies in torch.nn's weights.
TORCH_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


def fused_recurrence(
    x: Tensor, weights: Sequence[Tensor], lengths: Tensor | None, initial: Sequence[Tensor], cell: str
) -> list[Tensor]:
    """Forward, or both ways if the weights have two directions. The layouts are those of `RECURRENCE`."""
    sides = len(weights[0])
    training = torch.is_grad_enabled()  # cuDNN keeps what a backward pass needs only then
    settings = (_in_torch_order(cell, *weights), True, 1, 0.0, training, sides == 2)
    kernel = getattr(torch, cell)

    def state(parts: Sequence[Tensor]) -> Tensor | list[Tensor]:
        return [part.contiguous() for part in parts] if cell == "lstm" else parts[0].contiguous()

    if lengths is None:
        y, *final = kernel(x, state(initial), *settings, False)
    else:  # packing takes no empty row, so such a row runs one step, which is then undone
        data, sizes, order, back = pack_padded_sequence(
            x, lengths.clamp(1, len(x)).cpu(), enforce_sorted=False
        )
        data, *final = kernel(data, sizes, state([part[:, order] for part in initial]), *settings)
        y, _ = pad_packed_sequence(PackedSequence(data, sizes, order, back), total_length=len(x))
        live = (lengths > 0).to(x.device)[:, None]
        y = torch.where(live, y, 0)
        final = [torch.where(live, new[:, back], old) for new, old in zip(final, initial, strict=True)]
    return [part.contiguous() for part in (y.unflatten(2, (sides, -1)).transpose(1, 2), *final)]


def _in_torch_order(cell: str, input_weight: Tensor, state_weight: Tensor, bias: Tensor) -> list[Tensor]:
    """W, R and the two biases of each direction, in one block with the matrices first, as in cuDNN."""
    order = TORCH_GATES[cell]
    matrices = [weight for pair in zip(input_weight, state_weight, strict=True) for weight in pair]
    parts = [*matrices, *(half for row in bias for half in row.chunk(2))]
    gates = (part.reshape(len(order), -1)[order.index(k)] for part in parts for k in range(len(order)))
    block = torch.cat(list(gates)).split([part.numel() for part in parts])
    views = [flat.view(part.shape) for flat, part in zip(block, parts, strict=True)]
    count = len(matrices)
    return [views[n + k] for n in range(0, count, 2) for k in (0, 1, count, count + 1)]
