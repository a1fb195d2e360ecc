"""OK means right: each result is checked on fresh inputs in plain ONNX Runtime, with measures of its own."""

import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import nnexport
from nnexport.loading.data import split
from nnexport.precision import mix, validation
from tests.jobs import ALL_INT8, error, mlp, optimize, run_plain


class Ends(nn.Module):
    """A network that amplifies rounding, so that int8 everywhere is far over the budget; and an ending."""

    def __init__(self, end, outputs=8, gain=5.0):
        super().__init__()
        self.body, self.end = mlp(64, 64, 64, 64, 64, 64, outputs), end
        for layer in self.body[::2]:
            nn.init.normal_(layer.weight, std=gain / 8)
        nn.init.normal_(self.body[-1].weight, std=1 / 8)

    def forward(self, x):
        return self.end(self.body(x), x)


def against_spread(reference, actual):
    return np.linalg.norm(actual - reference) / np.linalg.norm(reference - reference.mean(0))


def both(model, result, x):
    with torch.no_grad():
        return model(x).numpy(), run_plain(result, x=x)[0]


def test_the_search_holds_live_logits_to_the_budget_and_to_kl(tmp_path):
    model = Ends(lambda y, x: y + torch.where(x[:, :8] > 0.8, -1e4, 0))
    data = torch.randn(1000, 64)  # with 200, even its most exact int8 mix stays in doubt
    assert not unsearched(model, data, tmp_path).ok
    result = optimize(model, data, tmp_path)
    reference, actual = both(model, result, torch.randn(400, 64))
    live = reference > -100
    assert result.report.ok and result.report.precision == "int8" and result.report.outputs[0].kl > 0
    assert error(reference[live], actual[live]) < 0.1


def unsearched(model, data, folder):
    with warnings.catch_warnings(action="ignore"):
        return optimize(model, data, folder, skip=ALL_INT8).report


def test_a_regression_with_offsets_is_not_taken_for_logits(tmp_path):
    model = Ends(lambda y, _: y + torch.tensor([9.0, -4.0, 0.0]), outputs=3)
    result = optimize(model, torch.randn(200, 64), tmp_path)
    assert result.report.ok and not result.report.outputs[0].logits
    assert against_spread(*both(model, result, torch.randn(400, 64))) < 0.1


def test_most_rare_alarms_stay(tmp_path):
    model = Ends(lambda y, _: y > 1.6, outputs=24)
    result = optimize(model, torch.randn(300, 64), tmp_path)
    reference, actual = both(model, result, torch.randn(1000, 64))
    assert result.report.ok and reference.mean() < 0.06 and actual[reference].mean() > 0.85


def test_a_detector_keeps_int8_though_its_near_ties_swap(tmp_path):
    def best(y, _):
        scores, index = y[..., 0].sigmoid().topk(12)
        return y.gather(1, index[..., None].expand(-1, -1, 8)), scores, index

    model, data = Ends(best, gain=1.0), torch.randn(256, 50, 64)
    result = optimize(model, data, tmp_path)
    boxes = result.report.outputs[0]
    assert result.report.ok and boxes.error > 0.2 and boxes.tied > 0.02
    assert {layer.lowering for layer in result.report.layers if layer.type == "Linear"} <= {
        "static",
        "dynamic",
    }
    assert nnexport.assert_within_budget(model, result.path, torch.randn(32, 70, 64), threads=1).ok


def test_an_output_that_is_only_rounding_noise_passes_in_fp32(tmp_path):
    model = Ends(lambda y, _: (y, (y - y.mean(-1, keepdim=True)).mean(-1)), gain=1.0)
    report = optimize(model, torch.randn(40, 64), tmp_path, precision="fp32").report
    assert report.ok and not report.warnings and report.inputs[0].shape == ["batch", 64]


def test_inputs_outside_the_calibrated_range_warn_once(tmp_path):
    data = 5 + torch.rand(40, 16)
    result = optimize(mlp(16, 8), data, tmp_path)
    (entry,) = result.report.inputs
    assert 5 <= entry.low < 5.05 and 5.95 < entry.high <= 6
    for fresh, warned in ((5 + torch.rand(9, 16), 0), (3 * data, 1), (data - 5, 1)):
        session = nnexport.load(result.path)
        with warnings.catch_warnings(record=True, action="always") as caught:
            session(fresh.numpy()), session(fresh.numpy())
        assert ["well outside" in str(each.message) for each in caught] == [True] * warned


@dataclass
class Recipe:
    gain: float
    mask: float | None
    offset: float
    small: float  # the scale of the last two columns
    padded: bool
    branch: int | None  # the number of values beyond which the output changes sign
    seed: int

    def __call__(self, y, x):
        y = (y + self.offset) * torch.tensor([1.0] * 6 + [self.small] * 2)
        y = -y if self.branch and x.shape[0] * x.shape[1] > self.branch else y
        return y if self.mask is None else y.masked_fill(x[..., :8] > 1, self.mask)

    def draw(self, count, length):
        x = torch.randn(count, length, 64)
        return x * (torch.arange(length) < 2)[:, None] if self.padded else x


RECIPES = st.builds(
    Recipe,
    gain=st.sampled_from([5.0, 1.0, 3.0]),
    mask=st.sampled_from([None, -1e9, -1e4, -np.inf]),
    offset=st.sampled_from([0.0, 3.0, 300.0]),
    small=st.sampled_from([1.0, 1e-3]),
    padded=st.booleans(),
    branch=st.sampled_from([None, 1500]),
    seed=st.integers(0, 99),
)


def check_from_outside(recipe, folder):
    torch.manual_seed(recipe.seed)
    model = Ends(recipe, gain=recipe.gain)
    result = optimize(model, recipe.draw(100, 12), folder)
    assert result.report.ok, result.report.problems
    for count, length in ((100, 12), (100, 20)):
        x = recipe.draw(count, length)
        try:
            reference, actual = both(model, result, x)
        except Exception:
            assert recipe.branch and count * length > recipe.branch
            continue
        real, hidden = x.any(-1).numpy(), (x[..., :8] > 1).numpy() & (recipe.mask is not None)
        assert (actual[hidden] == reference[hidden]).all()
        for column in range(8):
            read = real & ~hidden[..., column]
            assert against_spread(reference[..., column][read], actual[..., column][read]) < 0.13


QUIET = {"deadline": None, "derandomize": True, "suppress_health_check": list(HealthCheck), "database": None}


def test_every_trap_at_once(tmp_path):
    check_from_outside(Recipe(5.0, -1e9, 300.0, 1e-3, padded=True, branch=1500, seed=0), tmp_path)


@pytest.mark.slow
@settings(max_examples=12, **QUIET)
@given(recipe=RECIPES)
def test_composed_models_are_right_on_fresh_inputs(recipe, tmp_path_factory):
    check_from_outside(recipe, tmp_path_factory.mktemp("composed"))


def test_a_mix_that_the_verdict_refuses_gives_way_to_a_more_exact_one(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "_over", lambda *_, **__: {})  # the search's samples show nothing
    monkeypatch.setattr(mix, "_ALWAYS_WORTH", np.inf)
    model, stages = Ends(lambda y, _: y), []
    result = optimize(model, torch.randn(200, 64), tmp_path, progress=stages.append)
    assert stages.count("Measuring drift on held-out samples") == 2
    assert result.report.ok and result.report.precision == "int8"
    assert all(part.high <= part.limit for part in result.report.outputs[0].parts)
    assert against_spread(*both(model, result, torch.randn(1000, 64))) < 0.1


def test_more_samples_are_drawn_in_doubt_and_the_summary_says_what_too_few_cost(tmp_path, monkeypatch):
    monkeypatch.setattr(split, "_HELD_OUT", (0, 16, 16))
    model, data = Ends(lambda y, _: y.argmax(-1), gain=1.0), torch.randn(1100, 64)
    many, few = (optimize(model, x, tmp_path).report for x in (data, data[:100]))
    assert many.ok and many.precision == "int8" and many.data.held_out > 128
    assert few.ok and few.precision == "fp32" and any("More samples could buy" in x for x in few.notes)
    assert 0 < many.seconds["Measuring each layer's drift"] < sum(many.seconds.values())
