import io
import json

import pytest
import torch
from rich.console import Console
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nnexport import cli
from nnexport.graph.cost import flops
from nnexport.graph.original import inference
from nnexport.graph.rolling import roll_loops
from nnexport.jobs.inspection import inspect, layer_costs
from nnexport.passes.pack_gates import pack_gates
from nnexport.report.inspection import print_inspection
from tests.support import Net, captured, captured_static


def torch_flops(model, x):
    """torch's counter has no formula for its fused CPU kernels, so they are turned off."""
    unfused = torch.backends.mkldnn.flags(enabled=False)
    with inference(), unfused, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def odd_cell(m, x):
    h = x.new_zeros(x.shape[0], 8)
    for step in x.unbind(1):
        h = m.b(h + step).sin() * h.cos()
    return h


COUNTED = {
    "convolutions": (
        lambda: nn.Sequential(nn.Conv2d(4, 6, 3, 2, groups=2), nn.ConvTranspose2d(6, 4, 3, 2, groups=2)),
        (4, 9, 9),
    ),
    "attention": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (5, 8)),
    "lstm": (lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True), (5, 8)),
    "gru": (lambda: nn.GRU(8, 6, batch_first=True), (5, 8)),
    "products": (lambda: Net(lambda m, x: torch.einsum("btk,bsk->bts", x, x) @ x), (5, 8)),
    "loop": (lambda: Net(odd_cell, b=nn.Linear(8, 8)), (5, 8)),
}


@pytest.mark.parametrize("case", COUNTED)
def test_flops_agree_with_torch(case):
    make, size = COUNTED[case]
    model, x = Net(lambda m, x: m.inner(x), inner=make()).eval(), torch.randn(2, *size)
    expected = torch_flops(model, x)
    graph = (captured if case in ("products", "loop") else captured_static)(model, x=x)
    assert sum(layer.flops for layer in layer_costs(graph.original, graph.example)) == expected > 0
    assert sum(map(flops, graph.nodes())) == expected
    graph, _ = roll_loops(graph)
    list(pack_gates(graph))
    graph.tidy()
    assert sum(map(flops, graph.nodes())) == expected


def test_layers_of_a_tied_model():
    def forward(m, x):
        return m.head(m.up(m.down(m.mix(m.mix(m.table(x))).relu())).relu())

    parts = {"head": nn.Linear(8, 50, bias=False), "table": nn.Embedding(50, 8), "mix": nn.Linear(8, 8)}
    model = Net(forward, **parts, down=nn.Linear(8, 2), up=nn.Linear(2, 8), unused=nn.Linear(1, 1))
    model.head.weight = model.table.weight
    found = inspect(model, input=["x=batch,5:int64"])
    layers = {layer.name: layer for layer in found.layers}

    assert list(layers) == ["", "table", "mix", "down", "up", "unused", "head"]
    assert found.shapes == {"x": [1, 5]}
    assert found.total.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert found.total.flops == torch_flops(model, torch.zeros(1, 5, dtype=torch.int64))
    assert (layers["table"].parameters, layers["table"].tied_to) == (0, ["head"])
    assert layers["table"].bytes == 5 * 8 + 2 * 5 * 8 * 4
    assert (layers["mix"].calls, layers["unused"].calls) == (2, 0)
    down = layers["down"]
    assert (down.inputs, down.outputs, down.flops) == ([[1, 5, 8]], [[1, 5, 2]], 2 * 5 * 8 * 2)
    assert down.bytes == 4 * (5 * 8 + 8 * 2 + 2 + 5 * 2)
    assert down.intensity == down.flops / down.bytes
    merges = [(entry.applied, entry.layers) for entry in found.passes if entry.name == "merge_linears"]
    assert merges == [(True, ["mix"]), (False, ["down", "up"])]
    assert found.int8_candidates == ["table", "mix", "down", "up", "head"]

    layers["up"].name = "[red]up\x1b"
    console = Console(file=io.StringIO(), width=80)
    print_inspection(console, found)
    text = console.file.getvalue()
    assert "[red]up" in text and "\x1b" not in text
    assert "table is tied to head" in text and "merge_linears refuses: the narrow layer" in text


def test_the_command_needs_no_data_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.save(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)).eval(), "model.pt")
    with pytest.raises(SystemExit) as stop:
        cli.main(["inspect", "model.pt", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert stop.value.code == 0
    assert (found["total"]["flops"], found["total"]["parameters"]) == (2 * 4 * 6, 30 + 12)
    assert [(entry["pass"], entry["applied"]) for entry in found["passes"]] == [("fold_batchnorm", True)]
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]
