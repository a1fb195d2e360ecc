"""A decoder's file with its cache: feed it a prompt, and then one token after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from nnexport.errors import InputError
from nnexport.results.records import Generation
from nnexport.runtimes.checks import checked_batch, failures_explained
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.tensors import BATCH, Batch, TensorSpec

TOKENS, TARGET = "input_ids", "decoder_input_ids"  # the second where other inputs feed an encoder
LOGITS, KEEP = "logits", "logits_to_keep"
METADATA_KEY = "nnexport.generation"

_CACHE, _STATE = "past_key_values.", "past_state."
_STEPS = 8


@dataclass(frozen=True)
class Names:
    """Of the inputs and outputs that the decoding loop looks after."""

    tokens: str

    @property
    def mask(self) -> str:
        return self.tokens.replace(TOKENS, "attention_mask")

    @property
    def positions(self) -> str:
        return self.tokens.replace(TOKENS, "position_ids")

    @staticmethod
    def cache(layer: int, part: str) -> tuple[str, str]:
        return f"{_CACHE}{layer}.{part}", f"present.{layer}.{part}"

    @staticmethod
    def state(number: int) -> tuple[str, str]:
        return f"{_STATE}{number}", f"present_state.{number}"

    @staticmethod
    def present(past: str) -> str:
        return past.replace(_CACHE, "present.").replace(_STATE, "present_state.")

    def is_ours(self, name: str) -> bool:
        return name in (self.tokens, self.mask, self.positions, KEEP) or name.startswith((_CACHE, _STATE))


class Encoded(dict[str, np.ndarray]):
    """What the encoder made of its inputs. It can stand for them, so that the encoder does not run again."""


class Decoder:
    """Called like the original, it scores whole sequences. `encoder` makes those inputs that never change."""

    def __init__(self, step: OrtRunner, generation: Generation, encoder: OrtRunner | None = None) -> None:
        self.step, self.generation, self.encoder = step, generation, encoder
        self.names = Names(generation.tokens)
        self.specs = {spec.name: spec for spec in step.inputs}
        self.caches = [spec for spec in step.inputs if spec.name.startswith(_CACHE)]
        self.states = [spec for spec in step.inputs if spec.name.startswith(_STATE)]
        self.others = (
            encoder.inputs if encoder else [x for x in step.inputs if not self.names.is_ours(x.name)]
        )
        self.inputs = [*self.others, self.specs[generation.tokens]]
        carried = {Names.present(spec.name) for spec in (*self.caches, *self.states)}
        self.outputs = [spec for spec in step.outputs if spec.name not in carried]
        if not generation.last_only and self.outputs[0].name == LOGITS:
            shape = (*self.inputs[-1].shape, self.outputs[0].shape[2])
            self.outputs[0] = self.outputs[0]._replace(shape=shape)

    @property
    def takes_padding(self) -> bool:
        """A recurrence would take the padding into its state."""
        return not self.states

    @property
    def can_rewind(self) -> bool:
        """Whether several tokens can be scored in one call, and then be taken back."""
        return not self.states and not self.generation.last_only

    def rows_of(self, inputs: Batch, rows: Sequence[int] | np.ndarray) -> Batch:
        if isinstance(inputs, Encoded):
            return inputs
        axes = {spec.name: spec.shape.index(BATCH) for spec in self.others if BATCH in spec.shape}
        return inputs | {name: inputs[name].take(rows, axis) for name, axis in axes.items()}

    def start(self, others: Batch, rows: int, capacity: int) -> "Decoding":
        """An empty cache with room for `capacity` tokens. The encoder runs now."""
        return Decoding(self, self.encoded(others), rows, capacity)

    def encoded(self, batch: Batch) -> "Encoded":
        if isinstance(batch, Encoded):
            return batch
        given = {spec.name: batch[spec.name] for spec in self.others}
        return Encoded(self.encoder(given) if self.encoder else given)

    def __call__(self, batch: Batch) -> Batch:
        tokens = batch[self.names.tokens]
        self.check_length(tokens.shape[1])
        feeds = self.encoded(batch) | {x.name: empty(x, len(tokens), 0) for x in (*self.caches, *self.states)}
        positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
        feeds |= self.feeds(tokens, self.visible(tokens), positions, tokens.shape[1])
        names = [spec.name for spec in self.outputs]
        return dict(zip(names, self.step.session.run(names, feeds), strict=True))

    def stepwise(self, batch: Batch) -> Batch:
        """The same scores as in use: after a prompt, the last tokens go through the cache singly."""
        tokens = batch[self.names.tokens]
        rows, length = tokens.shape
        self.check_length(length)
        prompt = length - (length // 2 if not self.caches else min(length // 2, _STEPS))
        decoding = self.start(batch, rows, length)
        logits = [decoding.feed(tokens[:, :prompt], keep=prompt)]
        logits += [decoding.feed(tokens[:, n : n + 1]) for n in range(prompt, length)]
        return {LOGITS: logits[-1] if self.generation.last_only else np.concatenate(logits, 1)}

    def check_length(self, length: int) -> None:
        if (context := self.generation.context) is not None and length > context:
            raise ValueError(f"{length:,} tokens are more than the model's context of {context:,}.")

    def visible(self, tokens: np.ndarray) -> np.ndarray:
        hidden = self.generation.padding_token
        return np.ones(tokens.shape, bool) if hidden is None else tokens != hidden

    def feeds(self, tokens: np.ndarray, mask: np.ndarray, positions: np.ndarray, keep: int) -> Batch:
        given = {self.names.tokens: tokens, self.names.mask: mask, self.names.positions: positions}
        found = {name: np.ascontiguousarray(x, np.int64) for name, x in given.items() if name in self.specs}
        return found if self.generation.last_only else found | {KEEP: np.array([keep], np.int64)}


class Stepwise:
    """A decoder with the original's inputs and outputs. A copy that exposes layers runs in one call.

    So does a candidate that still holds its encoder, which would otherwise run again in every step.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.inputs, self.outputs = decoder, decoder.inputs, decoder.outputs
        holds_encoder = decoder.others and decoder.encoder is None
        is_copy = [spec.name for spec in self.outputs] != [LOGITS]
        self._run = decoder if is_copy or holds_encoder else decoder.stepwise

    def __call__(self, batch: Batch) -> Batch:
        with failures_explained(batch := checked_batch(batch, self.inputs)):
            return self._run(batch)


def empty(spec: TensorSpec, rows: int, length: int) -> np.ndarray:
    """Zeros for a cache of `length` tokens, or for a state."""
    sizes = (n if isinstance(n, int) else rows if n == BATCH else length for n in spec.shape)
    return np.zeros(tuple(sizes), spec.dtype)


class Decoding:
    """One batch of sequences. Keys and values stay in their buffers, to which each call appends."""

    def __init__(self, decoder: Decoder, constant: Batch, rows: int, capacity: int) -> None:
        self._decoder, self._binding = decoder, decoder.step.session.io_binding()
        self._mask, self._held = np.zeros((rows, capacity), np.int64), 0
        self._counts = np.zeros((rows, 1), np.int64)
        self._caches = {spec.name: empty(spec, rows, capacity) for spec in decoder.caches}
        self._buffers = {name: _on_cpu(x) for name, x in {**constant, **self._caches}.items()}
        for name, buffer in self._buffers.items():
            self._binding.bind_ortvalue_input(name, buffer)
        for spec in decoder.caches:
            self._binding.bind_ortvalue_output(Names.present(spec.name), self._buffers[spec.name])
        self._states = {x: [empty(x, rows, 0) for _ in range(2)] for x in decoder.states}  # read, and written

    def rewind(self, count: int) -> None:
        """Forget the last tokens. The next ones overwrite their keys and values."""
        self._held, self._counts = self._held - count, self._counts - count

    def reorder(self, parents: Sequence[int]) -> None:
        """Each row goes on from that of its parent."""
        moved = [row for row, parent in enumerate(parents) if parent != row]
        sources = [parents[row] for row in moved]
        for cache in self._caches.values():
            cache[moved, :, : self._held] = cache[sources, :, : self._held]
        for spec, (_, state) in self._states.items():
            state[...] = state.take(parents, spec.shape.index(BATCH))
        self._mask[moved] = self._mask[sources]

    def feed(self, tokens: np.ndarray, mask: np.ndarray | None = None, keep: int = 1) -> np.ndarray:
        """The logits of the last `keep` of `tokens`. `mask` is false on padding, which has to come first."""
        decoder, binding, (rows, count) = self._decoder, self._binding, tokens.shape
        start, self._held = self._held, self._held + count
        counts = self._counts + (np.arange(1, count + 1) if mask is None else mask.cumsum(1))
        self._counts = counts[:, -1:]
        self._mask[:, start : self._held] = decoder.visible(tokens) & (True if mask is None else mask)
        if not start and not self._mask[:, :count].any(1).all():
            hidden = decoder.generation.padding_token
            raise InputError(f"A prompt holds only the token {hidden}, which the model hides as padding.")
        feeds = decoder.feeds(tokens, self._mask[:, : self._held], np.maximum(counts - 1, 0), keep)
        values = {name: _on_cpu(x) for name, x in feeds.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for spec, pair in self._states.items():
            pair.reverse()
            binding.bind_ortvalue_input(spec.name, _on_cpu(pair[0]))
            binding.bind_ortvalue_output(Names.present(spec.name), _on_cpu(pair[1]))
        if keep > 1 and not decoder.generation.last_only:
            binding.bind_output(LOGITS)  # this is not the declared shape, so the runtime allocates it
            decoder.step.session.run_with_iobinding(binding)
            return binding.get_outputs()[-1].numpy().copy()
        logits = np.empty((rows, 1, int(decoder.outputs[0].shape[2])), np.float32)
        binding.bind_ortvalue_output(LOGITS, _on_cpu(logits))
        decoder.step.session.run_with_iobinding(binding)
        return logits


def _on_cpu(x: np.ndarray) -> Any:
    """It shares the array's memory, and keeps the array alive."""
    return ort.OrtValue.ortvalue_from_numpy(x if x.flags.c_contiguous else np.ascontiguousarray(x))
