"""The weights that could be stored in int8, each with the nodes that use it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import array, attribute, operand, source
from nnexport.export.exporter import Exported
from nnexport.graph.layers import Call
from nnexport.graph.outcome import Refused
from nnexport.passes.keep_float import kept_float
from nnexport.targets.plan import WEIGHTED
from nnexport.targets.weights import is_lookup


@dataclass(eq=False)
class Site:
    """All users of one weight get the same precision, so that a shared or tied weight is stored once."""

    value: ir.Value
    nodes: list[ir.Node] = field(default_factory=list)  # linear layers, or convolutions
    lookups: list[ir.Node] = field(default_factory=list)
    owners: tuple[Call, ...] = ()
    recurrent: bool = False  # it is used in every step of a loop

    @property
    def name(self) -> str:
        return str(self.value.name)

    @property
    def weight(self) -> np.ndarray:
        weight = array(self.value)
        assert weight is not None
        return weight

    @property
    def op(self) -> str:
        return self.nodes[0].op_type if self.nodes else "Gather"

    @property
    def groups(self) -> int:
        return attribute(self.nodes[0], "group", 1) if self.nodes else 1

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(call.name for call in self.owners))


def find_sites(exported: Exported, keep_float: Sequence[str]) -> Iterator[Site | Refused]:
    sites: dict[ir.Value, Site] = {}
    for node in exported.model.graph:
        if node.op_type not in WEIGHTED and not is_lookup(node):
            continue
        weight = source(node, 0 if node.op_type == "Gather" else 1)
        owners = exported.owners_of(node)
        if any(value is not None and array(value) is None for value in (weight, operand(node, 2))):
            yield Refused([call.name for call in owners], "its weight or bias is computed from the input")
        elif weight.dtype == ir.DataType.FLOAT:
            site = sites.setdefault(weight, Site(weight))
            (site.lookups if node.op_type == "Gather" else site.nodes).append(node)
            site.owners += owners
    for site in sites.values():
        if reason := kept_float(exported, site.owners, keep_float) or obstacle(site):
            yield Refused(site.layers, reason)
        else:
            yield site


def obstacle(site: Site) -> str | None:
    if any(user not in site.nodes and user not in site.lookups for user in site.value.consumers()):
        return "other operations need its weight in float, so int8 would store it twice"
    if len({(node.op_type, attribute(node, "group")) for node in site.nodes}) > 1:
        return "different kinds of layer share its weight"
    if not site.weight.size or not np.isfinite(site.weight).all():
        return "its weight is empty or not finite"
    return None
