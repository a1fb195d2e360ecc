import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.passes.merge_convolutions import merge_convolutions
from tests.support import Net, check_pass, mostly_slow

BATCH_NORM = "_native_batch_norm_legit_no_training"


def conv(kernel, padding=0, rank=2, out=4, **options):
    layer = getattr(nn, f"Conv{rank}d")(4, out, kernel, padding=padding, **options)
    return nn.Sequential(layer, norm(rank, out))


def norm(rank=2, channels=4):
    return getattr(nn, f"BatchNorm{rank}d")(channels)


def summed(*branches):
    return Net(lambda m, x: sum(branch(x) for branch in m.branches).relu(), branches=nn.ModuleList(branches))


def check(model, rank=2, **expected):
    return check_pass(merge_convolutions, model, x=torch.randn(2, 4, *(9, 8, 7)[:rank]), **expected)


def kernels(graph):
    return [
        tuple(graph.constant(x.args[1]).shape[1:]) for x in graph.nodes(torch.ops.aten.convolution.default)
    ]


MERGED = {
    "RepVGG": lambda: ([conv(3, 1), conv(1), norm()], (4, 3, 3)),
    "strided": lambda: ([conv(3, 1, out=6, stride=2), conv(1, out=6, stride=2)], (4, 3, 3)),
    "MobileOne": lambda: ([norm(), conv(1, groups=4), conv(3, 1, groups=4), conv(3, 1, groups=4)], (1, 3, 3)),
    "asymmetric": lambda: ([conv((1, 3), (0, 1)), conv((3, 1), (1, 0)), conv(3, 1)], (4, 3, 3)),
    "groups": lambda: ([conv(3, 1, groups=2), conv(3, 1, groups=4), nn.Identity()], (2, 3, 3)),
    "dilated inside": lambda: ([conv(5, 2), conv(3, 2, dilation=2)], (4, 5, 5)),
    "dilated around": lambda: ([conv(3, 2, dilation=2), conv(1)], (4, 3, 3)),
    "even kernel": lambda: ([conv(4, "same"), conv(3, 1), norm()], (4, 4, 4)),
    "reflected": lambda: (
        [conv(5, 2, padding_mode="reflect"), conv(3, 1, padding_mode="reflect")],
        (4, 5, 5),
    ),
    "causal": lambda: (
        [nn.Sequential(nn.ConstantPad1d((4, 0), 0), conv(5, rank=1)), conv(1, rank=1)],
        (4, 5),
    ),
    "3-D": lambda: ([conv(3, 1, rank=3), conv((1, 3, 3), (0, 1, 1), rank=3), norm(3)], (4, 3, 3, 3)),
    "depthwise residual": lambda: ([nn.Identity(), conv(3, 1, groups=4)], (1, 3, 3)),
}


@pytest.mark.parametrize("name", mostly_slow(MERGED, ["RepVGG", "groups", "causal", "dilated inside"]))
def test_branches_become_one_convolution(name):
    branches, kernel = MERGED[name]()
    ops = {"convolution": 1, "add": 0, BATCH_NORM: 0}
    assert kernels(check(summed(*branches), len(kernel) - 1, applied=1, ops=ops)) == [kernel]


KEPT = {
    "a cross": lambda: ([conv((1, 5), (0, 2)), conv((5, 1), (2, 0))], "larger and slower"),
    "depthwise and pointwise": lambda: ([conv(3, 1, groups=4), conv(1)], "larger and slower"),
    "two dilations": lambda: ([conv(3, 1), conv(3, 3, dilation=3)], "larger and slower"),
    "two paddings": lambda: ([conv(5, 2), conv(3, 1, padding_mode="replicate")], "pad in different ways"),
    "padded with ones": lambda: ([nn.Sequential(nn.ConstantPad2d(1, 1.0), conv(3)), conv(1)], None),
    "non-linear": lambda: ([conv(3, 1), nn.Sequential(conv(1), nn.ReLU())], None),
    "another norm": lambda: ([conv(3, 1), nn.GroupNorm(2, 4)], None),
    "broadcast": lambda: ([conv(3, 1), conv(1, out=1)], None),
    "plain residual": lambda: ([conv(3, 1), nn.Identity()], None),
}


@pytest.mark.parametrize("name", mostly_slow(KEPT, ["a cross", "two paddings", "plain residual"]))
def test_branches_stay_where_one_convolution_is_wrong_or_dearer(name):
    branches, reason = KEPT[name]()
    check(summed(*branches), applied=0, refused=reason)


def test_signs_scales_and_other_terms():
    def forward(m, x):
        return m.wide(x) - x.tanh() - m.gain * m.point(x) + torch.stack([m.skip(x), m.far(x)]).mean(0)

    parts = {"wide": conv(3, 1), "point": conv(1), "skip": norm(), "far": conv(3, 4, dilation=4)}
    model = Net(forward, gain=nn.Parameter(torch.randn(4, 1, 1)), **parts)
    check(model, applied=1, refused="larger", ops={"convolution": 2, "tanh": 1, BATCH_NORM: 1})


def test_a_branch_that_is_used_elsewhere_stays():
    def forward(m, x):
        point = m.point(x)
        return m.wide(x) + point + m.skip(x), point

    model = Net(forward, wide=conv(3, 1), point=conv(1), skip=norm())
    check(model, applied=1, ops={"convolution": 2, BATCH_NORM: 1})


def test_a_block_that_runs_twice_keeps_one_weight():
    model = Net(lambda m, x: m.block(F.avg_pool2d(m.block(x), 2)), block=summed(conv(3, 1), conv(1)))
    graph = check(model, applied=2, ops={"convolution": 2})
    assert len(list(graph.module.buffers())) == 2
