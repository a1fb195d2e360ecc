"""torch's multi-head attention, written with the batch first.

torch puts time first, folds the heads into the batch, and unfolds them again. With dynamic sizes, no runtime
cancels those thirty reshapes and transposes. The ones here all end in the runtime's fused attention.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_RARE = ("bias_k", "bias_v", "static_k", "static_v")


def multi_head_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None] | None:
    """None for the rarer options, and if the attention weights are asked for."""
    (bound := _SIGNATURE.bind(*args, **kwargs)).apply_defaults()
    given, heads = bound.arguments, bound.arguments["num_heads"]
    mask, padding = given["attn_mask"], given["key_padding_mask"]
    is_rare = given["add_zero_attn"] or any(given[name] is not None for name in _RARE)
    drops = given["training"] and given["dropout_p"]
    if given["need_weights"] or is_rare or drops or given["query"].ndim != 3:
        return None

    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in _projected(given))
    is_causal = bool(given["is_causal"]) and padding is None  # torch then trusts the hint, and drops the mask
    biases = []
    if mask is not None and not is_causal:
        biases.append(_additive(mask if mask.ndim == 2 else mask.unflatten(0, (-1, heads)), query))
    if padding is not None:
        biases.append(_additive(padding, query)[:, None, None])
    bias = sum(biases[1:], biases[0]) if biases else None
    mixed = F.scaled_dot_product_attention(query, key, value, bias, is_causal=is_causal)
    result = F.linear(mixed.transpose(1, 2).flatten(2), given["out_proj_weight"], given["out_proj_bias"])
    return result.transpose(0, 1), None


def _projected(given: dict[str, Any]) -> list[Tensor]:
    """Query, key and value, each as (batch, time, features)."""
    inputs, weight, bias = (
        [given[x] for x in ("query", "key", "value")],
        given["in_proj_weight"],
        given["in_proj_bias"],
    )
    if given["use_separate_proj_weight"]:
        weights = [given[f"{x}_proj_weight"] for x in "qkv"]
    elif inputs[0] is inputs[1] is inputs[2]:
        return list(F.linear(inputs[0].transpose(0, 1), weight, bias).chunk(3, -1))
    else:
        weights = weight.chunk(3)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return [F.linear(x.transpose(0, 1), w, b) for x, w, b in zip(inputs, weights, biases, strict=True)]


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """In a boolean mask of this layer, true hides a key."""
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)
