import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.verdict.endings import find_endings
from tests.support import Net, captured

CASES = {
    "linear": (lambda m, x: m.fc(x) / 2, (2, "layer")),
    "moved": (lambda m, x: m.fc(x).transpose(1, 2), (1, "layer")),
    "summed heads": (lambda m, x: m.fc(x) + m.fc(x.sin()), (2, "layer")),
    "masked": (lambda m, x: (x[..., :1] - 1) * 1e9 + m.fc(x), (2, "layer")),
    "softmax": (lambda m, x: m.fc(x).softmax(-1), (2, "softmax")),
    "log_softmax": (lambda m, x: m.conv(x).log_softmax(1), (1, "log_softmax")),
    "ensemble": (lambda m, x: m.fc(x).softmax(-1) + m.fc(-x).softmax(-1), (2, "mixture")),
    "pooled convolution": (lambda m, x: m.conv(x).mean(-1), (1, "layer")),
    "a name says nothing": (lambda m, x: {"logits": m.conv(x)}, (1, "other")),
    "nor does this one": (lambda m, x: {"embedding": m.fc(x)}, (2, "layer")),
    "soft cap": (lambda m, x: 30 * (m.fc(x) / 30).tanh(), (2, "other")),
    "sigmoid of a picture": (lambda m, x: m.conv(x).sigmoid(), (1, "sigmoid")),
    "squeezed mask": (lambda m, x: m.mask(x[:, None])[:, 0], (None, "other")),
    "norm": (lambda m, x: m.norm(m.fc(x)), (2, "norm")),
    "channels last": (lambda m, x: m.wide(x[:, None]).permute(0, 2, 3, 1), (3, "other")),
    "their logarithm": (
        lambda m, x: (y := m.wide(x[:, None]).movedim(1, -1)) - y.logsumexp(-1, True),
        (3, "other"),
    ),
    "tags from a convolution": (lambda m, x: m.conv(x).transpose(1, 2).relu() - 1, (2, "other")),
    "flattened and back": (lambda m, x: m.fc(x.flatten(0, 1)).view(-1, 3, 7).mT, (1, "layer")),
    "split features": (lambda m, x: m.fc(x).mean(1)[:, :6].reshape(-1, 2, 3), (2, "reshaped")),
    "shuffled pixels": (lambda m, x: F.pixel_shuffle(m.wide(x[:, None]), 2), (1, "other")),
    "clamped sigmoid": (lambda m, x: m.fc(x).sigmoid().clamp(1e-6, 1 - 1e-6), (2, "probability")),
    "two sigmoids": (lambda m, x: (m.fc(x).sigmoid() + m.fc(-x).sigmoid()) / 2, (2, "probability")),
    "stacked": (
        lambda m, x: torch.stack([m.fc(y).sigmoid() for y in (x, -x)]).sum(0) / 2,
        (2, "probability"),
    ),
    "written out": (lambda m, x: 1 / (1 + (-m.fc(x)).exp()), (2, "probability")),
    "its opposite": (lambda m, x: 1 - m.fc(x).sigmoid(), (2, "probability")),
    "probit": (lambda m, x: (1 + m.fc(x).erf()) / 2, (2, "probability")),
    "a rating": (lambda m, x: 5 * m.fc(x).sigmoid(), (2, "one_sign")),
    "log_sigmoid": (lambda m, x: F.logsigmoid(m.fc(x)), (2, "one_sign")),
    "class numbers": (lambda m, x: m.fc(x).argmax(-1).float(), (1, "one_sign")),
    "argmax": (lambda m, x: m.fc(x).argmax(-1), (None, "integers")),
    "one value for each sample": (lambda m, x: m.fc(x).sum((1, 2)), (None, "other")),
}


@pytest.mark.parametrize("case", CASES)
def test_the_graph_gives_the_last_operation_and_the_axis_of_the_classes(case):
    function, expected = CASES[case]
    parts = {"conv": nn.Conv1d(3, 5, 1), "mask": nn.Conv2d(1, 1, 1), "norm": nn.LayerNorm(7)}
    parts["wide"] = nn.Conv2d(1, 8, 1)
    graph = captured(Net(function, fc=nn.Linear(4, 7), **parts), x=torch.randn(2, 3, 4))
    assert list(find_endings(graph).values()) == [expected]
