"""During capture, substitute equal operations for those that would fail, fix an axis or export badly."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnexport import torch_private
from nnexport.graph.graph import same, same_shape
from nnexport.graph.multi_head import multi_head_attention
from nnexport.graph.resizing import interpolate

_POOL = re.compile(r"(adaptive_)?(max|avg)_pool([123])d")
_GROUPED = re.compile(r"(_grouped_mm|grouped_mm_fallback)(\.default)?")  # torch's operator, and transformers'
_WINDOWS = [
    getattr(torch, f"{name}_window") for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")
]


class Substitutes(TorchFunctionMode):
    def __init__(self, *, for_speed: bool) -> None:
        """The stock export gets only those without which it would fail."""
        super().__init__()
        self.for_speed = for_speed

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if not torch.compiler.is_dynamo_compiling():  # inside torch.cond
            if func in _SUBSTITUTES:
                result = _SUBSTITUTES[func](*args, **kwargs)
            elif func is F.multi_head_attention_forward and self.for_speed:
                return multi_head_attention(*args, **kwargs) or func(*args, **kwargs)
            elif func == Tensor.data.__get__:  # type: ignore[attr-defined]
                result = args[0].detach()  # a trace does not follow `.data`
            elif func == Tensor.data.__set__ and same_shape(args[0].shape, args[1].shape):  # type: ignore[attr-defined]
                args[0].copy_(args[1])
                return None
            elif _GROUPED.fullmatch(getattr(func, "__name__", "")):
                result = _grouped_product(*args, **kwargs)
            elif pool := _POOL.fullmatch(getattr(func, "__name__", "")):
                substitute = _adaptive_pool if pool[1] else _max_pool if pool[2] == "max" else _average_pool
                result = substitute(pool[2], int(pool[3]), *args, **kwargs)
        return func(*args, **kwargs) if result is None else result


def for_each_axis(sizes: Any, count: int) -> list[Any]:
    sizes = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return sizes * count if len(sizes) == 1 else sizes


def _repeated(
    input: Tensor | None = None, repeats: Any = None, dim: int | None = None, **_: Any
) -> Tensor | None:
    """The exporter takes only a constant number of repeats."""
    if input is None or not isinstance(repeats, torch.SymInt):
        return None
    x, axis = (input.flatten(), 0) if dim is None else (input, dim % input.ndim)
    sizes = (*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
    return x.unsqueeze(axis + 1).expand(sizes).flatten(axis, axis + 1)


def _grouped_product(
    input: Tensor, weight: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor | None:
    """A mixture of experts: the rows up to each of `offs` meet one matrix of `weight`. ONNX lacks it."""
    if offs is None or bias is not None or out_dtype is not None or (input.ndim, weight.ndim) != (2, 3):
        return None
    groups = (torch.arange(input.shape[0], device=input.device)[:, None] >= offs).sum(1)
    result = input.new_zeros(input.shape[0], weight.shape[2])
    for group in range(weight.shape[0]):
        rows = (groups == group).nonzero()[:, 0]
        result = result.index_put((rows,), input.index_select(0, rows) @ weight[group])
    return result


def _reduced(kind: str, x: Tensor, axes: list[int]) -> Tensor:
    return x.amax(axes, keepdim=True) if kind == "max" else x.mean(axes, keepdim=True)


def _whole_axes(kind: str, count: int, x: Tensor, kernel: Any, stride: Any, padding: Any) -> Tensor | None:
    """`pool(x, x.size(2))`: a kernel has to be a constant, and a reduction needs none."""
    kernel = for_each_axis(kernel, count)
    strides = for_each_axis(stride, count) if stride is not None else []
    if not any(isinstance(size, torch.SymInt) for size in kernel) or any(for_each_axis(padding, count)):
        return None
    whole = [axis for axis in range(-count, 0) if same(kernel[axis], x.shape[axis])]
    others = (axis for axis in range(-count, 0) if axis not in whole)
    if whole and all(same(kernel[axis], 1) and same((strides or kernel)[axis], 1) for axis in others):
        return _reduced(kind, x, whole)
    return None


def _max_pool(
    kind: str,
    count: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    if return_indices:
        return None
    is_dense = set(for_each_axis(dilation, count)) == {1}
    if is_dense and (y := _whole_axes(kind, count, input, kernel_size, stride, padding)) is not None:
        return y
    if count > 1:
        return None
    # Tracing max_pool1d fixes the length, and tracing max_pool2d does not.
    kernel, step, pad, gap = (
        for_each_axis(n, 1) for n in (kernel_size, stride or kernel_size, padding, dilation)
    )
    return F.max_pool2d(
        input.unsqueeze(-2), [1, *kernel], [1, *step], [0, *pad], [1, *gap], ceil_mode
    ).squeeze(-2)


def _average_pool(
    kind: str,
    count: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    return None if divisor_override else _whole_axes(kind, count, input, kernel_size, stride, padding)


def _adaptive_pool(
    kind: str, count: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor | None:
    """The exporter has no adaptive max pool, and its average pool fixes the input's size."""
    sizes = dict(zip(range(-count, 0), for_each_axis(output_size, count), strict=True))
    changed = [axis for axis, size in sizes.items() if size is not None and not same(size, input.shape[axis])]
    if return_indices:
        return None
    if all(same(sizes[axis], 1) for axis in changed):
        return _reduced(kind, input, changed) if changed else input.clone()
    if kind == "avg" and count < 3 and all(isinstance(input.shape[axis], int) for axis in changed):
        return None
    for axis in changed:
        input = _over_windows(kind, input, axis, sizes[axis])
    return input


def adaptive_windows(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """`count` windows along `axis`, short ones padded with their last element; and what is no padding."""
    length = x.shape[axis]
    window = torch.arange(count, device=x.device).unsqueeze(1)
    count = torch.sym_max(count, 1)  # a small factor may leave no window
    start, end = window * length // count, ((window + 1) * length + count - 1) // count
    positions = start + torch.arange(length // count + 2, device=x.device)
    gathered = x.index_select(axis, torch.minimum(positions, end - 1).flatten())
    return gathered.unflatten(axis, positions.shape), positions < end


def _over_windows(kind: str, x: Tensor, axis: int, count: int) -> Tensor:
    windows, is_own = adaptive_windows(x, axis, count)
    if kind == "max":
        return windows.amax(axis)
    # The copies of the last element share its weight: a weight of 0 would make NaN of infinity.
    lengths, width = is_own.sum(1, keepdim=True), is_own.shape[1]
    copies = torch.where(torch.arange(1, width + 1, device=x.device) < lengths, 1, width + 1 - lengths)
    weights = 1 / (lengths * copies).to(x.dtype)
    return (windows * weights[(..., *[None] * (-axis - 1))]).sum(axis)


def _bags(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    include_last_offset: bool = False,
    **_: Any,
) -> Tensor | None:
    """Bags are a lookup and a reduction. The exporter would loop over them."""
    rows = _rows(input, weight, max_norm=max_norm, norm_type=norm_type)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(-1)
    counted = None if padding_idx is None else input != padding_idx % len(weight)
    if input.ndim == 1 and offsets is not None:
        return _ragged_bags(rows, offsets.long(), mode, counted, include_last_offset)
    if counted is None:
        return getattr(rows, "amax" if mode == "max" else mode)(1)
    counted = counted.unsqueeze(-1)
    if mode == "max":
        return torch.where(counted.any(1), torch.where(counted, rows, -math.inf).amax(1), 0)
    total = (rows * counted).sum(1)
    return total if mode == "sum" else total / counted.sum(1).clamp(min=1)


def _rows(input: Tensor, weight: Tensor, *, max_norm: float | None, norm_type: float, **_: Any) -> Tensor:
    """With `max_norm` torch shrinks the table's rows in place, as they are looked up."""
    if max_norm is None:
        return F.embedding(input, weight)
    norms = weight.norm(norm_type, 1, keepdim=True)
    return F.embedding(input, torch.where(norms > max_norm, weight * (max_norm / (norms + 1e-7)), weight))


def _bincount(input: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    length: Any = F.pad(input.long() + 1, (0, 1)).max().clamp(min=minlength).item()
    counted = torch.ones_like(input, dtype=torch.int64) if weights is None else weights
    return counted.new_zeros(length).scatter_add(0, input.long(), counted)


def _fake_quantize(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Tensor:
    return (((input * (1 / scale)).round() + zero_point).clamp(quant_min, quant_max) - zero_point) * scale


def _fake_quantize_channels(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    sizes = [-1 if n == axis else 1 for n in range(input.ndim)]
    return _fake_quantize(input, scale.view(sizes), zero_point.view(sizes), quant_min, quant_max)


def _window(make: Callable[..., Tensor], *args: Any, **named: Any) -> Tensor | None:
    """A constant. ONNX's Hamming window has other coefficients than torch's, and some windows it lacks."""
    if not isinstance(args[0] if args else named["window_length"], int):
        return None
    with torch_private.untraced():
        values = make(*args, **named).numpy()
    return torch.tensor(values)


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor | None:
    if wrap or x.ndim != 2:
        return None
    return x.masked_fill_(torch.arange(x.shape[0])[:, None] == torch.arange(x.shape[1]), fill_value)


def _ragged_bags(rows: Tensor, offsets: Tensor, mode: str, counted: Tensor | None, has_end: bool) -> Tensor:
    """A row's bag is the number of offsets up to its position. Bag 0 is a spare one, for the padding."""
    starts = offsets.new_zeros(rows.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    bag = starts.cumsum(0)[:-1]
    bag = (bag if counted is None else bag * counted).unsqueeze(1).expand_as(rows)
    bags = rows.new_zeros(offsets.shape[0] + 1, rows.shape[1])
    if mode == "sum":
        bags = bags.scatter_add(0, bag, rows)
    else:
        bags = bags.scatter_reduce(0, bag, rows, "amax" if mode == "max" else mode, include_self=False)
    return bags[1:-1] if has_end else bags[1:]


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Tensor | None:
    """Transforming each frame and adding up the overlaps is one transposed convolution."""
    if return_complex:
        return None
    hop, bins = hop_length or n_fft // 4, n_fft // 2 + 1
    parts = torch.view_as_real(input)
    parts = (parts if input.ndim == 3 else parts.unsqueeze(0))[:, :bins]
    window = torch.ones(win_length or n_fft, dtype=parts.dtype) if window is None else window
    left = (n_fft - window.shape[0]) // 2
    window = F.pad(window, (left, n_fft - window.shape[0] - left))

    frequency = torch.arange(bins).unsqueeze(1)
    angle = (frequency * torch.arange(n_fft) % n_fft).to(parts.dtype) * (2 * math.pi / n_fft)
    copies = (2 * frequency % n_fft != 0).to(parts.dtype) + 1  # the other half of the spectrum is a mirror
    scale = copies * window / (math.sqrt(n_fft) if normalized else n_fft)
    basis = torch.cat([angle.cos() * scale, -angle.sin() * scale]).unsqueeze(1)
    frames = torch.cat([parts[..., 0], parts[..., 1]], 1)
    signal = F.conv_transpose1d(frames, basis, stride=hop)
    overlap = F.conv_transpose1d(torch.ones_like(frames[:1, :1]), window.square().view(1, 1, -1), stride=hop)
    signal = (signal / overlap.clamp(min=1e-11)).squeeze(1)

    start = n_fft // 2 if center else 0
    length = signal.shape[1] - 2 * start if length is None else length
    positions = (torch.arange(length) + start).clamp(max=signal.shape[1])  # zeros follow the last frame
    signal = F.pad(signal, (0, 1)).index_select(1, positions)
    return signal if input.ndim == 3 else signal.squeeze(0)


_SUBSTITUTES: dict[Any, Callable[..., Tensor | None]] = {
    F.embedding: lambda *args, **named: None if named["max_norm"] is None else _rows(*args, **named),
    F.embedding_bag: _bags,
    F.interpolate: partial(interpolate, partial(_adaptive_pool, "avg")),
    Tensor.fill_diagonal_: _fill_diagonal,
    **{make: partial(_window, make) for make in _WINDOWS},
    torch.fake_quantize_per_tensor_affine: _fake_quantize,
    torch.fake_quantize_per_channel_affine: _fake_quantize_channels,
    **dict.fromkeys((torch.bincount, Tensor.bincount), _bincount),
    **dict.fromkeys((torch.istft, Tensor.istft), _istft),
    **dict.fromkeys((torch.repeat_interleave, Tensor.repeat_interleave), _repeated),
}
