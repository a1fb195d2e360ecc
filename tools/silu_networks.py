"""Two convolutional networks with SiLU, as they ship: a YOLO-style backbone and an EfficientNet-style one."""

import torch
from torch import nn


def _unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class CrossStage(nn.Module):
    """Half of the channels pass through residual blocks, and every stage is concatenated."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        half = width // 2
        self.enter, self.leave = _unit(width, width), _unit((2 + depth) * half, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class PoolPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.pool, self.leave = (
            _unit(width, width // 2),
            nn.MaxPool2d(5, 1, 2),
            _unit(2 * width, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(self.pool(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class GatedBlock(nn.Module):
    """An inverted residual with a squeeze-and-excitation gate."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, factor: int) -> None:
        super().__init__()
        wide = factor * inputs
        self.widen = _unit(inputs, wide) if factor > 1 else nn.Identity()
        self.depthwise = _unit(wide, wide, kernel, stride, wide)
        squeeze = nn.Conv2d(wide, inputs // 4, 1), nn.SiLU(), nn.Conv2d(inputs // 4, wide, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *squeeze, nn.Sigmoid())
        self.narrow = _unit(wide, outputs)[:2]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.depthwise(self.widen(x))
        y = self.narrow(y * self.gate(y))
        return x + y if y.shape[1] == x.shape[1] else y


def _classifier(stages: list[nn.Module], width: int) -> nn.Module:
    """With seeded weights, and a head so that KL can be measured. The norms are fitted to noise."""
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))
    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.reset_parameters()
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            nn.init.constant_(module.weight, 0.5)  # at 1, a deep random network amplifies any rounding
    coarse = nn.functional.interpolate(torch.randn(8, 3, 7, 7), size=224, mode="bicubic")
    with torch.no_grad():
        model.train()(1.2 * coarse + 0.5 * torch.randn_like(coarse))
    return model.eval()


def detector_backbone() -> nn.Module:
    stages: list[nn.Module] = [_unit(3, 32, 3, 2)]
    for width, depth in ((64, 1), (128, 2), (256, 2), (512, 1)):
        stages += [_unit(width // 2, width, 3, 2), CrossStage(width, depth)]
    return _classifier([*stages, PoolPyramid(512)], 512)


def gated_network() -> nn.Module:
    stages: list[nn.Module] = [_unit(3, 32, 3, 2)]
    inputs = 32
    plan = (
        (16, 3, 1, 1),
        (24, 3, 2, 2),
        (40, 5, 2, 2),
        (80, 3, 2, 3),
        (112, 5, 1, 3),
        (192, 5, 2, 4),
        (320, 3, 1, 1),
    )
    for outputs, kernel, stride, depth in plan:
        for n in range(depth):
            stages.append(GatedBlock(inputs, outputs, kernel, 1 if n else stride, 1 if inputs == 32 else 6))
            inputs = outputs
    return _classifier([*stages, _unit(inputs, 1280)], 1280)
