"""What the budget sees, on outputs that are written down by hand."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nnexport.verdict.budget import Budget, Drift
from nnexport.verdict.expected import Expected
from nnexport.verdict.outputs import OutputTally
from tests.purposes import task

FEATURES, GUESSED, LOGITS = ("features",), ("unknown", 1), ("classify", 1)


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape, np.float32)


def judge(reference, result, scores=FEATURES, dims=None, facts=(), **inputs):
    """The output's record, its problems, and whether it is in doubt; from batches of eight."""
    inputs = inputs or {"x": np.zeros((len(reference), 1))}
    shapes = {"y": dims or ("batch", *reference.shape[1:])} | dict.fromkeys(inputs, ("batch",))
    budget = Budget(0.1, 0.02, {"y": task(*scores, dims=shapes["y"])}, shapes, reference=None, **dict(facts))
    tally = OutputTally(budget)
    for rows in (slice(n, n + 8) for n in range(0, max(len(reference), 1), 8)):
        batch = {name: x[rows] for name, x in inputs.items()}
        tally.add(batch, Expected({"y": reference[rows]}), {"y": result[rows]})
    drift = Drift(tally.record(), samples=len(reference))
    return next(iter(drift.outputs), None), " ".join(budget.problems(drift)), budget.is_in_doubt(drift)


def value(output, part, metric="error"):
    return max(x.value for x in output.parts if part in x.part and x.metric == metric)


@pytest.mark.parametrize(
    ("reference", "result", "problem"),
    [
        (np.ones((1, 2)), np.array([[1, np.nan]]), "NaN"),
        (np.ones((1, 2)), np.ones((1, 3)), "shape"),
        (np.ones((1, 2)), np.full((1, 2), 1.2), "max_drift="),
        (np.full((1, 2), 50.0), np.array([[50.0, 51.0]]), "max_kl="),
        (np.ones((0, 2)), np.ones((0, 2)), "No output could be compared"),
    ],
)
def test_what_breaks_the_budget(reference, result, problem):
    assert problem in judge(reference, result, GUESSED)[1]


def test_integer_outputs_are_judged_by_the_share_that_differs():
    output, problems, _ = judge(np.array([1000, 1001, 1002, 1003]), np.array([1000, 1001, 1002, 1002]))
    assert output.mismatch == 0.25 and "25.0%" in problems


@pytest.mark.parametrize("fill", [-1e9, -1e4, -100, -np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("added", [False, True])
def test_a_mask_changes_neither_the_error_nor_kl(normal, fill, added):
    logits, hidden = normal(64, 20), normal(64, 20) > 0.5
    hidden[:8] = True  # whole rows
    moved = logits + 0.3 * normal(64, 20)
    masked = [np.where(hidden, y * added + np.float32(fill), y) for y in (logits, moved)]
    output, problems, _ = judge(*masked, LOGITS)
    assert value(output, "standard deviation") == pytest.approx(0.3, rel=0.1)
    assert value(output, "all values", "KL") == pytest.approx(0.3**2 / 2 * 0.85, rel=0.25)
    assert "max_drift=" in problems and "max_kl=" in problems


@pytest.mark.parametrize("offset", [288, -5000, np.float32([0, 20, -1013, 3])])
def test_error_counts_against_the_spread_and_keeps_its_own_field(normal, offset):
    reference = normal(64, 4) + offset
    result = reference + 0.2 * normal(64, 4)
    output, problems, _ = judge(reference, result)
    assert output.error == pytest.approx(np.linalg.norm(result - reference) / np.linalg.norm(reference), 1e-3)
    assert value(output, "standard deviation") == pytest.approx(0.2, rel=0.15) and problems


def test_a_shift_of_all_logits_is_no_error_against_their_spread(normal):
    reference = normal(64, 10) - 12
    output, problems, _ = judge(reference, reference + 0.5 * normal(64, 1), LOGITS)
    assert value(output, "standard deviation") < 1e-4 and not problems


@pytest.mark.parametrize(
    ("shape", "axis", "channel"), [((64, 5), 1, 4), ((32, 12, 6, 6), 1, 7), ((32, 30, 85), 2, 4)]
)
def test_a_small_channel_is_named(normal, shape, axis, channel):
    scale = np.where(np.arange(shape[axis]) == channel, 1, 300).reshape(-1, *[1] * (len(shape) - axis - 1))
    reference = (normal(*shape) * scale).astype(np.float32)
    output, problems, _ = judge(reference, reference + 0.5 * normal(*shape))
    assert output.error < 0.01 and value(output, f"channel {channel} of axis {axis}") > 0.4
    assert output.worst_part in problems


def test_small_samples_count_against_their_own_size(normal):
    reference = normal(40, 500) * np.float32([1] * 35 + [0.01] * 5)[:, None]
    output, problems, _ = judge(reference, reference + 0.005 * normal(40, 500), dims=("batch", "time"))
    assert value(output, "smaller") == pytest.approx(0.5, rel=0.1) and "times smaller than usual" in problems


@pytest.mark.parametrize("padded", ["right", "left", "mask", "padding_mask", "subsampled"])
def test_real_tokens_count_apart_from_padding(normal, padded):
    real = np.broadcast_to((np.arange(60) >= 56) if padded == "left" else (np.arange(60) < 4), (32, 60))
    ids = np.where(real, np.random.default_rng(1).integers(5, 900, real.shape), 1)
    inputs = {"mask": {"mask": real}, "padding_mask": {"padding_mask": ~real}}.get(padded, {"ids": ids})
    if padded == "subsampled":
        inputs = {"audio": np.where(real.repeat(8, 1), normal(32, 480), 0)}
    reference = np.where(real[..., None], normal(32, 60, 8), 3 * normal(8))
    result = reference + 0.2 * normal(32, 60, 8) * real[..., None]
    output, problems, _ = judge(reference, result, dims=("batch", "time", 8), **inputs)
    assert output.error < 0.03 and value(output, "deviation at the real positions") == pytest.approx(
        0.2, rel=0.1
    )
    assert problems


@pytest.mark.parametrize(("usual", "rare"), [(False, True), (True, False), (0, 7)])
def test_a_rare_value_is_judged_by_itself(normal, usual, rare):
    alarms = normal(64, 100) > 1.9
    kept = alarms & (normal(64, 100) < 0.4)
    output, problems, _ = judge(np.where(alarms, rare, usual), np.where(kept, rare, usual))
    assert output.mismatch < 0.02 and f"rare value {rare}" in problems
    assert value(output, "rare", "mismatch") == pytest.approx(1 - kept.sum() / alarms.sum())


@pytest.mark.parametrize("shape", [(200, 10), (200, 768), (32, 20, 64)])
@pytest.mark.parametrize(
    ("activation", "bounded", "rounding"),
    [
        (lambda y: y, False, 0.03),
        (lambda y: 1 / (1 + np.exp(6 - 2 * y)), True, 0.03),
        (lambda y: y.clip(0), False, 0.02),  # what barely passes a ReLU is small, and is judged as such
    ],
)
def test_ordinary_rounding_passes_in_every_part(normal, shape, activation, bounded, rounding):
    scores = normal(*shape) + normal(shape[-1])
    moved = scores + rounding * normal(*shape)
    assert not judge(
        activation(scores), activation(moved), ("features", None, "sigmoid" if bounded else "other")
    )[1]


@pytest.mark.parametrize("count", [12, 32, 200])
@pytest.mark.parametrize("tail", [np.inf, 4, 2.5])
def test_the_interval_holds_the_true_error_under_heavy_tails(normal, count, tail):
    """The size of each sample's error follows a Pareto law, whose mean square is known."""
    random, held = np.random.default_rng(1), 0
    true = 0.02 * (1 if tail == np.inf else tail / (tail - 2)) ** 0.5
    for _ in range(60):
        reference, sizes = normal(count, 1), random.random((count, 1)) ** (-1 / tail)
        (whole, *_) = judge(reference, reference + 0.02 * sizes * normal(count, 1))[0].parts
        held += whole.low <= true <= whole.high
        assert whole.high < 5 * whole.value
    assert held >= (54 if tail > 3 else 45)  # at 2.5, most of the error lies in samples that are never drawn


def test_few_samples_near_the_limit_do_not_pass_and_many_do(normal):
    def verdict(count):
        reference, error = normal(count, 1), normal(count, 1)
        return judge(reference, reference + 0.085 * error * (reference.std() / np.sqrt(np.mean(error**2))))[
            1:
        ]

    problems, in_doubt = verdict(8)
    assert in_doubt and "Too few samples (8 held out)" in problems
    assert verdict(2000) == ("", False)


def test_labels_that_agree_on_few_samples_prove_nothing_unless_the_file_is_in_float(normal):
    labels = normal(20, 5).argmax(1)
    output, _, in_doubt = judge(labels, labels)
    assert in_doubt and output.parts[0].high == pytest.approx(1 - 0.025 ** (1 / 20))  # Clopper and Pearson's
    assert not judge(labels, labels, facts={"rounded": False})[1]


def test_the_low_passages_of_a_signal_are_a_band_of_their_own(normal):
    signal = normal(32, 1, 512) * np.repeat(np.float32([1, 1, 0.02, 1]), 128)
    output, problems, _ = judge(signal, signal + 0.006 * normal(32, 1, 512), dims=("batch", 1, "time"))
    assert output.error < 0.01 and value(output, "positions over 16 times smaller") == pytest.approx(
        0.3, rel=0.1
    )
    assert "times smaller than usual" in problems


def test_single_values_are_sorted_by_the_size_of_their_inputs(normal):
    level = 10 ** np.linspace(0, 3, 400, dtype=np.float32)[:, None]
    forecast, history = level * (1 + 0.1 * normal(400, 1)), level * (1 + 0.1 * normal(400, 24))
    output, problems, _ = judge(forecast, forecast + 0.5 * normal(400, 1), history=history)
    assert output.error < 0.01 and "samples with history over 16 times smaller" in problems
    centred = normal(400, 1)  # a value is not small for crossing zero
    assert not judge(centred, centred + 0.02 * normal(400, 1), history=normal(400, 24))[1]


@pytest.mark.parametrize("kind", ["denoiser", "upscaler", "other units", "cropped", "with a noise map"])
def test_the_error_counts_against_what_the_model_adds(normal, kind):
    smooth = F.interpolate(torch.tensor(normal(24, 3, 4, 4)), size=16, mode="bicubic")
    large = F.interpolate(smooth, size=32, mode="bicubic")
    base = {"upscaler": large, "cropped": smooth[..., 2:-2, 2:-2]}.get(kind, smooth).numpy()
    given = {"other units": 255 * smooth + 9, "with a noise map": F.pad(smooth, (0, 0, 0, 0, 0, 1))}.get(
        kind, smooth
    )
    restored = base + 0.03 * normal(*base.shape)
    output, problems, _ = judge(restored, restored + 0.012 * normal(*base.shape), picture=given.numpy())
    assert output.error < 0.02 and value(output, "adds") == pytest.approx(0.4, rel=0.1)
    assert "relative to what the model adds to picture" in problems


def test_padding_has_a_wider_limit_only_where_it_is_known(normal):
    real = np.broadcast_to(np.arange(60) < 10, (32, 60))
    reference = normal(32, 60, 8)
    result = reference + normal(32, 60, 8) * np.where(real, 0.02, 0.14)[..., None]
    given = {"dims": ("batch", "time", 8), "mask": real}
    assert "max_drift=" in judge(reference, result, **given)[1]
    facts = {"padding": lambda batch, *_: ~batch["mask"][..., None]}
    output, problems, _ = judge(reference, result, facts=facts, **given)
    assert not problems and value(output, "padded") == pytest.approx(0.14, rel=0.1)


def test_scores_that_are_only_guessed_are_held_to_both_readings(normal):
    columns = normal(200, 20) + np.float32([9] + [-4] * 19)
    moved = columns + 0.12 * normal(200, 20)
    assert not judge(columns, moved, LOGITS)[1] and "max_drift=" in judge(columns, moved, GUESSED)[1]
    large = 8 * normal(200, 20)
    moved = large + 0.5 * normal(200, 20)
    assert not judge(large, moved)[1] and "max_kl=" in judge(large, moved, GUESSED)[1]


def test_a_level_of_each_sample_does_not_hide_the_differences_within_it(normal):
    lists = 40 + 10 * normal(64, 1, 1) + 0.1 * normal(64, 20, 1)
    output, problems, _ = judge(lists, lists + 0.05 * normal(64, 20, 1))
    assert value(output, "within samples") == pytest.approx(0.5, rel=0.1) and "within samples" in problems
    assert not judge(lists, lists + 0.05 * normal(64, 1, 1))[1]


@pytest.mark.parametrize("scores", [GUESSED, LOGITS])
@pytest.mark.parametrize("offsets", [[0, 0], [0, 0, 0], [0, 0, -40, 0, -60, -80]])
def test_the_decision_among_a_few_close_values_is_held(normal, scores, offsets):
    """They share a large level, and other values far below them widen the spread."""
    values = 50 + 20 * normal(400, 1) + 0.05 * normal(400, len(offsets)) + np.float32(offsets)
    output, problems, _ = judge(values, values + 0.02 * normal(*values.shape), scores)
    assert output.error < 0.001 and value(output, "best two") > 0.3 and "max_drift=" in problems
    assert "best two" not in judge(values, values + 0.002 * normal(*values.shape), scores)[1]


def test_equal_channels_have_no_decision_to_lose(normal):
    grey, error = normal(64, 1, 8, 8), 0.01 * normal(64, 1, 8, 8)
    assert not judge(grey.repeat(3, 1), (grey + error).repeat(3, 1), GUESSED)[1]


@pytest.mark.parametrize("name", ["unknown", "segment"])
@pytest.mark.parametrize(("channels", "part"), [(2, "class 1"), (1, "the area of label 0")])
@pytest.mark.parametrize("invented", [False, True])
def test_a_class_with_a_small_area_has_its_own_kl(normal, name, channels, part, invented):
    """Its pixels are near the boundary, and all others are sure."""
    small = np.zeros((40, 1, 48, 48), bool)
    small[:, :, 5:8, 9:12] = True
    margin = np.where(small, -0.3 if invented else 0.6, -12 + 4 * normal(*small.shape).clip(max=1))
    logits = np.concatenate([0 * margin, margin], 1)[:, -channels:].astype(np.float32)
    moved = logits + small * normal(*logits.shape)
    output, problems, _ = judge(logits, moved, (name, 1), ("batch", channels, "height", "width"))
    whole = "all values" if channels == 2 else "label 0"
    assert min(x.value for x in output.parts if (x.part, x.metric) == (whole, "KL")) < 0.003
    assert value(output, part, "KL") > 0.08 and part in problems


def test_a_position_whose_scores_all_lie_low_is_not_masked(normal):
    logits = normal(40, 4, 300) + np.float32([-20, -100, -100, -100])[:, None]
    moved = logits + normal(40, 4, 1) + 0.01 * normal(40, 4, 300)
    output, problems, _ = judge(logits, moved, ("classify", 2), ("batch", "time", 300))
    assert not problems and value(output, "the standard deviation between classes") < 0.012


def test_each_label_has_its_own_kl(normal):
    logits = 6 * normal(300, 50) + np.float32([0] + [-30] * 49)
    moved = logits + np.float32([2] + [0] * 49) * normal(300, 50)
    output, problems, _ = judge(logits, moved, ("multilabel", 1))
    p, q = (torch.tensor(y[:, 0]).double().sigmoid() for y in (logits, moved))
    kl = F.binary_cross_entropy(q, p) - F.binary_cross_entropy(p, p)
    assert value(output, "label 0", "KL") == pytest.approx(kl.item(), 1e-3) and "label 0" in problems


def test_a_regression_has_each_of_many_columns_judged_and_no_kl(normal):
    columns = 8 * normal(200, 100)
    moved = columns + np.float32([0.3] * 99 + [2]) * normal(200, 100)
    output, problems, _ = judge(columns, moved, ("regress", 1))
    assert "channel 99" in problems and {x.metric for x in output.parts} == {"error"}


def test_a_short_embedding_counts_as_much_as_a_long_one(normal):
    vectors = normal(200, 64) * np.float32([1, 0.02] * 100)[:, None]
    assert "directions" in judge(vectors, vectors + 0.01 * normal(200, 64), ("embed", 1))[1]


def test_an_output_that_only_rescales_its_input_adds_nothing_to_be_wrong_about(normal):
    x = normal(24, 1, 16, 16)
    assert not judge(3 * x + 1, 3 * x + 1 + 3e-5 * normal(*x.shape), picture=x)[1]
