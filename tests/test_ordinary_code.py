"""What people write in `forward`, through the whole job and into plain ONNX Runtime at other sizes."""

import math

import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from einops import einsum, pack, rearrange, reduce, repeat, unpack
from torch import nn

from nnexport import cli, structure
from tests.jobs import ALL_INT8, AS_IF_LARGE, assert_as_dynamic_as_stock, error, optimize, run_plain
from tests.support import Net, mostly_slow


class Pair(Net):
    def forward(self, x, index):
        return self.function(self, x, index)


def net(forward, **parts):
    return Net(forward, **parts or {"a": nn.Linear(16, 16), "b": nn.Linear(16, 16)}).eval()


def check(model, data, fresh, folder, limit=1e-4, **options):
    result = optimize(model, data, folder, **options or {"precision": "fp32"})
    assert result.report.ok, result.report.problems
    single = {name: x.float() if x.is_floating_point() else x for name, x in fresh.items()}
    with torch.no_grad():
        expected = structure.tensors(model(**fresh))
    for y, actual in zip(expected, run_plain(result, **single), strict=True):
        assert error(y, actual) < limit
    assert_as_dynamic_as_stock(model, fresh, result.report)
    return result


def writes(m, x):
    y, out = m.a(x), torch.empty_like(x)
    y[..., ::2] = y[..., ::2].sigmoid()
    y[y < -1] = 0
    y.data[:, 0] *= 2
    out[:, 1:], out[:, 0] = y[:, :-1], 1
    return m.b(out)


def diagonals(m, x):
    scores, others = m.a(x) @ x.mT, torch.ones(x.shape[1], x.shape[1]).fill_diagonal_(0)
    scores.diagonal(1, 1, 2).mul_(3)
    scores.diagonal(-1, 1, 2).copy_(x[:, 1:, 0])
    return scores * others


def assigned_weights(m, x):
    m.a.weight.data = torch.renorm(m.a.weight.data, 2, 0, 0.25)
    m.b.bias.data.clamp_(-0.1, 0.1)
    m.b.weight = F.dropout(m.a.weight, 0.5, m.training)
    return m.b(m.a(x))


def float64_passage(m, x):
    angles = torch.arange(x.shape[1], dtype=torch.float64)[:, None] + 1e9  # float32 would lose the steps
    return m.b(F.gelu(m.a(x).double() * angles.cos()).erf().atan().float())


def distributions(m, x):
    normal = D.Independent(D.Normal(m.a(x), m.b(x).exp(), validate_args=True), 1)
    beta = D.Beta(m.a(x).exp(), m.b(x).exp())
    quantile = D.Normal(m.a(x), 2.0).icdf(torch.tensor(0.9))
    return normal.log_prob(x), D.Categorical(logits=m.a(x)).entropy(), beta.entropy(), quantile


def rounded(m, x):
    steps, zeros = torch.linspace(0.01, 0.02, 16), torch.zeros(16, dtype=torch.int32)
    weight = torch.fake_quantize_per_channel_affine(m.a.weight, steps, zeros, 0, -8, 7)
    return F.linear(torch.fake_quantize_per_tensor_affine(x, 0.25, 4, 0, 15), weight)


def spectra(m, x):
    window = torch.hamming_window(30)
    z = torch.stft(x.flatten(1), 30, 8, window=window, return_complex=True)
    z = torch.polar(m.a(z.abs().mT).mT.exp(), z.angle()) + z * torch.exp(1j * z.real)
    z = (F.pad(z[:, :-1], (0, 0, 0, 1)).unsqueeze(1) * x.new_ones(2, 1, 1)).sum(1)
    return torch.istft(torch.where(z.abs() > 1e-3, z, 0), 30, 8, window=window, length=x.shape[1] * 16)


def windows(m, x):
    shapes = (torch.hann_window, torch.blackman_window, torch.bartlett_window, torch.kaiser_window)
    return [x * shape(16, periodic=periodic) for shape in shapes for periodic in (True, False)]


def with_einops(m, x):
    heads = rearrange(m.a(x), "b t (h d) -> b h t d", h=2)
    scores = einsum(heads, heads, "b h i d, b h j d -> b h i j").softmax(-1)
    y = rearrange(scores @ heads, "b h t d -> (b t) (h d)")
    y = rearrange(m.b(y), "(b t) c -> b t c", b=x.shape[0])
    joined, sizes = pack([repeat(m.a.bias, "c -> b c", b=len(x)), y], "b * c")
    return *unpack(joined.cumsum(1), sizes, "b * c"), reduce(y, "b (t 3) c -> b t c", "max")


SPELLINGS = {
    "einops": with_einops,
    "writes": writes,
    "diagonals": diagonals,
    "assigned weights": assigned_weights,
    "float64 passage": float64_passage,
    "distributions": distributions,
    "gamma functions": lambda m, x: (
        (x * 5).lgamma(),
        (x.abs() * 5 + 0.1).digamma(),
        (x / 9 - 0.7).digamma(),
    ),
    "angles on the axes": lambda m, x: torch.atan2(x.round() + 0.0, x.flip(2).round() + 0.0),
    "inverse of a weight": lambda m, x: x @ torch.linalg.inv(m.a.weight + torch.eye(16)),
    "rounded": rounded,
    "spectra": spectra,
    "windows": windows,
}


@pytest.mark.parametrize("name", mostly_slow(SPELLINGS, ["einops", "assigned weights", "float64 passage"]))
def test_a_spelling_gives_the_models_values_at_other_sizes(name, tmp_path):
    check(net(SPELLINGS[name]), torch.randn(8, 6, 16), {"x": torch.randn(3, 9, 16)}, tmp_path)


@pytest.mark.slow
def test_writes_into_slices_do_not_cost_int8(tmp_path):
    data, fresh = torch.randn(64, 6, 16), {"x": torch.randn(3, 9, 16)}
    result = check(net(writes), data, fresh, tmp_path, 0.05, skip=AS_IF_LARGE)
    assert result.report.precision == "int8"


@pytest.mark.slow
def test_a_recurrent_weight_that_is_dropped_in_forward(tmp_path):
    def forward(m, x):
        m.lstm.weight_hh_l0 = F.dropout(m.raw, 0.5, m.training)
        return m.lstm(x)[0]

    lstm = nn.LSTM(16, 16, batch_first=True)
    model = net(forward, lstm=lstm, raw=nn.Parameter(lstm.weight_hh_l0.detach() / 2))
    check(model, torch.randn(8, 6, 16), {"x": torch.randn(3, 9, 16)}, tmp_path)


@pytest.mark.slow
def test_a_float64_model_that_makes_its_own_tensors(tmp_path):
    def forward(m, x):
        made = torch.from_numpy(np.linspace(0, 1, 16)) + torch.DoubleTensor([1]) + torch.ones(16).double()
        return m.b(m.a(x) + made)

    result = check(net(forward).double(), torch.randn(8, 16), {"x": torch.randn(3, 16).double()}, tmp_path)
    assert any("other float types" in note for note in result.report.notes)


@pytest.mark.slow
def test_autocast_and_bfloat16_become_float32(tmp_path):
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.b(m.a(x)).bfloat16()

    model, x = net(forward), torch.randn(3, 16)
    result = optimize(model, torch.randn(8, 16), tmp_path, precision="fp32")
    assert error(model.b(model.a(x)), *run_plain(result, x=x)) < 1e-5


BAGS = {
    "sum": {"mode": "sum"},
    "mean, with an end": {"mode": "mean", "include_last_offset": True, "padding_idx": 3},
    "max, with a norm": {"mode": "max", "max_norm": 1.0},
}


@pytest.mark.parametrize("name", mostly_slow(BAGS, ["sum"]))
def test_bags_of_any_number_and_length(name, tmp_path):
    def batch(bags):
        ends = torch.randint(4, (bags,)).cumsum(0) + 2
        offsets = F.pad(ends if "include_last_offset" in BAGS[name] else ends[:-1], (1, 0))
        return {"x": torch.randint(9, (int(ends[-1]),)), "index": offsets}

    model = Pair(lambda m, x, index: m.bag(x, index), bag=nn.EmbeddingBag(9, 8, **BAGS[name])).eval()
    check(model, [batch(8) for _ in range(4)], batch(13), tmp_path)


@pytest.mark.slow
def test_scatters_on_graphs_of_any_size(tmp_path):
    def forward(m, x, index):
        sent, to, zeros = x[index[0]], index[1], torch.zeros_like(x)
        each = to[:, None].expand_as(sent)
        return (
            *(x.scatter_reduce(0, each, sent, how, include_self=False) for how in ("mean", "amax", "prod")),
            x.clone().scatter_reduce_(0, each, sent, "mean"),
            zeros.index_reduce(0, to, sent, "mean", include_self=False),
            zeros.index_add(0, to, sent) / to.bincount(minlength=x.shape[0]).clamp(min=1)[:, None],
        )

    def graph(nodes, edges):
        return {"x": torch.randn(nodes, 4), "index": torch.randint(nodes, (2, edges))}

    check(Pair(forward).eval(), [graph(10 + n, 20 + n) for n in range(4)], graph(33, 40), tmp_path)


def test_missing_values_are_data_for_optimize_and_for_run(tmp_path):
    def draw(rows):
        return torch.randn(rows, 16).masked_fill(torch.rand(rows, 16) < 0.2, math.nan)

    model, x = net(lambda m, x: m.a(torch.fmax(x, x.nanmean(1, True))) + m.b(x.isnan().float())), draw(5)
    result = check(model, draw(64), {"x": x}, tmp_path, 0.05, skip=ALL_INT8)
    np.savez(tmp_path / "in.npz", x=x)
    files = ["--data", str(tmp_path / "in.npz"), "-o", str(tmp_path / "out.npz")]
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["run", str(result.path), *files])
    assert error(model(x), np.load(tmp_path / "out.npz")["output"]) < 0.05


def test_an_export_branch_that_agrees_is_taken(tmp_path):
    def forward(m, x):
        y, hard = m.a(x), x[:, :1] > 0
        return y + hard * m.b(x) if torch.onnx.is_in_onnx_export() or hard.any() else y

    check(net(forward), torch.randn(8, 16), {"x": torch.randn(7, 16)}, tmp_path)


@pytest.mark.slow
def test_an_export_branch_that_differs_is_left_out(tmp_path):
    model = net(lambda m, x: m.a(x).relu() if torch.onnx.is_in_onnx_export() else m.a(x))
    result = check(model, torch.randn(8, 16), {"x": torch.randn(7, 16)}, tmp_path)
    assert any("is_in_onnx_export()` at test_ordinary_code.py:" in note for note in result.report.notes)


@pytest.mark.slow
def test_labels_on_a_pickled_layer_are_not_code(tmp_path):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU()).eval(), torch.randn(3, 16)
    model[0].type, model[1].type, model.half = "models.common.Conv", "torch.nn.ReLU", False
    torch.save(model, tmp_path / "model.pt")
    result = optimize(tmp_path / "model.pt", torch.randn(8, 16), tmp_path, precision="fp32")
    assert error(model(x), *run_plain(result, input=x)) < 1e-5
