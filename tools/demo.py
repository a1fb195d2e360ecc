"""Train a CNN on generated pictures, save it as a user would, and run the main job on it."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 8
SIZE = 64


def pictures(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy coloured stripes. The class is their direction."""
    labels = torch.randint(CLASSES, (count,))
    angle = (labels * torch.pi / CLASSES)[:, None, None]
    y, x = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
    frequency, phase = 0.4 + torch.rand(count, 1, 1) / 2, 7 * torch.rand(count, 1, 1)
    stripes = torch.sin(frequency * (x * angle.cos() + y * angle.sin()) + phase)
    return stripes[:, None] * torch.rand(count, 3, 1, 1) + torch.randn(count, 3, SIZE, SIZE) / 2, labels


def network() -> nn.Module:
    """115 million multiplications for each picture: a far smaller model would gain little from int8."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 64, 2), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, CLASSES))


def trained(steps: int) -> nn.Module:
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(steps):
        x, labels = pictures(24)
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    return model.eval()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/demo"))
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    torch.manual_seed(0)
    model = trained(options.steps)
    x, labels = pictures(256)
    with torch.no_grad():
        accuracy = (model(x).argmax(1) == labels).float().mean()
    print(f"Trained a CNN to {accuracy:.0%} accuracy on new pictures.")

    options.folder.mkdir(parents=True, exist_ok=True)
    torch.save(model, options.folder / "model.pt")
    np.save(options.folder / "samples.npy", x.numpy())
    arguments = ["optimize", "model.pt", "--data", "samples.npy", "--task", "classify"]
    print(f"{options.folder}$ nnexport", *arguments, flush=True)
    return subprocess.run([sys.executable, "-m", "nnexport", *arguments], cwd=options.folder).returncode


if __name__ == "__main__":
    sys.exit(main())
