"""A module that runs once in every step becomes one layer, however long the sequence is."""

import dataclasses
from collections import Counter
from collections.abc import Collection

from nnexport.graph.graph import Graph, taps
from nnexport.graph.layers import Call, LayerInfo, Tap


def call_counts(graph: Graph) -> Counter[str]:
    return Counter(call.name for call in graph.layers)


def merge_calls(graph: Graph, names: Collection[str]) -> None:
    """Such a layer is measured if one value holds all its steps, and else absorbed where its work ends."""
    names = {*names, *(tap.call.name for node in graph.nodes() for tap in taps(node) if tap.steps)}

    def merged(call: Call) -> Call:
        return Call(call.name) if call.name in names else call

    def kept(tap: Tap) -> Tap:
        return tap if tap.call.name not in names or tap.steps else Tap(merged(tap.call), "absorbed")

    layers: dict[Call, LayerInfo] = {}
    for call, info in graph.layers.items():
        layers.setdefault(merged(call), dataclasses.replace(info, parent=info.parent and merged(info.parent)))
    graph.layers = layers
    for node in graph.module.graph.nodes:
        node.meta["owners"] = tuple(dict.fromkeys(map(merged, node.meta.get("owners", ()))))
        remaining = (tap for tap in taps(node) if tap.side != "in" or tap.call.name not in names)
        node.meta["taps"] = list(dict.fromkeys(map(kept, remaining)))
        for tap in taps(node):
            if tap.side != "in" and tap.call.name in names:
                layers[tap.call].unmeasured = None  # only some step's value may have gone unused
