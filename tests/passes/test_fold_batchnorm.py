import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.passes.fold_batchnorm import fold_batchnorm
from tests.support import Net, check_pass, mostly_slow

NORM = "_native_batch_norm_legit_no_training"

FOLDED = {
    "1d": (lambda: [nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6)], (2, 4, 9)),
    "2d without bias": (lambda: [nn.Conv2d(4, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6)], (2, 4, 9, 9)),
    "3d": (lambda: [nn.Conv3d(4, 6, 2), nn.BatchNorm3d(6)], (2, 4, 4, 4, 4)),
    "grouped": (lambda: [nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6)], (2, 4, 6, 6)),
    "same padding": (lambda: [nn.Conv2d(4, 6, (2, 3), padding="same"), nn.BatchNorm2d(6)], (2, 4, 6, 6)),
    "transposed": (lambda: [nn.ConvTranspose1d(4, 6, 3, 2), nn.BatchNorm1d(6)], (2, 4, 5)),
    "transposed grouped": (lambda: [nn.ConvTranspose2d(4, 6, 3, groups=2), nn.BatchNorm2d(6)], (2, 4, 5, 5)),
    "no affine": (lambda: [nn.Conv2d(4, 6, 1), nn.BatchNorm2d(6, affine=False)], (2, 4, 5, 5)),
    "linear": (lambda: [nn.Linear(4, 6), nn.Dropout(), nn.BatchNorm1d(6)], (2, 4)),
}


@pytest.mark.parametrize(
    "case", mostly_slow(FOLDED, quick=["2d without bias", "transposed grouped", "no affine", "linear"])
)
def test_folds(case):
    layers, size = FOLDED[case]
    check_pass(fold_batchnorm, nn.Sequential(*layers()), applied=1, ops={NORM: 0}, input=torch.randn(size))


def test_functional_form():
    def forward(m, x):
        y = F.conv2d(x, m.conv.weight * 2)
        return F.batch_norm(y, m.bn.running_mean, m.bn.running_var, m.bn.weight, None, eps=0.1)

    model = Net(forward, conv=nn.Conv2d(3, 4, 3), bn=nn.BatchNorm2d(4))
    check_pass(fold_batchnorm, model, applied=1, ops={NORM: 0}, x=torch.randn(2, 3, 6, 6))


def test_conv_called_twice_and_normalized_once():
    model = Net(lambda m, x: m.bn(m.conv(x)) + m.conv(x * 2), conv=nn.Conv2d(3, 4, 3), bn=nn.BatchNorm2d(4))
    check_pass(fold_batchnorm, model, applied=1, ops={NORM: 0, "convolution": 2}, x=torch.randn(2, 3, 6, 6))


def test_convs_sharing_a_weight():
    a, b = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
    b.weight = a.weight
    model = nn.Sequential(a, nn.BatchNorm2d(3), b, nn.BatchNorm2d(3))
    check_pass(fold_batchnorm, model, applied=2, ops={NORM: 0}, input=torch.randn(2, 3, 4, 4))


REFUSED = {
    "own statistics": (lambda: [nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, track_running_stats=False)]),
    "axis 1": lambda: [nn.Linear(4, 4), nn.BatchNorm1d(4)],
    "directly follow": lambda: [nn.Conv1d(4, 4, 1), nn.ReLU(), nn.BatchNorm1d(4)],
    "also used": lambda: [
        Net(lambda m, x: m.bn(y := m.conv(x)) + y, conv=nn.Conv1d(4, 4, 1), bn=nn.BatchNorm1d(4))
    ],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refuses(reason):
    model = nn.Sequential(*REFUSED[reason]())
    check_pass(fold_batchnorm, model, applied=0, refused=reason, input=torch.randn(2, 4, 4))
