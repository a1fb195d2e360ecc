"""Small models of each kind that the GPU targets must build, and what their tests need installed."""

import pytest
import torch
from torch import nn

from nnexport.runtimes import tensorrt as nvidia
from tests.jobs import Residual
from tests.support import shaken

needs_builder = pytest.mark.skipif(
    not nvidia.usable_libraries(),
    reason="needs tensorrt-rtx, or tensorrt and a GPU",
)
needs_gpu = pytest.mark.skipif(nvidia.gpu_name() is None, reason="needs an NVIDIA GPU and cuda-bindings")


class Transformer(nn.Module):
    """Its positions end at 24, and its two inputs must be equally long."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, 32), nn.Embedding(24, 32)
        self.block = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.2)

    def forward(self, ids, mask):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return self.head(self.block(x, src_key_padding_mask=mask == 0))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 64, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(128, 16, bias=False, batch_first=True)
        self.rnn = nn.RNN(16, 16, batch_first=True)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.rnn(self.gru(self.lstm(x)[0])[0])[1][0])  # the last state only


class LastStep(nn.Module):
    def __init__(self, recurrence):
        super().__init__()
        self.recurrence, self.head = recurrence, nn.Linear(96, 10)

    def forward(self, x):
        return self.head(self.recurrence(x)[0][:, -1])


class Projected(nn.Module):
    def __init__(self, recurrence):
        super().__init__()
        self.read, self.recurrence, self.head = (
            nn.Linear(16, 32),
            recurrence(32, 32, batch_first=True),
            nn.Linear(32, 4),
        )

    def forward(self, x):
        return self.head(self.recurrence(self.read(x))[0])


class WrittenGru(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.keep = nn.Linear(48, 3 * 96), nn.Linear(96, 3 * 96)

    def forward(self, x):
        h, steps = x.new_zeros(x.shape[0], 96), []
        for t in range(x.shape[1]):
            (a, b, c), (d, e, f) = self.read(x[:, t]).chunk(3, 1), self.keep(h).chunk(3, 1)
            update = torch.sigmoid(b + e)
            steps.append(h := (1 - update) * torch.tanh(c + torch.sigmoid(a + d) * f) + update * h)
        return torch.stack(steps, 1), h


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(self.lstm(packed)[1][0][0])


class Loop(nn.Module):
    """A cell that is none of ONNX's, so it becomes a Scan."""

    def __init__(self):
        super().__init__()
        self.read, self.keep, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        state, steps = x.new_zeros(x.shape[0], 16), []
        for t in range(x.shape[1]):
            state = 0.5 * state + torch.sin(self.read(x[:, t]) + self.keep(state))
            steps.append(state)
        return self.head(torch.stack(steps, 1))


def _cnn():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=8)]
    return nn.Sequential(*layers, nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def _decoder():
    model = nn.Sequential(
        nn.ConvTranspose2d(4, 8, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2)
    )
    with torch.no_grad():  # one scale for the whole weight would leave nothing of these channels
        model[2].weight[:, 0] *= 1e-3
        model[2].bias[[0, 3]] = 0
    return model


def _sentences(count):
    mask = torch.arange(12) < torch.randint(4, 13, (count, 1))
    return {"ids": torch.randint(50, (count, 12)), "mask": mask.long()}


CASES = {
    "cnn": (_cnn, lambda n: {"input": torch.randn(n, 3, 16, 16)}),
    "residual": (Residual, lambda n: {"x": torch.randn(n, 3, 32, 32)}),
    "transformer": (Transformer, _sentences),
    "transposed": (_decoder, lambda n: {"input": torch.randn(n, 4, 6, 6)}),
    "recurrent": (Recurrent, lambda n: {"x": torch.randn(n, 7, 8)}),
    "gru": (lambda: LastStep(nn.GRU(48, 96, batch_first=True)), lambda n: {"x": torch.randn(n, 9, 48)}),
    "written gru": (lambda: LastStep(WrittenGru()), lambda n: {"x": torch.randn(n, 9, 48)}),
    "projected gru": (lambda: Projected(nn.GRU), lambda n: {"x": torch.randn(n, 12, 16)}),
    "projected lstm": (lambda: Projected(nn.LSTM), lambda n: {"x": torch.randn(n, 12, 16)}),
    "lengths": (Packed, lambda n: {"x": torch.randn(n, 7, 8), "lengths": torch.randint(1, 8, (n,))}),
    "loop": (Loop, lambda n: {"x": torch.randn(n, 7, 8)}),
}


def case(name, count=48):
    """A model, and samples for it."""
    torch.manual_seed(0)
    make, samples = CASES[name]
    return shaken(make()), samples(count)
