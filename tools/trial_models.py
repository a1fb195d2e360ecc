"""Small trained models on awkward data: heavy tails, rare values and unequal scales. All follow a seed."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Draw = Callable[[int], tuple[Tensor, Tensor]]  # so many inputs, with their targets

_ROWS = 32


class Trial(NamedTuple):
    model: nn.Module
    draw: Draw
    task: str = "regress"
    loss: Callable[[Tensor, Tensor], Tensor] | None = None  # if it is not the usual one of the task
    steps: int = 60


def _pick(*options: float) -> float:
    return options[int(torch.randint(len(options), ()))]


def _magnitudes() -> Callable[..., Tensor]:
    """A law for positive sizes: Pareto's, a log-normal one, or ordinary ones with a rare large one."""
    index, sigma, rare = _pick(2.2, 3, 4), _pick(0.6, 1, 1.4), _pick(10, 30, 100)
    laws: list[Callable[..., Tensor]] = [
        lambda *shape: (1 - torch.rand(shape)) ** (-1 / index),
        lambda *shape: (sigma * torch.randn(shape)).exp(),
        lambda *shape: 1 + rare * (torch.rand(shape) < 0.01),
    ]
    return laws[int(_pick(0, 1, 2))]


class _Standardized(nn.Module):
    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(rows.mean(0)), nn.Buffer(rows.std(0) + 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def _table(outputs: int, classifies: bool) -> Trial:
    columns, width, size = int(_pick(24, 64, 160)), int(_pick(128, 384, 768)), _magnitudes()
    units, present = 10 ** (3 * torch.rand(columns)), torch.where(torch.rand(columns) < 0.15, 0.01, 1)
    teacher, by_row = torch.randn(columns, outputs) / columns**0.5, _pick(0, 1)

    def draw(count: int) -> tuple[Tensor, Tensor]:
        x = torch.randn(count, columns) * size(count, 1 if by_row else columns)
        x *= torch.rand(count, columns) < present
        y = x.asinh() @ teacher
        return x * units, y.argmax(1) if classifies else y

    activation, norm = (
        (nn.ReLU, nn.GELU, nn.Tanh)[int(_pick(0, 1, 2))],
        (nn.Identity, nn.LayerNorm, nn.BatchNorm1d)[int(_pick(0, 1, 2))],
    )
    sizes = pairwise([columns, *[width] * int(_pick(2, 3))])
    body = [part for a, b in sizes for part in (nn.Linear(a, b), norm(b), activation())]
    model = nn.Sequential(_Standardized(draw(4000)[0]), *body, nn.Linear(width, outputs))
    return Trial(model, draw, "classify" if classifies else "regress")


def _embedder() -> Trial:
    """Rows whose targets point the same way are to lie close together."""

    def loss(y: Tensor, target: Tensor) -> Tensor:
        found, wanted = F.normalize(y), F.normalize(target[:, :12])
        return F.mse_loss(found @ found.T, wanted @ wanted.T)

    return _table(int(_pick(32, 96)), classifies=False)._replace(task="embed", loss=loss, steps=150)


def _policy() -> Trial:
    """Q-values, which share a state's value that is much larger than their differences."""
    actions, width, gaps = int(_pick(2, 3, 6)), int(_pick(256, 512)), _pick(0.02, 0.1, 0.5)
    teacher, mix = torch.randn(12, actions + 1) / 12**0.5, nn.Linear(actions + 1, actions)
    mix.weight.data, mix.bias.data[:] = torch.cat([torch.ones(actions, 1), gaps * torch.eye(actions)], 1), 3
    body = nn.Linear(12, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, actions + 1)

    def draw(count: int) -> tuple[Tensor, Tensor]:
        return (state := torch.randn(count, 12)), mix((state @ teacher).tanh())

    def loss(y: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(y, target) + F.mse_loss(y.diff(), target.diff()) / gaps**2

    return Trial(nn.Sequential(*body, mix.requires_grad_(False)), draw, "classify", loss, 150)


def _convolutions(kind: type[nn.Module], channels: list[int], kernel: int) -> list[nn.Module]:
    activation = (nn.ReLU, nn.SiLU, nn.LeakyReLU)[int(_pick(0, 1, 2))]
    return [x for a, b in pairwise(channels) for x in (kind(a, b, kernel, padding=kernel // 2), activation())]


def _pictures(count: int, patterns: Tensor, exposure: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    labels = torch.randint(len(patterns), (count,))
    smooth = F.interpolate(patterns[labels] + torch.rand(count, 3, 4, 4), size=16, mode="bilinear")
    return smooth * exposure(count, 1, 1, 1), labels


def _picture_classifier() -> Trial:
    patterns, exposure, width = torch.rand(6, 3, 4, 4), _magnitudes(), int(_pick(24, 48))
    first, *rest = _convolutions(nn.Conv2d, [3, width, width, width], 3)
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 6)
    model = nn.Sequential(first, nn.BatchNorm2d(width), nn.MaxPool2d(2), *rest, *head)
    return Trial(model, lambda count: _pictures(count, patterns, exposure), "classify")


def _segmenter() -> Trial:
    """Faint specks on a smooth background, which has 98% of the pixels."""
    contrast, grid, width = _pick(0.3, 0.6, 1.5), torch.arange(24), int(_pick(16, 32))

    def draw(count: int) -> tuple[Tensor, Tensor]:
        down, across = 3 + 18 * torch.rand(2, count, 1, 1, 1)
        speck = (-((grid[:, None] - down) ** 2 + (grid - across) ** 2) / 4.5).exp()
        smooth = F.interpolate(torch.randn(count, 1, 3, 3), 24, mode="bicubic", align_corners=True)
        strength = contrast * (0.5 + torch.rand(count, 1, 1, 1))
        return smooth + strength * speck + 0.02 * torch.randn_like(speck), (speck[:, 0] > 0.4).long()

    def loss(y: Tensor, mask: Tensor) -> Tensor:
        return F.cross_entropy(y, mask, torch.tensor([1.0, 8.0]))

    first = nn.Conv2d(1, width, 3, padding=1)
    first.weight.data = 8 * (first.weight.data - first.weight.data.mean((2, 3), True))  # edge filters
    rest = _convolutions(nn.Conv2d, [width, width, width, 2], 3)[:-1]
    return Trial(nn.Sequential(first, nn.ReLU(), *rest), draw, "segment", loss, 150)


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def _picture_denoiser() -> Trial:
    patterns, exposure = torch.rand(6, 3, 4, 4), _magnitudes()

    def draw(count: int) -> tuple[Tensor, Tensor]:
        clean = _pictures(count, patterns, exposure)[0]
        return clean + 0.2 * torch.randn_like(clean), clean

    return Trial(_Residual(*_convolutions(nn.Conv2d, [3, 32, 32, 3], 3)[:-1]), draw)


def _waves(count: int, length: int) -> Tensor:
    return (torch.arange(length) * torch.rand(count, 1, 1) / 2 + 6 * torch.rand(count, 1, 1)).sin()


def _signal_denoiser() -> Trial:
    loudness = _magnitudes()

    def draw(count: int) -> tuple[Tensor, Tensor]:
        level = loudness(count, 1, 2).repeat_interleave(64, 2)
        clean = _waves(count, 128)
        return level * (clean + 0.3 * torch.randn_like(clean)), level * clean

    return Trial(nn.Sequential(*_convolutions(nn.Conv1d, [1, 48, 48, 1], 7)[:-1]), draw)


def _forecaster() -> Trial:
    level, horizon = _magnitudes(), int(_pick(1, 12))

    def draw(count: int) -> tuple[Tensor, Tensor]:
        series = (2 + _waves(count, 48 + horizon) + 0.1 * torch.randn(count, 1, 48 + horizon)) * level(
            count, 1, 1
        )
        return series[..., :48], series[:, 0, 48:]

    body = _convolutions(nn.Conv1d, [1, 48, 48], 5)
    return Trial(nn.Sequential(*body, nn.Flatten(), nn.Linear(48 * 48, horizon)), draw)


class _Text(nn.Module):
    def __init__(self, words: int, width: int, tags: bool) -> None:
        super().__init__()
        self.table, self.tags, self.head = nn.Embedding(words, width), tags, nn.Linear(width, 4)
        self.layer = nn.TransformerEncoderLayer(
            width, 4, 2 * width, 0, batch_first=True, norm_first=bool(_pick(0, 1))
        )
        self.table.weight.data *= 0.3 * _magnitudes()(words, 1).clamp(max=30)

    def forward(self, input: Tensor) -> Tensor:
        hidden = self.layer(self.table(input))
        return self.head(hidden if self.tags else hidden.mean(1))


def _text(tags: bool) -> Trial:
    frequency, meaning = 1 / torch.arange(1.0, 801), torch.randn(800, 4)  # Zipf's law
    meaning[:, 0] += 1.5 * tags  # most tokens are outside any entity

    def draw(count: int) -> tuple[Tensor, Tensor]:
        ids = frequency.multinomial(16 * count, replacement=True).reshape(count, 16)
        return ids, (meaning[ids] if tags else meaning[ids].mean(1)).argmax(-1)

    return Trial(_Text(800, int(_pick(64, 128)), tags), draw, "tag" if tags else "classify")


class _Recurrent(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        width = int(_pick(64, 160))
        self.rnn = (nn.LSTM, nn.GRU)[int(_pick(0, 1))](16, width, batch_first=True)
        self.head = nn.Linear(width, outputs)

    def forward(self, input: Tensor) -> Tensor:
        return self.head(self.rnn(input)[0][:, -1])


def _recurrence(classifies: bool) -> Trial:
    size, units, teacher = _magnitudes(), 10 ** (torch.rand(16) - 0.5), torch.randn(16, 3) / 2

    def draw(count: int) -> tuple[Tensor, Tensor]:
        x = torch.randn(count, 12, 16) * size(count, 12, 1)
        y = x.asinh()[:, -4:].mean(1) @ teacher
        return x * units, y.argmax(1) if classifies else y

    return Trial(_Recurrent(3), draw, "classify" if classifies else "regress")


KINDS: dict[str, Callable[[], Trial]] = {
    "table, regression": lambda: _table(int(_pick(1, 1, 4)), classifies=False),
    "table, classes": lambda: _table(int(_pick(2, 5, 12)), classifies=True),
    "picture, classes": _picture_classifier,
    "picture, denoising": _picture_denoiser,
    "signal, denoising": _signal_denoiser,
    "signal, forecast": _forecaster,
    "text, classes": lambda: _text(tags=False),
    "text, tags": lambda: _text(tags=True),
    "recurrence, regression": lambda: _recurrence(classifies=False),
    "recurrence, classes": lambda: _recurrence(classifies=True),
    "picture, small objects": _segmenter,
    "table, embedding": _embedder,
    "state, policy": _policy,
}


def _cross_entropy(y: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(y.flatten(0, -2), target.flatten())


def trained(seed: int) -> tuple[str, Trial]:
    """Seeds go through the kinds in turn. Later draws follow the seed too."""
    torch.manual_seed(seed)
    kind = list(KINDS)[seed % len(KINDS)]
    model, draw, task, loss, steps = trial = KINDS[kind]()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        x, target = draw(_ROWS)
        optimizer.zero_grad()
        (loss or (F.huber_loss if task == "regress" else _cross_entropy))(model(x), target).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.eval()
    return kind, trial
