"""Cells written in random ways, and near misses of them, must be right at lengths that were not captured."""

import os
import random

import pytest
import torch
from torch import nn

from tests.graph.rolling.support import (
    TIME,
    assert_layers_accounted_for,
    assert_right,
    in_torch,
    packed,
    recurrences,
)
from tests.support import mostly_slow

INPUT, HIDDEN = 3, 4
GATES = {"lstm": 4, "gru": 3, "gru_reset_first": 3, "rnn_tanh": 1, "rnn_relu": 1}
SEEDS = int(os.environ.get("NNEXPORT_CELL_SEEDS", 6))


class Product(nn.Module):
    """Several gates' products with one value: separate or fused, as layers or as raw parameters."""

    def __init__(self, rng, width, count):
        super().__init__()
        self.split, self.order = (
            rng.choice(["separate", "chunk", "slice", "view"]),
            rng.sample(range(count), count),
        )
        widths = [HIDDEN] * count if self.split == "separate" else [HIDDEN * count]
        self.layers = nn.ModuleList(nn.Linear(width, n, bias=rng.random() < 0.8) for n in widths)
        self.raw = rng.random() < 0.4

    def results(self, x):
        ys = [
            x @ layer.weight.t() + (0 if layer.bias is None else layer.bias) if self.raw else layer(x)
            for layer in self.layers
        ]
        if self.split == "chunk":
            ys = ys[0].chunk(len(self.order), 1)
        elif self.split == "slice":
            ys = [ys[0][:, k * HIDDEN : (k + 1) * HIDDEN] for k in range(len(self.order))]
        elif self.split == "view":
            ys = ys[0].view(-1, len(self.order), HIDDEN).unbind(1)
        return [ys[k] for k in self.order]


class RandomLoop(nn.Module):
    def __init__(self, seed, kind, miss):
        super().__init__()
        rng = random.Random(seed)
        self.kind, self.miss = kind, miss and rng.choice(["activation", "scale", "sign"])
        self.time, self.mix = rng.randrange(2), rng.randrange(4)
        self.joined, self.reverse, self.last_only, self.learned, self.unbind = (
            rng.random() < 0.4 for _ in range(5)
        )
        count = GATES[kind] - kind.startswith("gru")
        self.both, self.w, self.u = (Product(rng, n, count) for n in (INPUT + HIDDEN, INPUT, HIDDEN))
        self.new_w, self.new_u = Product(rng, INPUT, 1), Product(rng, HIDDEN, 1)
        self.start = nn.Parameter(torch.randn(1, HIDDEN))

    def squash(self, x, function=torch.tanh):
        """The one place where a near miss differs."""
        if self.miss == "activation":
            return nn.functional.softsign(x)
        return function(x) * 0.9 if self.miss == "scale" else -function(x) if self.miss else function(x)

    def step(self, x, h, c):
        if self.joined:
            gates = self.both.results(torch.cat([h, x] if self.mix % 2 else [x, h], 1))
        else:
            gates = [a + b for a, b in zip(self.w.results(x), self.u.results(h), strict=True)]
        if self.kind == "lstm":
            i, f, g, o = gates[0].sigmoid(), (gates[1] + 1.0).sigmoid(), gates[2].tanh(), gates[3].sigmoid()
            c = torch.addcmul(c * f, g, i) if self.mix < 2 else i * g + f * c
            return self.squash(c) * o, c
        if self.kind.startswith("rnn"):
            return self.squash(gates[0], torch.tanh if self.kind == "rnn_tanh" else torch.relu), c
        z, r = gates[0].sigmoid(), 1 / (1 + torch.exp(-gates[1])) if self.mix == 3 else gates[1].sigmoid()
        reset = r * self.new_u.results(h)[0] if self.kind == "gru" else self.new_u.results(h * r)[0]
        n = self.squash(self.new_w.results(x)[0] + reset)
        mixes = (
            lambda: (1 - z) * n + z * h,
            lambda: h + z * (n - h),
            lambda: torch.lerp(n, h, z),
            lambda: z * n + h * (torch.ones_like(z) - z),
        )
        return mixes[self.mix](), c

    def forward(self, x):
        h = c = (
            self.start if self.learned and not self.joined else x.new_zeros(x.shape[1 - self.time], HIDDEN)
        )
        steps = (
            x.unbind(self.time)
            if self.unbind
            else [x.select(self.time, t) for t in range(x.shape[self.time])]
        )
        outputs = []
        for step in reversed(steps) if self.reverse else steps:
            h, c = self.step(step, h, c)
            outputs.insert(0 if self.reverse else len(outputs), h)
        return h if self.last_only else torch.stack(outputs, self.time)


@pytest.mark.parametrize("seed", mostly_slow(range(SEEDS), quick=[1]))
def test_a_random_cell(seed):
    kind, miss = list(GATES)[seed % len(GATES)], seed % 3 == 2
    model = RandomLoop(seed, kind, miss)
    inputs = {"x": torch.randn(TIME, 2, INPUT).movedim(0, model.time)}
    graph, outcomes = packed(model, **inputs)
    assert recurrences(graph) == ["scan" if miss else kind], outcomes
    assert not graph.fixed
    assert_layers_accounted_for(graph)
    assert_right(graph, in_torch(graph), inputs)
