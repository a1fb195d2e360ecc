"""ONNX Runtime on a CPU, for a model that generates: kernels for one token at a time."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from nnexport.cache import Cache
from nnexport.drift.baseline import Comparison
from nnexport.drift.verify import Measurement, verify
from nnexport.errors import InputError
from nnexport.export.exporter import Exported
from nnexport.export.needs import CACHE
from nnexport.formatting import duration
from nnexport.generation.encoder import joined, save_in_two
from nnexport.generation.lowering import runs_each_step
from nnexport.generation.prepare import generation_of
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.loading.data.split import Split
from nnexport.precision.forms import WEIGHT_ONLY, Form
from nnexport.precision.plan import Kernels, Plan, Precisions
from nnexport.progress import announce
from nnexport.results.folder import ENCODER_FILE, MODEL_FILE
from nnexport.results.records import Pass, Size, Speed
from nnexport.runtimes.decoder import LOGITS, TOKENS, Decoder, Names, Stepwise
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.scratch import Scratch, Stopwatch, save, save_apart, size_on_disk
from nnexport.runtimes.session import open_decoder
from nnexport.runtimes.versions import spelled
from nnexport.targets.cpu import Cpu, layouts, lower
from nnexport.targets.cpu.linears import DECODING_FORMS
from nnexport.targets.target import Built, Profile, Shipped
from nnexport.tensors import Batch, Runner, resized
from nnexport.verdict.budget import Budget

GENAI_FILE = "genai_config.json"
_PROMPT, _STEPS, _GUESSES, _ROUNDS = 64, 10, 3, 3  # of the timing
_UNLIMITED = 8192
_BASELINE = "Speed and size are compared with the same decoder in fp32, whose first token takes {}."


class CpuDecoder(Cpu):
    """A step waits for its weights to come from memory, so its forms are ranked by size and not timed."""

    def check_available(self) -> None:
        if self.settings.shape_range:
            raise InputError("With --generate, the length grows with each token. Leave out --shape-range.")
        if self.settings.precision == "fp16":
            raise InputError(
                "--generate has no fp16 form, which would be no faster on a CPU. Use int8 or fp32."
            )
        if self.settings.prune or self.settings.zero_padding:
            raise InputError("--generate goes with neither --prune nor --zero-padding. Leave them out.")
        if self._runtime < CACHE:
            raise InputError(f"--generate needs ONNX Runtime {spelled(CACHE)} or later. Raise --min-runtime.")

    def specialized(
        self, exported: Exported, split: Split, scratch: Scratch, cache: Cache
    ) -> tuple[Exported, list[Pass]]:
        """The rewrites for padded batches do not apply."""
        return exported, []

    @property
    def kernels(self) -> Kernels:
        bits = 4 if self.settings.precision == "int4" else 8
        own = tuple(form for form in DECODING_FORMS if form.weight_format.bits >= bits)

        def suits(node: ir.Node, form: Form) -> bool:
            """Convolutions compute in float, since a guard's branches would not split in two files."""
            if node.op_type == "Linear" and runs_each_step(node):
                return form in own
            return form is WEIGHT_ONLY or (node.op_type != "Conv" and form not in own)

        usual = super().kernels
        return replace(
            usual, forms=(*own, *usual.forms), neighbours=_neighbours, timed=False, rates=None, suits=suits
        )

    def emulated(self, scratch: Scratch) -> Scratch:
        return _DecoderScratch(scratch.folder, scratch.threads)

    def build(
        self, graph: Graph, chosen: Precisions, profile: Profile, stopwatch: Stopwatch, folder: Path
    ) -> Built:
        def write(plan: Plan, into: Path) -> Path:
            model = lower(chosen.exported, plan, self._fusions)
            model = self.checked(model, graph)
            if generation.tokens == TOKENS:
                (save if into == folder else save_apart)(model, into / MODEL_FILE)
            else:
                save_in_two(model, into, stopwatch.sample)
            return into

        announce("Timing the decoder")
        generation, scratch = generation_of(chosen.exported.model), stopwatch.scratch
        write(chosen.plan, folder)
        plain = write(Plan(), scratch.new_folder()) if chosen.plan.weights else folder
        places = dict.fromkeys((folder, plain))
        decoders = [open_decoder(place, generation, threads=scratch.threads) for place in places]
        length = min(_PROMPT, max(1, (generation.context or _UNLIMITED) - _STEPS))
        sample = resized(decoders[0].rows_of(stopwatch.sample, [0]), [(generation.tokens, 1)], length)
        tuned = None if "tune_speed" in self.settings.skip else decoders[0]
        rounds = np.array([[_time(x, sample, guesses=x is tuned) for x in decoders] for _ in range(_ROUNDS)])
        (first, step, guessing), (fp32_first, fp32_step, _) = np.median(rounds, 0)[[0, -1]].tolist()
        speed = Speed(
            fp32_ms=fp32_step,
            result_ms=step,
            speedup=fp32_step / step,
            shapes={generation.tokens: [1, 1]},
        )
        size = Size(fp32_bytes=_bytes(plain), result_bytes=_bytes(folder))
        _write_genai_config(decoders[0], folder)
        timings = {"timed_prompt": length, "first_token_ms": first, "tokens_per_second": 1000 / step}
        if guessing:
            timings["guess_cost"] = max(guessing / step - 1, 0) / _GUESSES
        comparison = (
            Comparison(size, speed, [_BASELINE.format(duration(fp32_first))])
            if decoders[1:]
            else Comparison(size, None, [])
        )
        return Built(chosen.layers, generation=generation.model_copy(update=timings), comparison=comparison)

    def open(self, shipped: Shipped, scratch: Scratch) -> Runner:
        if shipped.provider not in (None, "cpu"):
            raise InputError("A result that generates runs on the CPU alone. Leave out --provider.")
        decoder = open_decoder(shipped.folder, generation_of(ir.load(shipped.file)), threads=scratch.threads)
        return Stepwise(decoder)

    def measure(
        self, original: Original, shipped: Shipped, split: Split, budget: Budget, scratch: Scratch
    ) -> Measurement:
        """The layers are measured on one model, so the encoder joins the decoder again."""
        file, run = shipped.file, self.open(shipped, scratch)
        if (shipped.folder / ENCODER_FILE).exists():
            save_apart(joined(shipped.folder), file := scratch.path(MODEL_FILE))
        return verify(
            original,
            run,
            file,
            shipped.inputs,
            split,
            budget,
            self.emulated(scratch),
            provisional=shipped.provisional,
        )


def _neighbours(node: ir.Node) -> np.ndarray:
    """The blockwise kernel cannot overflow, so it sets no limit on pairs of weights."""
    return np.zeros((0, 2), int) if runs_each_step(node) else layouts.neighbours(node)


class _DecoderScratch(Scratch):
    def open(self, model: ir.Model) -> Any:
        return Stepwise(Decoder(cast(OrtRunner, super().open(model)), generation_of(model)))


def _time(decoder: Decoder, sample: Batch, *, guesses: bool) -> tuple[float, float, float]:
    """Milliseconds to the first token, the encoder included; for each later one; and for a step with guesses.

    The last is 0 without `guesses`, or if the decoder takes none.
    """
    tokens = sample[decoder.generation.tokens][:1]
    steps = min(_STEPS, (decoder.generation.context or _UNLIMITED) - tokens.shape[1])
    marks = [time.perf_counter()]
    decoding = decoder.start(sample, 1, tokens.shape[1] + steps)
    for fed in (tokens, *[tokens[:, -1:]] * steps):
        decoding.feed(fed)
        marks.append(time.perf_counter())
    first, *later = 1000 * np.diff(marks)
    guessing = []
    for _ in range(3 if guesses and decoder.can_rewind and steps > _GUESSES else 0):
        decoding.rewind(1 + _GUESSES)
        start = time.perf_counter()
        decoding.feed(tokens[:, -1:].repeat(1 + _GUESSES, 1), keep=1 + _GUESSES)
        guessing.append(1000 * (time.perf_counter() - start))
    return first, float(np.median(later)), float(np.median(guessing or 0))


def _bytes(folder: Path) -> int:
    return size_on_disk(folder / MODEL_FILE) + size_on_disk(folder / ENCODER_FILE)


def _write_genai_config(decoder: Decoder, folder: Path) -> None:
    """onnxruntime-genai takes a decoder alone, whose layers all have caches of one shape."""
    generation, shapes = decoder.generation, {spec.shape for spec in decoder.caches}
    if len(shapes) != 1 or decoder.states or decoder.others or generation.padding_token is not None:
        return
    ((_, heads, _, width),) = shapes
    (past_key, present_key), (past_value, present_value) = (Names.cache(0, part) for part in ("key", "value"))
    inputs = {name: name for name in (TOKENS, decoder.names.mask, decoder.names.positions)}
    inputs |= {"past_key_names": past_key, "past_value_names": past_value}
    outputs = {LOGITS: LOGITS, "present_key_names": present_key, "present_value_names": present_value}
    context, vocabulary = generation.context or _UNLIMITED, int(decoder.outputs[0].shape[2])
    stop = [token for token in generation.stop if token < vocabulary] or [vocabulary - 1]  # it insists on one
    model = {
        "type": "decoder",
        "context_length": context,
        "vocab_size": vocabulary,
        "eos_token_id": stop,
        "pad_token_id": stop[0],
        "decoder": {
            "filename": MODEL_FILE,
            "num_hidden_layers": len(decoder.caches) // 2,
            "num_key_value_heads": heads,
            "head_size": width,
            "inputs": {key: name.replace(".0.", ".%d.") for key, name in inputs.items()},
            "outputs": {key: name.replace(".0.", ".%d.") for key, name in outputs.items()},
        },
    }
    search = {"max_length": context, "past_present_share_buffer": True}
    (folder / GENAI_FILE).write_text(json.dumps({"model": model, "search": search}, indent=1) + "\n", "utf-8")
