"""Run a Transformer's per-token layers on the real tokens alone.

    (batch, time, C) -> Gather -> (1, tokens, C) -> linear layers, norms -> Gather -> (batch, time, C)

The file works out from the masks which positions to keep, so it is right for any mask. A position that is
left out comes back as a copy of its neighbour, which nothing reads.
"""

import dataclasses
import math
from collections.abc import Iterator
from functools import cache

import numpy as np
import onnx_ir as ir

from nnexport.cache import Cache
from nnexport.compare.closeness import FLOAT_NOISE, difference
from nnexport.export import standard
from nnexport.export.editing import SEEN, Editor, extracted, operand, source
from nnexport.export.exporter import Exported
from nnexport.graph.graph import absorbed
from nnexport.graph.outcome import Applied, Outcome, Refused
from nnexport.graph.positions import MASKED
from nnexport.loading.data.split import Part, Split
from nnexport.runtimes.scratch import Scratch
from nnexport.targets.cpu.padding_proof import Cutoff, MaskedSoftmax, Proof, Slicing, Stride

_SHOWN = MASKED / 5  # beside a key with a bias above this, a masked one weighs exactly nothing
_OVERHEAD = 6e6  # finding the tokens takes about as long as this many multiplications
_PADDED_BATCH, _UNNOTICED = 8, 0.02  # the rows of a batch that needs padding; a share of the time
_SAMPLES, _CONFIRMED = 32, 4
_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose")
_TOKENS = "kept_tokens"
_FLOAT, _INT = ir.DataType.FLOAT, ir.DataType.INT64
_ZERO, _ONE = np.float32(0), np.float32(1)


def skip_padding(
    exported: Exported, split: Split, scratch: Scratch, confirmed: Cache
) -> tuple[Exported, list[Outcome]]:
    result, axes = exported.copy(), split.held_out.samples.batch_axes
    graph = result.model.graph
    batch = next((x.shape[axes[str(x.name)]] for x in graph.inputs if x.name in axes and x.shape), 1)
    refusals: list[Outcome] = []
    for length in _lengths(graph, batch):
        proof = Proof(graph, batch, length)
        if not proof.met_padding:
            continue
        linears = [node for node in proof.packed if node.op_type == "Linear"]
        names = list(dict.fromkeys(call.name for node in linears for call in result.owners_of(node)))
        if proof.leak is not None:
            refusals.append(Refused(names, _refusal(proof.leak, result)))
            continue
        weights = sum(math.prod(shape.numpy()) for x in linears if (shape := source(x, 1).shape))
        _Packing(result, proof).rewrite()
        kept = _kept_in_samples(result, split, scratch)
        spared = np.mean([_PADDED_BATCH * (row == 0).sum() + _UNNOTICED * len(row) for row in kept])
        if spared * weights <= _OVERHEAD:
            hidden = np.mean(np.concatenate(kept) == 0)
            reason = f"masks hide {hidden:.0%} of the samples' positions: too few, for layers of this size"
            return exported, [Refused(names, reason)]
        if not (confirmed := confirmed.at(stage="skipped padding")).read():
            _confirm(exported, result, split.held_out.first(_CONFIRMED), {len(row) for row in kept}, scratch)
            confirmed.write(True)
        return result, [Applied(names, "computed for real tokens alone, since masks hide the others")]
    return exported, refusals[:1]


def _refusal(leak: ir.Node | ir.Value, exported: Exported) -> str:
    if isinstance(leak, ir.Value):
        return f"'{leak.name}' holds the padded positions: give them up with --zero-padding or --output"
    layer = next((f" in {call.name}" for call in exported.owners_of(leak) if call.name), "")
    return f"padded positions may reach an output through the {leak.op_type}{layer}"


def _kept_in_samples(exported: Exported, split: Split, scratch: Scratch) -> list[np.ndarray]:
    name = str(exported.kept)
    run = scratch.open(standard.lowered(extracted(exported.model, [name])))
    return [row for batch in split.held_out.first(_SAMPLES) for row in run(batch)[name + SEEN]]


def _confirm(plain: Exported, packed: Exported, samples: Part, lengths: set[int], scratch: Scratch) -> None:
    """The samples have padding only at one end, so the proof is also tried with their positions shuffled."""
    batches = list(samples)
    for batch in batches[:]:
        batches.append(shuffled := dict(batch))
        for name, x in batch.items():
            for axis in [n for n, size in enumerate(x.shape) if size in lengths][:1]:
                shuffled[name] = x.take(np.random.default_rng(0).permutation(x.shape[axis]), axis)
    runs = (scratch.open(standard.lowered(each.model)) for each in (plain, packed))
    for expected, actual in zip(*(list(map(run, batches)) for run in runs), strict=True):
        for name in (name for name, y in expected.items() if y.dtype.kind == "f" and np.isfinite(y).all()):
            if (error := difference(expected[name], actual[name], FLOAT_NOISE**2)) > FLOAT_NOISE:
                raise ArithmeticError(f"'{name}' changes by {error:.2g} without the padding")


def _lengths(graph: ir.Graph, batch: int | ir.SymbolicDim) -> list[int | ir.SymbolicDim]:
    """The sizes beside the batch in what linear layers read."""
    shapes = (source(node).shape for node in graph if node.op_type == "Linear")
    pairs = [shape[:2] for shape in shapes if shape is not None and len(shape) == 3 and batch in shape[:2]]
    sizes = (size for pair in pairs for size in pair if size not in (batch, 1))
    return [] if batch == 1 else list(dict.fromkeys(sizes))


class _Packing:
    def __init__(self, exported: Exported, proof: Proof) -> None:
        self.exported, self.proof, self.editor = exported, proof, Editor(exported.model)
        self.editor.anchor, self.op = proof.packed[0], self.editor.op
        first = source(proof.packed[0])
        sizes = [self.op("Shape", first, start=n, end=n + 1) for n in range(2)]
        self.rows, self.length = sizes if proof.orders[first] == "batch_first" else reversed(sizes)
        self.both = self.op("Concat", self.rows, self.length, axis=0)
        self.picks, self.places = cache(self._picks), cache(self._places)
        self.packed: dict[ir.Value, ir.Value] = {}
        self.shapes = {value: value.shape for value in proof.orders}

    def rewrite(self) -> None:
        proof, op = self.proof, self.op
        self.keep = self._kept()
        flat = op("Reshape", self.keep, [-1])
        self.kept = op("NonZero", flat)  # (1, tokens)
        self.ranks = op("Reshape", op("Sub", op("CumSum", flat, np.int64(0)), np.int64(1)), self.both)
        inside = set(proof.packed)
        outside = {
            y: [use for use in y.uses() if use.node not in inside] for n in proof.packed for y in n.outputs
        }
        for node in proof.packed:
            self.editor.anchor = node
            self._pack(node)
        whole = {y: self._unpack(y) for y, uses in outside.items() if uses}
        for y, unpacked in whole.items():
            for node, index in outside[y]:
                node.replace_input_with(index, unpacked)
        self.editor.model.graph.sort()
        self.editor.finish()
        self._move_taps(whole)
        self.exported.kept = str(self.keep.name)

    def _pack(self, node: ir.Node) -> None:
        if node.op_type in _VIEWS:
            self.packed[node.outputs[0]] = self.packed[source(node)]
            return
        for index, x in enumerate(node.inputs):
            if x is not None and x in self.proof.orders:
                if x not in self.packed:
                    rows = self.op("Reshape", x, [-1, self._width(x)])
                    self.packed[x] = self._typed(self.op("Gather", rows, self.picks(self.proof.orders[x])), x)
                node.replace_input_with(index, self.packed[x])
        if "axis" in node.attributes or node.op_type == "Split":
            node.attributes["axis"] = ir.AttrInt64("axis", -1)
        if node.op_type == "Slice" or node.op_type.startswith("Reduce"):
            node.replace_input_with(3 if node.op_type == "Slice" else 1, self.editor.constant([-1]))
        self.packed.update((y, self._typed(y, y)) for y in node.outputs)

    def _width(self, value: ir.Value) -> int:
        return int(str((self.shapes[value] or [0])[-1]))

    def _typed(self, packed: ir.Value, like: ir.Value) -> ir.Value:
        packed.type, packed.shape = like.type, ir.Shape([1, _TOKENS, self._width(like)])
        return packed

    def _picks(self, order: str) -> ir.Value:
        """The kept tokens' numbers, in a tensor of that order."""
        if order == "batch_first":
            return self.kept
        row, position = self.op("Div", self.kept, self.length), self.op("Mod", self.kept, self.length)
        return self.op("Add", self.op("Mul", position, self.rows), row)

    def _places(self, order: str, flat: bool, part: int, parts: int) -> ir.Value:
        """For each position, the row of the packed tensor that holds it."""
        found = self.ranks if order == "batch_first" else self.op("Transpose", self.ranks, perm=[1, 0])
        found = self.op("Reshape", found, [-1]) if flat else found
        return self.op("Add", self.op("Mul", found, np.int64(parts)), np.int64(part)) if parts > 1 else found

    def _unpack(self, value: ir.Value) -> ir.Value:
        """A piece of an even split, such as the queries, is read from the whole, which spares a copy."""
        packed, width, shape = self.packed[value], self._width(value), self.shapes[value]
        node, part, parts = packed.producer(), 0, 1
        assert node is not None and shape is not None
        self.editor.anchor = node
        if node.op_type == "Split" and all(self._width(y) == width for y in node.outputs):
            packed, part, parts = source(node), node.outputs.index(packed), len(node.outputs)
        places = self.places(self.proof.orders[value], len(shape) == 2, part, parts)
        result = self.op("Gather", self.op("Reshape", packed, [-1, width]), places)
        result.type, result.shape = value.type, shape
        return result

    def _move_taps(self, whole: dict[ir.Value, ir.Value]) -> None:
        """A layer is compared at the kept positions. One that is wrong at others is absorbed."""
        before, taps = self.exported.taps, dict[str, list]()
        for value in self.proof.spoiled:
            own = before.get(str(value.name), [])
            if own and value in self.packed and value in self.proof.orders:
                packed = self.packed[value]
                is_packed = (node := packed.producer()) is not None and node.graph is not None
                tensor, order = packed if is_packed else whole.get(value, packed), self.proof.orders[value]
                taps.setdefault(str(tensor.name), []).extend(
                    dataclasses.replace(tap, tokens=order, packed=is_packed) for tap in own
                )
            elif own:
                taps.setdefault(str(value.name), []).extend(
                    absorbed(own) if self.proof.is_wrong(value) else own
                )
        spoiled = {value.name for value in self.proof.spoiled}
        self.exported.taps = {name: own for name, own in before.items() if name not in spoiled} | taps

    # Which positions to keep. Each flag is a float, since older runtimes reduce no booleans.

    def _kept(self) -> ir.Value:
        """(batch, time), in 0 and 1. A query that sees no key averages its row, so that is kept whole."""
        op, readers = self.op, self.proof.readers
        softmaxes = dict.fromkeys(x for x in readers if isinstance(x, MaskedSoftmax))
        seen = [self._softmax(softmax) for softmax in softmaxes]
        flags = [*(keys for keys, _ in seen), *self._directly_read()]
        wanted = op("Expand", op("Max", *flags), self.both)
        blind = [
            op("Mul", rows, wanted) if x.queries is not None else rows
            for x, (_, rows) in zip(softmaxes, seen, strict=True)
        ]
        count = op("Squeeze", op("Mul", self.rows, self.length), [0])
        first = op(
            "Reshape", op("Equal", op("Range", np.int64(0), count, np.int64(1)), np.int64(0)), self.both
        )
        keep = op("Max", wanted, self._flag(first), *(op("ReduceMax", x, [1]) for x in blind))
        keep = op("Cast", keep, to=_INT)
        keep.dtype = _INT
        return keep

    def _directly_read(self) -> Iterator[ir.Value]:
        op = self.op
        positions = op("Range", np.int64(0), op("Squeeze", self.length, [0]), np.int64(1))
        for reader in self.proof.readers:
            if isinstance(reader, Cutoff):
                zero = op("Equal", self._flag(reader.mask), _ZERO)
                passes = self._flag(zero if reader.inverted else op("Not", zero))
                yield self._by_position(passes, reader.rank, reader.batch, reader.positions)
            elif isinstance(reader, Slicing):
                node = reader.node
                rest = (
                    [*node.inputs[1:3], [0], operand(node, 4)] if node.op_type == "Slice" else node.inputs[1:]
                )
                picked = op("Reshape", op(node.op_type, positions, *rest), [-1, 1])
                yield op("Min", op("ReduceSum", self._flag(op("Equal", picked, positions)), [0]), _ONE)

    def _softmax(self, softmax: MaskedSoftmax) -> tuple[ir.Value, ir.Value]:
        """The keys that some query sees, and the queries that see none."""
        op = self.op
        bias = self.editor.constant(np.zeros([1] * softmax.rank, np.float32))
        for term in softmax.terms:
            value = self._flag(term.value) if isinstance(term.value, ir.Value) else np.float32(term.value)
            if term.condition is None:
                bias = op("Add", bias, value)
            else:
                bias = op("Where", term.condition, *((value, bias) if term.when else (bias, value)))
        sees = self._flag(op("Greater", op("ReduceMax", bias, [softmax.keys]), np.float32(_SHOWN)))
        seen = op("Mul", self._flag(op("Greater", bias, np.float32(MASKED))), sees)
        queries = softmax.keys if softmax.queries is None else softmax.queries
        return (
            self._by_position(seen, softmax.rank, softmax.batch, softmax.keys),
            self._by_position(op("Sub", _ONE, sees), softmax.rank, softmax.batch, queries),
        )

    def _flag(self, value: ir.Value) -> ir.Value:
        return self.op("Cast", value, to=_FLOAT)

    def _by_position(self, flags: ir.Value, axes: int, batch: Stride, positions: int) -> ir.Value:
        """Whether any flag is set, for each row and position, ready to broadcast to (batch, time)."""
        op = self.op
        flags = op("Expand", flags, [1] * axes)
        if others := [n for n in range(axes) if n not in (batch.axis, positions)]:
            flags = op("ReduceMax", flags, others, keepdims=0)
        flags = flags if batch.axis < positions else op("Transpose", flags, perm=[1, 0])
        if batch.step == 1:
            return flags
        flags = op("Expand", flags, op("Mul", self.both, [batch.step, 1]))  # the heads share the batch's axis
        heads = op("Reshape", flags, op("Concat", self.rows, [batch.step], self.length, axis=0))
        return op("ReduceMax", heads, [1], keepdims=0)
