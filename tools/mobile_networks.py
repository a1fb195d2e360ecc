"""EfficientNet-B0 and MobileNetV3-Large under timm's parameter names, so that its weights load without it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

Activation = Callable[[torch.Tensor], torch.Tensor]


class Shape(NamedTuple):
    wide: int
    outputs: int
    kernel: int
    stride: int
    squeezed: int  # the width inside its gate; 0 for no gate


def _convolution(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


class Gate(nn.Module):
    """Squeeze and excitation."""

    def __init__(self, wide: int, squeezed: int, hard: bool) -> None:
        super().__init__()
        self.conv_reduce, self.conv_expand = nn.Conv2d(wide, squeezed, 1), nn.Conv2d(squeezed, wide, 1)
        self.inner: nn.Module = nn.ReLU() if hard else nn.SiLU()
        self.outer: nn.Module = nn.Hardsigmoid() if hard else nn.Sigmoid()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.outer(self.conv_expand(self.inner(self.conv_reduce(x.mean((2, 3), keepdim=True)))))


class InvertedResidual(nn.Module):
    """One that does not widen its input has no first convolution, and its names move up by one."""

    def __init__(self, inputs: int, shape: Shape, activation: Activation) -> None:
        super().__init__()
        wide, outputs, kernel, stride, squeezed = shape
        self.activation, self.widens = activation, wide != inputs
        self.adds = stride == 1 and inputs == outputs
        self.conv_pw = _convolution(inputs, wide if self.widens else outputs)
        self.conv_dw = _convolution(wide, wide, kernel, stride, wide)
        self.se = Gate(wide, squeezed, hard=activation is not F.silu) if squeezed else nn.Identity()
        self.bn1, self.bn2 = nn.BatchNorm2d(wide), nn.BatchNorm2d(wide if self.widens else outputs)
        if self.widens:
            self.conv_pwl, self.bn3 = _convolution(wide, outputs), nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.widens:
            y = self.activation(self.bn1(self.conv_pw(x)))
            y = self.bn3(self.conv_pwl(self.se(self.activation(self.bn2(self.conv_dw(y))))))
        else:
            y = self.bn2(self.conv_pw(self.se(self.activation(self.bn1(self.conv_dw(x))))))
        return x + y if self.adds else y


def _stages(width: int, stages: Sequence[tuple[Activation, Sequence[Shape]]]) -> nn.Sequential:
    built = nn.Sequential()
    for activation, shapes in stages:
        built.append(stage := nn.Sequential())
        for shape in shapes:
            stage.append(InvertedResidual(width, shape, activation))
            width = shape.outputs
    return built


class EfficientNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width, stages = 32, []
        for count, factor, outputs, kernel, stride in (
            *((1, 1, 16, 3, 1), (2, 6, 24, 3, 2), (2, 6, 40, 5, 2), (3, 6, 80, 3, 2)),
            *((3, 6, 112, 5, 1), (4, 6, 192, 5, 2), (1, 6, 320, 3, 1)),
        ):
            first = Shape(factor * width, outputs, kernel, stride, width // 4)
            later = Shape(factor * outputs, outputs, kernel, 1, outputs // 4)
            stages.append((F.silu, [first, *[later] * (count - 1)]))
            width = outputs
        self.conv_stem, self.bn1 = _convolution(3, 32, 3, 2), nn.BatchNorm2d(32)
        self.blocks = _stages(32, stages)
        self.conv_head, self.bn2 = _convolution(320, 1280), nn.BatchNorm2d(1280)
        self.classifier = nn.Linear(1280, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.blocks(F.silu(self.bn1(self.conv_stem(x))))
        return self.classifier(F.silu(self.bn2(self.conv_head(x))).mean((2, 3)))


class MobileNetV3(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shapes = [
            [(16, 16, 3, 1, 0)],
            [(64, 24, 3, 2, 0), (72, 24, 3, 1, 0)],
            [(72, 40, 5, 2, 24), (120, 40, 5, 1, 32), (120, 40, 5, 1, 32)],
            [(240, 80, 3, 2, 0), (200, 80, 3, 1, 0), (184, 80, 3, 1, 0), (184, 80, 3, 1, 0)],
            [(480, 112, 3, 1, 120), (672, 112, 3, 1, 168)],
            [(672, 160, 5, 2, 168), (960, 160, 5, 1, 240), (960, 160, 5, 1, 240)],
        ]
        activations: list[Activation] = [*[F.relu] * 3, *[F.hardswish] * 3]
        self.conv_stem, self.bn1 = _convolution(3, 16, 3, 2), nn.BatchNorm2d(16)
        self.blocks = _stages(
            16, [(f, [Shape(*x) for x in xs]) for f, xs in zip(activations, shapes, strict=True)]
        )
        last = nn.Sequential()
        last.conv, last.bn1, last.activation = _convolution(160, 960), nn.BatchNorm2d(960), nn.Hardswish()
        self.blocks.append(nn.Sequential(last))
        self.conv_head, self.classifier = nn.Conv2d(960, 1280, 1), nn.Linear(1280, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.blocks(F.hardswish(self.bn1(self.conv_stem(x)))).mean((2, 3), keepdim=True)
        return self.classifier(F.hardswish(self.conv_head(x)).flatten(1))
