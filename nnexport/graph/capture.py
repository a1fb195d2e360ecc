"""torch.export, with every module call's inputs and outputs tagged."""

import contextlib
import io
import itertools
import operator
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal
from unittest import mock

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from nnexport import structure, torch_private
from nnexport.compare.closeness import same
from nnexport.errors import InputError, first_line
from nnexport.graph import axes, conditions, markers
from nnexport.graph.decompositions import DECOMPOSITIONS
from nnexport.graph.functional import functional
from nnexport.graph.graph import UNUSED, Graph, arguments, shape, taps
from nnexport.graph.habits import Habits, find_habits
from nnexport.graph.layers import Call, Tap
from nnexport.graph.normalize import normalize
from nnexport.graph.original import Original, inference
from nnexport.graph.recurrent.builtins import Builtins
from nnexport.graph.recurrent.lists import lengths_as_tensors
from nnexport.graph.sparse import replace_sparse
from nnexport.graph.substitutes import Substitutes
from nnexport.loading.messages import is_users, users_line
from nnexport.loading.model.attributes import Snapshot
from nnexport.tensors import Batch, TensorSpec

aten = torch.ops.aten

# A call begins, a call ends (None), or a tensor crosses its boundary.
Event = Call | None | Tap
_REMEDIES = {
    r"specialized integer": (
        "That needs a tensor's value as a Python number. For a size, write `t.item()` in place of `int(t)`, "
        "which can be traced; otherwise use tensor operations, or pass the number in as a constant."
    ),
    r"data-dependent|DataDependent": (
        "Python code there depends on a tensor's values. Use torch.where or torch.cond instead of `if`, "
        "and tensor operations instead of a loop over the values."
    ),
    r"numpy": "Use torch operations there: what NumPy computes cannot be traced.",
    r"data_ptr|data pointer": (
        "That code reads a tensor's memory, as a compiled extension does, and ONNX cannot hold it. Write "
        "that step in torch operations, or move it out of forward."
    ),
}


class _Flat(nn.Module):
    """The user's model as a function from tensors to a tuple of tensors."""

    def __init__(self, original: Original, names: Sequence[str], decompositions: dict[Any, Any]) -> None:
        super().__init__()
        self.decompositions = decompositions
        self.listener: Callable[[Any], None] = lambda _result: None
        self.around: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
        self.model, self.binding, self.names = original.module, original.binding, names
        self.builtins, self.export_branch = Builtins(), original.export_branch
        self.is_stock = False
        self.lists_lengths = bool(original.habits and original.habits.listing)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Every trace runs in this. Afterwards the model is as it was."""
        with inference(), Snapshot(self.model), self.builtins.tracing(self):
            replace_sparse(self.model)
            yield

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        copies = {name: x.clone() for name, x in zip(self.names, inputs, strict=True)}  # it may write to them
        with (
            torch_private.decomposing(self.decompositions),
            Substitutes(for_speed=not self.is_stock),
            self.builtins,
            lengths_as_tensors() if self.lists_lengths else contextlib.nullcontext(),
            torch_private.masks_taken_as_given(),
            torch_private.distributions_unchecked(),
            torch_private.in_onnx_export(self.export_branch),
            _assignable_weights(),
            self.around(),
            Snapshot(self.model, tensors=False),  # torch.export refuses a model whose attributes have changed
        ):
            result = self.binding.call(self.model, copies)
            self.listener(result)
            return self.builtins.outputs(result)


@contextlib.contextmanager
def _assignable_weights() -> Iterator[None]:
    """`layer.weight = dropout(raw)` assigns a Parameter in a run, and a plain tensor in a trace."""
    assign = nn.Module.__setattr__

    def lenient(module: nn.Module, name: str, value: Any) -> None:
        tables = torch_private.member_tables(module) if isinstance(value, torch.Tensor) else ()
        if table := next((table for table in tables if name in table), None):
            table[name] = value
        else:
            assign(module, name, value)

    with mock.patch.object(nn.Module, "__setattr__", lenient):
        yield


def capture(original: Original, example: Batch, wanted: Sequence[TensorSpec]) -> Graph:
    """Capture the model, keeping those of `wanted`'s named axes dynamic that it allows."""
    if original.export_branch:
        with contextlib.suppress(InputError):  # it may be written for the TorchScript exporter alone
            return _with_habits(original, example, wanted)
        original.export_branch = False
    return _with_habits(original, example, wanted)


def _with_habits(original: Original, example: Batch, wanted: Sequence[TensorSpec]) -> Graph:
    if original.habits is None:
        original.habits = find_habits(original.module, original.run, example, wanted)
    if (habits := original.habits) != habits.plain():
        with contextlib.suppress(InputError):
            graph = _capture(original, example, wanted, habits)
            if not (habits.caches or habits.listing) or _answers_alike(graph):
                return graph
        original.habits = habits.plain()  # the code needs a plain number, or a miss is not like a hit
    return _capture(original, example, wanted, original.habits)


def _answers_alike(graph: Graph) -> bool:
    try:
        return same(list(graph.original(graph.example).values()), graph(graph.example))
    except Exception:  # a path that the model does not take at this size may fail in any way
        return False


def _capture(original: Original, example: Batch, wanted: Sequence[TensorSpec], habits: Habits) -> Graph:
    events: list[Event] = []
    anchor: list[torch.Tensor] = []
    outputs: list[str] = []

    def emit(x: torch.Tensor, event: Event) -> None:
        torch_private.record_call(markers.EVENT, x, len(events))
        events.append(event)

    def listen(call: Call, side: Literal["in", "out"], values: list[torch.Tensor]) -> None:
        anchor[:] = anchor or values[:1]
        if side == "in":
            emit(anchor[0], call)
        for slot, x in enumerate(values):
            if x.is_floating_point() and not flat.builtins.is_packed(x):
                emit(x, Tap(call, side, slot))
            elif x.is_floating_point() and side == "out":
                emit(x, Tap(call, "absorbed", slot))
        if side == "out":
            emit(anchor[0], None)

    inputs = tuple(torch.tensor(example[spec.name]) for spec in wanted)
    flat = _Flat(original, [spec.name for spec in wanted], _expansions())
    flat.listener = lambda result: outputs.extend(structure.output_names(result, example))
    try:
        with (
            flat.tracing(),
            original.watched(listen) as layers,
            conditions.branches(habits.reads_cache) as taken,
            habits.tracing(),
            torch_private.watching_fixed_sizes() as fixed,
            torch_private.recording_frames(_in_the_model),
            contextlib.redirect_stderr(io.StringIO()),  # torch prints the graph when it fails
        ):
            program = torch.export.export(flat, inputs, dynamic_shapes=(axes.dynamic_shapes(wanted),))
            program = functional(program, DECOMPOSITIONS)
    except Exception as error:
        raise _cannot_capture(error, original) from error
    if not outputs:
        raise InputError(
            f"The model returns no tensor, only a {type(original.call(example)).__name__}. Make forward "
            "return the tensors that you need: of a distribution, its `mean` or its `logits`, say."
        )
    _read_events(program.graph_module, events)

    unlifted = program.module(check_guards=False)
    graph = Graph(_skeleton(unlifted), original, example, list(wanted), outputs, layers, wanted=list(wanted))
    _copy_body(unlifted, graph)
    placeholders = graph.module.graph.find_nodes(op="placeholder")
    graph.inputs = axes.granted(wanted, [shape(node) for node in placeholders])
    traced, sizes = conditions.traced_inputs(program, wanted), conditions.sizes_of(example)
    graph.conditions = [  # a cache's test was made to miss, though the example may hit
        x for x in conditions.recorded(traced, taken) if x.is_branch or not x.is_computable or x.holds(sizes)
    ]
    graph.fixings = axes.fixings(traced, fixed)
    graph.tidy()
    kept = {tap for node in graph.module.graph.nodes for tap in taps(node)}
    for event in events:  # unlifting has already dropped what no output depends on
        if isinstance(event, Tap) and event.side == "out" and event not in kept:
            layers[event.call].unmeasured = UNUSED
    _refuse_randomness(graph)
    normalize(graph)
    return graph


def _expansions() -> dict[Any, Any]:
    """`reshape` and `contiguous` stay: whether they copy is of no concern to ONNX."""
    kept = (aten.reshape.default, aten.contiguous.default)
    return {
        op: rule for op, rule in torch_private.aliasing_composites().items() if op not in kept
    } | DECOMPOSITIONS


def plain_capture(
    original: Original, example: Batch, wanted: Sequence[TensorSpec], decompositions: dict[Any, Any]
) -> ExportedProgram:
    """As the user would capture the model: without hooks or marks, and for the example's sizes alone."""
    inputs = tuple(torch.tensor(example[spec.name]) for spec in wanted)
    flat = _Flat(original, [spec.name for spec in wanted], decompositions)
    habits, flat.is_stock = original.habits or Habits(), True
    with flat.tracing(), habits.tracing():
        return functional(torch.export.export(flat, inputs), decompositions)


def size_tests(
    original: Original,
    example: Batch,
    specs: Sequence[TensorSpec],
    around: Callable[[dict[str, torch.Tensor]], contextlib.AbstractContextManager] = contextlib.nullcontext,
) -> tuple[list[conditions.Condition], bool]:
    """Trace the model only to hear how it tests its sizes. Also tells whether that trace came to the end.

    Unlike capture, it hears the tests of a length that a loop has already turned into a number. An axis that
    becomes a number is among the results, as equal to it. The model runs in the context that `around` makes
    of its traced inputs.
    """
    names, habits = [spec.name for spec in specs], original.habits or Habits()
    flat, traced, ends = _Flat(original, names, {}), dict[str, torch.Tensor](), list[bool]()

    def stop(*_: object) -> None:
        ends.append(True)
        raise InterruptedError

    flat.register_forward_pre_hook(lambda _, inputs: traced.update(zip(names, inputs, strict=True)))
    flat.register_forward_hook(stop)
    flat.around = lambda: around(traced)
    inputs = tuple(torch.tensor(example[name]) for name in names)
    with (
        flat.tracing(),
        conditions.branches(habits.reads_cache) as taken,
        habits.tracing(),
        torch_private.symbols_kept(),
        contextlib.suppress(Exception),  # what was heard until then still holds
    ):
        torch.export.export(flat, inputs, dynamic_shapes=(axes.dynamic_shapes(specs),))
    heard = conditions.recorded(traced, taken)
    fixings = [x for x in heard if x.term.name == "==" and [x.term.operands[0]] == x.axes]
    return [x for x in heard if x.is_branch] + fixings, bool(ends)


def _in_the_model(frames: traceback.StackSummary) -> traceback.StackSummary:
    """The innermost frame of the user's code, below the call of the model."""
    inside = itertools.dropwhile(lambda frame: frame.name != "forward", frames)
    return traceback.StackSummary.from_list([frame for frame in inside if is_users(frame.filename)][-1:])


def _read_events(module: fx.GraphModule, events: Sequence[Event]) -> None:
    """Turn the hooks' traces into each node's `owners` and `taps`, and remove them."""
    running: list[Call] = []
    for node in module.graph.nodes:
        if node.target is not markers.EVENT:
            node.meta["owners"] = tuple(running[-1:])
            continue
        x, event = node.args[0], events[node.args[1]]
        if event is None:
            running.pop()
        elif isinstance(event, Tap):
            x.meta["taps"] = [*taps(x), event]
        else:
            running.append(event)
        module.graph.erase_node(node)
    module.recompile()


def _skeleton(unlifted: fx.GraphModule) -> fx.GraphModule:
    """An empty graph with the same inputs, free of export's input checks and nested attribute names."""
    body = fx.Graph()
    for number, node in enumerate(unlifted.graph.find_nodes(op="placeholder")):
        body.placeholder(f"input_{number}").meta.update(node.meta)
    body.output(())
    return fx.GraphModule(nn.Module(), body)


def _copy_body(unlifted: fx.GraphModule, graph: Graph) -> None:
    body = graph.module.graph
    body.erase_node(body.output_node())
    copies = dict(zip(unlifted.graph.find_nodes(op="placeholder"), list(body.nodes), strict=True))
    for node in unlifted.graph.nodes:
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(unlifted)
            if isinstance(value, torch.Tensor):
                copies[node] = graph.weight(value, node.target.removeprefix("model."))
                copies[node].meta["taps"] = taps(node)
            else:  # a branch of torch.cond
                graph.module.add_module(node.name, value)
                copies[node] = body.get_attr(node.name)
        elif node.op == "output":
            body.output(tuple(copies[result] for result in node.args[0]))
        elif node.op == "call_function":
            copies[node] = body.node_copy(node, copies.__getitem__)


def _refuse_randomness(graph: Graph) -> None:
    dropout = "Pass training=self.training to dropout"
    sampling = "Return the distribution's mean, mode or parameters and draw from it outside"
    for node in graph.nodes():
        if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
            continue
        named = arguments(node)
        if any(key in named and not named[key] for key in ("dropout_p", "dropout", "train", "training")):
            continue
        remedy = dropout if "dropout" in str(node.target) else sampling
        raise InputError(
            f"The model draws random numbers in eval mode{source_line(node)}, so no result can be "
            f"compared with it. {remedy}, or make the noise an input."
        )


def _cannot_capture(error: Exception, original: Original) -> InputError:
    """Names the user's own line of code, and a remedy."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}:\n    {frames[-1].line}\n" if frames else ": "
    text = f"{type(error).__name__}: {first_line(error, 160)}"
    remedy = next(
        (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, text)),
        "Rewrite that step in plain tensor operations, or move it out of forward.",
    )
    if original.other_branch is not None:
        remedy += (
            f" The branch for `is_in_onnx_export()`{original.other_branch} was not taken, because it gives "
            "other outputs than the model. If those are what you want, make the model always take it."
        )
    return InputError(f"torch.export cannot capture the model{where}{text}\n{remedy}")


def source_line(node: fx.Node) -> str:
    """Where the user's code made this node, as `users_line` writes it; empty if unknown."""
    frames = re.findall(r'File "(.+)", line (\d+), in .*\n(.*)', node.meta.get("stack_trace") or "")
    return users_line(traceback.FrameSummary(file, int(n), "", line=code.strip()) for file, n, code in frames)
