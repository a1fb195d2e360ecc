"""Operators that ONNX lacks, where torch's samples do not reach: integers, ties, NaN and empty results."""

import math
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnexport
from nnexport.errors import InputError
from nnexport.runtimes.openvino import cause_of, library
from tests.jobs import error, optimize, run_plain
from tests.support import Net

NAN, INF = math.nan, math.inf
TARGETS = [
    "cpu",
    pytest.param("openvino", marks=pytest.mark.slow),
    pytest.param("tensorrt", marks=pytest.mark.slow),
]


def exported(forward, data, folder, shape=None, target="cpu", **parts):
    """Only the first axis is dynamic, unless `shape` says otherwise."""
    model, shape = Net(forward, **parts), shape or ",".join(["batch", *map(str, data.shape[1:])])
    result = optimize(model, [{"x": data}], folder, input=f"x={shape}", precision="fp32", target=target)
    assert result.report.problems + [x for x in result.report.warnings if "to be dynamic" in x] == []
    return model, result


def check(model, result, x, tolerance=1e-5):
    if result.report.settings.target == "openvino":
        actual = nnexport.load(result.path, threads=1)(x=x.numpy()).values()
    else:
        actual = run_plain(result, x=x)
    for number, (want, got) in enumerate(zip(model(x), actual, strict=True)):
        torch.testing.assert_close(
            torch.tensor(got),
            want.detach(),
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=f"{number}: {{}}".format,
        )


def in_order(_, x):
    edges = torch.tensor([-1, 0, 0, 2], dtype=x.dtype)
    extremes = *x.cummax(1), *x.cummin(1), x.cumprod(1), *x.aminmax(dim=1)
    return *x.median(1), *x.mode(1), x.kthvalue(2, 1)[0], torch.searchsorted(edges, x, right=True), *extremes


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.int64, marks=pytest.mark.slow)])
def test_ties(dtype, target, tmp_path):
    data, fresh = (torch.randint(-2, 4, (rows, 6)).to(dtype) for rows in (8, 50))
    check(*exported(in_order, data, tmp_path, target=target), fresh)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "openvino", "tensorrt"])
def test_running_values_of_any_length_in_int8(target, tmp_path):
    def forward(m, x):
        return m.out(m.fc(x).sigmoid().cumprod(1) + x.cummax(1)[0])

    model = Net(forward, fc=nn.Linear(16, 16), out=nn.Linear(16, 16))
    result = optimize(model, torch.randn(32, 6, 16), tmp_path, target=target)
    assert result.report.ok and result.report.precision == "int8"
    assert error(model(x := torch.randn(3, 40, 16)), *run_plain(result, x=x)) < 0.05


@pytest.mark.slow
def test_wide_integers(tmp_path):
    model, result = exported(in_order, torch.randint(-9, 9, (8, 3)), tmp_path)
    check(model, result, torch.tensor([[2**60 + 1, 2**60, 1], [3, -(2**40), 2], [2**31, 1, 2**31 + 1]]), 0)


@pytest.mark.slow
def test_nan_after_a_layer(tmp_path):
    def forward(m, x):
        y = m.fc(x).masked_fill(x > 1, NAN).masked_fill(x < -1, INF)
        return *y.median(1), *y.nanmedian(1), y.kthvalue(4, 1)[0], *y.cummax(1)

    check(*exported(forward, torch.rand(8, 5), tmp_path, fc=nn.Linear(5, 5)), torch.randn(60, 5))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "openvino", "tensorrt"])
def test_a_stable_sort_is_stable_or_refused(target, tmp_path):
    with nullcontext() if target == "cpu" else pytest.raises(InputError, match="order of equal values"):
        made = exported(
            lambda _, x: x.sort(stable=True, descending=True), torch.randn(8, 40), tmp_path, None, target
        )
        check(*made, torch.randn(8, 40).round())


def test_maxima_keep_a_missing_value_before_the_first_layer_and_their_speed_after_it(tmp_path):
    def forward(m, x):
        return x.amax(1), x.argmin(1), x.sort(1)[0], x.clamp(max=1), m.fc(x.nan_to_num(0, 0, 0)).amax(1)

    model, result = exported(forward, torch.randn(8, 3), tmp_path, fc=nn.Linear(3, 3))
    check(model, result, torch.tensor([[1, NAN, 0], [NAN, INF, 2], [-INF, 3, NAN], [-INF, 0, INF]]))
    makers = {
        y: node.op_type for node in onnx.load(result.path / "model.onnx").graph.node for y in node.output
    }
    assert makers["output_4"] == "ReduceMax"


@pytest.mark.slow
def test_empty_selections(tmp_path):
    def forward(_, x):
        chosen = x.masked_select(x > 0)
        return (
            chosen,
            chosen.median(),
            *chosen.unique_consecutive(True, True),
            *chosen.unique(True, True, True),
        )

    model, result = exported(forward, torch.randn(8, 4), tmp_path)
    for x in (torch.randint(-1, 3, (9, 4)).float(), -torch.rand(3, 4)):
        check(model, result, x)


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[2]])
def test_signed_zeros(target, tmp_path):
    def forward(_, x):
        return torch.atan2(*x.unbind(1)), torch.atan2(*(x + 0.0).unbind(1)), (x[:, 0] + 2).copysign(x[:, 1])

    values = torch.tensor([0.0, -0.0, 1, -1, INF, -INF])
    check(
        *exported(forward, torch.randn(8, 2), tmp_path, target=target), torch.cartesian_prod(values, values)
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_pivot_that_is_zero_or_tiny(target, tmp_path):
    def forward(_, x):
        return torch.linalg.inv(x), torch.linalg.solve(x, torch.arange(3.0))

    swaps = torch.eye(3)[torch.tensor([[1, 2, 0], [2, 1, 0], [0, 2, 1]])]
    model, result = exported(forward, torch.randn(8, 3, 3) + 4 * torch.eye(3), tmp_path, target=target)
    check(model, result, torch.cat([swaps, swaps + 1e-9, swaps + 0.1 * torch.randn(3, 3, 3)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda _, x: torch.linalg.inv(x), "up to 16 rows"),
        (lambda _, x: torch.linalg.qr(x), "no translation"),
    ],
)
def test_large_inverses_and_factorizations_are_refused_with_their_line(forward, cause, tmp_path):
    with pytest.raises(InputError, match=rf"at test_operators.py:\d+ .*{cause}"):
        exported(forward, torch.randn(2, 17, 17), tmp_path)


@pytest.mark.slow
def test_erfinv_into_its_tails(tmp_path):
    near = 1 - torch.logspace(-7.2, 0, 200)
    x = torch.cat([near, -near, torch.logspace(-30, 0, 31), torch.tensor([-1.0, 2.0])])[:, None]
    model, result = exported(lambda _, x: (x.erfinv(),), torch.rand(8, 1), tmp_path)
    np.testing.assert_allclose(run_plain(result, x=x)[0], model(x.double())[0], rtol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS[:2])
def test_fourier_transforms_of_any_size(target, tmp_path):
    def forward(_, x):
        shifted = torch.fft.fftshift(torch.fft.fft2(x), (1, 2))
        half = torch.fft.rfft2(x, norm="ortho")
        filtered = torch.fft.irfft2(half * half.conj(), x.shape[1:], norm="ortho")
        return torch.fft.ifft2(shifted).real, filtered, torch.fft.irfft(half, 5)

    model, result = exported(forward, torch.randn(4, 6, 8), tmp_path, "batch,height,width", target)
    for sizes in ((5, 7), (4, 10)):
        check(model, result, torch.randn(2, *sizes), 1e-4)


def test_a_complex_output_is_a_pair_in_the_file_and_complex_in_the_module(tmp_path):
    model, result = exported(lambda _, x: torch.fft.ifft(x), torch.randn(8, 4), tmp_path)
    want = model(x := torch.randn(3, 4)).resolve_conj()
    torch.testing.assert_close(result.module(x), want)
    np.testing.assert_allclose(*run_plain(result, x=x), torch.view_as_real(want), atol=1e-6)


@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_fourier_neural_operator(target, tmp_path):
    def forward(m, x):
        spectrum = torch.fft.rfft(x)
        kept = torch.zeros(x.shape[0], 3, x.shape[2] // 2 + 1, dtype=torch.cfloat)
        kept[:, :, :2] = torch.einsum("bix,iox->box", spectrum[:, :, :2], m.w)
        return (torch.fft.irfft(kept, x.shape[2]),)

    w = nn.Parameter(torch.randn(2, 3, 2, dtype=torch.cfloat))
    model, result = exported(forward, torch.randn(4, 2, 8), tmp_path, "batch,2,length", target, w=w)
    check(model, result, torch.randn(3, 2, 11), 1e-4)


@pytest.mark.slow
def test_complex_tensors_are_made_and_multiplied(tmp_path):
    def forward(_, x):
        z, kind = torch.complex(x, x.flip(1)), {"dtype": torch.cfloat}
        made = [torch.ones(x.shape, **kind), torch.full(x.shape, 1 - 2j), z.new_zeros(x.shape), x.cfloat()]
        made += [torch.ones_like(z), torch.full_like(z, 3j), x.new_full(x.shape, 2, **kind)]
        made += [torch.empty(x.shape, **kind).copy_(x), torch.zeros_like(z, dtype=torch.float32)]
        products = [
            torch.einsum("bi,bj,bi->bj", z, z.conj(), z),
            torch.outer(z[0], x[0]),
            z @ torch.eye(3, **kind),
        ]
        products += [torch.tensordot(z, z, ([1], [1])), torch.inner(z, z), z[0].dot(z[0]), z.mv(z[0])]
        products += [F.linear(z, z[0].expand(2, 3), z[0, :2]), z[:, :, None].bmm(z[:, None]), z.conj().sum(1)]
        made += [torch.linspace(0, 1j, 3)]
        return [torch.view_as_real(y) for y in (*(y + z for y in made), *products)]

    check(*exported(forward, torch.randn(4, 3), tmp_path), torch.randn(5, 3), 1e-4)


def test_a_rewritten_output_is_still_measured(tmp_path):
    _, result = exported(
        lambda m, x: m.fc(m.pool(x)),
        torch.randn(8, 2, 6),
        tmp_path,
        pool=Net(lambda _, x: x.amax(1)),
        fc=nn.Linear(6, 2),
    )
    assert {x.name: x.status for x in result.report.layers} == {"pool": "measured", "fc": "measured"}


@pytest.mark.parametrize("axes", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_grid_is_reflected_before_it_is_rounded(axes, tmp_path):
    def forward(m, x):
        picture = m.picture.expand(x.shape[0], *m.picture.shape)
        return [F.grid_sample(picture, x, "nearest", "reflection", corners) for corners in (False, True)]

    shape, picture = (*[5] * axes, axes), nn.Parameter(torch.randn(2, *(1, 4, 5)[-axes:]))
    model, result = exported(forward, torch.randn(4, *shape), tmp_path, picture=picture)
    check(model, result, torch.cat([torch.randint(-24, 25, (20, *shape)) / 4, 3 * torch.randn(5, *shape)]))


@pytest.mark.slow
def test_openvino_refuses_to_sample_a_volume(tmp_path):
    with pytest.raises(InputError, match="GridSample: it samples only pictures"):
        exported(
            lambda _, x: F.grid_sample(x, x, align_corners=True),
            torch.randn(4, 2, 2, 2, 3),
            tmp_path,
            target="openvino",
        )


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS[:2])
def test_the_sign_of_a_computed_zero(target, tmp_path):
    def forward(_, x):
        signs = (-x, x * 2, x / -3, -x.flip(1) * 0.5, (-x)[:, :1], x * x.flip(1))
        return *(torch.copysign(x.abs() + 1, y) for y in signs), torch.atan2(-x, x - 1)

    x = torch.tensor([[0.0, -0.0, 1.0], [-0.0, 0.0, -2.0]])
    check(*exported(forward, torch.randn(8, 3), tmp_path, target=target), x)


def test_area_resizing_keeps_infinity_and_may_leave_nothing(tmp_path):
    def forward(_, x):
        return (F.interpolate(x, scale_factor=0.3, mode="area"),)

    model, result = exported(forward, torch.randn(8, 2, 10), tmp_path, "batch,2,length")
    for length in (3, 7, 23):
        x = torch.randn(3, 2, length)
        x[0], x[1, :, -1] = -INF, INF
        check(model, result, x)


@pytest.mark.slow
def test_openvino_names_what_it_cannot_convert():
    text = "(float[1,1,2,2,3] x) => (float[1,1,1,2,2] y) { y = GridSample(x, x) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> g {text}')
    with pytest.raises(Exception, match="GridSample") as caught:
        library().Core().read_model(model.SerializeToString())
    assert cause_of(caught.value) == "It cannot convert GridSample-20."


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_indices_of_running_extremes_of_any_length(target, tmp_path):
    model, result = exported(
        lambda _, x: (*x.cummax(1), *x.cummin(1)), torch.randn(8, 6), tmp_path, "batch,length", target
    )
    for length in (1, 40):
        check(model, result, torch.randn(3, length).round())
