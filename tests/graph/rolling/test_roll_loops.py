from bisect import bisect
from collections import deque

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import nn

from nnexport import models
from nnexport.errors import InputError
from nnexport.graph import loops
from nnexport.graph.conditions import broken
from nnexport.graph.original import Original
from nnexport.loading.data.binding import Binding
from tests.graph.rolling.support import (
    TIME,
    Net2,
    assert_layers_accounted_for,
    assert_right,
    in_onnxruntime,
    in_torch,
    packed,
    recurrences,
)
from tests.jobs import error, optimize, run_plain
from tests.support import Net, mostly_slow, op_counts

X = torch.randn(2, TIME, 3, generator=torch.Generator().manual_seed(0))


def check(model, cells, *, onnx=None, lengths=(1, 4, 17), **inputs):
    graph, outcomes = packed(model, **inputs)
    assert all(outcome.applied for outcome in outcomes), outcomes
    assert recurrences(graph) == cells
    assert not [condition for condition in graph.conditions if condition.is_branch]
    assert_layers_accounted_for(graph)
    assert_right(graph, in_torch(graph), inputs, lengths)
    if onnx:
        run, ops = in_onnxruntime(graph)
        assert onnx in ops
        assert_right(graph, run, inputs, lengths)
    return graph


def zeros(x, width=4):
    return x.new_zeros(x.shape[0], width)


@pytest.mark.parametrize(
    ("make", "cells", "onnx"),
    [
        (lambda: models.TextbookLSTM(3, 4, batch_first=True), ["lstm"], "LSTM"),
        (lambda: models.TextbookGRU(3, 4, batch_first=True), ["gru_reset_first"], "GRU"),
        (lambda: models.TextbookRNN(3, 4, batch_first=True, bias=False), ["rnn_tanh"], None),
        pytest.param(
            lambda: models.LSTM(3, 4, batch_first=True, proj_size=2), ["scan"], "Scan", marks=pytest.mark.slow
        ),
        pytest.param(
            lambda: models.GRU(3, 4, batch_first=True, bidirectional=True),
            ["gru"] * 2,
            "GRU",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: models.RNN(3, 4, 2, "relu", batch_first=True),
            ["rnn_relu"] * 2,
            "RNN",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_reference_layers_pack(make, cells, onnx):
    check(make(), cells, onnx=onnx, input=X)


@pytest.mark.slow
def test_an_unbatched_sequence():
    check(models.LSTM(3, 4), ["lstm"], input=X[0])


def test_layers_stacked_inside_one_loop_come_apart():
    def forward(self, x):
        first, second, out = None, None, torch.zeros(x.shape[0], x.shape[1], 2)
        for t in range(x.size(1)):
            first = self.first(self.embed(x[:, t]), first)
            second = self.second(first[0], second)
            out[:, t, :] = self.head(second).softmax(-1)
        return out

    parts = {"first": nn.LSTMCell(3, 4), "second": nn.GRUCell(4, 4), "head": nn.Linear(4, 2)}
    check(
        Net(forward, embed=nn.Embedding(5, 3), **parts),
        ["lstm", "gru"],
        onnx="LSTM",
        x=torch.randint(5, (2, TIME)),
    )


def test_a_projection_made_before_the_loop_and_a_state_made_from_another_input():
    def forward(self, x, y):
        h, projected, out = torch.tanh(self.bridge(y)), self.w(x).transpose(0, 1), torch.empty(0)
        for step in projected.split(1):
            h = torch.tanh(step.squeeze(0) + self.u(h) + self.context(y))
            out = torch.cat([out, h.unsqueeze(1)], 1)
        return out / x.shape[1]

    parts = {
        "bridge": nn.Linear(6, 4),
        "context": nn.Linear(6, 4),
        "w": nn.Linear(3, 4),
        "u": nn.Linear(4, 4),
    }
    graph = check(Net2(forward, **parts), ["rnn_tanh"], x=X, y=torch.randn(2, 6))
    assert op_counts(graph)["linear"] == 1


def test_a_layer_normalized_cell_is_scanned_with_its_projection_hoisted():
    def forward(self, x):
        h, c, out = zeros(x), zeros(x), []
        for step in x.unbind(1):
            i, f, g, o = (gate(torch.cat([step, h], 1)) for gate in self.gates)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * self.norm(c.view(x.size(0), -1)).tanh()
            out.append(h)
        return torch.stack(out, 1)

    model = Net(forward, gates=nn.ModuleList(nn.Linear(7, 4) for _ in range(4)), norm=nn.LayerNorm(4))
    graph = check(model, ["scan"], onnx="Scan", x=X)
    (scan,) = graph.nodes(torch.ops.nnexport.scan.default)
    assert op_counts(graph)["linear"] == scan.args[0].count("aten.linear") == 1


def test_a_loop_that_compares_its_counter_with_lengths():
    def forward(self, x, y):
        h = zeros(x)
        for t in reversed(range(x.shape[1])):
            h = torch.where((t < y)[:, None], self.cell(x[:, t], h), h)
        return h

    check(Net2(forward, cell=nn.GRUCell(3, 4)), ["scan"], onnx="Scan", x=X, y=torch.tensor([TIME, 2]))


def test_a_first_step_that_differs_still_runs_at_length_one():
    def forward(self, x):
        out = [self.w(x[:, 0]).tanh()]
        for t in range(1, x.shape[1]):
            out.append((self.w(x[:, t]) + self.u(out[-1])).tanh())
        return torch.stack(out, 1), sum(out) / len(out)

    check(Net(forward, w=nn.Linear(3, 4), u=nn.Linear(4, 4)), ["scan"] * 2, onnx="Scan", x=X)


def test_a_loop_after_a_strided_convolution():
    def forward(self, x):
        return self.rnn(F.relu(self.conv(x.transpose(1, 2))).permute(2, 0, 1))[0][-1]

    model = Net(forward, conv=nn.Conv1d(3, 3, 3, stride=2), rnn=models.TextbookRNN(3, 4))
    check(model, ["rnn_tanh"], lengths=(3, 8, 31), x=X)


class SelectiveScan(nn.Module):
    """A Mamba block, as its plain implementations write it."""

    def __init__(self):
        super().__init__()
        self.read, self.conv = nn.Linear(3, 8), nn.Conv1d(4, 4, 4, padding=3, groups=4)
        self.select, self.decay = nn.Linear(4, 8), nn.Parameter(torch.randn(4, 2))

    def forward(self, x):
        batch, length, _ = x.shape
        x, gate = self.read(x).chunk(2, -1)
        x = F.silu(rearrange(self.conv(rearrange(x, "b l d -> b d l"))[:, :, :length], "b d l -> b l d"))
        delta, into, out = self.select(x).split([4, 2, 2], -1)
        keep = einsum(F.softplus(delta), -self.decay.exp(), "b l d, d n -> b l d n").exp()
        add = einsum(F.softplus(delta), into, x, "b l d, b l n, b l d -> b l d n")
        state, steps = torch.zeros(batch, 4, 2), []
        for t in range(length):
            state = keep[:, t] * state + add[:, t]
            steps.append(einsum(state, out[:, t, :], "b d n, b n -> b d"))
        return torch.stack(steps, 1) * F.silu(gate)


def test_a_causal_convolution_that_is_cut_to_the_length_before_the_loop():
    check(SelectiveScan(), ["scan"] * 2, onnx="Scan", x=X)


@pytest.mark.parametrize(
    "before",
    mostly_slow(
        cuts := [
            lambda x, n: x[:, :n],
            lambda x, n: F.pad(x, (0, 0, 2, 0))[:, -n:],
            lambda x, n: x - x[:, n - 1 : n],
            lambda x, n: x + torch.arange(50.0).sin()[:n, None],
        ],
        cuts[:1],
    ),
)
def test_the_length_as_an_index_before_the_loop(before):
    model = Net(lambda m, x: m.rnn(before(x, x.shape[1]))[0], rnn=models.TextbookRNN(3, 4, batch_first=True))
    check(model, ["rnn_tanh"], x=X)


def test_code_outside_the_loop_that_differs_by_length_is_not_blamed_on_the_steps():
    model = _after_the_loop(lambda _, states: states[-1].sin() if len(states) % 2 else states[-1].cos())
    assert "runs other operations at another length" in packed(model, x=X)[0].fixed["x", 1]


@pytest.mark.parametrize(
    ("skip", "node", "applied"),
    [
        ("pack_gates", "Scan", {"roll_loops"}),
        pytest.param("roll_loops", "Tanh", {"pack_gates"}, marks=pytest.mark.slow),
    ],
)
def test_rolling_and_packing_are_skipped_separately(skip, node, applied, tmp_path):
    model = Net(lambda m, x: m.rnn(x)[0], rnn=models.TextbookLSTM(3, 4, batch_first=True)).eval()
    result = optimize(model, X, tmp_path, precision="fp32", skip=[skip])
    x = X if skip == "roll_loops" else torch.randn(3, 20, 3)
    assert error(model(x), *run_plain(result, x=x)) < 1e-5
    assert {entry.name for entry in result.report.passes} & {"roll_loops", "pack_gates"} == applied
    nodes = {each.op_type for each in ir.load(result.path / "model.onnx").graph}
    assert node in nodes and "LSTM" not in nodes


def test_a_convolution_of_each_frame_is_hoisted():
    def forward(self, x):
        h = None
        for t in range(x.shape[1]):
            h = self.cell(self.cnn(x[:, t]).flatten(1), h)
        return h

    cnn = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    check(Net(forward, cnn=cnn, cell=nn.RNNCell(2, 4)), ["rnn_tanh"], x=torch.randn(2, TIME, 1, 4, 4))


@pytest.mark.slow
def test_an_attending_decoder_has_a_length_of_its_own():
    def forward(self, x, y):
        memory, h = self.encoder(x)
        out = []
        for t in range(y.shape[1]):
            weights = torch.bmm(memory, h.unsqueeze(2)).softmax(1)
            h = self.decoder(torch.cat([y[:, t], (weights * memory).sum(1)], 1), h)
            out.append(h)
        return torch.stack(out, 1)

    model = Net2(forward, encoder=models.TextbookRNN(3, 4, batch_first=True), decoder=nn.RNNCell(7, 4))
    graph = check(model, ["rnn_tanh", "scan"], x=X, y=X + 1)
    run, _ = in_onnxruntime(graph)
    assert_right(graph, run, {"x": X, "y": X[:, :2]})


def test_a_builtin_layer_that_is_called_one_step_at_a_time():
    def forward(self, x):
        h, out = None, []
        for t in range(x.shape[1]):
            y, h = self.rnn(x[:, t : t + 1], h)
            out.append(y)
        return torch.cat(out, 1)

    graph = check(Net(forward, rnn=nn.GRU(3, 4, batch_first=True)), ["scan"], onnx="Scan", x=X)
    assert graph.inputs[0].shape[2] == 3


@pytest.mark.slow
def test_one_cell_that_runs_both_ways_in_one_loop():
    def forward(self, x):
        ahead = back = zeros(x)
        for t in range(x.shape[1]):
            ahead, back = self.cell(x[:, t], ahead), self.cell(x[:, -1 - t], back)
        return torch.cat([ahead, back], 1)

    check(Net(forward, cell=nn.RNNCell(3, 4)), ["rnn_tanh"] * 2, x=X)


def _with_loop(step):
    def forward(self, x):
        h = zeros(x)
        for t in range(x.shape[1]):
            h = step(self.cell(x[:, t], h), t)
        return h

    return Net(forward, cell=nn.RNNCell(3, 4))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda h, t: h * 0.9**t, "does not do the same work in every step"),
        (lambda h, t: h if t < 20 else -h, "at length 67"),
    ],
)
def test_a_loop_that_cannot_be_rolled_keeps_its_axis_fixed_and_says_why(step, reason):
    graph, outcomes = packed(_with_loop(step), x=X)
    assert graph.inputs[0].shape[1] == loops.STEPS
    assert reason in graph.fixed["x", 1]
    assert any(reason in outcome.reason and not outcome.applied for outcome in outcomes)
    assert_right(graph, in_torch(graph), {"x": X}, [loops.STEPS])


def _after_the_loop(finish):
    def forward(self, x):
        h, states = zeros(x), []
        for t in range(x.shape[1]):
            states.append(h := self.cell(x[:, t], h))
        return finish(self, states)

    return Net(forward, cell=nn.RNNCell(3, 4), window=90)


def _last_ones(y, limit):
    return (y[:, -limit:] if y.shape[1] > limit else y).mean(1)


WINDOW, SCALES, SCHEDULE = 40, {75: 0.5}, [1.0] * 100 + [0.5] * 100


def _warm_up():
    return 3 * WINDOW


def _nested(h, t):
    if t > 80:
        patience = 50
        if t - patience == 80:
            return -h
    return h


def _counting_down(_, states):
    left = 100
    for _ in states:
        left -= 1
        if not left:
            return -states[-1]
    return states[-1]


def _doubled_if(test):
    return _after_the_loop(lambda _, states: states[-1] * (1 + test(len(states))))


LATE_BRANCHES = {
    "worked out": (_with_loop(lambda h, t: -h if t > 2 * WINDOW + 20 else h), 101),
    "in seconds": (_with_loop(lambda h, t: -h if t * 0.03 > 4 else h), 134),
    "from a function": (_with_loop(lambda h, t: -h if t == _warm_up() else h), 120),
    "nested": (_with_loop(_nested), 130),
    "a far counter": (_with_loop(lambda h, t: -h if t >= 50_000 else h), 50_000),
    "a square": (_with_loop(lambda h, t: -h if t * t == 22_500 else h), 150),
    "a quotient": (_with_loop(lambda h, t: -h if t // 50 == 3 else h), 150),
    "a middle one": (_with_loop(lambda h, t: -h if [t == n for n in (900, 99, 700)][1] else h), 99),
    "a table": (_with_loop(lambda h, t: h * SCALES.get(t, 1.0)), 75),
    "a schedule": (_with_loop(lambda h, t: h * SCHEDULE[t]), 100),
    "milestones": (_with_loop(lambda h, t: -h if bisect([100, 200], t) else h), 100),
    "a countdown": (_after_the_loop(_counting_down), 99),
    "a worked out slice": (_after_the_loop(lambda m, s: torch.stack(s[-2 * m.window :]).mean(0)), 180),
    "a queue": (_after_the_loop(lambda m, s: torch.stack(list(deque(s, maxlen=m.window + 5))).mean(0)), 95),
    "behind multiples": (_doubled_if(lambda n: n % 16 == 0 and n > 70), 79),
    "a short span of lengths": (_doubled_if(lambda n: n // 7 == 13), 90),
    "a far span of lengths": (_doubled_if(lambda n: n // 50 == 9), 128),
    "a stacked output": (_after_the_loop(lambda _, states: _last_ones(torch.stack(states, 1), 100)), 100),
    "beyond any trial": (_after_the_loop(lambda _, states: _last_ones(torch.stack(states, 1), 10**6)), 10**6),
    "joined features": (_after_the_loop(lambda _, states: _last_ones(torch.cat(states, 1), 10**6)), 250_000),
    "a slice of the list": (_after_the_loop(lambda m, states: torch.stack(states[-m.window :]).mean(0)), 90),
    "the list's length": (_after_the_loop(lambda _, states: states[-1] * (1 + (len(states) > 300))), 300),
    "the counter": (_with_loop(lambda h, t: h if t < 150 else -h), 150),
    "one length": (_after_the_loop(lambda _, states: states[-1] * (1 + (len(states) == 30))), 29),
    "each sixteenth": (_after_the_loop(lambda _, states: states[-1] * (1 + (len(states) % 16 == 0))), 15),
    "listed lengths": (_after_the_loop(lambda _, states: states[-1] * (1 + (len(states) in {40, 90}))), 39),
    "a span": (_after_the_loop(lambda _, states: states[-1] * (1 + (20 < len(states) < 25))), 20),
    "late multiples": (_after_the_loop(lambda _, s: s[-1] * (1 + (len(s) > 70 and len(s) % 16 == 0))), 79),
}


@pytest.mark.parametrize(
    "name",
    mostly_slow(list(LATE_BRANCHES), ["nested", "beyond any trial", "a slice of the list", "each sixteenth"]),
)
def test_a_branch_beyond_the_lengths_that_are_always_tried_becomes_a_condition(name):
    model, last = LATE_BRANCHES[name]
    graph, _ = packed(model, x=X)
    branches = [condition for condition in graph.conditions if condition.is_branch]
    assert isinstance(graph.inputs[0].shape[1], str)
    assert [bool(broken(branches, {("x", 0): 2, ("x", 1): n})) for n in (last, last + 1)] == [False, True]


def test_a_branch_below_the_samples_length_fixes_the_length():
    model = _after_the_loop(lambda _, states: states[-1] * (1 + (len(states) == 30)))
    graph, outcomes = packed(model, x=torch.randn(2, 33, 3))
    assert isinstance(graph.inputs[0].shape[1], int) and "at length 30" in outcomes[-1].reason


def test_a_number_that_changes_nothing_sets_no_limit():
    graph, _ = packed(_after_the_loop(lambda m, states: torch.stack(states, 1)[:, :, : m.window]), x=X)
    assert isinstance(graph.inputs[0].shape[1], str)
    assert not [condition for condition in graph.conditions if condition.is_branch]


def _logged(h, t):
    if t % 100 == 0 or t in (3, 250):
        LOG.append(t)
    return h


LOG = []


@pytest.mark.slow
def test_a_branch_that_changes_nothing_sets_no_limit():
    graph, _ = packed(_with_loop(_logged), x=X)
    assert isinstance(graph.inputs[0].shape[1], str)
    assert not [condition for condition in graph.conditions if condition.is_branch]


def test_a_huge_loop_is_refused_before_it_is_captured():
    original = Original(_with_loop(lambda h, t: h).eval(), Binding({"x": ("x",)}, {}))
    with pytest.raises(InputError, match=r"unroll into .* because it is odd"):
        loops.check_unrollable(original, {"x": torch.zeros(1, 12_000, 3).numpy()}, "it is odd")


def test_a_model_without_a_loop_keeps_its_example():
    graph, outcomes = packed(nn.Linear(3, 3), input=X)
    assert graph.example["input"].shape == X.shape and not outcomes


@pytest.mark.parametrize("proj_size", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_module_exports_compiles_and_has_gradients(proj_size):
    model = models.LSTM(3, 4, batch_first=True, proj_size=proj_size)
    graph, _ = packed(model, input=X)
    x = torch.randn(2, 7, 3, requires_grad=True)
    expected = model(x)[0]
    gradients = [torch.autograd.grad(y.square().sum(), x) for y in (graph.module(x)[0], expected)]
    torch.testing.assert_close(*gradients)
    program = torch.export.export(graph.module, (X,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    for module in (program.module(), torch.compile(graph.module, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(module(x.detach())[0], expected)
