"""The captured model, and the few ways in which passes may edit it."""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import fx

from nnexport import torch_private
from nnexport.graph.axes import Fixing, dynamic_axes
from nnexport.graph.conditions import Condition
from nnexport.graph.layers import Call, LayerInfo, Tap
from nnexport.graph.original import Original
from nnexport.tensors import Axis, Batch, TensorSpec

UNUSED = "the model's outputs do not depend on it"


@dataclass
class Graph:
    """A functional ATen graph with flat tensor inputs and outputs, whose weights are attributes.

    Each node's `meta` holds `val` (a fake tensor with symbolic sizes), `owners` (the module calls whose
    work it does) and `taps` (the module inputs and outputs that it stands for).
    """

    module: fx.GraphModule
    original: Original
    example: Batch
    inputs: list[TensorSpec]
    outputs: list[str]
    layers: dict[Call, LayerInfo]
    fixed: dict[tuple[str, int], str] = field(default_factory=dict)  # (input, axis) -> why it is not dynamic
    fixings: dict[Axis, Fixing] = field(default_factory=dict)  # how the trace came to fix each axis
    wanted: list[TensorSpec] = field(default_factory=list)  # `inputs` as they were asked for
    sample: Batch = field(default_factory=dict)  # one of the data; `example` has two, and may be shorter
    conditions: list[Condition] = field(default_factory=list)  # on sizes; `prepare` drops the needless ones
    rolled: list[Axis] = field(default_factory=list)  # those along which a Python loop became one operation
    _owners: tuple[Call, ...] = ()
    _attributes: dict[tuple, str] = field(default_factory=dict)

    def __call__(self, batch: Batch) -> list[torch.Tensor]:
        with torch.no_grad():
            return list(self.module(*(torch.tensor(batch[spec.name]) for spec in self.inputs)))

    def nodes(self, *targets: Any) -> Iterator[fx.Node]:
        """The operations (all, or those with these targets) in order; safe to edit while iterating."""
        for node in self.module.graph.nodes:
            if node.op == "call_function" and (not targets or node.target in targets):
                yield node

    def copy(self) -> "Graph":
        """A copy to edit. It shares the weights' memory."""
        body = fx.Graph()
        body.output(body.graph_copy(self.module.graph, {}))
        module, layers = fx.GraphModule(self.module, body), copy.deepcopy(self.layers)
        parts = {name: copy.copy(getattr(self, name)) for name in ("inputs", "fixed", "conditions")}
        used = {key: name for key, name in self._attributes.items() if hasattr(module, name)}
        return dataclasses.replace(self, module=module, layers=layers, _attributes=used, **parts)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block fails, the graph is as it was before."""
        before = self.copy()
        try:
            yield
        except Exception:
            vars(self).update(vars(before))
            raise

    def results(self) -> list[fx.Node]:
        return list(cast(Sequence[fx.Node], self.module.graph.output_node().args[0]))

    def output_specs(self) -> list[TensorSpec]:
        """A dynamic axis has the name of the input axis that it equals, if any."""
        inputs = zip(self.module.graph.find_nodes(op="placeholder"), self.inputs, strict=True)
        names = {str(a): b for node, spec in inputs for a, b in zip(shape(node), spec.shape, strict=True)}
        specs = []
        for name, node in zip(self.outputs, self.results(), strict=True):
            sizes = (int(x) if x.isdigit() else names.get(x, x) for x in map(str, shape(node)))
            specs.append(TensorSpec(name, tuple(sizes), str(node.meta["val"].dtype).removeprefix("torch.")))
        return specs

    def free_axes(self) -> set[Axis]:
        """The dynamic axes that no condition limits."""
        return dynamic_axes(self.inputs) - {axis for condition in self.conditions for axis in condition.axes}

    def constant(self, arg: Any) -> torch.Tensor | None:
        """The value of a node that depends on weights alone, else None. Never write to it."""
        if not isinstance(arg, fx.Node) or not _is_constant(arg):
            return None
        value = self._evaluate(arg)
        return value if isinstance(value, torch.Tensor) else None

    def _evaluate(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return getattr(self.module, str(node.target))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._evaluate)
        assert callable(node.target)
        return node.target(*args, **kwargs)

    @contextmanager
    def editing(self, before: fx.Node, doing: Iterable[fx.Node] = ()) -> Iterator[None]:
        """New nodes go in front of `before`, and belong to the layers of `doing` (by default, its own)."""
        outer, self._owners = self._owners, owners(*(list(doing) or [before]))
        try:
            with self.module.graph.inserting_before(before):
                yield
        finally:
            self._owners = outer

    def appending(self, doing: Iterable[fx.Node]) -> AbstractContextManager[None]:
        """`editing` at the end of the graph, where every value exists. Call `put_in_order` afterwards."""
        return self.editing(self.module.graph.output_node(), doing)

    def size(self, x: fx.Node, axis: int) -> Any:
        """The length of an axis: a number if it is fixed, else a new node."""
        size = shape(x)[axis]
        return size if isinstance(size, int) else self.call(torch.ops.aten.sym_size.int, x, axis)

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Add an operation. Tensors among the arguments become weights."""
        args, kwargs = fx.node.map_aggregate(
            (args, kwargs), lambda arg: self.weight(arg) if isinstance(arg, torch.Tensor) else arg
        )
        node = self.module.graph.call_function(target, tuple(args), dict(kwargs))
        fake_args, fake_kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
        with self._fake_mode(), torch_private.python_kernels():
            node.meta.update(val=target(*fake_args, **fake_kwargs), owners=self._owners)
        return node

    def weight(self, tensor: torch.Tensor, name: str = "") -> fx.Node:
        """Add a weight. The same view of the same memory is stored once, so tied weights stay tied."""
        key = (tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride())
        if key not in self._attributes:
            owner = self._owners[0].name if self._owners else ""
            stem = re.sub(r"\W", "_", name or f"{owner}_weight", flags=re.ASCII)
            self._attributes[key] = f"w{len(self.module.graph.nodes)}_{stem}"
            while hasattr(self.module, self._attributes[key]):
                self._attributes[key] += "_"
            self.module.register_buffer(self._attributes[key], tensor.detach())
        node = self.module.graph.get_attr(self._attributes[key])
        node.meta["val"] = self._fake_mode().from_tensor(tensor.detach(), static_shapes=True)
        return node

    def _fake_mode(self) -> Any:
        return next(iter(self.module.graph.nodes)).meta["val"].fake_mode

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """`new` holds the same value as `old`: it takes over its users and its taps.

        Whatever only `old` needed is erased, and layers that ended there count as absorbed into `new`.
        """
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
        new.meta["taps"] = taps(new) + old.meta.pop("taps", [])
        new.meta["taps"] += absorbed(self._erase_unused(old))

    def _erase_unused(self, start: fx.Node) -> list[Tap]:
        lost: list[Tap] = []
        erased: set[fx.Node] = set()
        pending = [start]
        while pending:
            node = pending.pop()
            if node in erased or node.users or node.op in ("placeholder", "output"):
                continue
            pending += node.all_input_nodes
            lost += taps(node)
            erased.add(node)
            self.module.graph.erase_node(node)
        return lost

    def tidy(self) -> None:
        """Drop unused nodes and weights, and make `module` run the edited graph."""
        for node in reversed(self.module.graph.nodes):
            for tap in self._erase_unused(node):
                if tap.side != "in":
                    self.layers[tap.call].unmeasured = UNUSED
        self.drop_unused_weights()
        self.module.graph.lint()
        self.module.recompile()

    def drop_unused_weights(self) -> None:
        used = {node.target for node in self.module.graph.find_nodes(op="get_attr", sort=False)}
        for key, name in list(self._attributes.items()):
            if name not in used:
                delattr(self.module, self._attributes.pop(key))


def _is_constant(node: fx.Node) -> bool:
    seen, pending = {node}, [node]
    while pending:
        current = pending.pop()
        if current.op == "placeholder":
            return False
        fresh = [arg for arg in current.all_input_nodes if arg not in seen]
        if any(_is_symbolic(arg.meta.get("val")) for arg in fresh):  # spares the walk back to an input
            return False
        seen.update(fresh)
        pending += fresh
    return True


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not all(isinstance(size, int) for size in value.shape)


def taps(node: fx.Node) -> list[Tap]:
    return list(node.meta.get("taps", []))


def absorbed(lost: Iterable[Tap]) -> list[Tap]:
    """What becomes of taps whose value no longer exists."""
    return [dataclasses.replace(tap, side="absorbed") for tap in lost if tap.side != "in"]


def owners(*nodes: fx.Node) -> tuple[Call, ...]:
    return tuple(dict.fromkeys(call for node in nodes for call in node.meta.get("owners", ())))


def layers_of(*nodes: fx.Node) -> list[str]:
    """The names of the modules whose work these nodes do."""
    return list(dict.fromkeys(call.name for call in owners(*nodes)))


def kind_of(node: fx.Node) -> str:
    """The name of its operator, without the overload."""
    return getattr(node.target, "__name__", "").split(".")[0]


def shape(node: Any) -> tuple[Any, ...]:
    """A node's sizes: an `int` where fixed, else a `SymInt`. Compare them with `same`, never `==`."""
    is_fixed = torch.fx.experimental.symbolic_shapes.is_concrete_int  # also where tracing has fixed a symbol
    return tuple(int(size) if is_fixed(size) else size for size in node.meta["val"].shape)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal for every input. Unlike `==`, this never fixes a dynamic axis."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(a == b)


def same_shape(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def same_type(a: Any, b: Any) -> bool:
    """Whether two nodes hold tensors of one dtype and one shape."""
    values = (a.meta["val"], b.meta["val"])
    is_tensor = all(isinstance(value, torch.Tensor) for value in values)
    return is_tensor and values[0].dtype == values[1].dtype and same_shape(shape(a), shape(b))


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by name, with defaults filled in. The first is `input`, not `self`."""
    assert callable(node.target)
    named = fx.operator_schemas.normalize_function(
        node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True
    )
    assert named is not None, node
    return dict(named.kwargs)


def ancestors(roots: Sequence[fx.Node], stop: Callable[[fx.Node], bool] = lambda _: False) -> list[fx.Node]:
    """`roots` and what they need, up to the nodes where `stop` holds; each after its operands."""
    order: list[fx.Node] = []
    seen: set[fx.Node] = set()
    pending = [(node, False) for node in reversed(roots)]
    while pending:
        node, ready = pending.pop()
        if ready:
            order.append(node)
        elif node not in seen and not stop(node):
            seen.add(node)
            pending += [(node, True), *((x, False) for x in reversed(node.all_input_nodes))]
    return order


def put_in_order(graph: Graph) -> None:
    """Move each node that `appending` left at the end in front of the first that needs it."""
    output = graph.module.graph.output_node()
    for node in ancestors(list(graph.module.graph.nodes), lambda node: node.op in ("placeholder", "output")):
        output.prepend(node)
