"""Give any language model one signature, (batch, time) token ids to logits, and samples without padding."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from nnexport import structure
from nnexport.errors import InputError
from nnexport.generation.configuration import fix_rotary_scaling, special_tokens
from nnexport.generation.timeline import SCORING
from nnexport.graph.original import Original, inference
from nnexport.graph.program import find_padding, keep_outputs
from nnexport.loading.companions import Companions
from nnexport.loading.data.batches import Label, RawBatch, is_mask
from nnexport.loading.data.binding import Binding
from nnexport.loading.data.samples import Samples
from nnexport.loading.messages import explained, listed
from nnexport.loading.model import Source
from nnexport.progress import counted
from nnexport.runtimes.decoder import LOGITS, TARGET, TOKENS
from nnexport.tensors import BATCH, Batch, TensorSpec

_LONGEST_SAMPLE, _MOST_SAMPLES, _MOST_BYTES = 256, 2048, 256 << 20
_ANSWERED, _ANSWER_LENGTH = 128, 32  # how many samples get a target from the model itself, and how long
_ROWS, _LENGTH = 2, 5  # of the trial that shows the layout of the logits
_TRIAL_LENGTH = 16
_NOT_LOGITS = re.compile("hidden|embed|state|feature|attention", re.IGNORECASE)
_BESIDE_TOKENS = re.compile("mask|pos|type|segment", re.IGNORECASE)

Follower = Callable[[Tensor], Tensor]  # makes another input, such as a mask, for tokens without padding


@dataclass(frozen=True)
class TokenBinding(Binding):
    """Calls the model through `own`, its own binding, and returns (batch, time or 1, vocabulary) logits."""

    own: Binding = field(default_factory=lambda: Binding({}))
    name: str = TOKENS
    own_name: str = ""
    dtype: torch.dtype = torch.int64
    time_first: bool = False
    followers: Mapping[str, Follower] = field(default_factory=dict)
    output: int = 0
    arrange: Callable[[Tensor, Tensor], Tensor] = lambda y, _tokens: y
    probabilities: bool = False

    def call(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> Any:
        y = structure.tensors(self.call_own(module, tensors))[self.output]
        y = self.arrange(y, tensors[self.name])
        return {LOGITS: y.clamp(min=1e-38).log() if self.probabilities else y}

    def call_own(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> Any:
        tokens = tensors[self.name]
        inputs = {name: x for name, x in tensors.items() if name != self.name}
        inputs |= {name: make(tokens) for name, make in self.followers.items()}
        inputs[self.own_name] = (tokens.t() if self.time_first else tokens).to(self.dtype)
        return self.own.call(module, inputs)


def token_samples(
    companions: Companions,
    data: Any,
    inputs: Sequence[str],
    preprocess: Any,
    outputs: Sequence[str],
    sample_rate: int | None = None,
) -> Samples:
    """Samples whose `binding` is a `TokenBinding`."""
    module = companions.source.module
    start = special_tokens(module, "decoder_start_token_id")
    fix_rotary_scaling(module)
    with ExitStack() as hooks:
        if start:  # texts and recordings feed only the encoder
            hooks.enter_context(module.register_forward_pre_hook(_starting_with(start), with_kwargs=True))
        samples = companions.samples(
            data, inputs, preprocess, sample_rate, None if start else _LONGEST_SAMPLE
        )
    if start and TARGET not in samples.binding.paths:
        samples = _answered(companions.source, samples)
        samples.notes.append(
            "The data holds no targets, so the decoder is measured on the model's own greedy answers."
        )
    keep_outputs(module, samples, outputs)
    binding = _find_binding(module, samples)
    # Short ones first, since the probe takes the first samples.
    batches = sorted(
        _unpadded(samples, binding), key=lambda x: abs(x.content[binding.name].size - _TRIAL_LENGTH)
    )
    if not batches:
        raise InputError("Every sample is empty or a single token. Give --data longer sequences.")
    if max(samples.shapes(n)[binding.own_name][not binding.time_first] for n in samples.starts[:-1]) >= (
        _LONGEST_SAMPLE
    ):
        samples.notes.append(f"Drift is measured on the first {_LONGEST_SAMPLE} tokens of each sample.")
    time = "target" if binding.name == TARGET else "sequence"
    specs = [x for x in samples.specs or () if x.name in binding.paths and x.name != binding.name]
    specs.append(TensorSpec(binding.name, (BATCH, time), "int64"))
    axes = {name: axis for name, axis in samples.batch_axes.items() if name in binding.paths}
    return samples.remade(batches, binding, axes | {binding.name: 0}, specs)


def tokens_of(samples: Samples) -> str | None:
    """The input that a decoder continues; None for any other model."""
    return samples.binding.name if isinstance(samples.binding, TokenBinding) else None


def _starting_with(start: list[int]) -> Callable[..., Any]:
    def fill_in(module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        given = inspect.signature(module.forward).bind_partial(*args, **kwargs).arguments
        if given.get(TARGET) is not None or not (tensors := structure.tensors(given)):
            return args, kwargs
        return args, kwargs | {TARGET: torch.tensor([start]).expand(len(tensors[0]), -1)}

    return fill_in


def _answered(source: Source, samples: Samples) -> Samples:
    """The samples, each with the original's greedy answer as its target."""
    model, batches = cast(Any, source.module), []
    if not model.can_generate():
        raise InputError(f"Cannot generate with this model: it has no language-model head. {SCORING}")
    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
    length = {"max_new_tokens": _ANSWER_LENGTH - 1, "min_length": 0}
    for index in counted(_spread(samples, _ANSWERED), "Decoding the samples with the original"):
        inputs = {name: torch.tensor(x) for name, x in samples[index].items()}
        with inference(), explained("The model's own generate fails", f"Give {TARGET} in --data."):
            tokens = model.generate(**inputs, **greedy, **length, return_dict_in_generate=True).sequences
        place = samples.place(index)
        batches.append(RawBatch(place, samples[index] | {TARGET: tokens.numpy()}, (Label(None, place),)))
    specs = [*(samples.specs or ()), TensorSpec(TARGET, (BATCH, "target"), "int64")]
    specs += [
        TensorSpec(name, (BATCH, *(f"{name}_{n}" for n in range(1, x.ndim))), x.dtype.name)
        for name, x in samples[0].items()
        if is_mask(name) and name not in [spec.name for spec in specs]
    ]
    binding = replace(samples.binding, paths=samples.binding.paths | {TARGET: (TARGET,)})
    return samples.remade(batches, binding, samples.batch_axes | {TARGET: 0}, specs)


def _spread(samples: Samples, most: int) -> list[int]:
    most = min(most, max(32, _MOST_BYTES // sum(x.nbytes for x in samples[0].values())))
    return np.unique(np.linspace(0, len(samples) - 1, most).round().astype(int)).tolist()


def _find_binding(module: nn.Module, samples: Samples) -> TokenBinding:
    """The tokens are the input whose length the logits follow; of several, the last."""
    sample = samples[0]
    names = [
        name
        for name, x in sample.items()
        if x.dtype.kind in "iu" and x.ndim == 2 and not _BESIDE_TOKENS.search(name)
    ]
    if not names:
        raise InputError(
            f"--generate needs a model that takes token ids as (batch, time), and none of {listed(sample)} "
            f"is that. {SCORING}"
        )
    if not (names := [name for name in names if name in samples.batch_axes]):
        raise InputError(
            "Cannot generate with this model: its batch size is fixed, or the rows of a batch depend on each "
            f"other. {SCORING}"
        )
    found = [x for name in reversed(names) if (x := _tried(module, samples, _feeding(samples, name)))]
    if not found:
        raise InputError(
            f"--generate needs a model that takes {names[-1]} of any length, and returns the scores of the "
            f"next token at each position or at the last. This one does not. {SCORING}"
        )
    return max(found, key=lambda entry: entry[1])[0]


def _feeding(samples: Samples, name: str) -> TokenBinding:
    sample, time_first = samples[0], samples.batch_axes[name] == 1
    length = sample[name].shape[not time_first]
    followers = {
        x: _zeros(sample[x], samples.batch_axes.get(x)) for x in sample if _is_zero_state(samples, x)
    }
    alone = all(other == name or other in followers or _BESIDE_TOKENS.search(other) for other in sample)
    for other, x in sample.items():
        is_theirs = alone or other.split("_")[0] == name.split("_")[0] or re.search("causal|ahead", other)
        if other != name and is_theirs and _BESIDE_TOKENS.search(other):
            if x.shape[-2:] == (length, length) and is_mask(other):
                followers[other] = _square_mask(x, samples.batch_axes.get(other))
            elif x.size == length:
                followers[other] = _per_token(samples, other, x.shape.index(length))
    others = [other for other in sample if other != name and other not in followers]
    canonical = TARGET if others else TOKENS
    return TokenBinding(
        {each: (each,) for each in (*others, canonical)},
        own=samples.binding,
        name=canonical,
        own_name=name,
        dtype=torch.tensor(sample[name]).dtype,
        time_first=time_first,
        followers=followers,
    )


def _is_zero_state(samples: Samples, name: str) -> bool:
    """As in `forward(ids, hidden)`, where every sequence starts from zeros."""
    values = (samples[n][name] for n in _spread(samples, 64))
    return not _BESIDE_TOKENS.search(name) and all(x.dtype.kind == "f" and not x.any() for x in values)


def _zeros(x: np.ndarray, batch_axis: int | None) -> Follower:
    def make(tokens: Tensor) -> Tensor:
        sizes = [tokens.shape[0] if axis == batch_axis else n for axis, n in enumerate(x.shape)]
        return torch.zeros(sizes, device=tokens.device)

    return make


def _square_mask(x: np.ndarray, batch_axis: int | None) -> Follower:
    """The sample's own mask, with its two values, for any length. It has to be the causal one."""
    square = x.reshape(-1, *x.shape[-2:])[0]
    seen, hidden = torch.tensor(square[0, 0]), torch.tensor(square[0, -1])
    is_real = square.diagonal() == square[0, 0]
    causal = np.where(np.tri(len(square), dtype=bool), square[0, 0], square[0, -1])
    if not np.array_equal(square[is_real][:, is_real], causal[is_real][:, is_real]):
        raise InputError(
            "Cannot generate with this model: a mask among its inputs is not the plain causal one. Build the "
            f"mask inside forward. {SCORING}"
        )

    def make(tokens: Tensor) -> Tensor:
        steps = torch.arange(tokens.shape[1], device=tokens.device)
        sizes = [tokens.shape[0] * n if axis == batch_axis else n for axis, n in enumerate(x.shape[:-2])]
        mask = torch.where(steps <= steps[:, None], seen.to(tokens.device), hidden.to(tokens.device))
        return mask.expand(*sizes, -1, -1)

    return make


def _per_token(samples: Samples, name: str, time: int) -> Follower:
    x, batch_axis = samples[0][name], samples.batch_axes.get(name)
    counts = not is_mask(name) and "pos" in name.lower()
    value = _real_value(samples, name) if is_mask(name) else x.flat[0].item()
    values = (samples[n][name].ravel() for n in _spread(samples, 16))
    if not is_mask(name) and any((y != value + counts * np.arange(len(y))).any() for y in values):
        raise InputError(
            f"Cannot generate with this model: {name} has a value for each token, and those of new tokens "
            "are unknown. Leave it out of the samples."
        )
    dtype = torch.tensor(x).dtype

    def make(tokens: Tensor) -> Tensor:
        row = torch.arange(tokens.shape[1], device=tokens.device) * int(counts) + value
        row = row.to(dtype)[tuple(slice(None) if axis == time else None for axis in range(x.ndim))]
        return row.expand([tokens.shape[0] if axis == batch_axis else -1 for axis in range(x.ndim)])

    return make


def _real_value(samples: Samples, name: str) -> int:
    """What a mask holds for a real token: as in a row without padding, as the model shows, or by custom."""
    if name.endswith("attention_mask") and hasattr(samples.layout.module, "generation_config"):
        return 1  # as transformers defines it
    masks = [samples[n][name] for n in _spread(samples, 64)]
    if unpadded := [x for x in masks if x.size > 1 and x.min() == x.max()]:
        return int(unpadded[0].flat[0])
    for padding in find_padding(Original(samples.layout.module, samples.binding), samples):
        if padding.name == name:
            return int(next(x for x in masks[0].flat if x != padding.value))
    return int("pad" not in name.lower() and min(x.min() for x in masks) >= 0)


def _tried(module: nn.Module, samples: Samples, binding: TokenBinding) -> tuple[TokenBinding, bool] | None:
    """`binding` with the output that holds the logits, and whether they are given for every position."""
    batch = samples.stack([0] * _ROWS)
    tokens = batch[binding.own_name].T if binding.time_first else batch[binding.own_name]
    inputs = {name: batch[name] for name in binding.paths if name != binding.name}
    inputs[binding.name] = np.take(tokens, np.arange(_LENGTH), 1, mode="wrap").astype(np.int64)

    class Raw(Binding):
        call = staticmethod(binding.call_own)

    outputs = Original(module, Raw({})).attempt(inputs) or {}
    largest = max(int(samples[n][binding.own_name].max()) for n in _spread(samples, 64))
    for number, (name, y) in sorted(enumerate(outputs.items()), key=lambda item: "logit" not in item[1][0]):
        layout = _layout(y.shape, binding.time_first)
        if layout and y.dtype.kind == "f" and not _NOT_LOGITS.search(name):
            logits = layout(torch.tensor(y), torch.tensor(inputs[binding.name]))
            normalized = bool((logits >= 0).all() and (logits.sum(-1) - 1).abs().max() < 1e-4)
            if logits.shape[2] >= max(largest, 2):
                found = replace(binding, output=number, arrange=layout, probabilities=normalized)
                return found, logits.shape[1] > 1
    return None


def _layout(shape: tuple[int, ...], time_first: bool) -> Callable[[Tensor, Tensor], Tensor] | None:
    """How logits of this shape become (batch, time or 1, vocabulary)."""
    layouts: dict[tuple[int, ...], Callable[[Tensor, Tensor], Tensor]] = {
        (_ROWS, _LENGTH): lambda y, _: y,
        (_ROWS, 1): lambda y, _: y,
        (_ROWS,): lambda y, _: y[:, None],
        (_LENGTH, _ROWS): lambda y, _: y.transpose(0, 1),
        (1, _ROWS): lambda y, _: y.transpose(0, 1),
        (_ROWS * _LENGTH,): lambda y, x: (
            y.unflatten(0, x.shape[::-1]).transpose(0, 1) if time_first else y.unflatten(0, x.shape)
        ),
    }
    if shape[:-1] not in layouts and shape[::2] == (_ROWS, _LENGTH) and len(shape) == 3:
        return lambda y, _: y.transpose(1, 2)
    return layouts.get(shape[:-1])


def _unpadded(samples: Samples, binding: TokenBinding) -> Iterator[RawBatch]:
    size = samples[0][binding.own_name].size
    masks = [name for name in binding.followers if is_mask(name) and samples[0][name].size == size]
    real = {name: _real_value(samples, name) for name in masks}
    for index in _spread(samples, _MOST_SAMPLES):
        sample = samples[index]
        tokens = sample[binding.own_name].ravel().astype(np.int64)
        kept = np.all([np.ones(len(tokens), bool), *(sample[x].ravel() == real[x] for x in masks)], 0)
        batch: Batch = {name: sample[name] for name in binding.paths if name != binding.name}
        if kept.sum() > 1:
            yield RawBatch(samples.place(index), batch | {binding.name: tokens[kept][None, :_LONGEST_SAMPLE]})
