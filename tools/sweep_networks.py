"""Networks for the sweep that take more than one call to build, written the way their users write them."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def _relu_unit(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(*_unit(inputs, outputs, 3, stride), nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (8, 16, 32), classes: int = 5) -> None:
        super().__init__()

        def double(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(_relu_unit(inputs, outputs), _relu_unit(outputs, outputs))

        self.down = nn.ModuleList(map(double, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.mix = nn.ModuleList(double(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.down[0](image)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, mix in zip(self.up, self.mix, strict=True):
            x, skip = up(x), skips.pop()
            rows, columns = skip.size(2) - x.size(2), skip.size(3) - x.size(3)
            x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
            x = mix(torch.cat([skip, x], 1))
        return self.head(x)


class Reader(nn.Module):
    """Reads a line of text 32 pixels high, and returns CTC scores with time first."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _relu_unit(3, 32),
            nn.MaxPool2d(2),
            _relu_unit(32, 64),
            nn.MaxPool2d(2),
            _relu_unit(64, 128),
            nn.MaxPool2d(2, (2, 1), (0, 1)),
        )
        self.lstm = nn.LSTM(128 * 4, 128, num_layers=2, bidirectional=True)
        self.head = nn.Linear(256, 37)

    def forward(self, image: Tensor) -> Tensor:
        x = self.features(image)
        batch, channels, height, width = x.size()
        x, _ = self.lstm(x.view(batch, channels * height, width).permute(2, 0, 1))
        return self.head(x).log_softmax(2)


class Translator(nn.Module):
    """Token 0 is padding."""

    positions: Tensor

    def __init__(self, words: int = 1000, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width, padding_idx=0)
        angles = torch.arange(512)[:, None] * 1e-4 ** (torch.arange(0, width, 2) / width)
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.transformer = nn.Transformer(width, 4, 1, 1, 4 * width, batch_first=True)
        self.head = nn.Linear(width, words)
        with torch.no_grad():
            self.embed.weight /= math.sqrt(width)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        x, y = (
            self.embed(ids) * math.sqrt(self.embed.embedding_dim) + self.positions[: ids.size(1)]
            for ids in (source, target)
        )
        causal = nn.Transformer.generate_square_subsequent_mask(target.size(1))
        padding = source == 0
        return self.head(
            self.transformer(
                x, y, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding
            )
        )


class Recommender(nn.Module):
    """Dense features, categories and a bag of past items meet in pairwise dot products."""

    def __init__(self, fields: int = 6, items: int = 5000, width: int = 32) -> None:
        super().__init__()
        self.bottom = nn.Sequential(nn.BatchNorm1d(13), nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, width))
        self.tables = nn.ModuleList(nn.Embedding(items, width) for _ in range(fields))
        self.history = nn.EmbeddingBag(items, width)
        self.top = nn.Sequential(
            nn.Linear(width + math.comb(fields + 2, 2), 1024),
            nn.PReLU(),
            nn.BatchNorm1d(1024),
            nn.Linear(1024, 512),
            nn.ReLU(),
            nn.Linear(512, 1),
        )

    def forward(self, dense: Tensor, categories: Tensor, history: Tensor) -> Tensor:
        x = self.bottom(dense)
        looked_up = [table(categories[:, n]) for n, table in enumerate(self.tables)]
        vectors = torch.stack([x, self.history(history), *looked_up], 1)
        rows, columns = torch.triu_indices(vectors.size(1), vectors.size(1), 1)
        products = torch.bmm(vectors, vectors.transpose(1, 2))[:, rows, columns]
        return self.top(torch.cat([x, products], 1)).sigmoid().squeeze(1)


class MatrixFactorization(nn.Module):
    """Neural collaborative filtering: scores a list of candidate items for each user."""

    def __init__(self, rows: int = 1000, width: int = 32) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(rows, 2 * width), nn.Embedding(rows, 2 * width)
        self.mlp = nn.Sequential(nn.Linear(2 * width, 128), nn.ReLU(), nn.Linear(128, width), nn.ReLU())
        self.head = nn.Linear(2 * width, 1)

    def forward(self, user: Tensor, candidates: Tensor) -> Tensor:
        items = self.items(candidates)
        (a, b), (c, d) = self.users(user)[:, None].expand_as(items).chunk(2, -1), items.chunk(2, -1)
        return self.head(torch.cat([a * c, self.mlp(torch.cat([b, d], -1))], -1)).squeeze(-1)


def mobilenet_v3() -> nn.Module:
    from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

    blocks = [(16, 3, 32, 24, False, "RE", 2), (24, 5, 72, 24, True, "HS", 1)]
    return MobileNetV3([InvertedResidualConfig(*block, 1, 1.0) for block in blocks], 128, 20)


def efficientnet() -> nn.Module:
    from torchvision.models.efficientnet import EfficientNet, FusedMBConvConfig, MBConvConfig

    blocks = [FusedMBConvConfig(2, 3, 2, 16, 24, 1), MBConvConfig(4, 3, 1, 24, 24, 1)]
    return EfficientNet(blocks, 0.2, num_classes=20)


def convnext() -> nn.Module:
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    return ConvNeXt([CNBlockConfig(32, 64, 1), CNBlockConfig(64, None, 1)], layer_scale=0.5, num_classes=20)


def regnet() -> nn.Module:
    from torchvision.models.regnet import BlockParams, RegNet

    return RegNet(BlockParams([1, 1], [32, 64], [8, 8], [1.0, 1.0], [2, 2], 0.25), num_classes=20)


def _backbone(**returned: str) -> nn.Module:
    """Three stages, named 0, 1 and 2. Each keyword is an output, with the stage that gives it."""
    from torchvision.models._utils import IntermediateLayerGetter

    stages = nn.Sequential(_relu_unit(3, 16, 2), _relu_unit(16, 32, 2), _relu_unit(32, 32, 2))
    backbone: Any = IntermediateLayerGetter(stages, {stage: name for name, stage in returned.items()})
    backbone.out_channels = 32
    return backbone


def deeplab() -> nn.Module:
    from torchvision.models.segmentation.deeplabv3 import ASPP, DeepLabV3

    return DeepLabV3(_backbone(out="2"), nn.Sequential(ASPP(32, (2, 4), 32), nn.Conv2d(32, 5, 1)))


def lraspp() -> nn.Module:
    from torchvision.models.segmentation import LRASPP

    return LRASPP(_backbone(low="1", high="2"), 32, 32, 5, 32)


def faster_rcnn() -> nn.Module:
    from torchvision.models.detection import anchor_utils, faster_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    return faster_rcnn.FasterRCNN(
        _backbone(top="2"),
        min_size=64,
        max_size=96,
        rpn_anchor_generator=anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1.0),)),
        rpn_post_nms_top_n_test=20,
        box_roi_pool=MultiScaleRoIAlign(["top"], 3, 2),
        box_head=faster_rcnn.TwoMLPHead(32 * 9, 64),
        box_predictor=faster_rcnn.FastRCNNPredictor(64, 4),
    )


def retinanet() -> nn.Module:
    from torchvision.models.detection import RetinaNet, anchor_utils

    anchors = anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    model = RetinaNet(_backbone(top="2"), 3, 64, 96, anchor_generator=anchors, detections_per_img=20)
    for layer in model.head.modules():  # as initialized, it detects nothing
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return model
