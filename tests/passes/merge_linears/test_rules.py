import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.graph.graph import layers_of, taps
from nnexport.passes.merge_linears import chains, merge_linears
from tests.support import (
    Net,
    assert_same_values,
    captured,
    captured_static,
    check_pass,
    mostly_slow,
    op_counts,
    shaken,
)

aten = torch.ops.aten
TOKENS, IMAGE = (2, 3, 8), (2, 8, 5, 5)


def parts():
    return {
        **{name: nn.Linear(8, 8) for name in "abc"},
        "plain": nn.Linear(8, 8, bias=False),
        "down": nn.Linear(8, 2),
        "up": nn.Linear(2, 8),
        "p": nn.Conv2d(8, 8, 1),
        "q": nn.Conv2d(8, 8, 1, bias=False),
        "k": nn.Conv2d(8, 8, 3, padding=1),
        "ln": nn.LayerNorm(8),
        "s": nn.Parameter(torch.rand(8) + 0.5),
        "t": nn.Parameter(torch.randn(8)),
    }


def net(forward, **more):
    """Parts that `forward` does not name are left out, because each slows the capture."""
    codes = [forward.__code__, *filter(inspect.iscode, forward.__code__.co_consts)]
    named = {"a", *(name for code in codes for name in code.co_names)}
    return Net(forward, **{name: part for name, part in parts().items() if name in named}, **more)


def check(forward, size, applied, ops, refused=None, **more):
    x = torch.randint(8, (2, 3)) if size is None else torch.randn(size)
    model = net(forward, **more)
    return check_pass(merge_linears, model, applied=applied, ops=ops, refused=refused, x=x)


def channels(vector):
    return vector[:, None, None]


def hot(x):
    return F.one_hot(x, 8).double()


def tied(m, x):
    return F.linear(x, m.a.weight)


# name: forward, input shape (None for ids), rewrites, operations afterwards
MERGED = {
    "chain of three": (
        lambda m, x: m.c(m.plain(F.dropout(m.a(x), training=False))),
        TOKENS,
        2,
        {"linear": 1},
    ),
    "chain up to a bottleneck": (lambda m, x: m.b(m.up(m.down(m.a(x)))), TOKENS, 2, {"linear": 2}),
    "chain through a wide layer": (lambda m, x: m.down(m.up(x)), (2, 2), 1, {"linear": 1}),
    "chain through views": (lambda m, x: m.down(m.a(x).reshape(-1, 8)), TOKENS, 1, {"linear": 1}),
    "chain changing width": (lambda m, x: m.a(m.up(x).reshape(-1, 8)[1:]), (2, 3, 2), 1, {"linear": 1}),
    "chain of one layer": (lambda m, x: m.a(m.a(x)), TOKENS, 1, {"linear": 1}),
    "chain of 1x1": (lambda m, x: m.q(m.p(x)), IMAGE, 1, {"convolution": 1}),
    "3x3 then 1x1": (lambda m, x: m.p(m.k(x)), IMAGE, 1, {"convolution": 1}),
    "1x1 without bias then 3x3": (lambda m, x: m.k(m.q(x)), IMAGE, 1, {"convolution": 1}),
    "1x1 then 3x3 unpadded": (
        lambda m, x: F.conv2d(m.p(x), m.k.weight, stride=2),
        IMAGE,
        1,
        {"convolution": 1},
    ),
    "1x1 then linear": (lambda m, x: m.a(m.p(x).permute(0, 2, 3, 1)), IMAGE, 1, {"convolution": 0}),
    "siblings": (lambda m, x: (m.a(x).relu(), m.plain(x), m.down(x)), TOKENS, 1, {"linear": 1}),
    "siblings behind equal views": (
        lambda m, x: m.a(x.reshape(-1, 8)) * m.b(x.reshape(-1, 8)),
        TOKENS,
        1,
        {"linear": 1},
    ),
    "sum with the matrix in front": (
        lambda m, x: m.a.weight @ x + m.up.weight @ (m.down.weight @ x),
        (2, 8, 3),
        1,
        {"linear": 1, "matmul": 0},
    ),
    "einsum over the channels": (
        lambda m, x: torch.einsum("bchw,oc->bohw", m.p(x), m.a.weight),
        IMAGE,
        1,
        {"einsum": 0},
    ),
    "1x1 siblings": (lambda m, x: m.p(x) * m.q(x), IMAGE, 1, {"convolution": 1, "split_with_sizes": 1}),
    "siblings from slices": (
        lambda m, x: F.linear(x, m.a.weight[:4]) * F.linear(x, m.a.weight[4:]),
        TOKENS,
        1,
        {"linear": 1},
    ),
    "sum": (lambda m, x: m.a(x) - m.b(x) + m.plain(x) / 3, TOKENS, 1, {"linear": 1, "add": 0}),
    "sum among other terms": (
        lambda m, x: x.sin() - (m.a(x) + x).sub(m.b(x), alpha=2) - x.cos().add(m.c(x), alpha=3),
        TOKENS,
        1,
        {"linear": 1},
    ),
    "LoRA": (lambda m, x: m.a(x) + 0.5 * m.up(m.down(x)), TOKENS, 1, {"linear": 1, "mul": 0}),
    "LoRA on a 3x3": (
        lambda m, x: m.k(x) + m.p(F.conv2d(x, m.k.weight.sin(), padding=1)),
        IMAGE,
        1,
        {"convolution": 1},
    ),
    "sum of 1x1": (lambda m, x: m.p(x) + m.q(x * channels(m.s)), IMAGE, 1, {"convolution": 1}),
    "sum that broadcasts": (lambda m, x: m.a(x) + F.linear(x, m.s[None]), TOKENS, 1, {"linear": 1, "add": 1}),
    "sum with a branch still needed": (lambda m, x: ((y := m.a(x)) + m.b(x), y), TOKENS, 1, {"add": 1}),
    "scale after": (lambda m, x: 1 - (m.plain(x) / m.s + m.t), TOKENS, 3, {"div": 0, "add": 0, "rsub": 0}),
    "scale before": (lambda m, x: m.a(-(m.t - x) * m.s), TOKENS, 3, {"mul": 0, "sub": 0, "neg": 0}),
    "addcmul": (lambda m, x: m.a(torch.addcmul(m.t, x, m.s)), TOKENS, 1, {"addcmul": 0}),
    "number after heads": (lambda m, x: m.a(x).view(-1, 3, 2, 4).transpose(1, 2) / 2, TOKENS, 1, {"div": 0}),
    "frozen BatchNorm": (lambda m, x: m.k(x) * channels(m.s) + channels(m.t), IMAGE, 2, {"mul": 0, "add": 0}),
    "scale after a grouped transposed convolution": (
        lambda m, x: F.conv_transpose2d(x, m.k.weight[:, :4], m.t, 2, groups=2) * channels(m.s),
        IMAGE,
        1,
        {"mul": 0},
    ),
    "scale after a depthwise convolution": (
        lambda m, x: F.conv2d(x, m.k.weight[:, :1], groups=8) * channels(m.s),
        IMAGE,
        1,
        {"mul": 0},
    ),
    "shift after a tied layer": (lambda m, x: tied(m, m.a(x).relu()) + m.t, TOKENS, 1, {"add": 0}),
    "norm": (lambda m, x: m.a(y := m.ln(x)) * m.plain(y), TOKENS, 2, {"linear": 1, "layer_norm": 1}),
    "norm through views": (
        lambda m, x: m.a((y := m.ln(x).transpose(0, 1))[0]) * m.b(y),
        TOKENS,
        1,
        {"transpose": 1},
    ),
    "RMS norm": (lambda m, x: m.a(F.rms_norm(x, [8], m.s)), TOKENS, 1, {"rms_norm": 1}),
    "group norm": (lambda m, x: m.p(F.group_norm(x, 2, m.s, m.t)), IMAGE, 1, {"group_norm": 1}),
    "instance norm": (lambda m, x: m.p(F.instance_norm(x, weight=m.s, bias=m.t)), IMAGE, 1, {}),
    "BatchNorm in front": (lambda m, x: m.a(F.batch_norm(x, m.t, m.s, m.t, m.s)), (2, 8), 1, {"getitem": 0}),
    "BatchNorm after a merge": (
        lambda m, x: F.batch_norm(x @ m.a.weight + m.t, m.t, m.s),
        (2, 8),
        2,
        {"getitem": 0},
    ),
    "one-hot": (lambda m, x: m.a(hot(x)), None, 1, {"linear": 0, "one_hot": 0, "embedding": 1}),
    "one-hot still needed": (lambda m, x: m.a(y := hot(x)) * y, None, 1, {"linear": 0, "one_hot": 1}),
    "one-hot in a loop": (
        lambda m, x: [m.down(y[:, n]) for y in [hot(x)] for n in range(3)],
        None,
        1,
        {"linear": 0, "embedding": 1},
    ),
    "one-hot into a 1x1": (
        lambda m, x: m.p(hot(x).transpose(1, 2).unsqueeze(-1)),
        None,
        1,
        {"convolution": 0},
    ),
    "one-hot by indexing": (lambda m, x: m.a(torch.eye(8).double()[x - 4]), None, 1, {"linear": 0}),
    "one-hot by scatter": (
        lambda m, x: m.a(torch.zeros(*x.shape, 8, dtype=torch.float64).scatter_(2, x[..., None], 1)),
        None,
        1,
        {"linear": 0},
    ),
}


ONE_OF_EACH_KIND = [
    *("chain up to a bottleneck", "chain changing width", "3x3 then 1x1", "1x1 then linear"),
    *("siblings", "1x1 siblings", "sum among other terms", "LoRA", "sum with the matrix in front"),
    *("scale after", "scale before", "addcmul", "scale after a grouped transposed convolution"),
    *("shift after a tied layer", "norm through views", "group norm", "BatchNorm after a merge"),
    *("one-hot in a loop", "one-hot by indexing", "one-hot by scatter"),
]


@pytest.mark.parametrize("case", mostly_slow(MERGED, quick=ONE_OF_EACH_KIND))
def test_merges(case):
    check(*MERGED[case])


def test_every_form_of_a_product_on_the_last_axis():
    def forward(m, x):
        w, rows = [m.a.weight + n / 50 for n in range(8)], x.shape[0]
        x = torch.einsum("nk,...k->...n", w[0], x @ w[1])
        x = torch.inner(torch.tensordot(x, w[2], 1), w[3])
        x = torch.baddbmm(m.t, torch.bmm(x, w[4].expand(rows, 8, 8)), w[5][None].expand(rows, 8, 8))
        x = (w[6] @ x.mT).mT
        return torch.addmm(m.t, x.reshape(-1, 8), w[7], alpha=2, beta=0.5)

    others = dict.fromkeys(["matmul", "einsum", "tensordot", "inner", "bmm", "baddbmm", "addmm"], 0)
    graph = captured(net(forward).double(), x=torch.randn(TOKENS).double())
    list(merge_linears(graph))
    graph.tidy()
    assert_same_values(graph, {"x": torch.randn(5, 3, 8).double()})
    assert not others.keys() & op_counts(graph).keys()
    assert op_counts(graph)["linear"] == 1


# name: forward, input shape, a part of the reason
REFUSED = {
    "bottleneck": (lambda m, x: m.up(m.down(x)), TOKENS, "bottleneck"),
    "value with another user": (lambda m, x: m.b(y := m.a(x)) * y, TOKENS, "also used"),
    "tied sibling": (lambda m, x: tied(m, (m.a(x) * m.b(x)).relu()), TOKENS, "tied"),
    "tied as a transpose": (lambda m, x: (m.a(x) * 2).relu() @ m.a.weight, TOKENS, "tied"),
    "norm before a tied head": (lambda m, x: tied(m, m.ln(F.embedding(x, m.a.weight))), None, "tied"),
    "two scales of one layer": (lambda m, x: m.a((m.a(x) * 2).relu()) * 3, TOKENS, "shared"),
    "one-hot into a shared layer": (lambda m, x: m.a(m.a(hot(x)).relu()), None, "shared"),
    "norm on the residual path": (lambda m, x: m.a(y := m.ln(x)).relu() + y, TOKENS, "also used"),
    "bias before padding": (lambda m, x: m.k(m.p(x)), IMAGE, "pads"),
    "shift before padding": (lambda m, x: m.k(x - 1), IMAGE, "pads"),
    "large shift": (lambda m, x: m.a(x - 1e4), TOKENS, "precision"),
    "infinite mask": (lambda m, x: (m.a(x) + (m.s > m.s.min()).log()).softmax(-1), TOKENS, "finite"),
    "1x1 with a ReLU": (lambda m, x: m.p(x).relu() + m.q(x), IMAGE, "fusing"),
}


ONE_FOR_EACH_REASON = [
    *("bottleneck", "value with another user", "tied as a transpose", "norm on the residual path"),
    *("bias before padding", "large shift", "infinite mask", "1x1 with a ReLU"),
]


@pytest.mark.parametrize("case", mostly_slow(REFUSED, quick=ONE_FOR_EACH_REASON))
def test_refuses(case):
    forward, size, reason = REFUSED[case]
    check(forward, size, 0, {}, reason)


NO_CANDIDATES = {
    "activation between": (lambda m, x: m.b(m.a(x).relu()), TOKENS),
    "residual": (lambda m, x: x + m.a(x), TOKENS),
    "different axes": (lambda m, x: m.b(m.a(x).transpose(1, 2)), (2, 8, 8)),
    "channels reshuffled": (lambda m, x: m.b(m.p(x).reshape(-1, 8)), (2, 8, 2, 8)),
    "scale along another axis": (lambda m, x: m.a(x * m.s[:, None]) * m.t[:, None], (2, 8, 8)),
    "scale along the width": (lambda m, x: m.p(x) * m.s, (2, 8, 8, 8)),
    "scale that broadcasts": (lambda m, x: F.linear(x, m.t[None]) * m.s, TOKENS),
    "positions": (lambda m, x: m.a(x) + m.b.weight[:3], TOKENS),
    "not affine": (lambda m, x: m.a(m.s / x).div(2, rounding_mode="floor"), TOKENS),
    "scale by a size": (lambda m, x: m.a(x) / x.shape[0], TOKENS),
    "scale of a value still needed": (lambda m, x: (y := m.a(x)) * (y * 1.7).sigmoid(), TOKENS),
    "shift before a depthwise convolution": (
        lambda m, x: F.conv2d(x + 1, m.k.weight[:, :1], groups=8),
        IMAGE,
    ),
    "different strides": (lambda m, x: (m.p(x), F.conv2d(x, m.q.weight, stride=2)), IMAGE),
    "norm over two axes": (lambda m, x: m.a(F.layer_norm(x, [3, 8], m.b.weight[:3])), TOKENS),
    "BatchNorm, which has its own pass": (lambda m, x: F.batch_norm(m.a(x), m.t, m.s), (2, 8)),
    "a table that is no identity": (lambda m, x: m.a(m.b.weight[x]), None),
    "two hot": (lambda m, x: m.a(torch.zeros(x.shape[0], 8).double().scatter(1, x, 1)), None),
}


ONE_FOR_EACH_RULE = ["different axes", "residual", "scale that broadcasts", "different strides", "two hot"]


@pytest.mark.parametrize("case", mostly_slow(NO_CANDIDATES, quick=ONE_FOR_EACH_RULE))
def test_passes_over_in_silence(case):
    forward, size = NO_CANDIDATES[case]
    x = torch.randint(8, (2, 3)) if size is None else torch.randn(size).double()
    capture = captured if case == "scale by a size" else captured_static
    assert list(merge_linears(capture(net(forward).double(), x=x))) == []


def stored(graph):
    return sum(tensor.numel() for tensor in graph.module.buffers() if tensor.ndim > 1)


def test_a_block_that_runs_many_times_is_merged_once():
    def forward(m, x):
        for _ in range(3):
            x = (m.a(y := m.ln(x)) * m.b(y)).tanh()
        return x

    assert stored(check(forward, TOKENS, 2, {"linear": 3})) == 2 * 8 * 8


def test_a_tied_sibling_does_not_hold_the_others_back():
    graph = check(lambda m, x: tied(m, m.a(x) * m.b(x) * m.c(x)), TOKENS, 1, {"linear": 3}, "tied")
    assert stored(graph) == 3 * 8 * 8


def test_one_hot_reuses_a_tied_table():
    graph = check(lambda m, x: m.a(F.linear(hot(x), m.a.weight.t(), m.t).relu()), None, 1, {"embedding": 1})
    assert stored(graph) == 8 * 8


def test_values_that_still_exist_stay_measured():
    adapted = net(lambda m, x: m.a(x) + m.up(m.down(x)))
    graph = check(lambda m, x: (x + m.lora(x)) * m.b(x), TOKENS, 2, {"linear": 1}, lora=adapted)
    sides = {tap.call.name: tap.side for node in graph.nodes() for tap in taps(node) if tap.side != "in"}
    absorbed = dict.fromkeys(["lora.a", "lora.down", "lora.up"], "absorbed")
    assert sides == {"": "out", "lora": "out", "b": "out", **absorbed}
    assert layers_of(*graph.nodes(aten.linear.default)) == [*absorbed, "b"]


def test_weights_are_computed_in_float64_and_in_blocks(monkeypatch):
    monkeypatch.setattr(chains, "_BLOCK_ELEMENTS", 3 * 8)
    model = net(lambda m, x: m.a(x) + m.up(m.down(x)) * m.s)
    graph = captured_static(model, x=torch.randn(2, 8))
    list(merge_linears(graph))
    (linear,) = graph.nodes(aten.linear.default)
    m = model.double()
    assert torch.equal(
        graph.constant(linear.args[1]), (m.a.weight + m.s[:, None] * m.up.weight @ m.down.weight).float()
    )
    assert torch.equal(graph.constant(linear.args[2]), (m.a.bias + m.s * m.up(m.down.bias)).float())


@pytest.mark.parametrize("norm_first", mostly_slow([True, False], quick=[True]))
def test_a_transformer_gets_no_noise(norm_first):
    blocks = [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first) for _ in range(2)]
    graph = captured_static(shaken(nn.Sequential(*blocks)), input=torch.randn(TOKENS))
    outcomes = [(outcome.applied, outcome.layers) for outcome in merge_linears(graph)]
    if norm_first:
        pairs = [("norm1", "self_attn"), ("norm2", "linear1")]
        assert outcomes == [(True, [f"{n}.{norm}", f"{n}.{layer}"]) for n in (0, 1) for norm, layer in pairs]
    else:
        assert outcomes == [(False, ["0.norm1", "0.norm2", "1.norm1"])]
