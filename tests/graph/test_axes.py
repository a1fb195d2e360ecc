"""Axes stay dynamic through tables, caches and `len`. One that cannot says which line fixed it."""

import functools
import io

import pytest
import torch
from einops.layers.torch import Rearrange
from torch import nn
from torch.export import Dim

from nnexport.graph.axis_names import named_by_role
from tests import gpu_models
from tests.jobs import assert_as_dynamic_as_stock, error, optimize, run_plain
from tests.support import Net, assert_same_values, captured

RAMPS = {}


def ramp(steps):
    return (torch.arange(steps) / steps).unsqueeze(1)


remembered_ramp = functools.lru_cache(ramp)


def by_last_length(m, x):
    if m.kept is None or m.kept.size(0) != x.size(1):
        m.kept = ramp(x.size(1))
    return x * m.kept


def by_len(m, x):
    if m.kept is None or len(m.kept) != len(x[0]):
        m.kept = ramp(len(x[0]))
    return x * m.kept


def by_shape_in_a_list(m, x):
    if m.grids[0].shape[:2] != x.shape[:2]:
        m.grids[0] = ramp(x.shape[1]).expand(x.shape[0], -1, -1)
    return x + m.grids[0]


def growing_buffer(m, x):
    if x.shape[1] > m.longest:
        m.longest = x.shape[1]
        m.register_buffer("waves", torch.arange(m.longest).unsqueeze(1).sin(), persistent=False)
    return x + m.waves[: x.shape[1]]


def in_a_dict(m, x):
    key, table = (x.shape[1], x.device), m.table
    if key not in table:
        table[key] = ramp(x.shape[1])
    return x * m.table[key]


def in_a_global(m, x):
    if x.shape[1] not in RAMPS:
        RAMPS[x.shape[1]] = ramp(x.shape[1])
    return x * RAMPS[x.shape[1]]


def in_an_lru_cache(m, x):
    return x * remembered_ramp(x.shape[1])


def caching(forward):
    model = Net(forward)
    model.kept, model.grids, model.longest, model.table = None, [torch.zeros(1)], 0, {}
    return model


@pytest.mark.parametrize(
    "forward",
    [by_last_length, by_len, by_shape_in_a_list, growing_buffer, in_a_dict, in_a_global, in_an_lru_cache],
)
@pytest.mark.parametrize("used_at", [None, 6])
def test_a_cache_by_size_fixes_nothing(forward, used_at):
    RAMPS.clear()
    remembered_ramp.cache_clear()
    model = caching(forward)
    if used_at:
        model(torch.randn(2, used_at, 4))
    graph = captured(model, x=torch.randn(2, 6, 4, dtype=torch.float64))
    assert graph.inputs[0].shape[:2] == ("batch", "x_1")
    assert not any(condition.is_branch for condition in graph.conditions)
    assert_same_values(graph, {"x": torch.randn(3, 11, 4, dtype=torch.float64)})
    assert "len" not in globals() and all(type(key) is int for key in RAMPS)


def test_a_size_that_picks_from_a_table_is_fixed_whatever_else_the_code_catches():
    def forward(m, x):
        try:
            return x * {6: 2.0, 9: 3.0}[x.shape[1]]
        except (TypeError, KeyError):
            return x

    assert captured(Net(forward), x=torch.randn(2, 6, 4)).inputs[0].shape == ("batch", 6, "x_2")


def test_a_cache_whose_miss_is_unlike_its_hit_stays_a_branch():
    def stretching(m, x):
        if x.shape[1] > len(m.kept):
            m.kept = ramp(x.shape[1])
        return x * m.kept[: x.shape[1]]

    model = caching(stretching)
    model.kept = ramp(8)
    graph = captured(model, x=torch.randn(2, 6, 4, dtype=torch.float64))
    assert [each.text(graph.inputs) for each in graph.conditions if each.is_branch] == ["x_1 <= 8"]
    assert_same_values(graph, {"x": torch.randn(3, 4, 4, dtype=torch.float64)})


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "text"), [(6, "x_1 <= 20"), (24, "x_1 >= 21")])
def test_a_branch_on_a_size_that_forward_has_stored_is_still_checked(steps, text, tmp_path):
    def forward(m, x):
        m.longest = x.shape[1]
        return -x if m.longest > 20 else x + 1

    assert exported(caching(forward), torch.randn(4, steps, 4), tmp_path).size_conditions == [text]


def exported(model, data, folder, *sizes, **options):
    """The report, once the file has agreed with the model at each of `sizes`."""
    result = optimize(model.eval(), data, folder, precision="fp32", **options)
    for x in map(torch.randn, sizes):
        assert error(model(x), *run_plain(result, x=x)) < 1e-5
    return result.report


@pytest.mark.slow
def test_a_cache_filled_at_another_size_leaves_no_condition(tmp_path):
    model = caching(by_last_length)
    model(torch.randn(2, 9, 4))
    assert not exported(model, torch.randn(4, 6, 4), tmp_path, (1, 9, 4), (3, 20, 4)).size_conditions


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.square[None, : x.size(1), : x.size(1)].tril() @ x,
        pytest.param(lambda m, x: x + m.square[:4, : x.size(1)].t(), marks=pytest.mark.slow),
        pytest.param(lambda m, x: m.square.narrow(1, 0, x.size(1)).contiguous() @ x, marks=pytest.mark.slow),
        pytest.param(lambda m, x: m.square[-x.size(1) :, -x.size(1) :].exp() @ x, marks=pytest.mark.slow),
    ],
)
def test_a_table_that_the_samples_fill(forward, tmp_path):
    model = Net(forward, square=nn.Parameter(torch.randn(8, 8)))
    assert exported(model, torch.randn(4, 8, 4), tmp_path, (1, 8, 4), (3, 5, 4), (2, 1, 4)).ok


def test_an_axis_that_strides_bring_down_to_one(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    net = Net(lambda m, x: m.body(x), body=model)
    report = exported(net, torch.randn(4, 2, 4, 4), tmp_path, (1, 2, 4, 4), (3, 2, 9, 14), (2, 2, 3, 7))
    assert report.ok and not report.size_conditions


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x.flatten(0, 1) * x[:, 0, 0].repeat_interleave(x.shape[1]).unsqueeze(1),
        pytest.param(
            lambda m, x: x + torch.repeat_interleave(x[:, :1], repeats=x.size(1), dim=1),
            marks=pytest.mark.slow,
        ),
        pytest.param(lambda m, x: x.repeat_interleave(len(x), -2), marks=pytest.mark.slow),
        pytest.param(lambda m, x: x.repeat_interleave(x.size(1)), marks=pytest.mark.slow),
    ],
)
def test_repeats_by_a_length(forward, tmp_path):
    assert exported(Net(forward), torch.randn(4, 6, 4), tmp_path, (1, 9, 4), (3, 2, 4)).ok


@pytest.mark.slow
def test_patches_by_einops_at_any_size_that_they_divide(tmp_path):
    patches = Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=4, q=4)
    model = Net(lambda m, x: m.body(x), body=nn.Sequential(patches, nn.Linear(48, 5)))
    report = exported(model, torch.randn(4, 3, 16, 16), tmp_path, (1, 3, 4, 4), (3, 3, 8, 40), (2, 3, 28, 4))
    assert report.ok and not report.warnings


@pytest.mark.slow
@pytest.mark.parametrize("name", gpu_models.CASES)
def test_what_stock_export_keeps_dynamic_stays_so(name, tmp_path):
    model, samples = gpu_models.case(name, 8)
    assert_as_dynamic_as_stock(model, samples, optimize(model, samples, tmp_path, precision="fp32").report)


def test_the_comparison_with_stock_export_can_fail(tmp_path):
    model, x = Net(lambda m, x: x.relu()).eval(), torch.randn(4, 6)
    report = optimize(model, x, tmp_path, precision="fp32", input=["x=batch,6"]).report
    with pytest.raises(AssertionError, match="axis 1 of x is fixed"):
        assert_as_dynamic_as_stock(model, {"x": x}, report)


def test_a_prompt_whose_first_tokens_stand_for_a_picture(tmp_path):
    def forward(m, x):
        is_patch = x == 0
        torch._check((is_patch.sum() == 8 * x.shape[0]).item())
        return m.words(x) + is_patch[..., None]

    model = Net(forward, words=nn.Embedding(9, 4)).eval()
    short, long = (nn.functional.pad(torch.randint(1, 9, (4, n)), (8, 0)) for n in (2, 30))
    result = optimize(model, short, tmp_path, precision="fp32")
    assert error(model(long), *run_plain(result, x=long)) < 1e-5


def test_a_fixed_axis_names_the_line_and_one_that_was_asked_for_is_a_warning(tmp_path):
    def forward(m, x):
        scale = int(x.shape[1])
        return m.fc(x) / scale

    model = Net(forward, fc=nn.Linear(4, 4))
    report = exported(model, torch.randn(4, 6, 4), tmp_path, (3, 6, 4), input="x=batch,time,width")
    assert "test_axes.py" in report.inputs[0].fixed[1] and "int(x.shape[1])" in report.inputs[0].fixed[1]
    time, width = (warning for warning in report.warnings if "was to be dynamic" in warning)
    assert "'time'" in time and "int(x.shape[1])" in time and "'width'" in width and "m.fc(x)" in width


@pytest.mark.slow
def test_a_layers_width_needs_no_reason_and_an_axis_of_one_has_a_remedy(tmp_path):
    model, data = Net(lambda m, x: m.fc(x), fc=nn.Linear(4, 4)), torch.randn(4, 1, 4)
    fixed = exported(model, data, tmp_path).inputs[0].fixed
    assert list(fixed) == [1] and "input=" in fixed[1]
    assert exported(model, data, tmp_path, (2, 5, 4), input="x=batch,time,4").ok


@pytest.mark.slow
@pytest.mark.parametrize("data", [torch.randn(4, 6, 4), None])
def test_the_range_of_an_exported_program_is_checked(data, tmp_path):
    model = Net(lambda m, x: m.fc(x) if x.shape[1] <= 10 else -x, fc=nn.Linear(4, 4)).eval()
    shapes = ({0: Dim("batch"), 1: Dim("time", min=3, max=10)},)
    torch.export.save(
        torch.export.export(model, (torch.randn(2, 6, 4),), dynamic_shapes=shapes), file := io.BytesIO()
    )
    (tmp_path / "m.pt2").write_bytes(file.getvalue())
    result = optimize(tmp_path / "m.pt2", data, tmp_path, precision="fp32")
    assert sorted(result.report.size_conditions) == ["x_axis1 <= 10", "x_axis1 >= 3"]
    x = torch.randn(1, 10, 4)
    assert error(model(x), *run_plain(result, x=x)) < 1e-5
    with pytest.raises(Exception, match="captured only for"):
        run_plain(result, x=torch.randn(1, 11, 4))


class TwoTexts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(9, 4), nn.GRU(4, 4)

    def forward(self, first, second, steps, points):
        pooled = self.embed(first).mean(1) + self.embed(second).mean(1)
        return pooled + self.rnn(steps.transpose(0, 1))[1][0] + points.amax(1)


def test_axes_are_named_by_what_reads_them():
    ids = {name: torch.randint(9, (2, size)) for name, size in (("first", 5), ("second", 6))}
    graph = captured(TwoTexts(), **ids, steps=torch.randn(2, 7, 4), points=torch.randn(2, 8, 4))
    names = [spec.shape[1] for spec in named_by_role(graph, ())]
    assert names == ["sequence", "second_sequence", "steps_sequence", "points_1"]
    assert [spec.shape[1] for spec in named_by_role(graph, ["first_1"])][:2] == ["first_1", "sequence"]
