"""What the budget sees, on outputs that are written down by hand."""

import numpy as np
import pytest

from nnexport.verdict.budget import Budget
from nnexport.verdict.expected import Expected
from nnexport.verdict.outputs import Scores

FEATURES, LOGITS = Scores(""), Scores("", 1, certain=True)


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape, np.float32)


def judge(reference, result, scores=FEATURES, dims=None, **inputs):
    """The output's record, its problems and its doubts, from batches of eight."""
    inputs = inputs or {"x": np.zeros((len(reference), 1))}
    shapes = {"y": dims or ("batch", *reference.shape[1:])} | dict.fromkeys(inputs, ("batch",))
    budget = Budget(0.1, 0.02, {"y": scores}, shapes)
    rows = [slice(n, n + 8) for n in range(0, max(len(reference), 1), 8)]
    results = ({"y": result[each]} for each in rows)
    cases = (({name: x[n] for name, x in inputs.items()}, Expected({"y": reference[n]})) for n in rows)
    outputs = budget.compare(lambda _: next(results), cases)
    return next(iter(outputs), None), " ".join(budget.problems(outputs)), budget.doubts(outputs, len(result))


def value(output, part, metric="error"):
    (found,) = (x.value for x in output.parts if part in x.part and x.metric == metric)
    return found


@pytest.mark.parametrize(
    ("reference", "result", "problem"),
    [
        (np.ones((1, 2)), np.array([[1, np.nan]]), "NaN"),
        (np.ones((1, 2)), np.ones((1, 3)), "shape"),
        (np.ones((1, 2)), np.full((1, 2), 1.2), "--max-drift"),
        (np.full((1, 2), 50.0), np.array([[50.0, 51.0]]), "--max-kl"),
        (np.ones((0, 2)), np.ones((0, 2)), "No output could be compared"),
    ],
)
def test_what_breaks_the_budget(reference, result, problem):
    assert problem in judge(reference, result, Scores("", 1))[1]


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
    assert value(output, "spread") == pytest.approx(0.3, rel=0.1)
    assert value(output, "", "KL") == pytest.approx(0.3**2 / 2 * 0.85, rel=0.25)
    assert "--max-drift" in problems and "--max-kl" in problems


@pytest.mark.parametrize("offset", [288, -5000, np.float32([0, 20, -1013, 3])])
def test_error_counts_against_the_spread_and_keeps_its_own_field(normal, offset):
    reference = normal(64, 4) + offset
    result = reference + 0.2 * normal(64, 4)
    output, problems, _ = judge(reference, result)
    assert output.error == pytest.approx(np.linalg.norm(result - reference) / np.linalg.norm(reference), 1e-3)
    assert value(output, "spread") == pytest.approx(0.2, rel=0.15) and problems


def test_a_shift_of_all_logits_is_no_error_against_their_spread(normal):
    reference = normal(64, 10) - 12
    output, problems, _ = judge(reference, reference + 0.5 * normal(64, 1), LOGITS)
    assert value(output, "spread") < 1e-4 and not problems


@pytest.mark.parametrize(
    ("shape", "axis", "channel"), [((64, 5), 1, 4), ((32, 12, 6, 6), 1, 7), ((32, 30, 85), 2, 4)]
)
def test_a_small_channel_is_named(normal, shape, axis, channel):
    scale = np.where(np.arange(shape[axis]) == channel, 1, 300).reshape(-1, *[1] * (len(shape) - axis - 1))
    reference = (normal(*shape) * scale).astype(np.float32)
    output, problems, _ = judge(reference, reference + 0.5 * normal(*shape))
    assert output.error < 0.01 and output.worst_part == f"channel {channel} of axis {axis}"
    assert output.worst_part in problems


def test_quiet_samples_count_against_their_own_spread(normal):
    reference = normal(40, 500) * np.float32([1] * 35 + [0.01] * 5)[:, None]
    output, problems, _ = judge(reference, reference + 0.005 * normal(40, 500), dims=("batch", "time"))
    assert value(output, "quiet") == pytest.approx(0.5, rel=0.1) and "quiet samples" in problems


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
    assert output.error < 0.03 and value(output, "real positions") == pytest.approx(0.2, rel=0.1)
    assert problems


@pytest.mark.parametrize(("usual", "rare"), [(False, True), (True, False), (0, 7)])
def test_a_rare_value_is_judged_by_itself(normal, usual, rare):
    alarms = normal(64, 100) > 1.9
    kept = alarms & (normal(64, 100) < 0.4)
    output, problems, _ = judge(np.where(alarms, rare, usual), np.where(kept, rare, usual))
    assert output.mismatch < 0.02 and f"rare value {rare}" in problems
    assert value(output, "rare", "mismatch") == pytest.approx(1 - kept.sum() / alarms.sum())


@pytest.mark.parametrize("shape", [(32, 10), (32, 768), (32, 20, 64)])
@pytest.mark.parametrize(
    "activation", [lambda y: y, lambda y: y.clip(0), lambda y: 1 / (1 + np.exp(6 - 2 * y))]
)
def test_ordinary_rounding_passes_in_every_part(normal, shape, activation):
    scores = normal(*shape) + normal(shape[-1])
    assert not judge(activation(scores), activation(scores + 0.03 * normal(*shape)))[1]


def test_the_interval_holds_the_true_error_about_as_often_as_it_says(normal):
    held = 0
    for _ in range(60):
        reference = normal(32, 1)
        (whole, *_) = judge(reference, reference + 0.05 * normal(32, 1))[0].parts
        held += whole.low <= 0.05 <= whole.high
        assert whole.high < 3 * whole.low
    assert held >= 52


def test_few_samples_near_the_limit_leave_a_doubt_and_many_do_not(normal):
    def doubts(count):
        reference, error = normal(count, 1), normal(count, 1)
        return judge(reference, reference + 0.085 * error * (reference.std() / np.sqrt(np.mean(error**2))))[2]

    assert "Too few samples (8 held out)" in doubts(8)[0]
    assert not doubts(1000)


def test_a_level_of_each_sample_does_not_hide_the_differences_within_it(normal):
    lists = 10 * normal(64, 1, 1) + 0.1 * normal(64, 20, 1)
    output, problems, _ = judge(lists, lists + 0.05 * normal(64, 20, 1))
    assert value(output, "within a sample") == pytest.approx(0.5, rel=0.1) and "within a sample" in problems
    assert not judge(lists, lists + 0.05 * normal(64, 1, 1))[1]
